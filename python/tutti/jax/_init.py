"""The start and the end of a JAX job."""

import jax

import tutti
from tutti import _mpi
from tutti.jax import _groups, _trampoline
from tutti.jax._coordinator import Coordinator

_has_started = False


def init(strict: bool = False, **settings: object) -> tutti.Group:
    """Joins the job as tutti.init does, in place of jax.distributed.initialize.

    With no launcher and no settings JAX stays a single process, which `strict` makes an error.
    """
    global _has_started
    world = tutti.init(strict, **settings)
    if _has_started or world.size == 1:
        return world
    _mpi.join(world)
    _trampoline.bind()
    coordinator = Coordinator(world)
    jax.config.update("jax_cpu_collectives_implementation", "mpi")
    _groups.prepare_at_each_load()
    _mpi.finish_at_exit(lambda: _finish(coordinator))
    _has_started = True
    return world


def _finish(coordinator: Coordinator) -> None:
    """JAX's shutdown waits for all ranks, so none may be left waiting for this one in a call."""
    _groups.await_dispatched()
    _mpi.library.tutti_mpi_leave()
    coordinator.close()
