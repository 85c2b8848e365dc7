"""pygeoinf's posterior covariance and trace estimator.

Every probe through the black box would cost two sweeps, so it gets the dense F, at one adjoint sweep a row.
"""

from importlib.metadata import version
from typing import Any

import numpy as np
import pygeoinf
from pygeoinf.low_rank import random_trace

from benchmarks.peers.advection import NOISE, Advection, BlackBox
from benchmarks.peers.harness import timed

_TIMED_ROWS, _TIMED_PROBES = 16, 100


def risk(cells: int, probes: int) -> dict[str, Any]:
    """Time the factorization in full, and scale some rows and some probes to all of them."""
    case = Advection(cells)
    fields, data = pygeoinf.EuclideanSpace(case.size), pygeoinf.EuclideanSpace(case.data_size)
    setup, box = timed(BlackBox, case)
    some_rows, _ = timed(box.rmatmat, np.eye(case.data_size)[:, -_TIMED_ROWS:])
    forward = pygeoinf.LinearOperator.from_matrix(fields, data, case.stored("rows"))
    noise = pygeoinf.GaussianMeasure.from_standard_deviation(data, NOISE)
    prior = pygeoinf.GaussianMeasure(covariance=pygeoinf.LinearOperator.self_adjoint(fields, case.covariance))
    inversion = pygeoinf.LinearBayesianInversion(
        pygeoinf.LinearForwardProblem(forward, data_error_measure=noise), prior
    )
    solver = pygeoinf.CholeskySolver(check_finite=False)
    factoring, posterior = timed(inversion.model_posterior_measure, data.zero, solver)
    weighted = pygeoinf.LinearOperator.self_adjoint(fields, case.M.dot) @ posterior.covariance
    sampling, value = timed(random_trace, weighted, _TIMED_PROBES, method="fixed")
    seconds = setup + some_rows * case.data_size / _TIMED_ROWS + factoring + sampling * probes / _TIMED_PROBES
    found = {"seconds": seconds, "solves": case.data_size, "version": version("pygeoinf")}
    return found | {"rough value": value, "timed probes": _TIMED_PROBES}
