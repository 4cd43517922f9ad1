"""How a rank leaves a group: in good order, or after an error of its program's.

A group that is never closed leaves in python/core/closing.cpp, which also sets the exit status.
"""

import atexit
import sys
import warnings

from tutti import _core
from tutti._errors import InvalidArgument

atexit.register(_core.leave_all)


def is_patient() -> bool:
    """Whether closing may block for long. A program may be dying, in a `finally` clause."""
    error = sys.exception()
    return error is None or (isinstance(error, SystemExit) and not error.code)


def close(comm: _core.Communicator, *, of_any_rank: bool) -> None:
    """`of_any_rank` also raises another rank's abort or timeout that harmed no call of this one."""
    if not comm.close(is_patient(), of_any_rank):
        warnings.warn(
            f"tutti: a group was closed while {type(sys.exception()).__name__} was being handled, "
            "so its posted work, which has not ended yet, goes on in the background",
            RuntimeWarning,
            stacklevel=3,
        )


def survives(comm: _core.Communicator) -> bool:
    try:
        return bool(comm.ticket())
    except InvalidArgument:
        return False


def abort(comm: _core.Communicator, reason: object) -> None:
    if not comm.closed:
        comm.abort(str(reason).encode(errors="replace").decode().replace("\0", " "))


def give_up(comm: _core.Communicator, error: BaseException) -> None:
    """Releases the other ranks. A group that survives loses this rank alone."""
    if survives(comm):
        comm.abandon(_core.GRACE_SECONDS)
    else:
        abort(comm, f"{type(error).__name__}: {error}")
