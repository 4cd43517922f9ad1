"""What a backend in Python must do that one in C++ need not: avoid Dynamo, and get the GIL soon."""

import _thread
import inspect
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

_is_shortened = False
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
    global _is_shortened, _has_called
    _has_called = True
    if _is_shortened or _thread._count() <= _callbacks.thread_count():
        return
    usual = sys.getswitchinterval()
    if usual > _SWITCH_SECONDS:
        _is_shortened = True
        sys.setswitchinterval(_SWITCH_SECONDS)
        arguments = usual, sys.getswitchinterval()
        threading.Thread(target=_restore, args=arguments, name="tutti GIL", daemon=True).start()


def _restore(usual: float, shortened: float) -> None:
    global _is_shortened, _has_called
    while _has_called:
        _has_called = False
        time.sleep(_IDLE_SECONDS)
    if sys.getswitchinterval() == shortened:  # or the program has set its own meanwhile
        sys.setswitchinterval(usual)
    _is_shortened = False
