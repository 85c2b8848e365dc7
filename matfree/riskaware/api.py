"""From a model to its frontier."""

import math
from typing import Any

from matfree.errors import InputError
from matfree.operators.arrays import positive_number, whole_number
from matfree.riskaware.base import Frontier, Model, Settings


def frontier(
    model: Model, *, rtol: float = 1e-9, max_steps: int | None = None, search_to: float | None = None, seed: int = 0
) -> Frontier:
    """The estimators that trade mean squared error against its variance best, and the least product h of the two.

    Collective. A `LogNormal` or `Moments` takes one Lanczos run, which goes on only as far as each question needs.

    Parameters
    ----------
    model
        The distribution of the state, or a posterior for each observation.
    rtol
        The relative error to which Lanczos must prove each value.
    max_steps
        The most Lanczos steps, each of which keeps a vector. By default what fits in 1.2 GB, from 64 to 5,000.
    search_to
        Prove that no μ up to this has a lower product than h. By default every μ up to dimension 2,000, and beyond
        that a million times μ*.
    seed
        Selects the draws of `Joint.sampled`, and the resampling behind error bars.

    Raises
    ------
    ConvergenceError
        If h cannot be found to the tolerance.
    """
    if not isinstance(model, Model):
        raise InputError(
            f"frontier needs a model such as Ensemble(samples) or LogNormal(mean, covariance), but got a "
            f"{type(model).__name__}."
        )
    if not 0 < positive_number(rtol, "rtol") < 1:
        raise InputError(f"rtol must be below 1, but is {rtol}.")
    settings = Settings(
        float(rtol),
        None if max_steps is None else whole_number(max_steps, "max_steps", 1),
        search_to if search_to in (None, math.inf) else positive_number(search_to, "search_to"),
        whole_number(seed, "seed"),
    )
    model.team.require_same(settings, "The options of frontier")
    return model._frontier(settings)


def distance(first: Any, second: Any) -> float:
    """The distance ``√|d(P)² − d(P′)²|`` between two models, or their frontiers, in terms of their skewness d."""
    one, other = ((item if isinstance(item, Frontier) else frontier(item)).skewness for item in (first, second))
    return math.sqrt(abs(one - other) * (one + other))
