"""Rules that choose β."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.optimize

from matfree.design.fit import Fit, settle
from matfree.design.scaled import ScaledWorkspace
from matfree.design.tail import Tail, shrink_tail
from matfree.parallel.space import Block

_PER_DECADE = 8

Curve = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Choice:
    """The β that a rule picks, anywhere between the smallest and the largest of the path.

    Attributes
    ----------
    beta
        None if the rule has no answer inside that range.
    note
        Then, why not, and on which side to look.
    """

    beta: float | None
    note: str = ""


class Range:
    """The β of a path, in units of `unit`, and a grid that is fine enough to bracket every optimum.

    The data that go with these units are whitened, and divided by √unit.
    """

    def __init__(self, betas: np.ndarray, unit: float) -> None:
        low, high, self.unit = betas.min(), betas.max(), unit
        self.grid = np.geomspace(low, high, 1 + int(np.ceil(_PER_DECADE * (np.log10(high) - np.log10(low)))))

    def least(self, curve: Curve) -> tuple[float, Choice]:
        """Where a curve is least: in our units, and as a choice."""
        grid, values = self.grid, curve(self.grid)
        if len(grid) == 1:
            return grid[0], Choice(None, "one β is no range to search")
        if np.ptp(values) <= 1e-12 * np.abs(values).max():
            return grid[0], Choice(None, "every β in the range does equally well")
        index = int(np.argmin(values))
        bounds = np.log(grid[[max(index - 1, 0), min(index + 1, len(grid) - 1)]])
        found = scipy.optimize.minimize_scalar(
            lambda t: curve(np.exp([t]))[0], bounds=bounds, method="bounded", options={"xatol": 1e-7}
        )
        for end, side, word in ((0, "smallest", "smaller"), (-1, "largest", "larger")):
            if values[end] <= found.fun + 1e-12 * abs(found.fun):
                note = f"the optimum lies at the {side} β, {grid[end] * self.unit:.3g}, or beyond: try {word} ones"
                return grid[end], Choice(None, note)
        return float(np.exp(found.x)), Choice(float(np.exp(found.x)) * self.unit)

    def discrepancy(self, fit: Fit) -> Choice:
        """The β at which the whitened misfit equals the number of data, which is what the noise alone gives."""
        ends = self.grid[[0, -1]]
        (lowest, highest), size = self.unit * fit.misfits(ends), fit.size
        if lowest > size:
            return Choice(
                None,
                f"no root: even at the smallest β the misfit is {lowest:.4g}, above the {size} that the noise "
                "explains. Try smaller β, or check the noise level",
            )
        if highest <= size:
            return Choice(
                None,
                f"no root: even at the largest β the misfit is {highest:.4g}, within the {size} that the noise "
                "explains. Try larger β, or check the noise level",
            )
        bracket = np.log(ends) + [-1e-9, 1e-9]  # noqa: RUF005 (a sum of vectors)
        root = scipy.optimize.brentq(lambda t: self.unit * fit.misfits(np.exp([t]))[0] - size, *bracket)
        return Choice(float(np.exp(root)) * self.unit)


def choose_from_data(
    work: ScaledWorkspace, data: Block, span: Range, rtol: float, seed: int
) -> tuple[dict[str, Choice], bool]:
    """The β of GCV, of the discrepancy principle and of the evidence, and whether they met `rtol`. Collective.

    The two optima also depend on the eigenvalues that the basis misses. Leaving those out flatters a β, and a small
    one most, so it is enough to make them negligible at the optima themselves.
    """
    basis, team = work.parent.basis, work.data.team

    def allowed(fit: Fit) -> np.ndarray:
        return 0.1 * rtol * np.sqrt(fit.misfits(span.grid))

    while True:
        fit, residuals = settle(work, data, span.grid, allowed, seed)
        choices, negligible = team.once(_choose, fit, span, rtol)
        rank = len(fit.modes.directions)
        tail = shrink_tail(work.parent, Tail(trace=negligible), seed, work.on_step, "Choosing β from data")
        if basis.rank == rank:
            return choices, bool(tail.trace <= negligible and (residuals <= allowed(fit) + 1e-150).all())


def _choose(fit: Fit, span: Range, rtol: float) -> tuple[dict[str, Choice], float]:
    """The choices, and the trace of G outside the basis that they can bear."""
    values = fit.modes.values

    def unfitted(betas: np.ndarray) -> np.ndarray:
        return fit.size - len(values) + fit.damped(betas).sum(axis=0)

    def gcv(betas: np.ndarray) -> np.ndarray:
        return fit.misfits(betas) / unfitted(betas) ** 2

    def surprise(betas: np.ndarray) -> np.ndarray:
        return span.unit * fit.along**2 @ fit.damped(betas) + np.log1p(values[:, None] / betas).sum(axis=0)

    (first, by_gcv), (second, by_evidence) = span.least(gcv), span.least(surprise)
    optima = np.array([first, second])
    fitted = (values[:, None] / (optima + values[:, None])).sum(axis=0)
    negligible = float((rtol * optima * np.minimum(fitted, unfitted(optima))).min())
    return {"gcv": by_gcv, "discrepancy": span.discrepancy(fit), "evidence": by_evidence}, max(negligible, 1e-300)
