"""The adapter for PyTorch's tensors. The torch.distributed backend uses its functions too."""

from typing import Any

import torch

from tutti import _core
from tutti._arrays import NAMES, Adapter, Shape, Span, check_not_expanded, unsupported_type
from tutti._errors import Unsupported

DTYPES: list[torch.dtype] = [getattr(torch, name) for name in NAMES]
CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_CPU = torch.device("cpu")
_DEFAULT_STREAM = 1  # CUDA's other name for stream 0, and the only one that DLPack allows

for _type in (torch.Tensor, torch.nn.Parameter):
    _core.register_tensor_type(_type, CODES, torch.empty_like, torch.is_grad_enabled)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Unwraps a tensor to the strided one that holds its values. Raises if there is none."""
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


def is_capturing() -> bool:
    """Whether the current stream's work goes into a CUDA graph. Asking does not start CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _memory(tensor: torch.Tensor) -> Span:
    """A call on a GPU goes on the current stream, which makes it safe for PyTorch's allocator."""
    owner: object = tensor
    if tensor.is_cuda:
        stream = torch.cuda.current_stream(tensor.device).cuda_stream
        owner = _core.GpuOwner(tensor, stream or _DEFAULT_STREAM, blocking=False)
    return tensor.data_ptr(), tensor.nbytes, owner


def _span(tensor: torch.Tensor, on_host: bool) -> Span | None:
    """The tensor's own memory, or None if the tensor has to be staged."""
    tensor = dense(tensor)
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    return None if on_host and tensor.is_cuda else _memory(tensor)


def source(tensor: torch.Tensor, copy: bool = False, on_host: bool = False) -> Span:
    if not copy and (span := _core.fast_span(tensor) or _span(tensor, on_host)):
        return span
    tensor = dense(tensor)
    span, staging = _staging(tensor, on_host)
    if deferred := _copy(tensor, staging, False):
        return *span[:2], _core.StagedInput((tensor.detach(), staging), deferred)
    copy_back(staging, tensor)
    return span


def target(
    tensor: torch.Tensor, on_host: bool = False, stage: bool = False
) -> tuple[Span, torch.Tensor | None]:
    """The span of an output, and the staging tensor to pass to `copy_back`, or None."""
    if not stage and (span := _core.fast_span(tensor) or _span(tensor, on_host)):
        return span, None
    tensor = dense(tensor)
    check_not_expanded(tensor.shape, tensor.stride())
    (address, size, owner), staging = _staging(tensor, on_host)
    # The detached tensor keeps the storage alive for `deferred_copy_back`, even if the program
    # gives the tensor other storage meanwhile.
    return (address, size, (owner, tensor.detach()) if staging.is_cpu else owner), staging


def copy_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Writes as the C library does: unseen by autograd, in or out of inference mode."""
    with torch.inference_mode():
        dense(tensor).data.copy_(values)


def deferred_copy_back(tensor: torch.Tensor, values: torch.Tensor) -> _core.StridedCopy | None:
    """`copy_back` in a form that needs no GIL, or None if the tensor has no such form."""
    return _copy(dense(tensor), values, True)


def _copy(tensor: torch.Tensor, staging: torch.Tensor, to_tensor: bool) -> _core.StridedCopy | None:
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
    addresses = staging.data_ptr(), tensor.data_ptr()
    return _core.StridedCopy(*addresses, width, tensor.shape, strides, [*signs], to_tensor)


def _staging(tensor: torch.Tensor, on_host: bool) -> tuple[Span, torch.Tensor]:
    device, pinned = (_CPU, True) if on_host and tensor.is_cuda else (tensor.device, False)
    staging = torch.empty(tensor.shape, dtype=tensor.dtype, device=device, pin_memory=pinned)
    return _memory(staging), staging


class Torch:
    is_torch = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.on_gpu = device.type == "cuda"

    def for_array(self, x: torch.Tensor) -> Adapter:
        if x.requires_grad and torch.is_grad_enabled():
            return RequiresGrad(x)
        return Torch(x.device) if x.is_cuda else TORCH

    def code(self, dtype: torch.dtype) -> int:
        code = CODES.get(dtype)
        if code is None:
            raise unsupported_type(dtype)
        return code

    def read(self, x: torch.Tensor) -> tuple[Span, int, Shape]:
        return source(x), self.code(x.dtype), x.shape

    def write(self, x: torch.Tensor) -> tuple[Span, int, Shape, Any]:
        span, staging = target(x)
        return span, self.code(x.dtype), x.shape, staging

    def copy_back(self, x: torch.Tensor, staging: torch.Tensor) -> None:
        copy_back(x, staging)

    def deferred_copy_back(
        self, x: torch.Tensor, staging: torch.Tensor
    ) -> _core.StridedCopy | None:
        return deferred_copy_back(x, staging)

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


class RequiresGrad(Torch):
    """The adapter for one tensor that autograd tracks. A backward pass through a result raises."""

    def __init__(self, x: torch.Tensor) -> None:
        super().__init__(x.device)
        self._x = x

    def export(self, holder: Any, dtype: int) -> Any:
        with torch.enable_grad():
            return _NoGradient.apply(self._x, [holder])

    def check_out(self) -> None:
        """Refuses `out`, which cannot raise in a backward pass, unless the input is a leaf."""
        if (self._x if self._x._base is None else self._x._base).grad_fn is not None:
            raise Unsupported(f"the input requires a gradient, but {_NO_GRADIENT}")
