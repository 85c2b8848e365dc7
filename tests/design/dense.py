"""Small problems, and their answers by dense algebra."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.linalg import aslinearoperator

import matfree as mf


@dataclass
class Dense:
    F: np.ndarray
    C: np.ndarray
    M: np.ndarray
    noise: np.ndarray
    mean: np.ndarray

    def problem(self, **options):
        """F hides its entries, so that nothing is answered by exact algebra merely for being small."""
        prior = mf.GaussianPrior(covariance=self.C, mean=self.mean)
        options = {"forward": aslinearoperator(self.F), "prior": prior, "mass": self.M} | options
        return mf.InverseProblem(noise_covariance=self.noise, **options)

    def covariance(self, rows=slice(None), beta=1.0):
        F = self.F[rows]
        return np.linalg.inv(F.T @ np.linalg.solve(self.noise[rows][:, rows], F) + beta * np.linalg.inv(self.C))

    def risk(self, rows=slice(None), beta=1.0):
        return np.vdot(self.M, self.covariance(rows, beta))

    def information(self, rows):
        return (np.linalg.slogdet(self.C)[1] - np.linalg.slogdet(self.covariance(rows))[1]) / 2

    def gain(self, beta):
        """The map from data to the estimate."""
        return self.covariance(beta=beta) @ np.linalg.solve(self.noise, self.F).T

    def variance(self, beta):
        gain = self.gain(beta)
        return np.vdot(self.M @ gain, gain @ self.noise)

    def draw(self, seed=0):
        """A truth from the prior, and its data."""
        random = np.random.default_rng(seed)
        truth = self.mean + np.linalg.cholesky(self.C) @ random.normal(size=len(self.C))
        return truth, self.F @ truth + np.linalg.cholesky(self.noise) @ random.normal(size=len(self.F))


def blurred(data, unknowns, *, seed=0, width=0.08, noise=0.02, correlation=0.0):
    """Local averages of a field on a line, with unequal noise and a norm that is not the Euclidean one."""
    random = np.random.default_rng(seed)
    nodes, places = np.linspace(0, 1, unknowns), random.random(data)
    F = np.exp(-0.5 * ((places[:, None] - nodes) / width) ** 2) / (2.5 * width * unknowns)
    std, index = noise * random.uniform(0.5, 2, data), np.arange(data)
    M = (np.diag(random.uniform(3, 5, unknowns)) + np.eye(unknowns, k=1) + np.eye(unknowns, k=-1)) / (6 * unknowns)
    C = np.exp(-abs(nodes[:, None] - nodes) / 0.3)
    return Dense(F, C, M, np.outer(std, std) * correlation ** abs(index[:, None] - index), np.cos(3 * nodes))


def power_law(data, unknowns, *, decay=2.0, strength=1e4, seed=0):
    """A white prior, and signal-to-noise ratios ``strength / i**decay`` in random directions."""
    random, rank = np.random.default_rng(seed), min(data, unknowns)
    left, right = (np.linalg.qr(random.normal(size=(size, rank)))[0] for size in (data, unknowns))
    F = left * np.sqrt(strength / np.arange(1, rank + 1) ** decay) @ right.T
    return Dense(F, np.eye(unknowns), np.eye(unknowns), np.eye(data), np.zeros(unknowns))
