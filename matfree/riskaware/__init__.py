"""Risk-aware estimation: trade mean squared error (mse) against the variance of the squared error (sev)."""

from matfree.riskaware.api import distance, frontier
from matfree.riskaware.base import Frontier
from matfree.riskaware.discrete import Discrete
from matfree.riskaware.ensemble import Ensemble
from matfree.riskaware.joint import Joint
from matfree.riskaware.kernels import Stationary
from matfree.riskaware.lognormal import LogNormal
from matfree.riskaware.moments import Moments
from matfree.riskaware.observations import Observations
from matfree.riskaware.results import Bounds, InfeasibleError, Lipschitz, Margin, Score

__all__ = [
    "Bounds",
    "Discrete",
    "Ensemble",
    "Frontier",
    "InfeasibleError",
    "Joint",
    "Lipschitz",
    "LogNormal",
    "Margin",
    "Moments",
    "Observations",
    "Score",
    "Stationary",
    "distance",
    "frontier",
]
