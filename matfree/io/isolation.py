"""Run a reader in a process of its own, because HDF5 and SciPy's MATLAB reader can crash or spin on a damaged file.

Forking an MPI rank is unsafe on some networks, so a small server is started once, and it forks for each call.
The pickles here pass between our own processes; nothing that a file holds is ever unpickled.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from matfree.errors import InputError

T = TypeVar("T")

# Processor time, so that a slow disk or a busy machine never counts against a file.
_SECONDS = 5.0
_SLOWEST_BYTES_A_SECOND = 2e6
_START = "import sys; sys.path[:] = sys.argv[1:]; from matfree.io.isolation import serve; serve()"

_servers: dict[int, subprocess.Popen[bytes]] = {}  # by process, so that a forked copy of this one starts its own
_lock = threading.Lock()
_serving = False


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Call a module-level function in another process. Paths must be absolute."""
    with _lock:
        if os.getpid() not in _servers:
            _servers[os.getpid()] = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )
        server: Any = _servers[os.getpid()]
        try:
            pickle.dump((function, arguments), server.stdin)
            server.stdin.flush()
            result, error = pickle.load(server.stdout)
        except BaseException as failure:
            ended = isinstance(failure, EOFError | OSError | pickle.UnpicklingError)
            status = server.wait() if isinstance(failure, EOFError) else 0
            _stop()
            if status:  # the server itself outlives any damage in a file
                raise InputError(f"the process that reads such files failed, with status {status}.") from None
            if ended:
                raise InputError("the file is damaged: the library that reads it crashed or never ended.") from None
            raise
    if error is not None:
        raise error
    return result


def allow_time_for(size: float) -> None:
    """Restart the isolated call's clock, with enough time to read `size` bytes."""
    if _serving:
        signal.setitimer(signal.ITIMER_PROF, _SECONDS + size / _SLOWEST_BYTES_A_SECOND)  # its signal ends the process


def serve() -> None:
    """Answer calls until the caller goes away or one of them crashes."""
    global _serving
    _serving = True
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not mix with the replies
    status = 0
    while status == 0:
        function, arguments = pickle.load(sys.stdin.buffer)
        if os.fork() == 0:
            allow_time_for(0)
            reply: tuple[Any, Exception | None]
            try:
                reply = function(*arguments), None
            except Exception as error:
                reply = None, error
            pickle.dump(reply, replies, protocol=5)
            replies.flush()
            os._exit(0)
        status = os.wait()[1]


@atexit.register
def _stop() -> None:
    server = _servers.pop(os.getpid(), None)
    if server is not None:
        with suppress(OSError), server:
            if server.returncode is None:
                os.killpg(server.pid, signal.SIGKILL)
