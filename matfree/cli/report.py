"""What a command found, and how it is shown and saved."""

import json
import math
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass
from importlib import import_module
from typing import Any

import numpy as np

from matfree.cli.ending import NOT_CONVERGED
from matfree.errors import InputError, require_module
from matfree.io.atomic import require_writable
from matfree.parallel.collectives import world

_OUTPUTS = ("output", "plot", "export")


@dataclass(frozen=True, eq=False)
class Report:
    """What a command's `run` returns, on every rank.

    Attributes
    ----------
    text
        A short report for people.
    summary
        The object that ``--json`` prints. It may hold arrays, estimates and other dataclasses.
    converged
        If false, the exit status says so.
    problem, estimates, fields, arrays
        What ``--output`` passes to `matfree.io.save_result`.
    plot, export
        Called on every rank with the path that ``--plot`` or ``--export`` gave. They replace any file there.
    status, warning
        Another exit status than that which `converged` gives, and the reason, for standard error.
    """

    text: str
    summary: Mapping[str, Any]
    converged: bool = True
    problem: Any = None
    estimates: Mapping[str, Any] = field(default_factory=dict)
    fields: Mapping[str, Any] = field(default_factory=dict)
    arrays: Mapping[str, Any] = field(default_factory=dict)
    plot: Callable[[str], object] | None = None
    export: Callable[[str], object] | None = None
    status: int | None = None
    warning: str = ""


def check_outputs(args: Namespace) -> None:
    """Refuse, before the computation, whatever would stop its results from being written. Collective."""
    paths = {name: path for name in (*_OUTPUTS, "checkpoint") if (path := getattr(args, name, None)) is not None}
    world().once(_check_outputs, paths, args)


def _check_outputs(paths: dict[str, str], args: Namespace) -> None:
    inputs = [value for name, value in vars(args).items() if name not in (*paths, "command", "set")]
    words = [word for value in inputs for word in (value if isinstance(value, list) else [value])]
    files = (file for word in words if isinstance(word, str) for file in (word, word.rpartition(":")[0]))
    taken = {os.path.realpath(file): "an input" for file in files if os.path.isfile(file)}
    for name, path in paths.items():
        if other := taken.get(os.path.realpath(path)):
            raise InputError(f"--{name} {path} is also {other}. Choose another name.")
        taken[os.path.realpath(path)] = f"the file of --{name}"
        require_writable(path, overwrite=name == "checkpoint" or args.overwrite)
    if "plot" in paths:
        require_module("matplotlib", "--plot", "pip install matplotlib")
        import_module("matplotlib").use("agg")  # a command opens no window
        formats = import_module("matplotlib.backend_bases").FigureCanvasBase.get_supported_filetypes()
        if os.path.splitext(paths["plot"])[1][1:].lower() not in formats:
            raise InputError(f"--plot {paths['plot']}: the name must end in a format such as .png, .pdf or .svg.")
    if "export" in paths:
        from matfree.io.export import require_exportable

        require_exportable(paths["export"])


def save(report: Report, args: Namespace, write: Callable[[str], None]) -> None:
    """Write the files that were asked for. Collective."""
    if getattr(args, "output", None):
        from matfree.io.results import save_result

        save_result(
            args.output,
            report.problem,
            estimates=report.estimates,
            fields=report.fields,
            arrays=report.arrays,
            seed=getattr(args, "seed", None),
            details=plain({"command": args.command, "options": vars(args), "report": report.summary}),
            overwrite=args.overwrite,
            comm=world(),
        )
    for name in ("export", "plot"):
        if getattr(args, name, None):
            getattr(report, name)(getattr(args, name))
    saved = [path for name in _OUTPUTS if (path := getattr(args, name, None))]
    if saved and not (args.json or args.quiet):
        world().once(write, f"Wrote {', '.join(saved)}\n")


def show(report: Report, args: Namespace, write: Callable[[str], None]) -> int:
    """Print the report, and return the exit status. For the first rank alone."""
    if args.json:
        write(json.dumps(plain(report.summary), allow_nan=False) + "\n")
    elif not args.quiet:
        write(report.text.rstrip() + "\n")
    if report.warning or not report.converged:
        warning = report.warning or "not converged: the result is less accurate than was asked."
        print(f"matfree: {warning}", file=sys.stderr)
    return report.status if report.status is not None else 0 if report.converged else NOT_CONVERGED


def plain(value: Any) -> Any:
    """A value as strict JSON can hold it. Infinity and NaN become null."""
    if hasattr(value, "interval") and hasattr(value, "cost"):
        return plain(summarize(value))
    if is_dataclass(value) and not isinstance(value, type):
        return plain(vars(value))
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


def summarize(estimate: Any) -> dict[str, Any]:
    """The keys that every estimate has in JSON."""
    keys = ("value", "interval", "converged", "method")
    return {**{key: getattr(estimate, key) for key in keys}, "cost": asdict(estimate.cost), "reason": estimate.reason}


def with_interval(estimate: Any) -> str:
    """A value and its interval, to as many digits as tell them apart."""
    low, high = estimate.interval
    ratio = abs(estimate.value) / (high - low) if high > low else math.inf
    digits = math.ceil(min(10, max(4, 2 + math.log10(max(1, ratio)))))
    return f"{estimate.value:.{digits}g}  [{low:.{digits}g}, {high:.{digits}g}]"


def describe_cost(cost: Any, seconds: float) -> str:
    return (
        f"{cost.forward:,} forward and {cost.adjoint:,} adjoint solves, {cost.prior:,} prior products, {seconds:.3g} s"
    )


def describe_problem(problem: Any) -> str:
    team, groups = problem.fields.team, problem.fields.grid.groups
    ranks = f", {team.size} ranks in {groups} group{'s' * (groups > 1)}" if team.size > 1 else ""
    return f"{problem.shape[1]:,} unknowns, {problem.shape[0]:,} observations{ranks}"


def summarize_problem(problem: Any) -> dict[str, int]:
    layout = {"ranks": problem.fields.team.size, "groups": problem.fields.grid.groups}
    return {"unknowns": problem.shape[1], "observations": problem.shape[0], **layout}


def aligned(rows: Sequence[Sequence[object]]) -> str:
    """Rows of cells as text in columns."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
