"""The Backend that PyTorch's dispatcher calls, and so the one that its tools see."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from tutti import _core
from tutti._errors import Aborted, Error, InvalidArgument, Timeout
from tutti._group import Group
from tutti.torch._base_backend import BaseBackend
from tutti.torch._flight_recorder import DumpOnFailure
from tutti.torch._forms import FORMS, Form
from tutti.torch._interpreter import Class, never_compiled
from tutti.torch._options import Options

HAS_PYTHON_BACKENDS = torch.__version__ >= (2, 14)  # type: ignore[operator]
HAS_PYTHON_WORKS = torch.__version__ >= (2, 16)  # type: ignore[operator]


def _method(name: str, form: Form) -> Callable[..., Any]:
    operation = getattr(BaseBackend, name)

    def call(self: "Backend", *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == len(form) and all(map(isinstance, arguments, form)):
            return operation(self, *arguments, **keywords)
        return getattr(c10d.Backend, name)(self, *arguments, **keywords)  # which calls back

    return call


def _with_operations(cls: Class) -> Class:
    for name, form in FORMS.items():
        setattr(cls, name, _method(name, form))
    return cls


@never_compiled
@_with_operations
class Backend(BaseBackend, c10d.Backend):
    supports_shrinking = HAS_PYTHON_WORKS
    _dump: DumpOnFailure | None = None

    def __init__(
        self, group: Group, store: c10d.Store | None, timeout: timedelta, options: Options
    ) -> None:
        c10d.Backend.__init__(self, group.rank, group.size)
        BaseBackend.__init__(self, group, store, timeout, options)
        self._watch_for_failure()

    def split(self, store: c10d.Store, ranks: list[int], opts: Any) -> "Backend | None":
        if self.group.rank not in ranks:
            return None
        options = opts if isinstance(opts, Options) else self.options
        return Backend(*self._split(store, ranks, opts.group_name, opts._timeout, options))

    def shrink(
        self, ranks_to_exclude: list[int], shrink_flags: int = 0, opts_override: Any = None
    ) -> "Backend":
        options = opts_override if isinstance(opts_override, Options) else self.options
        backend = Backend(*self._shrink(ranks_to_exclude, options))
        # PyTorch destroys this group next. Its failure is over, and its work may never end.
        if self._survives or self._comm.has_failed():
            self._leave()
        return backend

    def get_error(self) -> Any:
        try:
            self._comm.check()
        except InvalidArgument:  # The group is closed.
            pass
        except Timeout:
            return c10d.ErrorType.TIMEOUT
        except Aborted:
            return c10d.ErrorType.REMOTE_ERROR
        except Error:
            return c10d.ErrorType.COMM_ERROR
        return c10d.ErrorType.SUCCESS

    def abort(self) -> None:
        self._stop_watching()  # The program's own abort is no failure to report.
        super().abort()

    def shutdown(self) -> None:
        self._stop_watching()
        super().shutdown()

    def _leave(self) -> None:
        """Closes the communicator, whatever has become of it."""
        self._stop_watching()
        self._comm.force_close(_core.GRACE_SECONDS)

    def _watch_for_failure(self) -> None:
        self._dump = DumpOnFailure(self.group) if HAS_PYTHON_WORKS else None

    def _stop_watching(self) -> None:
        if self._dump:
            self._dump.finish()
