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
# Outputs that the library cannot fill where they lie, each with the stand-in that it fills.
StandIns = list[tuple[torch.Tensor, torch.Tensor]]


class BaseWork(dist.Work):
    """Everything that PyTorch asks of a work, in terms of `_end` and `_when_ended`."""

    def __init__(self, result: Tensors) -> None:
        super().__init__()
        self._result = result
        self._source = -1
        self._future: torch.futures.Future[Tensors] | None = None

    def _end(self, seconds: float | None) -> bool:
        """Whether it has ended within `seconds`, with its outputs written. Raises its error."""
        return True

    def _has_ended(self) -> bool:
        """Whether `_end` would return or raise at once. Asking this is not to see its error."""
        return self._end(0)

    def _when_ended(self, callback: Callable[[], object]) -> None:
        callback()

    def _give_up(self) -> None:
        """A wait has timed out, which on Gloo ends the work. So destroying must not wait for it."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None  # 0 means none
        if not self._end(seconds):
            self._give_up()
            raise Timeout(f"the work has not ended within {seconds:g} s, and is still running")
        return True

    def is_completed(self) -> bool:
        try:
            return self._has_ended()
        except Error:
            return True

    def exception(self) -> Error | None:
        try:
            self._end(0)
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
            # With devices, it orders the streams of its callbacks and waiters after the result.
            devices: list[Any] = list({tensor.device for tensor in self._result if tensor.is_cuda})
            ended: torch.futures.Future[None] = torch.futures.Future(devices=devices)
            self._future = ended.then(lambda _: self.result())
            if _callbacks.in_callback():
                # A hook such as PowerSGD's waits here for a future that only this thread could set.
                ended.set_result(None)
            else:
                self._when_ended(functools.partial(ended.set_result, None))
        return self._future


# Of blocking calls, whose callers only wait on it.
FINISHED = BaseWork([])


class Work(BaseWork):
    def __init__(
        self, handle: _core.Work, result: Tensors, stand_ins: StandIns, active: ActiveRanks | None
    ) -> None:
        super().__init__(result)
        self._handle = handle
        self._stand_ins: StandIns = []  # those of CUDA tensors, which only a wait can fill
        for pair in stand_ins:
            if fill := _tensors.fill(*pair):
                handle.on_success(fill)
            else:
                self._stand_ins.append(pair)
        self._active = active
        self._storing = threading.RLock()  # A signal handler may wait too.

    def _has_ended(self) -> bool:
        if not self._handle.ends_within(0):
            return False
        self._show_active()
        return self._handle.has_failed() or self._end(0)

    def _end(self, seconds: float | None) -> bool:
        if self._active:
            if not self._handle.ends_within(math.inf if seconds is None else seconds):
                return False
            self._show_active()
        if not self._handle.wait(seconds):
            return False
        with self._storing:
            store(self._stand_ins)
        return True

    def _when_ended(self, callback: Callable[[], object]) -> None:
        _callbacks.subscribe(self._handle, lambda _: callback())

    def _give_up(self) -> None:
        self._handle.set_seen(True)

    def _show_active(self) -> None:
        if active := self._active:
            active.show(self._handle.active())
            self._active = None  # or a later wait would show a past mask


class JointWork(BaseWork):
    def __init__(self, parts: list[BaseWork]) -> None:
        super().__init__([tensor for part in parts for tensor in part._result])
        self._parts = parts

    def _end(self, seconds: float | None) -> bool:
        deadline = None if seconds is None else time.monotonic() + seconds
        return all(part._end(seconds_until(deadline)) for part in self._parts)

    def _has_ended(self) -> bool:
        return all(part._has_ended() for part in self._parts)

    def _give_up(self) -> None:
        for part in self._parts:
            part._give_up()

    def _when_ended(self, callback: Callable[[], object]) -> None:
        left = itertools.count(len(self._parts), -1)

        def count_down() -> None:
            if next(left) == 0:
                callback()

        for part in self._parts:
            part._when_ended(count_down)
        count_down()


def seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0)


def store(stand_ins: StandIns) -> None:
    while stand_ins:
        _tensors.store(*stand_ins.pop())
