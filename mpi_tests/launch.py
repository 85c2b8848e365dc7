"""Run code under mpiexec, in a subprocess with a timeout, so that a hang fails one test and no more."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

# (groups, ranks in a group). Splitting rows takes PETSc.
LAYOUTS = [
    pytest.param(groups, ranks, id=f"{groups}x{ranks}", marks=[pytest.mark.petsc] if ranks > 1 else [])
    for groups, ranks in [(1, 1), (4, 1), (1, 4), (2, 2), (3, 1)]
]


def start(ranks, *arguments, env=None, cwd=ROOT):
    """Start ``mpiexec -n RANKS python ARGUMENTS`` in a process group of its own."""
    launcher = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    # More ranks than cores must yield while they wait.
    variables = {**os.environ, "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "PYTHONPATH": str(ROOT), **(env or {})}
    command = [launcher, "-n", str(ranks), sys.executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=variables, cwd=cwd, text=True, start_new_session=True, **pipes)


def mpiexec(ranks, *arguments, timeout=180, **options):
    """Run to the end, and return the exit status and both outputs."""
    with start(ranks, *arguments, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            pytest.fail(f"still running after {timeout} s:\n{process.communicate()[1]}")
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def on_ranks(ranks, function, *arguments, **options):
    """Call a test module's ``function(MPI.COMM_WORLD, *arguments)`` on every rank, and list what each returned."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function.__module__, function.__name__, arguments)))
        run = mpiexec(ranks, "-m", "mpi_tests.launch", folder, **options)
        assert run.returncode == 0, run.stderr
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]


if __name__ == "__main__":
    from mpi4py import MPI

    import matfree  # noqa: F401 (from here on, an error on one rank ends them all)

    module, name, given = pickle.loads(Path(sys.argv[1], "call").read_bytes())
    returned = getattr(import_module(module), name)(MPI.COMM_WORLD, *given)
    Path(sys.argv[1], str(MPI.COMM_WORLD.rank)).write_bytes(pickle.dumps(returned))
