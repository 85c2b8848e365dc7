"""Lanczos against dense eigendecompositions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from matfree.errors import InputError
from matfree.linalg.lanczos import Lanczos
from matfree.operators.adapt import as_operator


def run(matrix, start, steps, metric=None):
    lanczos = Lanczos(as_operator(matrix, "A"), start[:, None], None if metric is None else as_operator(metric, "M"))
    lanczos.extend(steps)
    return lanczos


@given(st.integers(0, 1000), st.integers(1, 30))
def test_the_basis_is_orthonormal_in_the_metric_and_tridiagonalizes(seed, size):
    rng = np.random.default_rng(seed)
    left, right = rng.normal(size=(2, size, size))
    covariance, mass = left @ left.T, right @ right.T + np.eye(size)

    lanczos = run(covariance @ mass, rng.normal(size=size), size + 5, mass)

    basis, beside = lanczos.basis.block(), lanczos.off_diagonal[:-1]
    tridiagonal = np.diag(lanczos.diagonal) + np.diag(beside, 1) + np.diag(beside, -1)
    assert lanczos.exhausted
    assert_allclose(basis.T @ mass @ basis, np.eye(size), atol=1e-12)
    assert_allclose(basis.T @ mass @ covariance @ mass @ basis, tridiagonal, atol=1e-12 * tridiagonal.max())


def test_it_stops_when_the_krylov_space_is_invariant():
    lanczos = run(np.diag([1.0, 2, 5] * 10), np.ones(30), 30)

    values, vectors = lanczos.ritz()
    assert (lanczos.steps, lanczos.exhausted) == (3, True)
    assert_allclose(values, [1, 2, 5])
    assert_allclose(lanczos.norm**2 * vectors[0] ** 2, 10)


def test_a_zero_start_and_a_zero_operator_do_no_harm():
    assert run(np.eye(3), np.zeros(3), 3).ritz()[0].size == 0
    assert run(np.zeros((3, 3)), np.ones(3), 3).ritz()[0].tolist() == [0]


@pytest.mark.parametrize("steps", [1, 4, 16])
def test_gauss_and_radau_enclose_a_resolvent_and_match_moments(steps):
    spectrum = np.geomspace(1e-3, 1, 200)
    lanczos = run(np.diag(spectrum), np.ones(200), steps)

    (values, vectors), (nodes, weights) = lanczos.ritz(), lanczos.radau(1e-4)

    assert vectors[0] ** 2 @ (1 / values) < np.mean(1 / spectrum) < weights @ (1 / nodes)
    for power in (0, 2 * steps):
        assert_allclose(weights @ nodes**power, np.mean(spectrum**power), rtol=1e-10)


def test_an_indefinite_metric_is_refused():
    with pytest.raises(InputError, match="not positive definite"):
        run(np.eye(2), np.array([1.0, 2]), 2, np.diag([1.0, -1]))
