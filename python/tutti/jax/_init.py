"""The start and the end of a JAX job."""

import atexit

import jax

import tutti
from tutti import _mpi
from tutti.jax import _groups, _trampoline
from tutti.jax._coordinator import Coordinator

_job: tuple[tutti.Group, Coordinator] | None = None


def init(strict: bool = False, **settings: object) -> tutti.Group:
    """Joins the job as tutti.init does, in place of jax.distributed.initialize.

    With no launcher and no settings JAX stays a single process, which `strict` makes an error.
    """
    global _job
    world = tutti.init(strict, **settings)
    if _job is not None or world.size == 1:
        return world
    _mpi.join(world)
    _trampoline.bind()
    _job = world, Coordinator(world)
    jax.config.update("jax_cpu_collectives_implementation", "mpi")
    _groups.prepare_at_each_load()
    _mpi.queues.append(_groups.await_dispatched)
    # The ranks exchange their devices here, where none can be late or have gone.
    jax.devices()
    return world


def _leave() -> None:
    """JAX's shutdown waits for all ranks, so none may be left waiting for this one in a call."""
    if _job is None:
        return
    world, coordinator = _job
    _mpi.library.tutti_mpi_leave()
    world._comm.close_in_background()  # type: ignore[attr-defined]
    coordinator.close()


atexit.register(_mpi.finish, _leave)
