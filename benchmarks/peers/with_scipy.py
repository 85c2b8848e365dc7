"""SciPy's Krylov solvers and SLEPc, on the problem whitened by the prior's square root, where they converge fastest.

Their settings are tuned with the answer known, on the dense rows of F.
"""

from collections.abc import Callable
from itertools import product

import numpy as np
import scipy.linalg
from scipy.sparse.linalg import LinearOperator, aslinearoperator, cg, eigsh, lsqr

from benchmarks.peers.advection import NOISE, Advection, BlackBox
from benchmarks.peers.exact import MODES, eigenvalue_error
from benchmarks.peers.harness import timed

_TIMED_ITERATIONS = 15


def _whitened(case: Advection) -> tuple[LinearOperator, BlackBox]:
    box = BlackBox(case)
    return box @ case.prior_root() * (1 / NOISE), box


def _hessian(J: LinearOperator, shift: float = 1.0) -> LinearOperator:
    return LinearOperator((J.shape[1],) * 2, lambda x: shift * x + J.rmatvec(J.matvec(x)), dtype=float)


def _reduced(case: Advection) -> tuple[np.ndarray, np.ndarray]:
    """An orthonormal basis of the whitened rows, and the whitened map on it."""
    basis, triangle = scipy.linalg.qr(case.prior_root().H @ case.stored("rows").T / NOISE, mode="economic")
    return basis, triangle.T


def _solve(solver: str, J: LinearOperator, data: np.ndarray, iterations: int) -> np.ndarray:
    if solver == "cg":
        return cg(_hessian(J), J.rmatvec(data / NOISE), rtol=0, maxiter=iterations)[0]
    return lsqr(J, data / NOISE, damp=1, atol=0, btol=0, conlim=0, iter_lim=iterations)[0]


def _fewest(enough: Callable[[int], bool]) -> int:
    """The fewest iterations that are enough, to 3%."""
    low, high = 0, 100
    while not enough(high):
        if high > 100_000:
            raise RuntimeError("The solver does not reach this accuracy.")
        low, high = high, 2 * high
    while high - low > max(1, 0.03 * high):
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high


def iterations_for_mean(cells: int, solver: str, error: float) -> int:
    case = Advection(cells)
    (basis, J), root, data, mean = _reduced(case), case.prior_root(), case.stored("data")[0], case.stored("means")[0]

    def enough(iterations: int) -> bool:
        found = root @ (basis @ _solve(solver, aslinearoperator(J), data, iterations))
        return np.linalg.norm(found - mean) <= error * np.linalg.norm(mean)

    return _fewest(enough)


def iterations_for_probe(cells: int, error: float) -> int:
    """CG iterations that bring a sample of tr(M Γ_post) within `error` of its limit."""
    case = Advection(cells)
    (basis, J), root = _reduced(case), case.prior_root()
    signs = np.random.default_rng(0).choice([-1.0, 1.0], case.size)
    right, left = root.H @ signs, root.H @ (case.M @ signs)
    # What the data do not see of the probe is one more eigenvector of the Hessian.
    unseen = right - basis @ (basis.T @ right)
    basis, J = np.column_stack([basis, unseen / np.linalg.norm(unseen)]), np.pad(J, ((0, 0), (0, 1)))
    right, left, hessian = basis.T @ right, basis.T @ left, J.T @ J + np.eye(J.shape[1])
    limit = left @ np.linalg.solve(hessian, right)
    return _fewest(lambda count: abs(left @ cg(hessian, right, rtol=0, maxiter=count)[0] / limit - 1) <= error)


def solves(cells: int, solver: str, iterations: int) -> dict[str, float]:
    """Time a few iterations on the black box, and scale them to so many."""
    case = Advection(cells)
    setup, (J, box) = timed(_whitened, case)
    seconds, _ = timed(_solve, solver, J, case.stored("data")[0], _TIMED_ITERATIONS)
    return {"seconds": setup + seconds / box.sweeps * 2 * iterations, "solves": 2 * iterations}


def _eigsh(H: LinearOperator, vectors: int, tolerance: float) -> np.ndarray:
    return eigsh(H, MODES, ncv=vectors, tol=tolerance, v0=np.random.default_rng(0).standard_normal(H.shape[0]))[0]


def _slepc(H: LinearOperator, vectors: int, tolerance: float) -> np.ndarray:
    from petsc4py import PETSc
    from slepc4py import SLEPc

    class Shell:
        def mult(self, _, x, y):
            y.array[:] = H @ x.array_r

    shell = PETSc.Mat().createPython(H.shape, Shell())
    solver = SLEPc.EPS().create()
    solver.setOperators(shell.setUp() or shell)
    solver.setProblemType(SLEPc.EPS.ProblemType.HEP)
    solver.setDimensions(MODES, vectors)
    solver.setTolerances(tolerance)
    solver.solve()
    return np.array([solver.getEigenpair(index, shell.createVecRight()).real for index in range(MODES)])


_EIGENSOLVERS = {"eigsh": _eigsh, "slepc": _slepc}


def eigensolver_settings(cells: int, solver: str, error: float) -> dict[str, float]:
    """The subspace size and tolerance that reach `error` in the fewest products."""
    case = Advection(cells)
    J = _reduced(case)[1]
    matrix, products, good = J.T @ J, [], []
    counted = LinearOperator(matrix.shape, lambda x: (products.append(1), matrix @ x)[1], dtype=float)
    for vectors, tolerance in product([110, 120, 130, 140, 150, 165, 180, 200], [1e-2, 1e-3, 1e-4, 1e-8]):
        products.clear()
        if eigenvalue_error(case, _EIGENSOLVERS[solver](counted, vectors, tolerance)) <= error:
            good.append((len(products), tolerance, vectors))
    _, tolerance, vectors = min(good)
    return {"vectors": vectors, "tolerance": tolerance}


def eigenpairs(cells: int, solver: str, vectors: int, tolerance: float) -> dict[str, float]:
    case = Advection(cells)
    _EIGENSOLVERS[solver](aslinearoperator(np.diag(0.9 ** np.arange(300))), vectors, tolerance)  # loads the library
    setup, (J, box) = timed(_whitened, case)
    seconds, values = timed(_EIGENSOLVERS[solver], _hessian(J, shift=0), vectors, tolerance)
    return {"seconds": setup + seconds, "solves": box.sweeps, "error": eigenvalue_error(case, values)}
