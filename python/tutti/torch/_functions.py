"""Collectives that work under autograd, torch.compile and torch.func.

Gradients follow one rule: a value that is the same on all ranks, such as the loss, is one value,
and its gradient is whole on every rank.

There are two layers. An operator communicates, and is all that a compiled graph sees. Over it, an
autograd.Function has the rules for gradients and vmap. Both know the group only by a key.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
from torch._library.effects import EffectType
from torch.distributed.distributed_c10d import GroupName

import tutti
from tutti._errors import InvalidArgument
from tutti._group import GROUPS, Group
from tutti._init import init
from tutti.torch._backend import backend_of

AnyGroup = tutti.Group | dist.ProcessGroup | None


def allreduce(x: Tensor, group: AnyGroup = None) -> Tensor:
    """The sum of all ranks' x. The gradient of x is that of the sum, unchanged."""
    return _apply(x, "allreduce", *_identify(group)[:2], [])


def replicated(x: Tensor, group: AnyGroup = None) -> Tensor:
    """Marks an x that is equal on all ranks, but used differently. Its gradients are summed."""
    return _apply(x, "replicated", *_identify(group)[:2], [])


def allgather(x: Tensor, group: AnyGroup = None, *, rows: Sequence[int] | None = None) -> Tensor:
    """All ranks' x, joined along axis 0. The gradient of x is this rank's rows of the result's.

    If the ranks' row counts differ, `rows` must give them all.
    """
    key, rank, size = _identify(group)
    if x.dim() == 0:
        x = x.unsqueeze(0)
    return _apply(x, "allgather", key, rank, [x.shape[0]] * size if rows is None else list(rows))


def reduce_scatter(
    x: Tensor, group: AnyGroup = None, *, rows: Sequence[int] | None = None
) -> Tensor:
    """This rank's rows of the sum of all ranks' x. The gradient of x joins all ranks' gradients.

    Rank r gets rows[r] rows, by default by tutti.blocks.
    """
    key, rank, size = _identify(group)
    if x.dim() == 0:
        raise InvalidArgument("a tensor of shape () has no rows to share out")
    counts = _rows(x.shape[0], size) if rows is None else list(rows)
    return _apply(x, "reduce_scatter", key, rank, counts)


def _rows(n: int, size: int) -> list[int]:
    """The lengths of tutti.blocks, in a form that the compiler can follow for any n."""
    return [(n + size - 1 - rank) // size for rank in range(size)]


# Keys


def _identify(group: Any) -> tuple[str, int, int]:
    """The group's key, this process's rank, and the size. torch.compile traces this function."""
    if isinstance(group, Group):
        return group._key, group.rank, group.size
    key = "default" if group is None else "torch:" + group.group_name
    return key, *_rank_and_size(key)


def _rank_and_size(key: str) -> tuple[int, int]:
    group = _find(key)
    return group.rank, group.size


torch.compiler.assume_constant_result(_rank_and_size)


def _find(key: str) -> Group:
    process_group: Any
    if key.startswith("torch:"):
        process_group = _resolve_process_group(GroupName(key.removeprefix("torch:")))
    elif key != "default":
        if (group := GROUPS.get(key)) is None:
            raise InvalidArgument("this group is closed")
        return group
    elif dist.is_initialized():
        process_group = dist.group.WORLD
    else:
        return init()
    return backend_of(process_group).group


# Operators


def _find_as(key: str, rank: int) -> Group:
    group = _find(key)
    if group.rank != rank:
        raise InvalidArgument(f"this was compiled for rank {rank}, but runs on rank {group.rank}")
    return group


def _communicate(x: Tensor, name: str, key: str, rank: int, rows: list[int]) -> Tensor:
    group = _find_as(key, rank)
    out = _result_of(x, name, key, rank, rows)
    getattr(group, name)(x, out=out, **({} if name == "allreduce" else {"rows": rows}))
    return out


def _result_of(x: Tensor, name: str, key: str, rank: int, rows: list[int]) -> Tensor:
    if name == "allreduce":
        return x.new_empty(x.shape)
    if rank >= len(rows):
        raise InvalidArgument(f"rows is {rows}, but must have a count for each rank")
    return x.new_empty((sum(rows) if name == "allgather" else rows[rank], *x.shape[1:]))


_library = torch.library.Library("tutti", "DEF")
_library.define("collective(Tensor x, str name, str key, int rank, SymInt[] rows) -> Tensor")
_library.impl("collective", _communicate, "CompositeExplicitAutograd")
torch.library.register_fake("tutti::collective", _result_of, lib=_library)
# Other ranks wait for each call, so the compiler may neither drop, merge, repeat nor reorder them.
_library._register_effectful_op("tutti::collective", EffectType.ORDERED)


# Rules for autograd and vmap


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, name: str, key: str, rank: int, rows: tuple[int, ...]) -> Any:
        if name == "replicated":
            return x.view_as(x)
        return torch.ops.tutti.collective(x, name, key, rank, rows)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.call = inputs[1:]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        name, key, rank, rows = ctx.call
        if name == "allgather":
            gradient = gradient.narrow(0, sum(rows[:rank]), rows[rank])
        elif name == "reduce_scatter":
            gradient = _apply(gradient, "allgather", key, rank, rows)
        elif name == "replicated":
            gradient = _apply(gradient, "allreduce", key, rank, rows)
        return gradient, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _apply(tangent, *ctx.call)

    @staticmethod
    def vmap(_info: Any, in_dims: Any, x: Tensor, *call: Any) -> tuple[Tensor, int]:
        # One call serves the batch, whose axis must be the same on all ranks, and after the rows.
        axis = min(1, x.dim() - 1)
        return _apply(x.movedim(in_dims[0], axis), *call), axis


def _apply(x: Tensor, name: str, key: str, rank: int, rows: Sequence[int]) -> Tensor:
    result: Tensor = _Collective.apply(x, name, key, rank, tuple(rows))
    return result


# The compiler's front end cannot follow rules for jvp and vmap, but its back end can.
torch.compiler.allow_in_graph(_apply)
