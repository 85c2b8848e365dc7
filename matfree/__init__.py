"""Bayes risk of large linear inverse problems, with intervals that hold."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from matfree.errors import AdjointError, ConvergenceError, InputError, MatfreeError, TooLargeError
from matfree.parallel import failure as _failure

__version__ = "0.1.0"

# Names load on first use, so that `matfree --help` does not wait for SciPy.
_HOMES = {
    "Cost": "stochastic.estimate",
    "Estimate": "stochastic.estimate",
}
_SUBPACKAGES = ("io", "models", "plots", "riskaware")

__all__ = ["AdjointError", "ConvergenceError", "InputError", "MatfreeError", "TooLargeError"]
__all__ += list(_HOMES)

if TYPE_CHECKING:
    from matfree.stochastic.estimate import Cost as Cost
    from matfree.stochastic.estimate import Estimate as Estimate


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"matfree.{_HOMES[name]}"), name)
    if name in _SUBPACKAGES:
        return import_module(f"matfree.{name}")
    raise AttributeError(f"module 'matfree' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]


if _failure.launched():
    _failure.abort_on_uncaught_errors()
