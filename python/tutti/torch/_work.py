"""torch.distributed's work handles over the library's."""

import functools
import itertools
import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tutti import _callbacks, _core, _tensors
from tutti._errors import Error, Timeout
from tutti.torch._active import ActiveRanks

Tensors = list[torch.Tensor]
# Pairs of an output that the library cannot write in place, and its staging tensor.
StagedOutputs = list[tuple[torch.Tensor, torch.Tensor]]


class BaseWork(dist.Work):
    """Everything that PyTorch asks of a work, in terms of `_wait_for` and `_on_done`."""

    def __init__(self, result: Tensors) -> None:
        super().__init__()
        self._result = result
        self._source = -1
        self._future: torch.futures.Future[Tensors] | None = None

    def _wait_for(self, seconds: float | None) -> bool:
        """Whether the work is done within `seconds`, with its outputs written. Raises its error."""
        return True

    def _is_done(self) -> bool:
        """Whether `_wait_for` would return or raise at once. A failure stays unseen."""
        return self._wait_for(0)

    def _on_done(self, callback: Callable[[], object]) -> None:
        callback()

    def _abandon(self) -> None:
        """Stops destroy_process_group from waiting for the work: on Gloo, a timeout ends it."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None  # 0 means none
        if not self._wait_for(seconds):
            self._abandon()
            raise Timeout(f"the work has not ended within {seconds:g} s, and is still running")
        return True

    def is_completed(self) -> bool:
        try:
            return self._is_done()
        except Error:
            return True

    def exception(self) -> Error | None:
        try:
            self._wait_for(0)
        except Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> Tensors:
        self.wait()
        return self._result

    def source_rank(self) -> int:
        return self._source

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[Tensors]:
        if self._future is None:
            # Only an exception raised in `then` marks a future as failed for C++, where DDP waits.
            # set_exception would hand DDP the exception in place of the tensors.
            # With devices, a future orders the streams of callbacks and waiters after the result.
            devices: list[Any] = list({tensor.device for tensor in self._result if tensor.is_cuda})
            ended: torch.futures.Future[None] = torch.futures.Future(devices=devices)
            self._future = ended.then(lambda _: self.result())
            if _callbacks.in_callback():
                # A hook such as PowerSGD's waits here for a future that only this thread could set.
                ended.set_result(None)
            else:
                self._on_done(functools.partial(ended.set_result, None))
        return self._future


# The work that every blocking call returns. PyTorch only waits on it.
FINISHED = BaseWork([])


class Work(BaseWork):
    def __init__(
        self, handle: _core.Work, result: Tensors, staged: StagedOutputs, active: ActiveRanks | None
    ) -> None:
        super().__init__(result)
        self._handle = handle
        self._staged: StagedOutputs = []  # CUDA outputs, which only a wait can copy back
        for pair in staged:
            if copy := _tensors.deferred_copy_back(*pair):
                handle.on_success(copy)
            else:
                self._staged.append(pair)
        self._active = active
        self._copy_lock = threading.RLock()  # A signal handler may wait too.

    def _is_done(self) -> bool:
        if not self._handle.ends_within(0):
            return False
        self._update_active()
        return self._handle.has_failed() or self._wait_for(0)

    def _wait_for(self, seconds: float | None) -> bool:
        if self._active:
            if not self._handle.ends_within(math.inf if seconds is None else seconds):
                return False
            self._update_active()
        if not self._handle.wait(seconds):
            return False
        with self._copy_lock:
            copy_back(self._staged)
        return True

    def _on_done(self, callback: Callable[[], object]) -> None:
        _callbacks.subscribe(self._handle, callback)

    def _abandon(self) -> None:
        self._handle.set_seen(True)

    def _update_active(self) -> None:
        if active := self._active:
            active.update(self._handle.active())
            self._active = None  # or a later wait would write an outdated mask


class CoalescedWork(BaseWork):
    def __init__(self, parts: list[BaseWork]) -> None:
        super().__init__([tensor for part in parts for tensor in part._result])
        self._parts = parts

    def _wait_for(self, seconds: float | None) -> bool:
        deadline = None if seconds is None else time.monotonic() + seconds
        return all(part._wait_for(seconds_until(deadline)) for part in self._parts)

    def _is_done(self) -> bool:
        return all(part._is_done() for part in self._parts)

    def _abandon(self) -> None:
        for part in self._parts:
            part._abandon()

    def _on_done(self, callback: Callable[[], object]) -> None:
        left = itertools.count(len(self._parts), -1)

        def count_down() -> None:
            if next(left) == 0:
                callback()

        for part in self._parts:
            part._on_done(count_down)
        count_down()


def seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0)


def copy_back(staged: StagedOutputs) -> None:
    while staged:
        _tensors.copy_back(*staged.pop())
