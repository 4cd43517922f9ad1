"""The caller's tensor that shows which ranks of a process group are active."""

import torch

from tutti import _tensors
from tutti._errors import InvalidArgument


class ActiveRanks:
    def __init__(self, tensor: torch.Tensor, size: int) -> None:
        if tensor.dtype != torch.int32 or tensor.shape != (size,):
            raise InvalidArgument(
                f"active_ranks is {tensor.dtype} of shape {tuple(tensor.shape)}, "
                f"but must be torch.int32 of shape ({size},)"
            )
        self.is_on_host = tensor.is_cpu
        self._tensor = tensor
        self._last_mask: list[int] = []
        self._is_lent = False  # A stream, or any replay, may have written it since `_last_mask`.

    def update(self, mask: list[int]) -> None:
        """Writes a mask that the host knows, if it may differ from the tensor's."""
        if mask == self._last_mask and not self._is_lent:
            return
        if not self.is_on_host and _tensors.is_capturing():
            return  # Every replay would write this mask again.
        self._last_mask = mask
        values = torch.tensor(mask, dtype=torch.int32, device="cpu")
        with torch.inference_mode(self._tensor.is_inference()):
            self._tensor.copy_(values, non_blocking=True)

    def is_writable_on(self, device: torch.device) -> bool:
        """Whether a kernel on the device can write the tensor itself."""
        tensor = self._tensor
        return not self.is_on_host and tensor.device == device and tensor.is_contiguous()

    def lend(self) -> torch.Tensor:
        """The tensor, for a stream to write."""
        self._is_lent = True
        return self._tensor

    def new_mask(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self._tensor.shape, dtype=torch.int32, device=device)

    def copy_from(self, mask: torch.Tensor) -> None:
        """Writes a mask from `new_mask`, in the order of the current stream."""
        _tensors.copy_back(self.lend(), mask)
        mask.record_stream(torch.cuda.current_stream(mask.device))
