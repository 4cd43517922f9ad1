"""Registers the backend "tutti" with torch.distributed.

PyTorch takes either a whole ProcessGroup or, from 2.14, a Backend for one device. A ProcessGroup's
methods are called directly, which is several times quicker, but it displaces any other backend. So
tutti is a ProcessGroup when alone, and a Backend in strings such as "cpu:tutti,cuda:nccl".
"""

import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from tutti import _core, _settings
from tutti._errors import InvalidArgument, Unsupported
from tutti._group import Group
from tutti.torch._active import ActiveRanks
from tutti.torch._operations import Operations

_HAS_BACKENDS = torch.__version__ >= (2, 14)  # type: ignore[operator]
_DEVICES = ["cpu", "cuda"]


class Options:
    """The pg_options of init_process_group and new_group: tutti's settings, as keywords.

    `active_ranks`, an int32 tensor with an entry for each rank, turns `survive` on. It then shows 1
    for each rank that took part in the last call. On a GPU, it is written in stream order.
    """

    def __init__(self, *, active_ranks: torch.Tensor | None = None, **settings: object) -> None:
        if active_ranks is not None:
            settings = {"survive": True, **settings}
        _core.check_settings(_settings.encode(settings))
        self.active_ranks = active_ranks
        self.settings = settings

    def _active(self, size: int) -> ActiveRanks | None:
        return None if self.active_ranks is None else ActiveRanks(self.active_ranks, size)

    def _for_subgroup(self) -> "Options":
        """The options that a subgroup from a split inherits."""
        child = Options()
        child.settings = {**self.settings, "rejoin": False}
        return child


def _join(
    store: c10d.Store, rank: int, size: int, timeout: timedelta, name: str, options: Options
) -> Group:
    defaults = {"name": f"process group {name}", "timeout": timeout}
    # The ranks find each other through the store alone. The empty values override TUTTI_TICKET and
    # TUTTI_ADDRESS, which a launcher sets for its whole job and not for this group.
    fixed = {"rank": rank, "size": size, "ticket": "", "address": ""}
    return Group(_core.init(_settings.encode(defaults | options.settings | fixed), store))


class Backend(Operations, c10d.Backend):
    # batch_isend_irecv then returns a work for each message, as on Gloo.
    supports_coalescing = False
    supports_splitting = True

    def __init__(
        self, group: Group, timeout: timedelta, options: Options, active: ActiveRanks | None = None
    ) -> None:
        c10d.Backend.__init__(self, group.rank, group.size)
        Operations.__init__(self, group, timeout.total_seconds(), active)
        self._own_options = options
        self._torch_options = c10d.Backend.Options("tutti", timeout)

    @property
    def options(self) -> c10d.Backend.Options:
        return self._torch_options

    def split(self, store: c10d.Store, ranks: list[int], opts: Any) -> "Backend | None":
        if self.group.rank not in ranks:
            return None
        rank = ranks.index(self.group.rank)
        options = self._own_options._for_subgroup()
        group = _join(store, rank, len(ranks), opts._timeout, opts.group_name, options)
        return Backend(group, opts._timeout, options)


def _overload(name: str, options_type: type, count: int) -> Callable[..., Any]:
    """The method that takes `count` arguments and options, as PyTorch itself calls it.

    A call in another form, such as group.allreduce(tensor), goes to PyTorch's own method, which
    puts it in that form and calls back.
    """
    method = getattr(Operations, name)

    def call(self: "ProcessGroup", *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > count and isinstance(arguments[count], options_type):
            return method(self, *arguments, **keywords)
        if len(arguments) == count and (not keywords or "opts" in keywords):
            if count == 0 or name.endswith("single") or isinstance(arguments[-1], list):
                return method(self, *arguments, keywords.get("opts") or options_type())
        return getattr(dist.ProcessGroup, name)(self, *arguments, **keywords)

    return call


class ProcessGroup(Operations, dist.ProcessGroup):
    def __init__(
        self,
        store: c10d.Store,
        group: Group,
        timeout: timedelta,
        options: Options,
        active: ActiveRanks | None,
    ) -> None:
        # Older releases let no subclass pass a store.
        dist.ProcessGroup.__init__(self, group.rank, group.size)
        Operations.__init__(self, group, timeout.total_seconds(), active)
        self._store = store
        self._name = self._description = ""
        self._own_options = options
        # The Backend gives this group its devices, and serves calls through PyTorch's dispatcher.
        self._backend = Backend(group, timeout, options, active) if _HAS_BACKENDS else None
        for device in _DEVICES:
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, self._backend)
        self._set_default_backend(self.BackendType.CUSTOM)

    allreduce = _overload("allreduce", c10d.AllreduceOptions, 1)
    allreduce_coalesced = _overload("allreduce_coalesced", c10d.AllreduceCoalescedOptions, 1)
    reduce = _overload("reduce", c10d.ReduceOptions, 1)
    broadcast = _overload("broadcast", c10d.BroadcastOptions, 1)
    allgather = _overload("allgather", c10d.AllgatherOptions, 2)
    allgather_coalesced = _overload("allgather_coalesced", c10d.AllgatherOptions, 2)
    all_gather_single = _overload("all_gather_single", c10d.AllgatherOptions, 2)
    all_gather_single_coalesced = _overload("all_gather_single_coalesced", c10d.AllgatherOptions, 2)
    gather = _overload("gather", c10d.GatherOptions, 2)
    gather_single = _overload("gather_single", c10d.GatherOptions, 2)
    scatter = _overload("scatter", c10d.ScatterOptions, 2)
    reduce_scatter = _overload("reduce_scatter", c10d.ReduceScatterOptions, 2)
    reduce_scatter_single = _overload("reduce_scatter_single", c10d.ReduceScatterOptions, 2)
    reduce_scatter_single_coalesced = _overload(
        "reduce_scatter_single_coalesced", c10d.ReduceScatterOptions, 2
    )
    alltoall = _overload("alltoall", c10d.AllToAllOptions, 2)
    all_to_all_single = _overload("all_to_all_single", c10d.AllToAllOptions, 4)
    barrier = _overload("barrier", c10d.BarrierOptions, 0)

    # Aliases, most of them for older releases of PyTorch.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    recvAnysource = Operations.recv_anysource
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
        store = c10d.PrefixStore(f"{name}/", self._store)
        timeout = timeout or timedelta(seconds=self._timeout)
        options = opts if isinstance(opts, Options) else self._own_options._for_subgroup()
        active = options._active(len(ranks))
        group = _join(store, ranks.index(self.group.rank), len(ranks), timeout, name, options)
        child = ProcessGroup(store, group, timeout, options, active)
        child._name, child._description = name, group_desc or f"{self._description}:split"
        return child

    def _get_backend(self, device: torch.device) -> Any:
        if self._backend is None and device.type in _DEVICES:
            return self
        return super()._get_backend(device)

    # Before PyTorch 2.14, _get_backend returns the group itself, which needs a backend's members.
    supports_coalescing = False
    supports_splitting = True

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Nothing to do: ranks map each other's GPU memory at their first collective on it."""

    def get_group_store(self) -> c10d.Store:
        return self._store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _is_alone() -> bool:
    """Whether the group being made has no other backend. PyTorch does not pass that on."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    if frame is None or "backend_config" not in frame.f_locals:
        return not _HAS_BACKENDS  # a Backend is right in either case
    return set(frame.f_locals["backend_config"].get_device_backend_map().values()) == {"tutti"}


def _create(request: Any, pg_options: object) -> ProcessGroup | Backend:
    alone = _is_alone()
    if not alone and not _HAS_BACKENDS:
        raise Unsupported(
            f"tutti can share a process group with another backend from PyTorch 2.14, and this is "
            f'{torch.__version__}; give it a group of its own with new_group(backend="tutti")'
        )
    # Any other options are meant for another backend.
    options = pg_options if isinstance(pg_options, Options) else Options()
    store, timeout = request.store, request.timeout
    active = options._active(request.group_size)
    group = _join(store, request.group_rank, request.group_size, timeout, request.group_id, options)
    if alone:
        return ProcessGroup(store, group, timeout, options, active)
    return Backend(group, timeout, options, active)


def operations_of(group: Any) -> Operations:
    for device in group._device_types:
        backend = group._get_backend(device)
        if isinstance(backend, Operations):
            return backend
    raise InvalidArgument(f"the process group's backend is {dist.get_backend(group)}, not tutti")


def admit(group: dist.ProcessGroup | None = None) -> list[int]:
    """A collective: takes in the processes that wait to replace lost ranks, and lists them."""
    return operations_of(group or dist.distributed_c10d._get_default_group()).admit()


def register() -> None:
    dist.Backend.register_backend("tutti", _create, extended_api=True, devices=_DEVICES)
