"""torch.distributed's work handles over the library's."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import WorkResult

from tutti import _callbacks, _core, _tensors
from tutti._callbacks import Callback
from tutti._errors import Error, Timeout
from tutti.torch._active import ActiveRanks
from tutti.torch._interpreter import never_compiled

Tensors = list[torch.Tensor]
# Pairs of an output that the library cannot write in place, and its staging tensor.
StagedOutputs = list[tuple[torch.Tensor, torch.Tensor]]


class _Outcome(int):
    """A WorkResult that also holds the error."""

    error: Error | None

    def __new__(cls, error: Error | None = None) -> "_Outcome":
        failure = WorkResult.TIMEOUT if isinstance(error, Timeout) else WorkResult.COMM_ERROR
        outcome = super().__new__(cls, (WorkResult.SUCCESS if error is None else failure).value)
        outcome.error = error
        return outcome


_SUCCEEDED: torch.futures.Future[int] = torch.futures.Future()
_SUCCEEDED.set_result(_Outcome())


@never_compiled
class BaseWork(dist.Work):
    """A call that has succeeded. One that may still run overrides the private methods."""

    _source = -1
    _arrange: Callable[[], Any] | None = None  # gives the result in another form than a flat list
    _future: torch.futures.Future[Tensors] | None = None
    _outcome: torch.futures.Future[int] | None = None
    _unset_outcome: Sequence[torch.futures.Future[int]] = ()
    _unset_trigger: Sequence[torch.futures.Future[None]] = ()  # what `_future` follows

    def __init__(self, result: Tensors) -> None:
        super().__init__()
        self._result = result

    def _wait_for(self, seconds: float | None) -> bool:
        """Whether the work is done within `seconds`, with its outputs written. Raises its error."""
        return True

    def _is_done(self) -> bool:
        """Whether `_wait_for` would return or raise at once. A failure stays unseen."""
        return self._wait_for(0)

    def _on_done(self, callback: Callback) -> None:
        callback()

    def _on_end(self, callback: Callback) -> None:
        """As `_on_done`, but a stream's wait does not count as done."""
        self._on_done(callback)

    def _has_ended(self) -> bool:
        """As `_is_done`, but it has no effect on any stream."""
        return True

    def _failure(self) -> Error | None:
        """The failure, if the work has ended with one. It stays unseen."""
        return None

    def _abandon(self) -> None:
        """Stops destroy_process_group from waiting for the work: on Gloo, a timeout ends it."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None  # 0 means none
        if not self._wait_for(seconds):
            self._abandon()
            raise Timeout(f"the work has not ended within {seconds:g} s, and is still running")
        # The thread for callbacks may be late, and after a wait the futures must be done.
        if self._unset_outcome and self._has_ended():
            self._set_outcome()
        if self._future is not None and not self._future.done():
            self._set_trigger()
            self._future.wait()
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
        return self._value()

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
            self._future = ended.then(self._result_for_future)
            self._unset_trigger = [ended]
            # A hook such as PowerSGD's waits in a callback for a future that its thread would set.
            if _callbacks.in_callback() or self._has_ended():
                self._set_trigger()
            else:
                self._on_done(self._set_trigger)
        return self._future

    def get_future_result(self) -> torch.futures.Future[int]:
        """A WorkResult, from which the flight recorder learns that the call has ended."""
        if type(self) is BaseWork:
            return _SUCCEEDED
        if self._outcome is None:
            self._outcome = torch.futures.Future()
            self._unset_outcome = [self._outcome]
            if not self._has_ended():
                self._on_end(self._set_outcome)
        if self._has_ended():
            self._set_outcome()
        return self._outcome

    def _result_for_future(self, _trigger: object) -> Tensors:
        self._wait_for(None)
        return self._value()

    def _value(self) -> list[Any]:
        parts = self._arrange() if self._arrange else self._result
        return [list(part) if isinstance(part, tuple) else part for part in parts]

    def _set_trigger(self) -> None:
        # No other thread can run within this statement, so only one gets the future.
        unset, self._unset_trigger = self._unset_trigger, ()
        for future in unset:
            future.set_result(None)

    def _set_outcome(self) -> None:
        unset, self._unset_outcome = self._unset_outcome, ()
        for future in unset:
            future.set_result(_Outcome(self._failure()))


@never_compiled
class PostedWork(BaseWork):
    """One posted call of the library."""

    def __init__(self, handle: _core.Work, result: Tensors) -> None:
        super().__init__(result)
        self._handle = handle

    def _on_done(self, callback: Callback) -> None:
        self._on_end(callback)

    def _on_end(self, callback: Callback) -> None:
        _callbacks.subscribe(self._handle, callback)

    def _has_ended(self) -> bool:
        return self._handle.ends_within(0)

    def _failure(self) -> Error | None:
        return self._handle.error()

    def _abandon(self) -> None:
        self._handle.set_seen(True)


@never_compiled
class Work(PostedWork):
    def __init__(
        self, handle: _core.Work, result: Tensors, staged: StagedOutputs, active: ActiveRanks | None
    ) -> None:
        super().__init__(handle, result)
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

    def _update_active(self) -> None:
        if active := self._active:
            active.update(self._handle.active())
            self._active = None  # or a later wait would write an outdated mask


@never_compiled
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

    def _failure(self) -> Error | None:
        return next(filter(None, (part._failure() for part in self._parts)), None)

    def _has_ended(self) -> bool:
        return all(part._has_ended() for part in self._parts)

    def _on_done(self, callback: Callback) -> None:
        _after_all([part._on_done for part in self._parts], callback)

    def _on_end(self, callback: Callback) -> None:
        _after_all([part._on_end for part in self._parts], callback)


def _after_all(events: list[Callable[[Callback], None]], callback: Callback) -> None:
    left = itertools.count(len(events), -1)

    def count_down() -> None:
        if next(left) == 0:
            callback()

    for subscribe in events:
        subscribe(count_down)
    count_down()


def show_failures_in_wrapped_works() -> None:
    """The dispatcher wraps a work in one whose is_success is true even after a failure.

    No override reaches that method or `exception`, so they are replaced. Other backends' works
    keep their answers.
    """
    is_success, exception = dist.Work.is_success, dist.Work.exception

    def error_of(work: Any) -> Error | None:
        with contextlib.suppress(RuntimeError):  # Some backends have no such future.
            if (future := work.get_future_result()).done():
                return getattr(future.value(), "error", None)
        return None

    work_type: Any = dist.Work
    work_type.is_success = lambda work: is_success(work) and error_of(work) is None
    work_type.exception = lambda work: error_of(work) or exception(work)


def seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0)


def copy_back(staged: StagedOutputs) -> None:
    """In order, so that the last of outputs that overlap wins."""
    while staged:
        _tensors.copy_back(*staged.pop(0))
