"""Tells the MPI library the members of each group before XLA needs the group.

compat/mpi/trampoline.cpp says why. The groups are read from each program that JAX loads. For a new
one, the library is given its members, and a small program then makes XLA ask for just that group.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import pxla

import tutti
from tutti import _mpi
from tutti.jax import _hlo

_Program = Callable[[], jax.Array]

_THREAD_NAME = "tutti-jax-groups"
_lock = threading.Lock()
# For each group that XLA has, its small program.
_programs: dict[tuple[Any, ...], _Program] = {}


def prepare_at_each_load() -> None:
    """Every program passes here, whether it was compiled, found in a cache or deserialised."""
    load = pxla.UnloadedMeshExecutable.load

    @functools.wraps(load)
    def prepare_and_load(self: Any) -> Any:
        is_ours = threading.current_thread().name == _THREAD_NAME
        if self.backend.platform == "cpu" and len(self.device_list) > 1 and not is_ours:
            _prepare(self.xla_executable, list(self.device_list))
        return load(self)

    pxla.UnloadedMeshExecutable.load = prepare_and_load  # type: ignore[method-assign]


def await_dispatched() -> None:
    """JAX runs a process's programs in order, so they have all ended when one more has."""
    if _programs:
        next(iter(_programs.values()))().block_until_ready()


def _prepare(executable: Any, devices: list[Any]) -> None:
    for positions in _hlo.groups_in(executable, len(devices)):
        if jax.local_device_count("cpu") > 1:
            raise tutti.Unsupported("XLA's collectives on MPI need one CPU device in each process")
        group = tuple(devices[position] for position in positions)
        with _lock:
            if group not in _programs and jax.local_devices(backend="cpu")[0] in group:
                _programs[group] = _on_new_thread(functools.partial(_ask_for, group))


def _on_new_thread(function: Callable[[], _Program]) -> _Program:
    """It has none of the caller's traces or meshes. A pool would end with the main thread."""
    future: Future[_Program] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    return future.result()


def _ask_for(group: tuple[Any, ...]) -> _Program:
    def keep_own_data() -> jax.Array:
        """This permutation sends nothing, and so waits for no other rank."""
        return jax.lax.ppermute(jax.lax.axis_index("group"), "group", [(0, 0)])  # type: ignore[no-any-return]

    mesh, whole = jax.sharding.Mesh(np.array(group), "group"), jax.sharding.PartitionSpec()
    mapped = jax.shard_map(keep_own_data, mesh=mesh, in_specs=(), out_specs=whole, check_vma=False)
    program: _Program = jax.jit(mapped).lower().compile()
    ranks = (ctypes.c_int * len(group))(*(device.process_index for device in group))
    _mpi.library.tutti_mpi_prepare_split(ranks, len(group))
    program().block_until_ready()
    return program
