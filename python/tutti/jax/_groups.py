"""Tells the MPI library the members of each group before XLA needs the group.

compat/mpi/trampoline.cpp says why. The groups are read from each program that JAX loads. For a new
one, the library is given its members, and a small program then makes XLA ask for just that group.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import pxla

import tutti
from tutti import _mpi
from tutti.jax import _hlo

_lock = threading.Lock()
_known: set[tuple[Any, ...]] = set()


def prepare_at_each_load() -> None:
    """Every program passes here, whether it was compiled, found in a cache or deserialised."""
    load = pxla.UnloadedMeshExecutable.load

    @functools.wraps(load)
    def prepare_and_load(self: Any) -> Any:
        if self.backend.platform == "cpu" and len(self.device_list) > 1:
            _prepare(self.xla_executable, list(self.device_list))
        return load(self)

    pxla.UnloadedMeshExecutable.load = prepare_and_load  # type: ignore[method-assign]


def _prepare(executable: Any, devices: list[Any]) -> None:
    for positions in _hlo.groups_in(executable, len(devices)):
        group = tuple(devices[position] for position in positions)
        ranks = [device.process_index for device in group]
        if group in _known or jax.process_index() not in ranks:
            continue
        if jax.local_device_count("cpu") > 1:
            raise tutti.Unsupported("XLA's collectives on MPI need one CPU device for each process")
        _known.add(group)
        # A new thread has none of the caller's traces, meshes or other contexts.
        thread = threading.Thread(target=_ask_for, args=(group, ranks))
        thread.start()
        thread.join()


def _ask_for(group: tuple[Any, ...], ranks: list[int]) -> None:
    # A permutation in which one device keeps its own data sends nothing, and so waits for no rank.
    mesh = jax.sharding.Mesh(np.array(group), "group")
    everywhere = jax.sharding.PartitionSpec()
    program = jax.shard_map(
        lambda: jax.lax.ppermute(jax.lax.axis_index("group"), "group", [(0, 0)]),
        mesh=mesh, in_specs=(), out_specs=everywhere, check_vma=False,
    )
    with _lock:
        _mpi.library.tutti_mpi_prepare_split((ctypes.c_int * len(ranks))(*ranks), len(ranks))
        jax.jit(program)().block_until_ready()


def await_dispatched() -> None:
    pass
