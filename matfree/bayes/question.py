"""The bookkeeping of one call: its cost, its budget, its progress reports and its switch to exact algebra."""

from collections.abc import Callable
from math import inf

import numpy as np

from matfree.bayes.hessian import BasisSolve, HessianSolve
from matfree.bayes.workspace import Progress, Workspace
from matfree.errors import ConvergenceError
from matfree.operators.arrays import whole_number
from matfree.parallel.space import Block
from matfree.stochastic.estimate import Cost


class Question:
    """A call on a workspace. Every method is collective, and so is making one."""

    def __init__(self, work: Workspace, name: str, max_solves: int | None = None) -> None:
        self.work, self.basis, self._name = work, work.basis, name
        self.budget = inf if max_solves is None else whole_number(max_solves, "max_solves", 2)
        self._before = work.cost
        work.begin(self.report, self.budget)

    @property
    def cost(self) -> Cost:
        return self.work.cost - self._before

    def report(self, value: float | None = None, interval: tuple[float, float] | None = None) -> None:
        self.work.report(Progress(self._name, self.cost.solves, value, interval))

    def affords(self, solves: float) -> bool:
        return self.work.setting.forward.is_tabulated or self.cost.solves + solves <= self.budget

    def complete_if_cheaper(self, expected_solves: float = 0.0) -> bool:
        """Complete the basis if that costs no more than is expected, or than it has cost so far. True if complete.

        The second rule needs no forecast, and keeps the total within 4/3 of exact algebra.
        """
        work, basis = self.work, self.basis
        price = work.solves_to_complete
        if not basis.complete and price < inf and self.affords(price):
            effort, last_chance = work.columns_to_complete, not self.affords(price + 3 * work.width)
            if work.setting.is_small or last_chance or effort <= max(expected_solves, 2 * basis.rank, work.width):
                work.complete(self.report)
        return basis.complete

    def fresh(self, count: int) -> range:
        """Numbers for random columns. None is given twice, since a probe that shaped the basis cannot also test it."""
        self.work.probes_drawn += count
        return range(self.work.probes_drawn - count, self.work.probes_drawn)

    def stores(self, columns: int) -> bool:
        """Whether a Hessian solve for this many columns adds its directions to the basis."""
        return self.basis.complete or (self.work.setting.preconditioner is None and self.basis.has_room(columns))

    def outside(self, data: Block) -> Block:
        """The part of data vectors that is orthogonal to the basis."""
        return data - self.basis.directions.combine(self.basis.directions.gram(data))

    def solve(
        self, x: Block, d: Block | None, allowed: Callable[[HessianSolve], np.ndarray | float], waiting: int
    ) -> tuple[HessianSolve, bool]:
        """Iterate on Γ_post (x + F̃ᵀd) until each column's squared error in the norm of H is `allowed`.

        `waiting` is the number of columns that the call has left. The flag is false if the budget ran out.
        """
        work, run, verified = self.work, None, False
        for _ in range(20 * min(work.data.size, work.fields.size) + 1000):
            if not self.basis.complete and self.complete_if_cheaper(3 * waiting):
                run = None
            run = run or work.start_solve(x, d, preconditioned=self.affords(4 * x.shape[1]))
            enough = np.maximum(allowed(run), 0.0)
            if ((run.errors**2 if d is not None else np.diag(run.gap)) <= enough).all():
                if verified or isinstance(run, BasisSolve) or not self.affords(run.next_solves):
                    return run, True
                run.verified_errors()
                verified = True  # once: a residual that drifts again is at the operator's precision
                continue
            if not self.affords(run.next_solves):
                return run, False
            if not run.advance(enough**0.5):
                return run, True
            self.report()
        raise ConvergenceError("A Hessian solve did not converge. Give the problem a preconditioner or more memory.")
