"""The handle of an operation that was started with async_op=True."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from tutti import _core
from tutti._calls import CopyBack
from tutti._errors import InvalidArgument

T = TypeVar("T", covariant=True)


class Work(Generic[T]):
    """The handle of an operation, which runs on and keeps its arrays if the handle is dropped."""

    __slots__ = ("_finish", "_finish_lock", "_group", "_handle", "_result")
    _result: T

    def __init__(self, group: object, handle: _core.Work, finish: Callable[[], T]) -> None:
        self._group = group  # A group closes once nothing refers to it.
        self._handle = handle
        self._finish: Callable[[], T] | None = finish
        self._finish_lock = threading.RLock()  # A signal handler may wait too.
        if isinstance(finish, CopyBack):
            finish.schedule_on(handle)

    def wait(self) -> T:
        """Waits, and returns the operation's result or raises its error. It may be called again."""
        self._handle.wait()
        with self._finish_lock:
            if (finish := self._finish) is not None:
                self._result = finish()
                self._finish = None
        return self._result

    def done(self, timeout: float = 0) -> bool:
        """Whether `wait` would return or raise at once. It waits up to `timeout` seconds."""
        if not timeout >= 0:
            raise InvalidArgument(f"timeout is {timeout}, but must be 0 or more seconds")
        return self._handle.ends_within(timeout)

    @property
    def active(self) -> tuple[bool, ...]:
        """For each rank, whether it took part in the operation, which must be done."""
        return tuple(map(bool, self._handle.active()))
