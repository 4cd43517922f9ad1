"""JAX on tutti: after tutti.jax.init(), its collectives on CPUs use it. See docs/guide/jax.md."""

from tutti import _mpi

with _mpi.offered_in("MPITRAMPOLINE_LIB"):
    import jax as _jax  # noqa: F401 (jaxlib reads the variable while it is imported)

from tutti.jax._init import init

__all__ = ["init"]
