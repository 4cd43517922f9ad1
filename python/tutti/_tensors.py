"""PyTorch's kind of array."""

from typing import Any

import torch

from tutti import _core
from tutti._arrays import NAMES, Kind, Shape, Span, unsupported_type
from tutti._errors import Unsupported

DTYPES: list[torch.dtype] = [getattr(torch, name) for name in NAMES]
CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_CPU = torch.device("cpu")
_DEFAULT_STREAM = 1  # CUDA's other name for stream 0, and the only one that DLPack allows

for _type in (torch.Tensor, torch.nn.Parameter):
    _core.add_tensor_type(_type, CODES, torch.empty_like)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor whose memory holds the values, or an error."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if not hasattr(tensor, "trigger_wait"):  # the result of a functional collective
            raise Unsupported(f"a {type(tensor).__name__} has no memory of its own to send or fill")
        tensor = tensor.trigger_wait()
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout is not torch.strided:
        raise Unsupported(
            f"expected a dense CPU or CUDA tensor, not {tensor.layout} on {tensor.device}"
        )
    return tensor


def _memory(tensor: torch.Tensor) -> Span:
    """A call on a GPU goes on the current stream, which makes it safe for PyTorch's allocator."""
    owner: object = tensor
    if tensor.is_cuda:
        stream = torch.cuda.current_stream(tensor.device).cuda_stream
        owner = _core.OnGpu(tensor, stream or _DEFAULT_STREAM, blocks=False)
    return tensor.data_ptr(), tensor.nbytes, owner


def _span(tensor: torch.Tensor, on_host: bool) -> Span | None:
    """Its memory, if that holds its values in order, and lies where it must."""
    tensor = dense(tensor)
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    return None if on_host and tensor.is_cuda else _memory(tensor)


def source(tensor: torch.Tensor, copy: bool = False, on_host: bool = False) -> Span:
    if not copy and (span := _core.locate_plain(tensor) or _span(tensor, on_host)):
        return span
    span, copied = _stand_in(tensor, on_host)
    store(copied, dense(tensor))
    return span


def target(tensor: torch.Tensor, on_host: bool = False) -> tuple[Span, torch.Tensor | None]:
    """Where to write, and None or a stand-in that `store` must copy to the tensor afterwards."""
    if span := _core.locate_plain(tensor) or _span(tensor, on_host):
        return span, None
    return _stand_in(tensor, on_host)


def store(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Writes as the library does: unseen by autograd, and whatever the calling thread's mode."""
    with torch.inference_mode():
        dense(tensor).data.copy_(values)


def _stand_in(tensor: torch.Tensor, on_host: bool) -> tuple[Span, torch.Tensor]:
    device, pinned = (_CPU, True) if on_host and tensor.is_cuda else (tensor.device, False)
    stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device=device, pin_memory=pinned)
    return _memory(stand_in), stand_in


class Torch:
    is_torch = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.on_gpu = device.type == "cuda"

    def of(self, x: torch.Tensor) -> Kind:
        return Torch(x.device) if x.is_cuda else TORCH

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
        if self.on_gpu:  # a wait may come on another stream than the call did
            stand_in.record_stream(torch.cuda.current_stream(self._device))

    def new(self, shape: Shape, dtype: int) -> tuple[Span, Any]:
        tensor = torch.empty(shape, dtype=DTYPES[dtype], device=self._device)
        return _memory(tensor), tensor

    def export(self, holder: Any, dtype: int) -> Any:
        return holder


TORCH = Torch(_CPU)
