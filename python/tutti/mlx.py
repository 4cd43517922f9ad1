"""MLX on tutti: after tutti.mlx.init(), mx.distributed uses it. See docs/guide/mlx.md."""

import atexit
import functools
import os
from collections.abc import Callable
from typing import Any

import mlx.core as mx

import tutti
from tutti import _mpi

__all__ = ["init"]

_Call = Callable[..., Any]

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
        for name in ["all_sum", "all_max", "all_min", "all_gather", "send"]:
            setattr(mx.distributed, name, _limited(getattr(mx.distributed, name)))
        mx.distributed.all_gather = _right_under_vmap(mx.distributed.all_gather)
        _mpi.queues.append(lambda: mx.synchronize(mx.default_stream(mx.cpu)))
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


def _limited(function: _Call) -> _Call:
    """MLX cuts a count to 32 bits for MPI, which would leave most of a larger array unsent."""

    @functools.wraps(function)
    def call(x: Any, *arguments: Any, **keywords: Any) -> Any:
        if getattr(x, "size", 0) > _MAX_ELEMENTS:
            raise tutti.Unsupported(f"MLX passes at most {_MAX_ELEMENTS} elements, not {x.size}")
        return function(x, *arguments, **keywords)

    return call


def _right_under_vmap(all_gather: _Call) -> _Call:
    """MLX's own rule joins the ranks' arrays along the first axis, even if that is the batch's."""

    @functools.wraps(all_gather)
    def call(x: Any, **keywords: Any) -> Any:
        def on_batch(batch: Any, axis: int) -> tuple[Any, int]:
            batch = mx.moveaxis(batch, axis, -1) if batch.ndim > 1 else batch[None]
            return call(batch, **keywords), batch.ndim - 1

        if not isinstance(x, mx.array):
            return all_gather(x, **keywords)
        custom = mx.custom_function(lambda x: all_gather(x, **keywords))
        custom.vmap(on_batch)
        return custom(x)

    return call


atexit.register(_mpi.finish)
