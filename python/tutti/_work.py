"""The handle of an operation that was started with async_op=True."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from tutti import _core
from tutti._calls import Store
from tutti._errors import InvalidArgument

T = TypeVar("T", covariant=True)


class Work(Generic[T]):
    """An operation under way. It advances, and keeps its arrays alive, even if this is dropped."""

    __slots__ = ("_finish", "_finishing", "_group", "_handle", "_result")
    _result: T

    def __init__(self, group: object, handle: _core.Work, finish: Callable[[], T]) -> None:
        self._group = group  # which would otherwise close once nothing else refers to it
        self._handle = handle
        self._finish: Callable[[], T] | None = finish
        self._finishing = threading.RLock()  # A signal handler may wait too.
        if isinstance(finish, Store):
            finish.leave_to(handle)

    def wait(self) -> T:
        """Waits, and returns the operation's result or raises its error. It may be called again."""
        self._handle.wait()
        with self._finishing:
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
        """Once it is done: for each rank, whether it took part."""
        return tuple(map(bool, self._handle.active()))
