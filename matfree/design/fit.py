"""The Tikhonov solutions for one data vector at many β, all from the basis."""

from collections.abc import Callable

import numpy as np
from scipy.special import gammaincinv

from matfree.bayes.solving import solve
from matfree.design.modes import modes_of
from matfree.design.scaled import ScaledWorkspace
from matfree.design.tail import too_large
from matfree.parallel.space import Block

_FAILURE = 0.002
_MOST_ROUNDS = 30


class Fit:
    """Whitened data d, as the basis sees them now. Only the constructor and `fields` are collective.

    Attributes
    ----------
    along
        The part of d along each mode.
    outside
        The squared length of the rest, which no β can fit.
    """

    def __init__(self, work: ScaledWorkspace, data: Block) -> None:
        self._basis = basis = work.parent.basis
        self.modes, self.size = modes_of(basis), basis.data.size
        self.along = self.modes.directions.T @ basis.directions.gram(data)[:, 0]
        rest = data - basis.directions.combine(self.modes.directions @ self.along[:, None])
        self.outside = float(basis.data.norms(rest)[0]) ** 2 if len(self.along) < self.size else 0.0

    def damped(self, betas: np.ndarray) -> np.ndarray:
        """The share of each mode that is left unfitted, with a column for each β."""
        return betas / (betas + self.modes.values[:, None])

    def misfits(self, betas: np.ndarray) -> np.ndarray:
        return self.along**2 @ self.damped(betas) ** 2 + self.outside

    def coefficients(self, betas: np.ndarray) -> np.ndarray:
        values = self.modes.values[:, None]
        return np.sqrt(values) / (betas + values) * self.along[:, None]

    def fields(self, coefficients: np.ndarray) -> Block:
        return self._basis.conjugates.updates.combine(self.modes.mixing @ coefficients)


def settle(
    work: ScaledWorkspace, data: Block, betas: np.ndarray, allowed: Callable[[Fit], np.ndarray], seed: int
) -> tuple[Fit, np.ndarray]:
    """Grow the basis until the data-space residual at each β is within `allowed`. Gives bounds on them too.

    A few random mixtures of the solutions test all β at once, and their residuals are the next directions.
    """
    parent, basis, count = work.parent, work.parent.basis, work.width // 2 + 2
    for attempt in range(_MOST_ROUNDS):
        fit = Fit(work, data)
        if basis.complete:
            return fit, np.zeros(len(betas))
        limits = np.maximum(allowed(fit), 1e-150)
        mixture, margin = np.eye(len(betas)), 1.0
        if len(betas) > count:
            mixture = np.random.default_rng([seed, basis.rank]).normal(size=(len(betas), count))
            margin = float(2 * gammaincinv(count / 2, _FAILURE)) ** -0.5
        mixture = mixture / limits[:, None]
        residual = data * mixture.sum(axis=0) - basis.forward.apply(fit.fields(fit.coefficients(betas) @ mixture))
        residual = residual - basis.directions.combine(basis.directions.gram(residual))
        excess, rank = margin * float(np.linalg.norm(basis.data.norms(residual))), basis.rank
        if excess <= 1:
            break
        if not basis.has_room(1):
            raise too_large(parent, "Following data over β", rank + 1)
        if attempt == 0:  # the smallest β is the hardest, and one column at a time is the cheapest way there
            work.basis.catch_up()
            reach = float(limits[0] / max(basis.data.norms(data)[0], limits[0])) / 30
            solve(work, d=data / work.beta**0.5, question="", rtol=max(reach, 1e-12))
        # Each round pays for an eigendecomposition, so later ones go further.
        while attempt and (added := parent.absorb(residual)) and basis.rank < rank + attempt * count:
            work.on_step()
            residual = basis.forward.apply(basis.conjugates.updates.block(basis.rank - added))
        if attempt > 3 and parent.solves_to_complete <= 2 * basis.rank:
            parent.complete(work.on_step)
        work.on_step()
        if attempt and basis.rank == rank:  # only the operator's own error is left
            break
    return fit, excess * limits
