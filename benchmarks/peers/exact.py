"""Exact answers by dense algebra in data space, without matfree."""

import numpy as np
import scipy.linalg

from benchmarks.peers.advection import DELTA, NOISE, SENSORS, STEPS, Advection, assemble, factor
from benchmarks.peers.harness import CACHE

DATA_SETS, MODES = 20, 100
_PROBES = 400


def answers(cells: int, keep: bool) -> dict[str, float]:
    """The Bayes risk. With `keep`, also store the rows of F, data sets, their posterior means and the eigenvalues."""
    size, case = assemble(cells), Advection(cells)
    rows, state, solve = np.empty((case.data_size, size)), case.B.T.toarray(), factor(case.L).solve
    for step in range(1, STEPS[-1] + 1):
        state = case.M @ solve(state, trans="T")
        if step in STEPS:
            rows[STEPS.index(step) * SENSORS :][:SENSORS] = state.T
    spread = np.empty_like(rows)
    for start in range(0, len(rows), SENSORS):
        spread[start : start + SENSORS] = case.covariance(rows[start : start + SENSORS].T).T
    signal = rows @ spread.T
    gain = scipy.linalg.solve(signal + NOISE**2 * np.eye(len(rows)), spread, assume_a="pos")
    prior = _prior_trace(case)
    risk = prior - sum(one @ (case.M @ other) for one, other in zip(gain, spread, strict=True))
    found = {"size": size, "risk": risk, "prior trace": prior}
    if not keep:
        return found

    generator = np.random.default_rng(1)
    truths = case.prior_root() @ generator.standard_normal((size, DATA_SETS))
    data = (rows @ truths).T + NOISE * generator.standard_normal((DATA_SETS, len(rows)))
    eigenvalues = np.linalg.eigvalsh(signal)[::-1][:MODES] / NOISE**2
    for name, array in {"rows": rows, "data": data, "means": data @ gain, "eigenvalues": eigenvalues}.items():
        np.save(CACHE / f"{name}-{cells}.npy", array)
    signs = generator.choice([-1.0, 1.0], (size, _PROBES))
    samples = np.einsum("ij,ij->j", case.M @ signs, case.covariance(signs) - spread.T @ (gain @ signs))
    return found | {"probes for 1%": int((1.96 * samples.std() / (0.01 * risk)) ** 2)}


def _prior_trace(case: Advection) -> float:
    """tr((A⁻¹M)²) is minus the slope in t of tr((A + tM)⁻¹M), which a complex step in a log-determinant gives."""

    def first_power(shift: float) -> float:
        pivots = factor(case.A + (shift + 1e-20j) * case.M, pivot=0).U.diagonal()
        return float(np.sum(pivots.imag / pivots.real)) / 1e-20

    shift = 1e-3 * DELTA
    return (first_power(-shift) - first_power(shift)) / (2 * shift)


def eigenvalue_error(case: Advection, values: np.ndarray) -> float:
    """The largest relative error among the leading eigenvalues."""
    return float(np.abs(np.sort(values)[::-1][:MODES] / case.stored("eigenvalues") - 1).max())
