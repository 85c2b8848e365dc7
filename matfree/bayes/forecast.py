"""How many more solves an iteration will need, judged from how the spectrum has fallen so far."""

from math import inf, log

import numpy as np
from scipy.optimize import nnls

_HORIZON = np.geomspace(1, 100, 400)
# A finite problem's spectrum falls faster than its start suggests.
_EXTRA_DECAY = 0.25


def cg_steps(stiffness: float, reduction: float) -> float:
    """The steps that CG takes to divide its error by `reduction`, if I + G is about `stiffness` along the residual."""
    return max(1.0, (3 * stiffness) ** 0.5 / 4 * log(max(1.0, min(reduction, 1e30))))


class Forecast:
    """Follows the eigenvalues of G as the basis grows."""

    def __init__(self) -> None:
        self._ranks: list[int] = []
        self._eigenvalues: list[float] = []

    def observe(self, rank: int, stiffness: float) -> None:
        """Record that I + G was about `stiffness` along the directions that brought the basis to `rank`."""
        if rank > max(self._ranks, default=0):
            self._ranks.append(rank)
            self._eigenvalues.append(max(stiffness - 1, 1e-9))

    def columns_left(self, rtol: float) -> float:
        """The columns that the basis still needs for a relative tolerance, or 0 if it is too early to tell.

        A smooth prior makes eigenvalues fall as a power of their index, and a smoothing PDE exponentially, so both
        are fitted, with more weight on the latest. Measured runs end where the eigenvalues reach 0.6 at 1%, and 0.12
        at 0.1%.
        """
        if len(self._ranks) < 3:
            return 0.0
        position, logs = np.divide(self._ranks, self._ranks[-1]), np.log(self._eigenvalues)
        shapes = np.column_stack([-np.log(position), 1 - position])
        centre, level = np.average(shapes, 0, position**2), np.average(logs, 0, position**2)
        power, rate = rates = nnls((shapes - centre) * position[:, None], (logs - level) * position)[0]
        ahead = level - centre @ rates - power * np.log(_HORIZON) + (rate + _EXTRA_DECAY) * (1 - _HORIZON)
        reached = ahead < log(0.6) + 0.7 * log(max(rtol, 1e-16) / 0.01)
        return self._ranks[-1] * float(_HORIZON[np.argmax(reached)] - 1) if reached.any() else inf
