"""Collective communication for NumPy, PyTorch and other DLPack arrays.

    group = tutti.init()
    total = group.allreduce(x)

For torch.distributed, import tutti.torch. The public types are in __init__.pyi.
"""

from tutti import _core
from tutti._calls import blocks
from tutti._dispatch import empty
from tutti._errors import (
    Aborted,
    Error,
    InvalidArgument,
    Mismatch,
    PeerLost,
    PickleError,
    SystemFailure,
    Timeout,
    Unsupported,
)
from tutti._fused import Weights
from tutti._group import Group
from tutti._init import create_ticket, init
from tutti._threads import Threads
from tutti._work import Work

__version__ = _core.version()
__all__ = [
    "Aborted",
    "Error",
    "Group",
    "InvalidArgument",
    "Mismatch",
    "PeerLost",
    "PickleError",
    "SystemFailure",
    "Threads",
    "Timeout",
    "Unsupported",
    "Weights",
    "Work",
    "blocks",
    "create_ticket",
    "empty",
    "init",
]
