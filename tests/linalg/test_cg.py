"""Block conjugate gradients against dense solves."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import LinearOperator

import matfree as mf
from matfree.linalg.cg import block_cg, inverse_by_cg
from matfree.operators.adapt import as_operator
from tests.operators.kinds import check_contract, laplacian


def with_spectrum(values, seed=0):
    basis = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(values),) * 2))[0]
    return basis * values @ basis.T


def normals(rows, columns):
    return np.random.default_rng(1).normal(size=(rows, columns))


@given(st.integers(1, 40), st.integers(0, 9), st.floats(0, 5), st.integers(0, 99))
def test_every_column_meets_the_tolerance(size, columns, digits, seed):
    matrix, rhs = with_spectrum(np.logspace(0, digits, size), seed), normals(size, columns)
    result = block_cg(as_operator(matrix, "A"), rhs, rtol=1e-9)
    assert result.converged.all()
    assert (np.linalg.norm(rhs - matrix @ result.block, axis=0) <= 1e-9 * np.linalg.norm(rhs, axis=0)).all()


def test_zero_repeated_and_tiny_columns_do_no_harm():
    matrix, (first, second) = laplacian(6).toarray(), normals(2, 36)
    scales = np.array([1.0, 0.0, 1.0, 1e-100])
    rhs = np.column_stack([first, first, first, second])
    result = block_cg(as_operator(matrix, "A"), rhs * scales, rtol=1e-11)
    assert result.converged.all()
    assert_allclose(result.block, np.linalg.solve(matrix, rhs) * scales, rtol=1e-8)


def test_a_block_clears_a_low_rank_update_in_few_steps():
    operator = as_operator(with_spectrum(np.r_[np.logspace(1, 3, 16), np.ones(84)]), "A")
    assert block_cg(operator, normals(100, 8), rtol=1e-8).iterations <= 16 / 8 + 2


def test_an_exact_preconditioner_takes_one_step():
    matrix = laplacian(6).toarray()
    exact = as_operator(np.linalg.inv(matrix), "P")
    assert block_cg(as_operator(matrix, "A"), normals(36, 3), rtol=1e-10, preconditioner=exact).iterations == 1


@pytest.mark.parametrize("columns", [1, 2, 6])
def test_single_precision_hilbert_is_reported_as_not_converged(columns):
    matrix = scipy.linalg.hilbert(6).astype(np.float32)
    operator = as_operator(LinearOperator((6, 6), lambda x: matrix @ x.astype(np.float32), dtype=np.float32), "A")
    rhs = np.column_stack([normals(6, columns), np.zeros(6)])

    result = block_cg(operator, rhs, rtol=1e-8)

    assert_array_equal(result.converged, [False] * columns + [True])
    true = np.linalg.norm(rhs - operator.apply(result.block), axis=0)[:-1] / np.linalg.norm(rhs[:, :-1], axis=0)
    assert_allclose(result.residuals[:-1], true)


def test_the_iteration_limit_is_kept():
    result = block_cg(as_operator(laplacian(9), "A"), normals(81, 2), rtol=1e-10, max_iterations=3)
    assert (result.iterations, result.converged.any()) == (3, False)


def test_an_indefinite_operator_is_refused():
    with pytest.raises(mf.InputError, match="not positive definite"):
        block_cg(as_operator(with_spectrum([-1.0, 1.0, 2.0]), "A"), normals(3, 1), rtol=1e-8)


def test_the_inverse_by_cg_is_an_operator():
    inverse = inverse_by_cg(as_operator(laplacian(6), "A"), "A")
    check_contract(inverse, np.linalg.inv(laplacian(6).toarray()), 1e-11)


def test_the_inverse_by_cg_admits_the_digits_that_it_lost():
    matrix, rhs = with_spectrum(np.logspace(0, 8, 12)), normals(12, 1)
    inverse = inverse_by_cg(as_operator(matrix, "A"), "A")
    residual = np.linalg.norm(rhs - matrix @ inverse.apply(rhs)) / np.linalg.norm(rhs)
    assert 1e-12 < residual <= 1.01 * inverse.accuracy


def test_the_inverse_by_cg_raises_on_a_singular_operator():
    with pytest.raises(mf.MatfreeError, match="singular"):
        inverse_by_cg(as_operator(laplacian(5, neumann=True), "A"), "A").apply(normals(25, 1))
