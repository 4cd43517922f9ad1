"""PyTorch's kind of array."""

from typing import Any

import torch

from tutti import _core
from tutti._arrays import NAMES, Kind, Shape, Span, refuse_repeats, unsupported_type
from tutti._errors import Unsupported

DTYPES: list[torch.dtype] = [getattr(torch, name) for name in NAMES]
CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_CPU = torch.device("cpu")
_DEFAULT_STREAM = 1  # CUDA's other name for stream 0, and the only one that DLPack allows

for _type in (torch.Tensor, torch.nn.Parameter):
    _core.add_tensor_type(_type, CODES, torch.empty_like, torch.is_grad_enabled)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor whose memory holds the values, or an error."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if not hasattr(tensor, "trigger_wait"):  # the result of a functional collective
            raise Unsupported(f"a {type(tensor).__name__} has no memory of its own to send or fill")
        tensor = tensor.trigger_wait()
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise Unsupported(
            "the tensor is being traced by torch.vmap or torch.func; use tutti.torch.allreduce and "
            "its relatives there"
        )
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
    tensor = dense(tensor)
    span, stand_in = _stand_in(tensor, on_host)
    if later := _copy(tensor, stand_in, False):
        return *span[:2], _core.Uncopied((tensor.detach(), stand_in), later)
    store(stand_in, tensor)
    return span


def target(tensor: torch.Tensor, on_host: bool = False) -> tuple[Span, torch.Tensor | None]:
    """Where to write, and None or a stand-in that `store` must copy to the tensor afterwards."""
    if span := _core.locate_plain(tensor) or _span(tensor, on_host):
        return span, None
    tensor = dense(tensor)
    refuse_repeats(tensor.shape, tensor.stride())
    (address, size, owner), stand_in = _stand_in(tensor, on_host)
    # `fill` writes to this memory even if the program gives the tensor other memory meanwhile.
    return (address, size, (owner, tensor.detach()) if stand_in.is_cpu else owner), stand_in


def store(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Writes as the library does: unseen by autograd, and whatever the calling thread's mode."""
    with torch.inference_mode():
        dense(tensor).data.copy_(values)


def fill(tensor: torch.Tensor, values: torch.Tensor) -> _core.Copy | None:
    """What `store` does, for the thread that ends the work. None if only `store` can do it."""
    return _copy(dense(tensor), values, True)


def _copy(tensor: torch.Tensor, stand_in: torch.Tensor, to_tensor: bool) -> _core.Copy | None:
    if not tensor.is_cpu:
        return None
    width = tensor.element_size()
    signs: set[int] = set()
    if tensor.is_neg():
        if not (tensor.is_complex() or tensor.is_floating_point()):
            return None
        signs = {width // 2 - 1, width - 1} if tensor.is_complex() else {width - 1}
    if tensor.is_conj():
        signs ^= {width - 1}
    strides = [stride * width for stride in tensor.stride()]
    addresses = stand_in.data_ptr(), tensor.data_ptr()
    return _core.Copy(*addresses, width, tensor.shape, strides, [*signs], to_tensor)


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
        if x.requires_grad and torch.is_grad_enabled():
            return Tracked(x)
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

    def fill(self, x: torch.Tensor, stand_in: torch.Tensor) -> _core.Copy | None:
        return fill(x, stand_in)

    def new(self, shape: Shape, dtype: int) -> tuple[Span, Any]:
        tensor = torch.empty(shape, dtype=DTYPES[dtype], device=self._device)
        return _memory(tensor), tensor

    def export(self, holder: Any, dtype: int) -> Any:
        return holder


TORCH = Torch(_CPU)

_NO_GRADIENT = (
    "a group's methods have no gradient; use tutti.torch.allreduce and its relatives, or pass "
    "x.detach() if the result is a constant"
)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, result: list[torch.Tensor]) -> torch.Tensor:
        return result[0]

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        raise Unsupported(_NO_GRADIENT)


class Tracked(Torch):
    """The kind of one tensor that autograd tracks. A backward pass through a result is refused."""

    def __init__(self, x: torch.Tensor) -> None:
        super().__init__(x.device)
        self._x = x

    def export(self, holder: Any, dtype: int) -> Any:
        with torch.enable_grad():
            return _NoGradient.apply(self._x, [holder])

    def check_out(self) -> None:
        """A given output cannot carry the refusal. Weights, which nothing computed, need none."""
        if (self._x if self._x._base is None else self._x._base).grad_fn is not None:
            raise Unsupported(f"the input requires a gradient, but {_NO_GRADIENT}")
