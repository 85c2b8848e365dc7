"""Rows split over ranks, solved by CHOLMOD on each rank's part."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from matfree.operators.substructure import substructured
from matfree.parallel.collectives import team_of
from matfree.parallel.space import Space
from mpi_tests.launch import on_ranks

pytestmark = pytest.mark.petsc


def matrices():
    line = sp.diags_array([-1.0, 2.1, -1.0], offsets=[-1, 0, 1], shape=(13, 13))
    scattered = sp.random_array((41, 41), density=0.05, random_state=np.random.default_rng(0))
    cases = [sp.kronsum(line, line), scattered @ scattered.T + sp.eye_array(41), sp.block_diag([line] * 3)]
    return [*map(sp.csr_array, cases), sp.csr_array([[2.0, 1.0], [1.0, 2.0]])]  # the last leaves a rank empty


def solve_all(comm):
    solutions, failures = [], []
    for matrix in matrices():
        space = Space.split(team_of(comm), matrix.shape[0])
        rhs = space.random("normal", range(3), seed=0, stream="test")
        solution = substructured(space, space.local_part(matrix))(rhs)
        solutions.append((space.gather(solution), space.gather(rhs)))
        lowered = matrix - 1.01 * np.linalg.eigvalsh(matrix.toarray())[0] * sp.eye_array(matrix.shape[0])
        failures.append(substructured(space, space.local_part(sp.csr_array(lowered))) is None)
    return solutions, failures


def test_solves_match_and_barely_indefinite_matrices_fail():
    for solutions, failures in on_ranks(3, solve_all):
        assert all(failures)
        for matrix, (solution, rhs) in zip(matrices(), solutions, strict=True):
            assert_allclose(matrix @ solution, rhs, atol=1e-12)
