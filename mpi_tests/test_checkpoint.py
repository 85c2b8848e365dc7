"""A killed run resumes on another number of ranks."""

import os
import signal
import time

import numpy as np
import pytest
from scipy.sparse.linalg import aslinearoperator

import matfree as mf
from mpi_tests.launch import on_ranks, start
from tests.dense import with_singular_values

VALUES, RTOL = 300 * 0.93 ** np.arange(250), 1e-4
RISK = np.sum(1 / (1 + VALUES**2)) + 50


def make_problem(comm):
    forward = aslinearoperator(with_singular_values(VALUES, 250, 300))
    return mf.InverseProblem(forward, mf.GaussianPrior(std=1.0), noise_std=1.0, comm=comm)


def run_until_signalled(path, step, delay, number):
    """Save after every step, so that much of the time goes on writing. Rank 1 gets the signal a while after `step`."""
    import threading

    from mpi4py import MPI

    problem, steps = make_problem(MPI.COMM_WORLD), []

    def arm(progress):
        steps.append(progress)
        if len(steps) == step and MPI.COMM_WORLD.rank == (0 if number == signal.SIGKILL else 1):
            threading.Timer(delay, os.kill, (os.getpid(), number)).start()

    with mf.checkpoint(problem, path, every=0), problem.observed(arm):
        mf.bayes_risk(problem, rtol=RTOL, method="deflated")
        time.sleep(delay + 0.2)


def killed(path, step, delay, number):
    call = (
        f"import mpi_tests.test_checkpoint as t; t.run_until_signalled({str(path)!r}, {step}, {delay}, {int(number)})"
    )
    with start(2, "-c", call) as process:
        stderr = process.communicate(timeout=120)[1]
    assert process.returncode != 0
    return stderr


def resume(comm, paths):
    results = []
    for path in paths:
        problem = make_problem(comm)
        with mf.checkpoint(problem, path):
            results.append((problem.workspace.basis.rank, mf.bayes_risk(problem, rtol=RTOL, method="deflated")))
    return results


def test_a_run_killed_at_any_moment_resumes_on_other_ranks(tmp_path):
    rng, paths = np.random.default_rng(0), [tmp_path / f"{moment}.ckpt" for moment in range(20)]
    for path in paths:
        killed(path, rng.integers(2, 20), rng.uniform(0, 0.02), signal.SIGKILL)
    afresh = mf.bayes_risk(make_problem(None), rtol=RTOL, method="deflated").cost.solves

    results = on_ranks(3, resume, paths[:10])[0] + resume(None, paths[10:])

    for rank, risk in results:
        assert risk.converged
        assert risk.value == pytest.approx(RISK, rel=RTOL)
        assert risk.cost.solves <= afresh - 2 * rank + 32
    assert len({rank for rank, _ in results}) > 3
    assert not list(tmp_path.glob(".*partial*"))


def test_sigterm_on_one_rank_saves_and_stops_them_all(tmp_path):
    assert "Stopped by SIGTERM" in killed(tmp_path / "run.ckpt", 6, 0, signal.SIGTERM)
    assert resume(None, [tmp_path / "run.ckpt"])[0][0] >= 16
