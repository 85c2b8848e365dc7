"""Pictures of a sensor design and of a regularization path."""

from typing import Any

import numpy as np

from matfree.design.path import Path
from matfree.design.sensors import CRITERIA, Design
from matfree.errors import InputError
from matfree.plots.canvas import axes_or_new, log_if_wide, whole_ticks

_MOST_NAMES = 15
_RULES = {
    "mse": ("least MSE", "-"),
    "gcv": ("GCV", "--"),
    "discrepancy": ("discrepancy", "-."),
    "evidence": ("evidence", ":"),
}


def design(result: Design, *, ax: Any = None) -> Any:
    """Draw the criterion against the number of sensors, beside random designs, and return the axes."""
    if not isinstance(result, Design):
        raise InputError(f"The result of place_sensors is needed, but got a {type(result).__name__}.")
    ax, counts = axes_or_new(ax), np.arange(len(result.chosen) + 1)
    values = np.append(result.initial, result.values)
    if result.random_values.size:
        random = np.insert(result.random_values, 0, result.initial, axis=1)
        ax.fill_between(counts, random.min(axis=0), random.max(axis=0), color="gray", alpha=0.25, linewidth=0)
        ax.plot(counts, np.median(random, axis=0), color="gray", label=f"{len(random)} random: median and range")
    (line,) = ax.plot(counts, values, marker=".", label="chosen")
    ax.fill_between(counts[1:], *result.value_intervals.T, color=line.get_color(), alpha=0.25, linewidth=0)
    near = abs(result.limit - values[-1]) <= np.ptp(values)  # a far line would flatten the curves
    ends = counts[[0, -1]] if near else counts[:0]
    ax.plot(ends, np.full(len(ends), result.limit), "k--", linewidth=1, label=f"all candidates: {result.limit:.4g}")
    rising = result.criterion == "information"
    if len(result.chosen) <= _MOST_NAMES:
        style = {"textcoords": "offset points", "size": 8, "ha": "right", "parse_math": False, "usetex": False}
        for count, (label, value) in enumerate(zip(result.chosen, result.values, strict=True), 1):
            ax.annotate(str(label), (count, value), (-3, 4 if rising else -10), **style)
    if not rising:
        log_if_wide(ax, values)
    ax.set(xlabel="sensors added", ylabel=CRITERIA[result.criterion] + (" (nats)" if rising else ""))
    whole_ticks(ax.xaxis)
    ax.legend()
    return ax


def path(result: Path, *, of: str | None = None, ax: Any = None) -> Any:
    """Draw squared bias, variance and their sum over β, with their intervals and the chosen β. Returns the axes.

    Parameters
    ----------
    result
        That of `regularization_path`.
    of
        Where the truth comes from: "mse" for the given one, "mismatched" for the problem's prior, and "risks" for the
        scaled prior. By default the first that the result has.
    ax
        The axes to draw on. By default a new figure.
    """
    if not isinstance(result, Path):
        raise InputError(f"The result of regularization_path is needed, but got a {type(result).__name__}.")
    sums = {
        "mse": ("MSE at the truth", "truth_biases", 1.0),
        "mismatched": ("Bayes risk, true prior at β = 1", "biases", result.betas),
        "risks": ("Bayes risk", "biases", 1.0),
    }
    offered = [name for name in sums if name in result.intervals]
    of = offered[0] if of is None else of
    if of not in offered:
        raise InputError(f"of must be one of {', '.join(map(repr, offered))} for this path, but is {of!r}.")
    ax, order, (title, bias, factor) = axes_or_new(ax), np.argsort(result.betas), sums[of]
    betas, drawn = result.betas[order], []
    for label, name, scale in (("squared bias", bias, factor), ("variance", "variances", 1.0), (title, of, 1.0)):
        value, low, high = (scale * np.vstack([getattr(result, name), result.intervals[name].T]))[:, order]
        style = {"linewidth": 2.5 if name == of else 1.5, "marker": "." if len(betas) < 15 else ""}
        (line,) = ax.plot(betas, value, label=label, **style)
        ax.fill_between(betas, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        drawn.append(value)
    for rule, choice in result.choices.items():
        if choice.beta is not None:
            label, dashes = _RULES[rule]
            ax.axvline(choice.beta, color="gray", linestyle=dashes, linewidth=1, label=f"{label}: {choice.beta:.3g}")
    ax.set(xlabel="β, the factor on the prior precision", ylabel="squared error", xscale="log")
    if drawn[-1].min() > 0:  # the parts fall without end, far below where they matter
        ax.set(yscale="log", ylim=(max(np.min(drawn) / 2, drawn[-1].min() / 300), 2 * drawn[-1].max()))
    ax.legend(fontsize="small")
    return ax
