"""Closes a group: normally, or after an exception in the program.

python/core/closing.cpp closes the groups that remain at exit, and sets the exit status.
"""

import atexit
import sys
import warnings

from tutti import _callbacks, _core

# These run in reverse order, since closing a group ends its work and so makes callbacks due.
atexit.register(_callbacks.finish_at_exit)
atexit.register(_core.close_all_at_exit)


def may_block() -> bool:
    """Whether a close may block for long: not while an exception unwinds, as in `finally`."""
    error = sys.exception()
    return error is None or (isinstance(error, SystemExit) and not error.code)


def close(comm: _core.Communicator, *, raise_remote: bool) -> None:
    """`raise_remote` also raises another rank's abort or timeout that failed no local call."""
    if not comm.close(may_block(), raise_remote):
        warnings.warn(
            f"tutti: a group was closed while {type(sys.exception()).__name__} was being handled, "
            "so its posted work, which has not ended yet, goes on in the background",
            RuntimeWarning,
            stacklevel=3,
        )


def abort(comm: _core.Communicator, reason: object) -> None:
    if not comm.closed:
        comm.abort(str(reason).encode(errors="replace").decode().replace("\0", " "))


def abort_or_leave(comm: _core.Communicator, error: BaseException) -> None:
    """Unblocks the other ranks after an error: aborts the group, or with `survive` leaves it."""
    if not comm.closed and comm.survives():
        comm.force_close(_core.GRACE_SECONDS)
    else:
        abort(comm, f"{type(error).__name__}: {error}")
