"""PyTorch's kind of array."""

from typing import Any

import torch

from tutti import _core
from tutti._arrays import NAMES, Shape, Span, unsupported_type
from tutti._errors import Unsupported

DTYPES: list[torch.dtype] = [getattr(torch, name) for name in NAMES]
CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_CPU = torch.device("cpu")

for _type in (torch.Tensor, torch.nn.Parameter):
    _core.add_tensor_type(_type, CODES, torch.empty_like)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor whose memory holds the values, or an error."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if not hasattr(tensor, "trigger_wait"):  # the result of a functional collective
            raise Unsupported(f"a {type(tensor).__name__} has no memory of its own to send or fill")
        tensor = tensor.trigger_wait()
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        raise Unsupported(f"expected a dense CPU tensor, not {tensor.layout} on {tensor.device}")
    return tensor


def _span(tensor: torch.Tensor) -> Span | None:
    """Its memory, if that holds its values in order."""
    tensor = _dense(tensor)
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    return tensor.data_ptr(), tensor.nbytes, tensor


def source(tensor: torch.Tensor, copy: bool = False) -> Span:
    if not copy and (span := _core.locate_plain(tensor) or _span(tensor)):
        return span
    span, copied = _new(tensor.shape, tensor.dtype)
    store(copied, _dense(tensor))
    return span


def target(tensor: torch.Tensor) -> tuple[Span, torch.Tensor | None]:
    """Where to write, and None or a stand-in that `store` must copy to the tensor afterwards."""
    if span := _core.locate_plain(tensor) or _span(tensor):
        return span, None
    return _new(tensor.shape, tensor.dtype)


def store(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Writes as the library does: unseen by autograd, and whatever the calling thread's mode."""
    with torch.inference_mode():
        _dense(tensor).data.copy_(values)


def _new(shape: Shape, dtype: torch.dtype) -> tuple[Span, torch.Tensor]:
    tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    return (tensor.data_ptr(), tensor.nbytes, tensor), tensor


class Torch:
    is_torch = True

    def code(self, dtype: torch.dtype) -> int:
        code = CODES.get(dtype)
        if code is None:
            raise unsupported_type(dtype)
        return code

    def read(self, x: torch.Tensor) -> tuple[Span, int, Shape]:
        return source(x), self.code(x.dtype), x.shape

    def write(self, x: torch.Tensor) -> tuple[Span, int, Shape, Any]:
        span, stand_in = target(x)
        return span, self.code(x.dtype), x.shape, stand_in

    def store(self, x: torch.Tensor, stand_in: torch.Tensor) -> None:
        store(x, stand_in)

    def new(self, shape: Shape, dtype: int) -> tuple[Span, Any]:
        return _new(shape, DTYPES[dtype])

    def export(self, holder: Any, dtype: int) -> Any:
        return holder


TORCH = Torch()
