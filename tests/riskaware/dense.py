"""The definitions, by dense algebra on a list of points."""

import math

import numpy as np

MU = np.array([0, 0.01, 0.3, 10, math.inf])


def scores(points, weights, estimate, mass):
    errors = np.einsum("ji,ik,jk->j", points - estimate, mass, points - estimate)
    mse = weights @ errors
    return mse, weights @ (errors - mse) ** 2


def moments(points, weights, mass):
    """The mean, covariance, t, v and s."""
    mean = weights @ points
    centred = points - mean
    squares = np.einsum("ji,ik,jk->j", centred, mass, centred)
    excess = squares - weights @ squares
    return mean, centred.T * weights @ centred, weights * excess @ centred, weights @ excess**2, weights @ squares


def optimum(mean, covariance, t, mass, mu):
    if mu < math.inf:
        return mean + np.linalg.solve(np.eye(len(mean)) + 2 * mu * covariance @ mass, mu * t)
    root = np.linalg.cholesky(mass)
    return mean + np.linalg.solve(root.T, np.linalg.pinv(root.T @ covariance @ root, 1e-12) @ root.T @ t) / 2


def random_case(seed, count, size, rank=None):
    """Skewed points, their weights, and a mass matrix."""
    rng = np.random.default_rng(seed)
    points = rng.exponential(size=(count, rank or size)) @ rng.normal(size=(rank or size, size)) + rng.normal(size=size)
    root = rng.normal(size=(size, size))
    return points, rng.dirichlet(np.full(count, 5)), root @ root.T / size + np.eye(size)


def field_covariance(size):
    x = (np.arange(size) + 0.5) / size
    return 0.25 * np.exp(-np.abs(x[:, None] - x) / 0.2)
