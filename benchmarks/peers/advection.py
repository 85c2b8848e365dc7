"""The problem that every contender solves: the initial state of advection-diffusion, from 80 sensors at 16 times."""

import time
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, SuperLU, splu

from benchmarks.peers.harness import CACHE

STEPS, TIME_STEP, DIFFUSIVITY = range(10, 41, 2), 0.1, 1e-3
SENSORS, NOISE = 80, 1e-2  # then 0.1% of the risk takes about 100 eigenpairs
GAMMA, DELTA = 1.0, 8.0  # the prior's A is δ − γΔ, with a Robin boundary


def assemble(cells: int) -> int:
    """Store the matrices for quadratic triangles on the unit square, with `cells` a side. Return the unknowns."""
    import skfem
    from skfem.helpers import dot, grad
    from skfem.models import laplace, mass

    mesh = skfem.MeshTri.init_tensor(*[np.linspace(0, 1, cells + 1)] * 2)
    basis = skfem.Basis(mesh, skfem.ElementTriP2())

    @skfem.BilinearForm
    def transport(u, v, w):
        x, y = np.pi * w.x
        wind = 0.25 * np.array([np.sin(x) * np.cos(y), -np.cos(x) * np.sin(y)])
        return dot(wind, grad(u)) * v

    M, K = mass.assemble(basis), laplace.assemble(basis)
    robin = (GAMMA * DELTA) ** 0.5 / 1.42 * mass.assemble(basis.boundary())
    matrices = {
        "M": M,
        "L": M + TIME_STEP * (DIFFUSIVITY * K + transport.assemble(basis)),
        "A": GAMMA * K + DELTA * M + robin,
        "B": basis.probes(np.random.default_rng(0).uniform(0.05, 0.95, (2, SENSORS))),
    }
    for name, matrix in matrices.items():
        scipy.sparse.save_npz(CACHE / f"{name}-{cells}.npz", scipy.sparse.csr_array(matrix), compressed=False)
    return int(basis.N)


def factor(matrix: scipy.sparse.sparray, pivot: float = 0.01) -> SuperLU:
    """SuperLU at its best for a symmetric pattern."""
    return splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=pivot, options={"SymmetricMode": True})


@dataclass
class Advection:
    """L uₙ = M uₙ₋₁, data B uₙ, prior covariance A⁻¹ M A⁻¹, and errors in the norm of M."""

    cells: int

    def __post_init__(self) -> None:
        self.M, self.L, self.A, self.B = (scipy.sparse.load_npz(CACHE / f"{name}-{self.cells}.npz") for name in "MLAB")
        self.size, self.data_size = self.M.shape[0], SENSORS * len(STEPS)

    def stored(self, name: str) -> np.ndarray:
        """An array that `exact.answers` kept."""
        return np.load(CACHE / f"{name}-{self.cells}.npy")

    @cached_property
    def prior_factor(self) -> SuperLU:
        return factor(self.A)

    def covariance(self, block: np.ndarray) -> np.ndarray:
        return self.prior_factor.solve(self.M @ self.prior_factor.solve(block))

    def prior_root(self) -> LinearOperator:
        """S, with S Sᵀ the prior covariance."""
        mass, solve = factor(self.M, pivot=0), self.prior_factor.solve
        root = scipy.sparse.csr_array(mass.L).multiply(np.sqrt(mass.U.diagonal())).tocsr()[mass.perm_r]
        forward, backward = (lambda x: solve(root @ x)), (lambda x: root.T @ solve(x))
        return LinearOperator(self.M.shape, forward, backward, forward, float, backward)


class BlackBox(LinearOperator):
    """The forward map as a user would write it. It counts its sweeps and their seconds, the factorizations included."""

    def __init__(self, case: Advection) -> None:
        super().__init__(float, (case.data_size, case.size))
        start = time.perf_counter()
        self.case, self.sweeps = case, 0
        self._factors = factor(case.L), factor(case.L.T)
        self.seconds = time.perf_counter() - start

    def _matmat(self, state: np.ndarray) -> np.ndarray:
        start, readings = time.perf_counter(), []
        for step in range(1, STEPS[-1] + 1):
            state = self._solve(self.case.M @ state, transposed=False)
            if step in STEPS:
                readings.append(self.case.B @ state)
        return self._charged(np.vstack(readings), start)

    def _rmatmat(self, data: np.ndarray) -> np.ndarray:
        start, state = time.perf_counter(), np.zeros((self.case.size, data.shape[1]))
        for step in range(STEPS[-1], 0, -1):
            if step in STEPS:
                state += self.case.B.T @ data[STEPS.index(step) * SENSORS :][:SENSORS]
            state = self.case.M @ self._solve(state, transposed=True)
        return self._charged(state, start)

    def _solve(self, block: np.ndarray, transposed: bool) -> np.ndarray:
        """SuperLU's plain solve is the faster on a block, and its transposed solve on one column."""
        if block.shape[1] > 1:
            return self._factors[transposed].solve(block)
        return self._factors[not transposed].solve(block, trans="T")

    def _charged(self, result: np.ndarray, start: float) -> np.ndarray:
        self.sweeps += result.shape[1]
        self.seconds += time.perf_counter() - start
        return result
