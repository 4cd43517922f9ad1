"""Runs Python code when work ends or a group fails, on one thread that starts on first use."""

import itertools
import os
import sys
import threading
from collections.abc import Callable

from tutti import _core

Callback = Callable[[], object]

_waiting: dict[int, Callback] = {}
_tokens = itertools.count()
_thread: threading.Thread | None = None
_start_lock = threading.RLock()  # A signal handler may enter any lock that its thread holds.


def subscribe(source: _core.Work | _core.Communicator, callback: Callback) -> int:
    """Calls back when `source` ends or fails. Returns a token to cancel."""
    global _thread
    with _start_lock:
        if _thread is None:
            _thread = threading.Thread(
                target=_dispatch_forever, name="tutti callbacks", daemon=True
            )
            _thread.start()
    token = next(_tokens)
    _waiting[token] = callback
    source.notify(token)
    return token


def cancel(token: int) -> None:
    _waiting.pop(token, None)


def finish_at_exit() -> None:
    """Gives the callbacks that are due a grace period, and cancels the others.

    An exiting Python ends a daemon thread by unwinding its stack. If a callback has that thread in
    PyTorch's C++ code, the process aborts.
    """
    if _thread is None:
        return
    finished = threading.Event()

    def cancel_the_rest() -> None:
        _waiting.clear()  # on the callback thread, so that it cannot have begun another
        finished.set()

    token = next(_tokens)
    _waiting[token] = cancel_the_rest
    _core.enqueue_completion(token)
    try:
        finished.wait(_core.GRACE_SECONDS)
    finally:
        _waiting.clear()  # in case a callback blocks


def thread_count() -> int:
    return int(_thread is not None)


def in_callback() -> bool:
    return threading.current_thread() is _thread


def _dispatch_forever() -> None:
    while True:
        _dispatch(_core.next_completion())


def _dispatch(token: int) -> None:
    if callback := _waiting.pop(token, None):
        _call_and_report(callback)


def _call_and_report(callback: Callback) -> None:
    """Prints a callback's exception: no caller could catch it, and later callbacks must run."""
    try:
        callback()
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)


def _reset_after_fork() -> None:
    global _thread, _start_lock
    _thread, _start_lock = None, threading.RLock()
    _waiting.clear()


os.register_at_fork(after_in_child=_reset_after_fork)


class OneShotEvent:
    """An event whose callbacks each run once: when it is set, or at once if it already is."""

    def __init__(self) -> None:
        self.is_set = False
        self._callbacks: list[Callback] = []
        self._lock = threading.RLock()

    def add(self, callback: Callback) -> None:
        with self._lock:
            if not self.is_set:
                self._callbacks.append(callback)
                return
        callback()

    def set(self) -> None:
        with self._lock:
            self.is_set = True
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            _call_and_report(callback)
