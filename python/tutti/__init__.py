"""Collective communication for NumPy, PyTorch and other DLPack arrays.

    group = tutti.init()
    total = group.allreduce(x)

tutti.torch, tutti.jax and tutti.mlx serve those frameworks. The public types are in __init__.pyi.
"""

import importlib
from types import ModuleType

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


def __getattr__(name: str) -> ModuleType:
    """A framework is loaded only when its module is first used."""
    if name not in ("jax", "mlx", "torch"):
        raise AttributeError(f"module 'tutti' has no attribute {name!r}")
    return importlib.import_module(f"tutti.{name}")
