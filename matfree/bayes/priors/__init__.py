"""Gaussian priors."""

from matfree.bayes.priors.elliptic import EllipticPrior
from matfree.bayes.priors.gaussian import GaussianPrior
from matfree.bayes.priors.matern import MaternPrior

__all__ = ["EllipticPrior", "GaussianPrior", "MaternPrior"]
