"""One exception for each status of the C ABI, and one for objects."""


class Error(RuntimeError):
    """Any failure that tutti reports. Code tells failures apart by their type and `rank`."""

    rank: int | None = None
    """The rank that was lost, was late, aborted or met the error, or None if no rank is to blame.

    It is a rank of the group whose call failed.
    """


class InvalidArgument(Error, ValueError):
    """The call was refused and never made. The other ranks still wait: correct it, or abort."""


class Unsupported(Error):
    """The call was refused for its type, operator or device, and never made."""


class Mismatch(Error):
    """Ranks disagree about a call or a setting."""


class PeerLost(Error):
    """A rank died, left or went silent."""


class Timeout(Error):
    """A live rank did not arrive."""


class Aborted(Error):
    """A rank aborted the group, or was interrupted."""


class SystemFailure(Error):
    """The system refused a resource."""


class PickleError(Error):
    """The object of `rank` could not be pickled or unpickled. The call is over on every rank."""


def peer_lost(rank: int, rest: str = "") -> PeerLost:
    error = PeerLost(f"rank {rank} is lost{rest}")
    error.rank = rank
    return error


BY_STATUS: dict[int, type[Error]] = {
    1: InvalidArgument,
    2: Unsupported,
    3: Mismatch,
    4: PeerLost,
    5: Timeout,
    6: Aborted,
    7: SystemFailure,
}

# Tracebacks and pickles then show the public names.
for _type in (Error, PickleError, *BY_STATUS.values()):
    _type.__module__ = "tutti"
