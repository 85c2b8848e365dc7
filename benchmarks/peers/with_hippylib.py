"""hIPPYlib's low-rank posterior, on our matrices: one pass, no oversampling, LU solves and the exact prior trace."""

from typing import Any

import dolfin
import hippylib
import numpy as np
from hippylib.algorithms.linSolvers import PETScLUSolver
from hippylib.modeling.prior import _BilaplacianR, _BilaplacianRsolver, _Prior, _RinvM
from petsc4py import PETSc

from benchmarks.peers.advection import NOISE, SENSORS, STEPS, Advection
from benchmarks.peers.harness import timed

VERSION = hippylib.version.__version__
_TIMED_SWEEPS, _TIMED_COLUMNS = 3, 30


def _matrix(matrix: Any) -> Any:
    matrix = matrix.tocsr().sorted_indices()
    arrays = (matrix.indptr.astype(PETSc.IntType), matrix.indices.astype(PETSc.IntType), matrix.data)
    return dolfin.Matrix(dolfin.PETScMatrix(PETSc.Mat().createAIJ(matrix.shape, csr=arrays)))


def _vector(matrix: Any, side: int = 0) -> Any:
    vector = dolfin.Vector(matrix.mpi_comm())
    matrix.init_vector(vector, side)
    return vector


def _solver(matrix: Any, method: str, symmetric: bool = False) -> Any:
    solver = PETScLUSolver(matrix.mpi_comm(), method)
    solver.set_operator(matrix)
    solver.parameters["symmetric"] = symmetric
    if symmetric and method == "petsc":  # its Cholesky keeps the natural ordering unless told
        solver.ksp().getPC().setType("cholesky")
        solver.ksp().getPC().setFactorOrdering("nd")
    solver.solve(_vector(matrix), _vector(matrix))  # factors
    return solver


class Prior(_Prior):
    """The parts of `BiLaplacianPrior` with ``solver_type="lu"``, from assembled matrices."""

    def __init__(self, case: Advection, method: str) -> None:
        self.M, self.A = _matrix(case.M), _matrix(case.A)
        self.R = _BilaplacianR(self.A, _solver(self.M, method, symmetric=True))
        self.Rsolver = _BilaplacianRsolver(_solver(self.A, method, symmetric=True), self.M)

    def init_vector(self, x: Any, dim: int) -> None:
        self.A.init_vector(x, dim)


class Misfit:
    """The misfit Hessian: a forward and an adjoint sweep, which store no states."""

    def __init__(self, case: Advection, method: str) -> None:
        self.M, self.B = _matrix(case.M), _matrix(case.B)
        self.forward, self.adjoint = _solver(_matrix(case.L), method), _solver(_matrix(case.L.T), method)
        self.readings = {step: _vector(self.B) for step in STEPS}
        self.state, self.work = _vector(self.M), _vector(self.M)
        self.init_vector = self.M.init_vector

    def mult(self, x: Any, y: Any) -> None:
        for step in range(1, STEPS[-1] + 1):
            self.M.mult(x if step == 1 else self.state, self.work)
            self.forward.solve(self.state, self.work)
            if step in STEPS:
                self.B.mult(self.state, self.readings[step])
        y.zero()
        for step in range(STEPS[-1], 0, -1):
            if step in STEPS:
                self.B.transpmult(self.readings[step], self.work)
                y.axpy(NOISE**-2, self.work)
            self.adjoint.solve(self.state, y)
            self.M.mult(self.state, y)


class DenseMisfit:
    """The same from the stored rows of F, for tuning."""

    def __init__(self, case: Advection) -> None:
        self.rows = case.stored("rows") / NOISE

    def mult(self, x: Any, y: Any) -> None:
        y.set_local(self.rows.T @ (self.rows @ x.get_local()))
        y.apply("")


def _posterior(misfit: Any, prior: Prior, rank: int) -> Any:
    probes, generator = hippylib.MultiVector(_vector(prior.M), rank), np.random.default_rng(0)
    for index in range(rank):
        probes[index].set_local(generator.standard_normal(prior.M.size(0)))
        probes[index].apply("")
    return hippylib.GaussianLRPosterior(prior, *hippylib.singlePassG(misfit, prior.R, prior.Rsolver, probes, rank))


def _sample(case: Advection, method: str) -> tuple[float, float, float]:
    """Seconds to set up, for one Hessian product, and for one column of the prior's trace."""
    setup, (prior, misfit) = timed(lambda: (Prior(case, method), Misfit(case, method)))
    x, y, column = _vector(prior.M), _vector(prior.M), _RinvM(prior.Rsolver, prior.M)
    x[:] = 1.0
    product = min(timed(misfit.mult, x, y)[0] for _ in range(_TIMED_SWEEPS))
    return setup, product, np.median([timed(column.mult, x, y)[0] for _ in range(_TIMED_COLUMNS)])


def tune(cells: int, update: float, allowed: float) -> dict[str, Any]:
    """The fastest LU solver, and the lowest rank whose update of the prior's trace is within `allowed` of the truth."""
    case = Advection(cells)
    methods = [method for method in ("petsc", "mumps", "umfpack", "superlu") if dolfin.has_lu_solver_method(method)]
    method = min(methods, key=lambda method: np.dot(_sample(case, method), [1, 2 * SENSORS, case.size]))
    prior, misfit, low, high = Prior(case, method), DenseMisfit(case), 0, 512
    while high - low > 4:
        middle = (low + high) // 2
        enough = abs(_posterior(misfit, prior, middle).trace_update() - update) <= allowed
        low, high = (low, middle) if enough else (middle, high)
    return {"method": method, "rank": high}


def risk(cells: int, method: str, rank: int) -> dict[str, Any]:
    case = Advection(cells)
    seconds, traces = timed(lambda: _posterior(Misfit(case, method), Prior(case, method), rank).trace(method="Exact"))
    return {"seconds": seconds, "value": traces[0], "solves": 2 * rank, "version": VERSION}


def extrapolated_risk(cells: int, method: str, rank: int) -> dict[str, Any]:
    """The sweeps and the prior's trace alone, without the orthogonalization."""
    case = Advection(cells)
    seconds = np.dot(_sample(case, method), [1, rank, case.size + rank])
    return {"seconds": seconds, "solves": 2 * rank, "version": VERSION}
