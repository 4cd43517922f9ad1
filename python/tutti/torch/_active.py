"""The caller's tensor that shows which ranks of a process group are active."""

import torch

from tutti._errors import InvalidArgument


class ActiveRanks:
    def __init__(self, tensor: torch.Tensor, size: int) -> None:
        if tensor.dtype != torch.int32 or tensor.shape != (size,):
            raise InvalidArgument(
                f"active_ranks is {tensor.dtype} of shape {tuple(tensor.shape)}, "
                f"but must be torch.int32 of shape ({size},)"
            )
        self._tensor = tensor
        self._last_mask: list[int] = []

    def update(self, mask: list[int]) -> None:
        """Writes the mask only if it has changed, since the tensor may be on a GPU."""
        if mask != self._last_mask:
            self._last_mask = mask
            with torch.inference_mode(self._tensor.is_inference()):
                self._tensor.copy_(torch.tensor(mask, dtype=torch.int32, device="cpu"))
