"""End the whole MPI job when one rank fails.

A rank that exits normally runs petsc4py's exit handler, whose collective call pairs with whatever its peers wait in
and can hand them a wrong number. So a failing rank must never reach its exit handlers.
"""

import contextlib
import os
import sys
import time
import traceback
from types import TracebackType
from typing import NoReturn

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
# The launcher may kill the job before it has forwarded our last words.
_FORWARDING_SECONDS = 0.1


def launched_size() -> int:
    """The number of ranks that the launcher says it started; 1 if it does not say."""
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if os.environ.get(name, "").isdigit()), 1)


def launched() -> bool:
    """Whether this process may be one of several that an MPI launcher started."""
    return launched_size() > 1 or "PMIX_RANK" in os.environ


def abort(message: str, status: int = 1) -> NoReturn:
    """Write `message` to standard error in one piece and end every rank."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os.write(2, message.encode(errors="replace"))
    time.sleep(_FORWARDING_SECONDS)
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.COMM_WORLD.Abort(status)
    os._exit(status)  # Abort can return under MPICH 5


def _abort_hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    abort("".join(traceback.format_exception(kind, error, trace)))


def abort_on_uncaught_errors() -> None:
    """Make any uncaught exception in this process end the whole job."""
    sys.excepthook = _abort_hook
