"""The process group for PyTorch before 2.16, where PyTorch's own cannot hold a Python backend.

Before 2.14, a Backend cannot be written in Python. Before 2.16, a work that passes through the
dispatcher loses all its methods but two. So this subclass calls the operations itself, and goes
through the dispatcher only when a tool is watching or the arguments have an unusual form.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._subclasses import FakeTensor
from torch.utils import _python_dispatch

from tutti.torch._interpreter import never_compiled
from tutti.torch._joining import NO_STORE
from tutti.torch._lifecycle import DEVICES, Lifecycle
from tutti.torch._operations import Operations
from tutti.torch._options import Options

_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_mode_count = torch._C._len_torch_dispatch_stack
_is_profiling = torch._C._autograd._profiler_enabled
# The arguments of c10d's operators that a backend gets as options, or not at all.
_OPTIONS = {"async_op", "reduce_op", "root_rank", "timeout"}
_UNUSED = {"device_ids", "process_group", "root_tensor", "sparse_indices", "tensor"}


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
        if func.namespace != "c10d" or self.work:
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


def _has_no_memory(tensors: Any) -> bool:
    while isinstance(tensors, list | tuple) and tensors:
        tensors = tensors[0]
    return type(tensors) is FakeTensor or getattr(tensors, "is_meta", False)


def _method(name: str, operation: Callable[..., Any], *form: type) -> Callable[..., Any]:
    """The method `name`. `form` has the types of the arguments with which PyTorch calls it."""
    inherited = getattr(dist.ProcessGroup, name, None)
    if inherited is None:
        return operation  # This release has the operation under another name.

    def dispatch(self: "ProcessGroup", arguments: Any, keywords: Any) -> Any:
        return inherited(self, *arguments, **keywords)

    # pybind11 takes a call from a function of the method's own name for one of the base class's.
    dispatch.__code__ = dispatch.__code__.replace(co_name=name)

    def call(self: "ProcessGroup", *arguments: Any, **keywords: Any) -> Any:
        given = (*arguments, keywords["opts"]) if keywords and "opts" in keywords else arguments
        is_usual = len(given) == len(form) and all(map(isinstance, given, form))
        if is_usual and not (_mode_count() or _is_profiling() or _has_no_memory(given[0])):
            return operation(self, *given)
        # PyTorch's own method reads every other form of the arguments.
        values = [*arguments, *keywords.values()]
        if any(map(_has_no_memory, values)) or torch._C._get_dispatch_mode(_FAKE_MODE):
            return dispatch(self, arguments, keywords)
        kernel = _Kernel(functools.partial(operation, self), values)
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


def _renamed(name: str, old_name: str, *form: type) -> tuple[Any, Any]:
    """The method under its new name and its old one, of which a release may know either or both."""
    operation = getattr(Operations, name)
    if not hasattr(dist.ProcessGroup, name):
        return operation, _method(old_name, operation, *form)

    return _method(name, operation, *form), _alias(name)


@never_compiled
class ProcessGroup(Lifecycle, dist.ProcessGroup):
    def __init__(self, *arguments: Any, backend: Callable[..., c10d.Backend] | None) -> None:
        """Takes the arguments of Lifecycle. `backend` makes a Backend of them, from 2.14."""
        group = arguments[0]
        dist.ProcessGroup.__init__(self, group.rank, group.size)  # No subclass can pass a store.
        Lifecycle.__init__(self, *arguments)
        self._name = self._description = ""
        self._make_backend = backend
        # The Backend gives this group its devices, and serves calls of torch.ops.c10d.
        self._backend = backend(*arguments) if backend else None
        for device in DEVICES:
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, self._backend)
        self._set_default_backend(self.BackendType.CUSTOM)

    allreduce = _method("allreduce", Operations.allreduce, list, c10d.AllreduceOptions)
    allreduce_coalesced = _method(
        "allreduce_coalesced", Operations.allreduce_coalesced, list, c10d.AllreduceCoalescedOptions
    )
    reduce = _method("reduce", Operations.reduce, list, c10d.ReduceOptions)
    broadcast = _method("broadcast", Operations.broadcast, list, c10d.BroadcastOptions)
    allgather = _method("allgather", Operations.allgather, list, list, c10d.AllgatherOptions)
    allgather_coalesced = _method(
        "allgather_coalesced", Operations.allgather_coalesced, list, list, c10d.AllgatherOptions
    )
    gather = _method("gather", Operations.gather, list, list, c10d.GatherOptions)
    scatter = _method("scatter", Operations.scatter, list, list, c10d.ScatterOptions)
    reduce_scatter = _method(
        "reduce_scatter", Operations.reduce_scatter, list, list, c10d.ReduceScatterOptions
    )
    alltoall = _method("alltoall", Operations.alltoall, list, list, c10d.AllToAllOptions)
    barrier = _method("barrier", Operations.barrier, c10d.BarrierOptions)
    send = _method("send", Operations.send, list, int, int)
    recv = _method("recv", Operations.recv, list, int, int)
    recv_anysource = _method("recv_anysource", Operations.recv_anysource, list, int)
    recvAnysource = _alias("recv_anysource")

    # 2.13 renamed the rest.
    all_gather_single, _allgather_base = _renamed(
        "all_gather_single", "_allgather_base", Tensor, Tensor, c10d.AllgatherOptions
    )
    all_gather_single_coalesced, allgather_into_tensor_coalesced = _renamed(
        "all_gather_single_coalesced",
        "allgather_into_tensor_coalesced",
        list,
        list,
        c10d.AllgatherOptions,
    )
    gather_single, gather_into_tensor = _renamed(
        "gather_single", "gather_into_tensor", Tensor, Tensor, c10d.GatherOptions
    )
    reduce_scatter_single, _reduce_scatter_base = _renamed(
        "reduce_scatter_single", "_reduce_scatter_base", Tensor, Tensor, c10d.ReduceScatterOptions
    )
    reduce_scatter_single_coalesced, reduce_scatter_tensor_coalesced = _renamed(
        "reduce_scatter_single_coalesced",
        "reduce_scatter_tensor_coalesced",
        list,
        list,
        c10d.ReduceScatterOptions,
    )
    all_to_all_single, alltoall_base = _renamed(
        "all_to_all_single", "alltoall_base", Tensor, Tensor, list, list, c10d.AllToAllOptions
    )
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
