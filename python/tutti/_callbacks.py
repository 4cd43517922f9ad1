"""Runs Python code when work ends or a group fails, on one thread that starts at the first need."""

import itertools
import os
import sys
import threading
from collections.abc import Callable

from tutti import _core
from tutti._errors import Error

Callback = Callable[[Error | None], object]

_waiting: dict[int, Callback] = {}
_tokens = itertools.count()
_thread: threading.Thread | None = None
_starting = threading.RLock()  # A signal handler may enter any lock that its thread holds.


def subscribe(source: _core.Work | _core.Communicator, callback: Callback) -> int:
    """Calls back with the error, or None. The token serves to cancel."""
    global _thread
    with _starting:
        if _thread is None:
            _thread = threading.Thread(target=_serve, name="tutti callbacks", daemon=True)
            _thread.start()
    token = next(_tokens)
    _waiting[token] = callback
    source.notify(token)
    return token


def cancel(token: int) -> None:
    _waiting.pop(token, None)


def in_callback() -> bool:
    return threading.current_thread() is _thread


def _serve() -> None:
    while True:
        _dispatch(*_core.next_delivery())


def _dispatch(token: int, error: Error | None) -> None:
    if callback := _waiting.pop(token, None):
        _report_failure_of(lambda: callback(error))


def _report_failure_of(callback: Callable[[], object]) -> None:
    """Nobody could catch its exception, which must not cost the other callbacks their turn."""
    try:
        callback()
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)


def _forget_the_parent() -> None:
    global _thread, _starting
    _thread, _starting = None, threading.RLock()
    _waiting.clear()


os.register_at_fork(after_in_child=_forget_the_parent)


class Alarm:
    """Callbacks that each run once: when it rings, or at once if it has rung."""

    def __init__(self) -> None:
        self.rung = False
        self._callbacks: list[Callable[[], object]] = []
        self._lock = threading.RLock()

    def add(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if not self.rung:
                self._callbacks.append(callback)
                return
        callback()

    def ring(self, _cause: Error | None = None) -> None:
        with self._lock:
            self.rung = True
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            _report_failure_of(callback)
