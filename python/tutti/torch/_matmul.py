"""The fused product under autograd, torch.compile and torch.func, layered as _functions.py is."""

from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from tutti._errors import InvalidArgument, Unsupported
from tutti._fused import Weights
from tutti.torch._functions import AnyGroup, _apply, _find_as, _identify, _library, _rows


def matmul_reduce_scatter(
    a: Tensor,
    b: Tensor | Weights,
    bias: Tensor | None = None,
    row_scale: Tensor | None = None,
    column_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    mode: str = "auto",
    *,
    bias_place: str = "after_sum",
    group: AnyGroup = None,
) -> Tensor:
    """This rank's rows of the sum of all ranks' a @ b, as Group.matmul_reduce_scatter.

    Floats have gradients, unless b has been prepared. A bias after the sum is one value, which
    is the same on all ranks.
    """
    key, rank, size = _identify(group)
    if a.dim() != 2 or len(b.shape) != 2:
        shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
        raise InvalidArgument(f"a and b have the shapes {shapes}, but must be matrices")
    out_dtype = out_dtype or (a.dtype if a.is_floating_point() else torch.float32)
    call = out_dtype, mode, bias_place, key, rank, size
    is_scaled = row_scale is not None or column_scale is not None
    if isinstance(b, Tensor) and a.is_floating_point() and not is_scaled:
        return _multiply(a, b, bias, *call)

    inputs = a, b, bias, row_scale, column_scale
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        raise Unsupported(
            "a product with int8, scales or prepared weights has no gradient; use torch.no_grad()"
        )
    result: Tensor = (_compute if isinstance(b, Weights) else _operator)(*inputs, *call)
    return result


# The operator


def _compute(a: Tensor, b: Any, bias: Any, row_scale: Any, column_scale: Any, *call: Any) -> Any:
    out_dtype, mode, bias_place, key, rank, _ = call
    return _find_as(key, rank).matmul_reduce_scatter(
        a, b, bias, row_scale, column_scale, out_dtype, mode, bias_place=bias_place
    )


def _empty_result(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    *_, out_dtype, _, _, _, rank, size = rest
    return a.new_empty((_rows(a.shape[0], size)[rank], b.shape[1]), dtype=out_dtype)


_library.define(
    "matmul_reduce_scatter(Tensor a, Tensor b, Tensor? bias, Tensor? row_scale, "
    "Tensor? column_scale, ScalarType out_dtype, str mode, str bias_place, str key, int rank, "
    "int size) -> Tensor"
)
_library.impl("matmul_reduce_scatter", _compute, "CompositeExplicitAutograd")
torch.library.register_fake("tutti::matmul_reduce_scatter", _empty_result, lib=_library)
_library._register_effectful_op("tutti::matmul_reduce_scatter", EffectType.ORDERED)
_operator = torch.ops.tutti.matmul_reduce_scatter.default


# Rules for autograd and vmap


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(a: Tensor, b: Tensor, bias: Tensor | None, *call: Any) -> Any:
        return _operator(a, b, bias, None, None, *call)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        tensors, ctx.call = inputs[:3], inputs[3:]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        a, b, bias = ctx.saved_tensors
        _, _, bias_place, key, rank, size = ctx.call
        whole = _apply(gradient, "allgather", key, rank, _rows(a.shape[0], size))
        # Each rank uses the whole gradient differently, which a second derivative must know.
        own = _apply(whole, "replicated", key, rank, [])
        needs_a, needs_b, needs_bias, *_ = ctx.needs_input_grad
        of_bias = own if bias_place.strip().lower() == "before_scaling" else whole
        return (
            own.to(a.dtype) @ b.T if needs_a else None,
            a.T @ own.to(a.dtype) if needs_b else None,
            of_bias.sum(0, dtype=torch.float32).to(bias.dtype).view_as(bias)
            if needs_bias
            else None,
            *[None] * len(ctx.call),
        )

    @staticmethod
    def jvp(ctx: Any, of_a: Tensor, of_b: Tensor, of_bias: Tensor | None, *_: None) -> Tensor:
        a, b, _bias = ctx.saved_tensors
        return _multiply(torch.cat([of_a, a], 1), torch.cat([b, of_b]), of_bias, *ctx.call)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> tuple[Tensor, int]:
        def item(index: int) -> list[Any]:
            pairs = zip(inputs, in_dims, strict=True)
            return [x if axis is None else x.select(axis, index) for x, axis in pairs]

        return torch.stack([_multiply(*item(index)) for index in range(info.batch_size)]), 0


def _multiply(*inputs: Any) -> Tensor:
    result: Tensor = _Product.apply(*inputs)
    return result


torch.compiler.allow_in_graph(_multiply)
