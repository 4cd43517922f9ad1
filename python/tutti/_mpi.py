"""Loads libtutti_mpi, the part of MPI that JAX and MLX use. compat/mpi has its source."""

import contextlib
import ctypes
import functools
import io
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tutti import _core

_PATH = str(Path(_core.__file__).parent / "lib" / "libtutti_mpi.so")
library = ctypes.CDLL(_PATH)
_has_joined = False
_process_with_peers: int | None = None
_uncaught: BaseException | None = None
# For each framework in use, a function that waits for the calls that it has queued.
queues: list[Callable[[], None]] = []


def join(group: Any) -> None:
    """A collective that makes a Group's ranks those of MPI_COMM_WORLD, once for the process."""
    global _has_joined, _process_with_peers
    if _has_joined:
        return
    group._comm.call_native(ctypes.cast(library.tutti_mpi_join, ctypes.c_void_p).value or 0)
    _has_joined = True
    if group.size == 1:
        return
    _process_with_peers = os.getpid()
    sys.excepthook = functools.partial(_note_uncaught, sys.excepthook)
    # A failure ends the process at once, which would lose what Python has buffered.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


def _note_uncaught(hook: Callable[..., Any], kind: type, error: BaseException, trace: Any) -> None:
    global _uncaught
    if not hasattr(sys, "ps1"):  # An interactive interpreter goes on.
        _uncaught = error
    hook(kind, error, trace)


def finish(then: Callable[[], None] = lambda: None) -> None:
    """An exit handler, which makes the calls that other ranks may need, or else ends the job.

    Register it on import, so that it runs after the program's own handlers.
    """
    if os.getpid() != _process_with_peers:
        return
    try:
        if _uncaught is not None:
            raise _uncaught
        for wait in queues:
            wait()
        then()
    except BaseException as error:
        sys.stdout.flush()
        library.tutti_mpi_end(f"{type(error).__name__}: {error}"[:1000].encode(errors="replace"))


@contextlib.contextmanager
def offered_in(variable: str) -> Iterator[None]:
    """Names the library in a variable for a while, so that child processes do not inherit it."""
    before = os.environ.get(variable)
    os.environ[variable] = _PATH
    try:
        yield
    finally:
        del os.environ[variable]
        if before is not None:
            os.environ[variable] = before
