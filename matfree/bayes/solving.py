"""Products with the posterior covariance, to a relative error."""

from dataclasses import dataclass

import numpy as np

from matfree.bayes.hessian import HessianSolve
from matfree.bayes.question import Question
from matfree.bayes.workspace import Workspace
from matfree.linalg.orthogonal import orthonormal_range
from matfree.operators.base import Diagonal, Function, Operator
from matfree.parallel.space import Block

FIELD_RTOL = 1e-6


@dataclass(frozen=True, eq=False)
class Solved:
    """Fields, and for each a bound on the error that the iteration left."""

    block: Block
    errors: np.ndarray


def solve(
    work: Workspace,
    x: Block | None = None,
    d: Block | None = None,
    *,
    question: str,
    rtol: float = FIELD_RTOL,
    offset: Block | float = 0.0,
    weighted: bool = False,
) -> Solved:
    """``offset + Γ_post (x + F̃ᵀd)`` for fields x and whitened data d. Collective.

    Each column is solved to `rtol` of its own size and of its distance from `offset`, or as far as the operator's
    precision allows. The norm is Euclidean, or the mass matrix's if `weighted`. The basis grows, so later solves
    are cheaper, and it is completed when that costs less than going on.
    """
    asked, count = Question(work, question), next(block.shape[1] for block in (x, d) if block is not None)
    x = np.broadcast_to(0.0, (work.fields.local_size, count)) if x is None else x
    gauge = _Gauge(work, work.setting.norm.operator if weighted else Diagonal(work.fields))

    def allowed(run: HessianSolve) -> np.ndarray | float:
        if work.basis.complete or not np.isfinite(run.errors).all():
            return 0.0
        return rtol**2 * np.minimum(gauge.squares(run.solution + offset), gauge.squares(run.solution)) / gauge.largest()

    result, errors, start = work.fields.zeros(count), np.zeros(count), 0
    while start < count:
        columns = slice(start, start + (work.wide_block if work.basis.complete else work.width))
        run, squares, _ = asked.solve(x[:, columns], None if d is None else d[:, columns], allowed, count - start)
        result[:, columns] = run.solution + offset
        errors[columns] = np.sqrt(squares * gauge.largest()) if squares.any() else 0.0
        start = columns.stop
    return Solved(result, errors)


def posterior_covariance(work: Workspace, rtol: float = FIELD_RTOL) -> Operator:
    """Γ_post on the problem's field space. Each product is a Hessian solve."""
    return Function(work.fields, work.fields, lambda block: solve(work, block, question="covariance", rtol=rtol).block)


class _Gauge:
    """The norm in which errors are wanted."""

    def __init__(self, work: Workspace, metric: Operator) -> None:
        self._basis, self._metric = work.basis, metric
        self._largest, self._rank = np.inf, -np.inf

    def squares(self, block: Block) -> np.ndarray:
        return np.abs(self._basis.fields.dots(block, self._metric.apply(block)))

    def largest(self) -> float:
        """‖Γ_k‖, which turns a squared error in the norm of H into one in this norm. It falls as the basis grows."""
        if self._basis.rank > 2 * self._rank + 16:
            self._largest, self._rank = _largest_eigenvalue(self._basis.covariance, self._metric), self._basis.rank
        return max(self._largest, np.finfo(float).tiny ** 0.5)


def _largest_eigenvalue(covariance: Operator, metric: Operator) -> float:
    """Twice what a few steps of subspace iteration find for the largest eigenvalue of ``covariance @ metric``."""
    space = covariance.domain
    block = space.random("signs", range(2), seed=0, stream="largest variance")
    for _ in range(3):
        block = covariance.apply(metric.apply(orthonormal_range(space, block)[0]))
    return 2 * float(space.norms(block).max(initial=0.0))
