"""MLX on tutti: after tutti.mlx.init(), mx.distributed uses it. See docs/guide/mlx.md."""

import functools
import os
from collections.abc import Callable
from typing import Any

import mlx.core as mx

import tutti
from tutti import _mpi

__all__ = ["init"]

_MAX_ELEMENTS = 2**31 - 1
_group: Any = None


def init(strict: bool = False, **settings: object) -> Any:
    """Joins the job as tutti.init does, and returns MLX's default mx.distributed.Group.

    With no launcher and no settings the group has one rank, which `strict` makes an error.
    """
    global _group
    world = tutti.init(strict, **settings)
    if _group is not None:
        return _group
    _mpi.join(world)
    with _mpi.offered_in("MLX_MPI_LIBNAME"):
        group = mx.distributed.init(backend="mpi")
    if world.size > 1:
        _check_default_group()
        _limit_sizes()
        # Other ranks may need the calls that this one has queued.
        _mpi.finish_at_exit(lambda: mx.synchronize(mx.default_stream(mx.cpu)))
    else:
        # MLX keeps no group of one as its default, and fails on the empty file that it gives one.
        os.environ.pop("MLX_HOSTFILE", None)
    _group = group
    return group


def _check_default_group() -> None:
    """MLX keeps the first MPI library and the first default group that it finds, for good."""
    queries = _mpi.library.tutti_mpi_rank_queries()
    mx.distributed.init().rank()
    if _mpi.library.tutti_mpi_rank_queries() == queries:
        raise tutti.InvalidArgument(
            "MLX has already chosen another backend: call tutti.mlx.init() before "
            "mx.distributed.init(), is_available() and anything that uses them"
        )


def _limit_sizes() -> None:
    """MLX cuts a count to 32 bits for MPI, which would leave most of a larger array unsent."""

    def limited(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            size = getattr(arguments[0] if arguments else keywords.get("x"), "size", 0)
            if size > _MAX_ELEMENTS:
                raise tutti.Unsupported(f"MLX passes at most {_MAX_ELEMENTS} elements, not {size}")
            return function(*arguments, **keywords)

        return call

    for name in ["all_sum", "all_max", "all_min", "all_gather", "send"]:
        setattr(mx.distributed, name, limited(getattr(mx.distributed, name)))
