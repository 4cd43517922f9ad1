"""The process group for PyTorch before 2.16, where PyTorch's own cannot hold a Python backend.

Before 2.14, a Backend cannot be written in Python. Before 2.16, a work that passes through the
dispatcher loses all its methods but two. So this subclass calls the operations itself, and goes
through the dispatcher only when a tool is watching or the arguments have an unusual form.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._subclasses import FakeTensor
from torch.utils import _python_dispatch

from tutti.torch._base_backend import DEVICES, BaseBackend, set_backend
from tutti.torch._forms import FORMS, LIST, OLD_NAMES, Form
from tutti.torch._interpreter import Class, never_compiled
from tutti.torch._joining import NO_STORE
from tutti.torch._operations import Operations
from tutti.torch._options import Options

_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_mode_count = torch._C._len_torch_dispatch_stack
_is_profiling = torch._C._autograd._profiler_enabled
# The arguments of c10d's operators that a backend gets as options, or not at all.
_OPTIONS = {"async_op", "reduce_op", "root_rank", "root_tensor", "timeout"}
_UNUSED = {"device_ids", "process_group", "sparse_indices", "tensor"}


@never_compiled
class _Kernel(_python_dispatch.TorchDispatchMode):
    """Takes the place of the dispatcher's kernel for one call, since that would need a Backend."""

    def __init__(self, operation: Callable[..., dist.Work], given: list[Any]) -> None:
        _python_dispatch.TorchDispatchMode.__init__(self)
        self._operation = operation
        # Python cannot read the ReduceOp that the dispatcher passes.
        candidates = (getattr(argument, "reduceOp", argument) for argument in given)
        kinds = dist.ReduceOp, dist.ReduceOp.RedOpType
        self._op = next((op for op in candidates if type(op) in kinds), dist.ReduceOp.SUM)
        self.work: dist.Work | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, FakeTensor) for kind in types):
            # The subclass comes first, and may call again with plain tensors.
            return NotImplemented
        is_meta = FakeTensor in types or any(tensor.is_meta for tensor in _tensors_in(args))
        if func.namespace != "c10d" or self.work or is_meta:
            return func(*args, **kwargs or {})
        parameters = func._schema.arguments
        named = {parameter.name: parameter.default_value for parameter in parameters}
        named |= dict(zip(named, args, strict=False)) | (kwargs or {})
        arguments = [value for name, value in named.items() if name not in _OPTIONS | _UNUSED]
        if "tag" not in named:
            options = SimpleNamespace(
                asyncOp=named["async_op"],
                reduceOp=self._op,
                rootRank=named.get("root_rank"),
                rootTensor=named.get("root_tensor"),
                timeout=timedelta(milliseconds=named.get("timeout", -1)),
            )
            arguments.append(options)
        self.work = self._operation(*arguments)
        boxed = self.work and self.work.boxed()
        return boxed if len(func._schema.returns) == 1 else (args[0], boxed)

    @contextlib.contextmanager
    def below_other_modes(self) -> Iterator[None]:
        with _python_dispatch._disable_current_modes() as others, self:
            for mode in reversed(others):
                _python_dispatch._push_mode(mode)
            try:
                yield
            finally:
                for _ in others:
                    _python_dispatch._pop_mode()


def _tensors_in(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, LIST):
            yield from _tensors_in(argument)


def _are_plain(arguments: Iterable[Any]) -> bool:
    for tensor in _tensors_in(arguments):
        if tensor.is_meta or type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
            return False
    return True


def _method(name: str, operation: Callable[..., Any], form: Form) -> Callable[..., Any]:
    inherited = getattr(dist.ProcessGroup, name)

    def dispatch(self: "ProcessGroup", arguments: Any, keywords: Any) -> Any:
        return inherited(self, *arguments, **keywords)

    # pybind11 takes a call from a function of the method's own name for one of the base class's.
    dispatch.__code__ = dispatch.__code__.replace(co_name=name)

    def call(self: "ProcessGroup", *arguments: Any, **keywords: Any) -> Any:
        given = (*arguments, keywords["opts"]) if keywords and "opts" in keywords else arguments
        is_usual = len(given) == len(form) and all(map(isinstance, given, form))
        if is_usual and not (_mode_count() or _is_profiling()) and _are_plain(given[:-1]):
            return operation(self, *given)
        if torch._C._get_dispatch_mode(_FAKE_MODE):
            return dispatch(self, arguments, keywords)
        kernel = _Kernel(functools.partial(operation, self), [*arguments, *keywords.values()])
        with kernel.below_other_modes():
            answer = dispatch(self, arguments, keywords)
        return kernel.work or answer

    return call


def _alias(name: str) -> property:
    """Another name for a method. After `dispatch`, PyTorch must find no override under either."""

    def get(self: "ProcessGroup") -> Any:
        caller = (frame := inspect.currentframe()) and frame.f_back
        if caller and caller.f_globals is globals():
            raise AttributeError(name)
        return getattr(self, name)

    return property(get)


def _with_operations(cls: Class) -> Class:
    for name, form in FORMS.items():
        operation, old_name = getattr(Operations, name), OLD_NAMES.get(name, "")
        if hasattr(dist.ProcessGroup, name):
            setattr(cls, name, _method(name, operation, form))
            if old_name:
                setattr(cls, old_name, _alias(name))
        elif hasattr(dist.ProcessGroup, old_name):
            setattr(cls, old_name, _method(old_name, operation, form))
    return cls


@never_compiled
@_with_operations
class ProcessGroup(BaseBackend, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, *arguments: Any, backend: Callable[..., c10d.Backend] | None) -> None:
        """Takes the arguments of BaseBackend. `backend` makes a Backend of them, from 2.14."""
        group = arguments[0]
        dist.ProcessGroup.__init__(self, group.rank, group.size)  # No subclass can pass a store.
        BaseBackend.__init__(self, *arguments)
        self._name = self._description = ""
        self._make_backend = backend
        # The Backend gives this group its devices, and serves calls of torch.ops.c10d.
        self._backend = backend(*arguments) if backend else None
        set_backend(self, self._backend)

    _start_coalescing = Operations.start_coalescing
    _end_coalescing = Operations.end_coalescing

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self._host_barrier(timeout.total_seconds() if timeout else self._changed_timeout)

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "ProcessGroup | None":
        if self.group.rank not in ranks:
            return None
        name = group_name or f"{self._name}:split:{ranks}"
        store = self._store and c10d.PrefixStore(f"{name}/", self._store)
        options = opts if isinstance(opts, Options) else self.options
        arguments = self._split(store, ranks, name, timeout or self._timeout, options)
        child = ProcessGroup(*arguments, backend=self._make_backend)
        child._name, child._description = name, group_desc or f"{self._description}:split"
        return child

    def _get_backend(self, device: torch.device) -> Any:
        """Before 2.14, the group stands for its backend too."""
        if self._backend is None and device.type in DEVICES:
            return self
        return super()._get_backend(device)

    def get_group_store(self) -> c10d.Store:
        return self._store or NO_STORE

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
