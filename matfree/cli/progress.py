"""One line of progress, on a terminal only."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from matfree.parallel.collectives import world

_LAUNCHERS = ("mpiexec", "mpirun", "hydra", "prte", "orte")


@contextmanager
def progress_line(quiet: bool) -> Iterator[Callable[[Any], None]]:
    """Yield a callback for `problem.observed`. It draws on the first rank, and its line is gone when the block ends."""
    if quiet or world().rank or not _on_terminal():
        yield lambda progress: None
        return
    from tqdm import tqdm

    with tqdm(bar_format="{desc}{n:,} solves, {elapsed}{postfix}", leave=False, miniters=0, file=sys.stderr) as line:

        def draw(progress: Any) -> None:
            state = "" if progress.value is None else f"{progress.value:.5g}"
            if progress.interval is not None:
                state += f" in [{progress.interval[0]:.5g}, {progress.interval[1]:.5g}]"
            line.set_description(progress.question, refresh=False)
            line.set_postfix_str(state, refresh=False)
            line.update(progress.solves - line.n)

        yield draw


def _on_terminal() -> bool:
    """A launcher gives its ranks pipes, so it is the launcher's own standard error that counts. Linux tells us that."""
    terminal, process = sys.stderr.isatty(), os.getppid()
    with suppress(OSError):
        while Path(f"/proc/{process}/comm").read_text().startswith(_LAUNCHERS):
            terminal = os.readlink(f"/proc/{process}/fd/2").startswith(("/dev/pts/", "/dev/tty"))
            process = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])
    return terminal
