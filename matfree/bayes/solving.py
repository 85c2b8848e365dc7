"""Products with the posterior covariance, to a relative error."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from matfree.bayes.forecast import cg_steps
from matfree.bayes.hessian import BasisSolve
from matfree.bayes.workspace import Progress, Workspace
from matfree.errors import ConvergenceError
from matfree.linalg.orthogonal import orthonormal_range
from matfree.operators.base import Diagonal, Operator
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
    before = work.cost

    def report() -> None:
        work.report(Progress(question, (work.cost - before).solves))

    work.begin(report)
    count = next(block.shape[1] for block in (x, d) if block is not None)
    x = np.broadcast_to(0.0, (work.fields.local_size, count)) if x is None else x
    iteration = _Iteration(work, rtol, offset, weighted, report)
    result, errors, start = work.fields.zeros(count), np.zeros(count), 0
    while start < count:
        columns = slice(start, start + (work.wide_block if work.basis.complete else work.width))
        result[:, columns], errors[columns] = iteration.run(
            x[:, columns], None if d is None else d[:, columns], count - start
        )
        start = columns.stop
    return Solved(result, errors)


class _Iteration:
    def __init__(
        self, work: Workspace, rtol: float, offset: Block | float, weighted: bool, report: Callable[[], None]
    ) -> None:
        self._work, self._rtol, self._offset, self._report = work, rtol, offset, report
        self._metric = work.setting.norm.operator if weighted else Diagonal(work.fields)
        self._reach, self._reach_rank = np.inf, -np.inf
        self._before = work.cost

    def _sizes(self, block: Block) -> np.ndarray:
        return np.sqrt(np.abs(self._work.fields.dots(block, self._metric.apply(block))))

    def _error_per_residual(self) -> float:
        """√‖Γ_k‖, which turns an error in the norm of H into one in ours. It only falls as the basis grows."""
        basis = self._work.basis
        if basis.rank > 2 * self._reach_rank + 16:
            self._reach, self._reach_rank = _largest_eigenvalue(basis.covariance, self._metric) ** 0.5, basis.rank
        return self._reach

    def _should_complete(self, waiting: int) -> bool:
        """Exact algebra wins once it costs no more than has been spent, or than one more step of every column."""
        work = self._work
        if work.solves_to_complete == np.inf:
            return False
        spent = max((work.cost - self._before).solves, 2 * work.basis.rank)
        return work.setting.is_small or work.columns_to_complete <= max(spent, 4 * waiting, work.width)

    def run(self, x: Block, d: Block | None, waiting: int) -> tuple[Block, np.ndarray]:
        """Solve one block, and return it with a bound on each column's error."""
        work, run, last_verified = self._work, None, np.inf
        for _ in range(20 * min(work.data.size, work.fields.size) + 1000):
            if not work.basis.complete and self._should_complete(waiting):
                work.complete(self._report)
                run = None
            run = run or work.start_solve(x, d, preconditioned=True)
            field, errors, enough = run.solution + self._offset, run.errors, np.zeros(run.width)
            if work.basis.complete:
                return field, np.zeros(run.width)
            if np.isfinite(errors).all():
                allowed = self._rtol * np.minimum(self._sizes(field), self._sizes(run.solution))
                enough = allowed / max(self._error_per_residual(), np.finfo(float).tiny ** 0.5)
            if (errors <= enough).all():
                errors = run.verified_errors()
                # A true residual that has stopped falling is at the operator's precision.
                if (errors <= enough).all() or errors.max() > last_verified / 2:
                    return field, self._error_per_residual() * errors
                last_verified = errors.max()
            if isinstance(run, BasisSolve) and run.grows and run.steps:
                run.grows = work.is_worth_growing(waiting * cg_steps(run.stiffness, self._rtol**-2))
            if not run.advance(enough):
                return field, self._error_per_residual() * errors
            self._report()
        raise ConvergenceError("A Hessian solve did not converge. Give the problem a preconditioner or more memory.")


def _largest_eigenvalue(covariance: Operator, metric: Operator) -> float:
    """Twice what a few steps of subspace iteration find for the largest eigenvalue of ``covariance @ metric``."""
    space = covariance.domain
    block = space.random("signs", range(2), seed=0, stream="largest variance")
    for _ in range(3):
        block = covariance.apply(metric.apply(orthonormal_range(space, block)[0]))
    return 2 * float(space.norms(block).max(initial=0.0))
