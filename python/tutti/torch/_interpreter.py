"""What a backend in Python must do that one in C++ need not: avoid Dynamo, and get the GIL soon."""

import inspect
import os
import sys
import threading
import time
from typing import TypeVar

from torch._C._dynamo import eval_frame

from tutti import _callbacks

Class = TypeVar("Class", bound=type)

_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
_SWITCH_SECONDS = 250e-6
_IDLE_SECONDS = 0.1

_usual_seconds: float | None = None  # set while the interval is shortened
_has_called = False


def never_compiled(cls: Class) -> Class:
    """As torch.compiler.disable on each method, but it costs nothing in a call or at import."""
    for method in filter(inspect.isfunction, vars(cls).values()):
        eval_frame.set_code_exec_strategy(method.__code__, _SKIP)
        vars(method).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="it communicates")
    return cls


def shorten_switch_interval() -> None:
    """Makes a busy Python thread give up the GIL sooner, until calls have stopped coming.

    PyTorch takes the GIL about ten times for each call of a Python backend. By default, each time
    costs 5 ms beside such a thread.
    """
    global _usual_seconds, _has_called
    _has_called = True
    if _usual_seconds or threading.active_count() <= 1 + _callbacks.thread_count():
        return
    if (seconds := sys.getswitchinterval()) > _SWITCH_SECONDS:
        _usual_seconds = seconds
        sys.setswitchinterval(_SWITCH_SECONDS)
        threading.Thread(target=_restore_when_idle, name="tutti GIL", daemon=True).start()


def _restore_when_idle() -> None:
    global _has_called
    while _has_called:
        _has_called = False
        time.sleep(_IDLE_SECONDS)
    _restore()


def _restore() -> None:
    global _usual_seconds
    # The program may have set an interval of its own meanwhile.
    if _usual_seconds and abs(sys.getswitchinterval() - _SWITCH_SECONDS) < 2e-6:
        sys.setswitchinterval(_usual_seconds)
    _usual_seconds = None


os.register_at_fork(after_in_child=_restore)
