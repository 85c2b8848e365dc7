"""Bayes risk of large linear inverse problems, with intervals that hold."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from matfree.errors import AdjointError, ConvergenceError, InputError, MatfreeError, TooLargeError
from matfree.parallel import failure as _failure

__version__ = "0.1.0"

# Names load on first use, so that `matfree --help` does not wait for SciPy.
_HOMES = {
    "Case": "bayes.case",
    "Information": "bayes.information",
    "information_gain": "bayes.information",
    "Variance": "bayes.pointwise",
    "Posterior": "bayes.posterior",
    "posterior": "bayes.posterior",
    "posterior_means": "bayes.posterior",
    "Prediction": "bayes.prediction",
    "prediction_risk": "bayes.prediction",
    "EllipticPrior": "bayes.priors",
    "GaussianPrior": "bayes.priors",
    "MaternPrior": "bayes.priors",
    "InverseProblem": "bayes.problem",
    "Risk": "bayes.risk",
    "bayes_risk": "bayes.risk",
    "estimator_variance": "bayes.risk",
    "mse": "bayes.risk",
    "prior_samples": "bayes.samples",
    "Spectrum": "bayes.spectrum",
    "spectrum": "bayes.spectrum",
    "Choice": "design.choices",
    "Path": "design.path",
    "regularization_path": "design.path",
    "Design": "design.sensors",
    "place_sensors": "design.sensors",
    "checkpoint": "io.checkpoint",
    "Cost": "stochastic.estimate",
    "Estimate": "stochastic.estimate",
    "trace": "stochastic.trace",
}
_SUBPACKAGES = ("io", "models", "plots", "riskaware")

__all__ = ["AdjointError", "ConvergenceError", "InputError", "MatfreeError", "TooLargeError"]
__all__ += list(_HOMES)

if TYPE_CHECKING:
    from matfree.bayes.case import Case as Case
    from matfree.bayes.information import Information as Information
    from matfree.bayes.information import information_gain as information_gain
    from matfree.bayes.pointwise import Variance as Variance
    from matfree.bayes.posterior import Posterior as Posterior
    from matfree.bayes.posterior import posterior as posterior
    from matfree.bayes.posterior import posterior_means as posterior_means
    from matfree.bayes.prediction import Prediction as Prediction
    from matfree.bayes.prediction import prediction_risk as prediction_risk
    from matfree.bayes.priors import EllipticPrior as EllipticPrior
    from matfree.bayes.priors import GaussianPrior as GaussianPrior
    from matfree.bayes.priors import MaternPrior as MaternPrior
    from matfree.bayes.problem import InverseProblem as InverseProblem
    from matfree.bayes.risk import Risk as Risk
    from matfree.bayes.risk import bayes_risk as bayes_risk
    from matfree.bayes.risk import estimator_variance as estimator_variance
    from matfree.bayes.risk import mse as mse
    from matfree.bayes.samples import prior_samples as prior_samples
    from matfree.bayes.spectrum import Spectrum as Spectrum
    from matfree.bayes.spectrum import spectrum as spectrum
    from matfree.design.choices import Choice as Choice
    from matfree.design.path import Path as Path
    from matfree.design.path import regularization_path as regularization_path
    from matfree.design.sensors import Design as Design
    from matfree.design.sensors import place_sensors as place_sensors
    from matfree.io.checkpoint import checkpoint as checkpoint
    from matfree.stochastic.estimate import Cost as Cost
    from matfree.stochastic.estimate import Estimate as Estimate
    from matfree.stochastic.trace import trace as trace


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
