"""Loads libtutti_mpi, the part of MPI that JAX and MLX use. compat/mpi has its source."""

import atexit
import contextlib
import ctypes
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


def join(group: Any) -> None:
    """A collective that makes a Group's ranks those of MPI_COMM_WORLD, once for the process."""
    global _has_joined
    if _has_joined:
        return
    group._comm.call_native(ctypes.cast(library.tutti_mpi_join, ctypes.c_void_p).value or 0)
    _has_joined = True
    # A failure ends the process at once, which would lose what Python has buffered.
    if group.size > 1 and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


def finish_at_exit(finish: Callable[[], None]) -> None:
    """`finish` may wait for other ranks. After an uncaught exception the job ends instead."""
    process = os.getpid()

    def run() -> None:
        if os.getpid() != process:
            return
        error = getattr(sys, "last_value", None)
        if error is None or hasattr(sys, "ps1"):
            return finish()
        sys.stdout.flush()
        library.tutti_mpi_end(f"{type(error).__name__}: {error}"[:1000].encode(errors="replace"))

    atexit.register(run)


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
