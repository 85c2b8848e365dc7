"""Print a benchmark's table, and keep it with the command and hardware that gave it."""

import platform
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import scipy

from matfree.parallel.machine import describe_bytes, process_bytes, usable_cores

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "docs" / "results"
FIGURES = ROOT / "docs" / "figures"


def publish(
    name: str, header: Sequence[str], rows: Iterable[Sequence[object]], note: str = "", quick: bool = False
) -> None:
    """Print a Markdown table and, unless `quick`, write it to ``docs/results/NAME.md``.

    Cells are plain text, and floats get three digits. The note is Markdown, and follows the table.
    """
    lines = [_line(header), "|" + "---|" * len(header), *map(_line, rows)]
    text = "\n\n".join(filter(None, ["\n".join(lines), note.strip(), f"Command: `{_command()}`. {_hardware()}"])) + "\n"
    print(text, flush=True)
    if not quick:
        RESULTS.mkdir(exist_ok=True)
        (RESULTS / f"{name}.md").write_text(text, encoding="utf-8")


def _line(cells: Sequence[object]) -> str:
    texts = (f"{cell:.3g}" if isinstance(cell, float) else " ".join(str(cell).split()) for cell in cells)
    return "| " + " | ".join(re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text) for text in texts) + " |"


def _command() -> str:
    spec = sys.modules["__main__"].__spec__
    program = ["-m", spec.name.removesuffix(".__main__")] if spec else [Path(sys.argv[0]).name]
    return shlex.join(["python", *program, *sys.argv[1:]])


def _hardware() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"Hardware: {model[1] if model else platform.machine()}, {usable_cores()} cores, "
        f"{describe_bytes(process_bytes())}. {platform.system()}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}, SciPy {scipy.__version__}."
    )
