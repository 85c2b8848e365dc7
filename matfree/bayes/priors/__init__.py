"""Gaussian priors."""

from matfree.bayes.priors.elliptic import EllipticPrior
from matfree.bayes.priors.gaussian import GaussianPrior

__all__ = ["EllipticPrior", "GaussianPrior"]
