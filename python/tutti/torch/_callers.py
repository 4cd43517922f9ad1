"""Keeps a group that survives from giving PyTorch's own code a result that lacks a rank.

A program that calls all_reduce on such a group expects a sum over the ranks that are left. DDP,
FSDP and the object collectives do not: they would divide by the wrong size, or use zeros for a
shard. PyTorch gives a backend no way to tell the two apart, so the Python stack is asked.
"""

import contextlib
import math
import sys
import traceback
from types import FrameType
from typing import Any

from tutti._errors import Error, InvalidArgument, PeerLost, peer_lost
from tutti.torch._interpreter import never_compiled
from tutti.torch._work import PostedWork

_C10D = "torch.distributed.distributed_c10d"
# The modules that only pass a program's call on.
_WRAPPERS = {
    _C10D,
    "contextlib",
    "torch._tensor",
    "torch.distributed.c10d_logger",
    "torch.overrides",
    "torch.utils._device",
    "tutti.torch._c10d",
    "tutti.torch._operations",
    "tutti.torch._process_group",
    "tutti.torch._submission",
    "typing_extensions",
    "warnings",
}
_BACKWARD = "the backward pass"
_DDP = {"torch.distributed.utils", "torch.nn.parallel.distributed"}
_ADVICE = (
    "For data parallelism, use tutti.torch.SurvivingDDP. Otherwise leave the rank out with "
    "new_group or shrink_group, or admit a replacement, and load sharded state from a checkpoint"
)


def pytorch_caller() -> str | None:
    """The part of PyTorch that has made the current call, or None if the program has."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module: str = frame.f_globals.get("__name__", "")
        if module == _C10D and "object" in frame.f_code.co_name:
            return frame.f_code.co_name
        if module not in _WRAPPERS:
            if module.startswith("torch.autograd"):
                return _BACKWARD
            return module if module.startswith("torch.") else None
        frame = frame.f_back
    return _BACKWARD  # A GPU's thread for autograd has no Python stack.


def locals_of_caller(function: str) -> dict[str, Any]:
    """The variables of the innermost running call of that function of torch.distributed, if any."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == _C10D:
            return frame.f_locals
    return {}


def check_replacement(caller: str) -> None:
    """For a replacement that has not called admit. Its call would fail every healthy rank."""
    if caller in _DDP:
        raise InvalidArgument(
            "a replacement cannot make a DistributedDataParallel alone, since the other ranks are "
            "past that point; use tutti.torch.SurvivingDDP, or have every rank make it after admit"
        )


def check_whole(mask: list[int], caller: str) -> None:
    if error := _absence(mask):
        raise _with_advice(error, caller)


def _absence(mask: list[int]) -> PeerLost | None:
    return None if all(mask) else peer_lost(mask.index(0))


def _with_advice(error: PeerLost, caller: str) -> PeerLost:
    error.args = (f"{error}; {caller} cannot go on without it. {_ADVICE}",)
    return error


@never_compiled
class CheckedWork(PostedWork):
    """A collective of PyTorch's own. It fails, on every rank alike, if a needed rank is lost."""

    def __init__(self, work: PostedWork, caller: str, needs_all: bool) -> None:
        super().__init__(work._handle, work._result)
        self._work = work

        self._caller = caller
        self._needs_all = needs_all
        # PyTorch drops its other calls at the first error, and destroy must not raise those.
        self._abandon()

    def _wait_for(self, seconds: float | None) -> bool:
        # Even for a call on a GPU, since only the host can raise before the result is used.
        if not self._handle.ends_within(math.inf if seconds is None else seconds):
            return False
        with contextlib.suppress(PeerLost):
            self._work._wait_for(0)
        if error := self._failure():
            raise error
        return True

    def _is_done(self) -> bool:
        return self._work._is_done()

    def _failure(self) -> Error | None:
        error = self._handle.error()
        if error is None and self._needs_all:
            error = _absence(self._handle.active())
        return _with_advice(error, self._caller) if isinstance(error, PeerLost) else error
