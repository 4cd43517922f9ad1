"""Registers the backend "tutti" with torch.distributed, and makes its process groups."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from tutti import _core, _settings
from tutti._errors import InvalidArgument, Unsupported
from tutti._group import Group
from tutti.torch import _joining
from tutti.torch._base_backend import DEVICES, BackendArguments, BaseBackend, set_backend
from tutti.torch._c10d import HAS_PYTHON_BACKENDS, HAS_PYTHON_WORKS, Backend
from tutti.torch._callers import locals_of_caller
from tutti.torch._options import Options
from tutti.torch._process_group import ProcessGroup
from tutti.torch._reconfigure import ReconfigurableGroup
from tutti.torch._work import show_failures_in_wrapped_works


class _Joined:
    """The pg_options by which `init` hands its group to `_create`."""

    def __init__(self, arguments: BackendArguments) -> None:
        self.arguments = arguments


def init(
    timeout: timedelta | float = dist.default_pg_timeout,
    *,
    active_ranks: torch.Tensor | None = None,
    **settings: object,
) -> None:
    """As init_process_group("tutti"), under any launcher that tutti knows, and with no store.

    PyTorch's usual store lives in rank 0, so this is the way to a job that outlives that rank.
    """
    if dist.is_initialized():
        raise InvalidArgument("torch.distributed already has a default process group")
    if not isinstance(timeout, timedelta):
        timeout = timedelta(seconds=timeout)
    options = Options(active_ranks=active_ranks, **settings)
    group = Group(_core.init(_settings.encode(_joining.settings_of(options, "0", timeout))))
    place = {"rank": group.rank, "world_size": group.size, "store": _joining.NO_STORE}
    joined = _Joined((group, None, timeout, options))
    dist.init_process_group("tutti", timeout=timeout, pg_options=joined, **place)  # type: ignore[arg-type]


def new_process_group(
    store: c10d.Store, rank: int, size: int, timeout: timedelta, options: Options | None = None
) -> dist.ProcessGroup:
    """A process group that torch.distributed has no record of."""
    options = options or Options()
    settings = _joining.settings_of(options, "of a store", timeout)
    arguments = _joining.through_store(store, rank, size, settings), store, timeout, options
    if not HAS_PYTHON_WORKS:
        return _own_process_group(arguments)
    group = dist.ProcessGroup(store, rank, size)
    set_backend(group, Backend(*arguments))
    return group


def backend_of(group: dist.ProcessGroup | None) -> BaseBackend:
    group = group or dist.distributed_c10d._get_default_group()
    if (backend := _find_backend(group)) is None:
        raise InvalidArgument(
            f"the process group's backend is {dist.get_backend(group)}, not tutti"
        )
    return backend


def admit(group: dist.ProcessGroup | None = None) -> list[int]:
    """A collective: takes in the processes that wait to replace lost ranks, and lists them."""
    return backend_of(group).admit()


def active_ranks(group: dist.ProcessGroup | None = None) -> list[int]:
    """The group's ranks that took part in its last collective."""
    return [rank for rank, is_active in enumerate(backend_of(group).group.active) if is_active]


def register() -> None:
    dist.Backend.register_backend("tutti", _create, extended_api=True, devices=DEVICES)


if HAS_PYTHON_WORKS:
    show_failures_in_wrapped_works()


def _find_backend(group: Any) -> BaseBackend | None:
    if isinstance(group, BaseBackend):
        return group
    for device in group._device_types:
        backend = group._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
        if isinstance(backend, BaseBackend):
            return backend
    return None


def _create(request: Any, pg_options: object) -> dist.ProcessGroup | Backend:
    # Any other options are meant for another backend.
    options = pg_options if isinstance(pg_options, Options) else Options()
    if HAS_PYTHON_WORKS and not request.enable_reconfigure:
        return Backend(*_join(request, pg_options, options))

    # A ProcessGroup from here displaces any other backend, and PyTorch does not pass those on.
    creator = locals_of_caller("_new_process_group_helper")
    config = creator.get("backend_config")
    is_alone = not config or set(config.get_device_backend_map().values()) == {"tutti"}
    if getattr(request, "enable_reconfigure", False):
        if not (HAS_PYTHON_WORKS and is_alone):
            raise Unsupported("reconfigure needs PyTorch 2.16, and a group with no other backend")
        return ReconfigurableGroup(request, options)
    if is_alone:
        group = _own_process_group(_join(request, pg_options, options))
        group.bound_device_id = creator.get("device_id")
        return group
    if not HAS_PYTHON_BACKENDS:
        raise Unsupported(
            f"tutti can share a process group with another backend from PyTorch 2.14, and this is "
            f'{torch.__version__}; give it a group of its own with new_group(backend="tutti")'
        )
    return Backend(*_join(request, pg_options, options))


def _own_process_group(arguments: BackendArguments) -> ProcessGroup:
    return ProcessGroup(*arguments, backend=Backend if HAS_PYTHON_BACKENDS else None)


def _join(request: Any, pg_options: object, options: Options) -> BackendArguments:
    if isinstance(pg_options, _Joined):
        return pg_options.arguments
    store, name, timeout = request.store, request.group_id, request.timeout
    world = _find_backend(dist.group.WORLD) if dist.is_initialized() else None
    # A group that asks to survive meets through the store, where its replacements can find it.
    inherits = world and world._survives and not options._is_on("survive")
    if world and (inherits or world._store is None):
        return world._split(store, request.global_ranks_in_group, name, timeout, options)
    settings = _joining.settings_of(options, name, timeout)
    group = _joining.through_store(store, request.group_rank, request.group_size, settings)
    return group, store, timeout, options
