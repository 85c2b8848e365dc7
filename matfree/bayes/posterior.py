"""The posterior for given data."""

from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from matfree.bayes.problem import InverseProblem, workspace_of
from matfree.bayes.solving import FIELD_RTOL, solve
from matfree.bayes.workspace import Workspace
from matfree.errors import InputError
from matfree.operators.arrays import positive_number, real_array
from matfree.operators.base import Function, Operator
from matfree.parallel.space import Block
from matfree.stochastic.estimate import Cost

# For each problem, the last pattern of dropped observations and its workspace.
_masked: WeakKeyDictionary[InverseProblem, tuple[Block, Workspace]] = WeakKeyDictionary()


class Posterior:
    """The Gaussian posterior. Fields are in the caller's layout, and every method is collective.

    Attributes
    ----------
    mean
        The posterior mean, which is also the MAP point and the Tikhonov solution.
    cost
        The columns applied to find the mean.
    """

    def __init__(self, problem: InverseProblem, workspace: Workspace, mean: Block, cost: Cost) -> None:
        self.problem, self.workspace, self.cost = problem, workspace, cost
        self._mean = mean
        self.mean: np.ndarray = problem.fields.give(mean)[:, 0].copy()

    @cached_property
    def covariance(self) -> Operator:
        """Γ_post as an operator on ``problem.fields.space``. Each product is a Hessian solve."""
        work = self.workspace
        return Function(work.fields, work.fields, lambda block: solve(work, block, question="covariance").block)


def posterior(problem: InverseProblem, y: Any, *, rtol: float = FIELD_RTOL) -> Posterior:
    """The posterior given the data y. Collective.

    Parameters
    ----------
    problem
        The inverse problem.
    y
        The D observations. The masked entries of a masked array are dropped.
    rtol
        The relative error of the mean.
    """
    workspace_of(problem, rtol)
    if np.ndim(y) == 0 and problem.shape[0] > 1 and not hasattr(y, "getArray"):
        raise InputError(f"The data must be a vector of {problem.shape[0]} observations, but is {y!r}.")
    data = problem.data.take(np.ma.filled(y, 0) if np.ma.isMaskedArray(y) else y, "The data")
    work = problem.workspace
    if problem.data.team.max(np.ma.is_masked(y)):
        mask = np.ma.getmaskarray(y.getArray(readonly=True) if hasattr(y, "getArray") else y)
        work = _without(problem, problem.data.take(mask, "The mask of the data") > 0)
    before = work.cost
    return Posterior(problem, work, _means(work, data, rtol), work.cost - before)


def posterior_means(problem: InverseProblem, ys: Any, *, rtol: float = FIELD_RTOL) -> np.ndarray:
    """The posterior mean for each row of `ys`, shape (sets, D), as the rows of a (sets, N) array. Collective.

    Solving them together takes fewer and wider steps than calling `posterior` for each.
    """
    work = workspace_of(problem, rtol)
    with problem.data.team.together():
        sets = real_array(ys, "ys")
        if sets.ndim != 2:
            raise InputError(f"ys must have one data set in each row, but has shape {sets.shape}.")
    return problem.fields.give(_means(work, problem.data.take_columns(sets.T, "Each data set"), rtol)).T


def _means(work: Workspace, data: Block, rtol: float) -> Block:
    rtol = positive_number(rtol, "rtol")
    work.setting.forward.check_adjoint()
    innovation = work.whiten.apply(data - work.setting.forward.image_of_mean(work.setting.prior.mean))
    return solve(work, d=innovation, question="posterior mean", rtol=rtol, offset=work.setting.prior.mean).block


def _without(problem: InverseProblem, dropped: Block) -> Workspace:
    """A workspace for the observations that remain. Its basis is its own, but it shares any table of F."""
    known = _masked.get(problem)
    if known is None or problem.data.team.max(not np.array_equal(known[0], dropped)):
        whole = problem.workspace
        reserved = whole.basis.rank * whole.column_bytes
        _masked[problem] = (
            dropped,
            Workspace(whole.setting, problem.noise.whiten_without(dropped), reserved_bytes=reserved),
        )
    return _masked[problem][1]
