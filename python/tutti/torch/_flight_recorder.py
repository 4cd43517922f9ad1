"""Writes the flight recorder's dump when a group fails, on every rank, for fr_trace to read.

PyTorch offers abort hooks for this. But called from Python, its hook holds the GIL while it waits
15 s for a thread that needs the GIL.
"""

import atexit
import os
import sys
import threading
import warnings

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from tutti._group import Group


def _is_on(*variables: str) -> bool:
    """As PyTorch reads these flags: the first that is set counts, and the default is on."""
    value = next(filter(None, map(os.environ.get, variables)), "1")
    return value.lower() not in ("0", "n", "no", "f", "false")


class DumpOnFailure:
    def __init__(self, group: Group) -> None:
        self._comm = group._comm
        self._lock = threading.RLock()  # The process must not end in the middle of a dump.
        self._is_armed = _is_on("TORCH_FR_DUMP_ON_TIMEOUT", "TORCH_NCCL_DUMP_ON_TIMEOUT")
        self._process = os.getpid()
        if self._is_armed:
            group.on_abort(self._dump)
            atexit.register(self.finish)

    def finish(self) -> None:
        """Before the group is closed, and at exit, since the thread for callbacks may be late."""
        atexit.unregister(self.finish)
        if os.getpid() != self._process:
            return
        with self._lock:
            if not self._comm.closed and self._comm.has_failed():
                self._dump()
            self._is_armed = False

    def _dump(self) -> None:
        with self._lock:
            is_armed, self._is_armed = self._is_armed, False
            if not is_armed or not dist.distributed_c10d._world.pg_flight_recorder_hooks:
                return
            # Stacks make PyTorch import its compiler, which would hold up the failure for seconds.
            stacks = _is_on("TORCH_INCLUDE_STACK_TRACE") and "torch._inductor" in sys.modules
            try:
                c10d._dump_fr_trace_file(dist.get_rank(), True, stacks, False, "tutti")
            except (RuntimeError, ValueError) as error:  # It must not hide the group's failure.
                warnings.warn(f"tutti: no flight recorder's dump: {error}", stacklevel=1)
