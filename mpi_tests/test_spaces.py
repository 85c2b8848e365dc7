"""Spaces, QR and dealing give the serial answer on any number of ranks, also where some own nothing."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

from matfree.linalg.cg import block_cg
from matfree.operators.adapt import as_operator
from matfree.operators.layout import Layout
from matfree.parallel import collectives
from matfree.parallel.space import Space
from mpi_tests.launch import on_ranks

SIZES = (2, 37, 9001)


def random_and_qr(comm):
    collectives.MESSAGE_ENTRIES = 1000  # as if messages passed 2 GB
    results = []
    for size in SIZES:
        space = Space.split(collectives.team_of(comm), size)
        blocks = [space.random(kind, range(2, 7), seed=3, stream="test") for kind in ("signs", "normal")]
        q, r = space.qr(blocks[1])
        results.append([*map(space.gather, (*blocks, q)), r])
    return results


@pytest.mark.parametrize("ranks", [3, 4])
def test_random_entries_and_qr_do_not_depend_on_the_split(ranks):
    for results in on_ranks(ranks, random_and_qr):
        for (signs, normals, q, r), serial in zip(results, random_and_qr(None), strict=True):
            assert_array_equal(signs, serial[0])
            assert_array_equal(normals, serial[1])
            assert_allclose(q, serial[2], atol=1e-12)
            assert_allclose(q @ r, normals, atol=1e-12)


def dealt_solve(comm, size, columns):
    operator = as_operator(scipy.linalg.hilbert(size) + np.eye(size), "A")
    layout = Layout(collectives.team_of(comm), operator.domain)
    rhs = layout.take_columns(np.cos(np.arange(size * columns)).reshape(size, columns), "B")
    return layout.give(block_cg(layout.square(operator, "A"), rhs, rtol=1e-12).block)


@pytest.mark.parametrize(("size", "columns"), [(37, 11), (3, 2)])
def test_a_dealt_solve_matches_dense_algebra(size, columns):
    rhs = np.cos(np.arange(size * columns)).reshape(size, columns)
    for solution in on_ranks(4, dealt_solve, size, columns):
        assert_allclose((scipy.linalg.hilbert(size) + np.eye(size)) @ solution, rhs, atol=1e-11)
