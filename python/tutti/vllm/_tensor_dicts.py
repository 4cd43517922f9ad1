"""The dictionaries of tensors that one stage of a pipeline sends to the next.

A dictionary travels as two messages: two lengths, and then a buffer. The buffer holds a pickle of
everything but the tensors' elements, followed by those, each tensor on a cache line of its own.
"""

import math
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch

from tutti._group import Group
from tutti._work import Work

_TAG = 1  # vLLM's plain sends have tag 0.
_ALIGNMENT = 64


class _Slot(NamedTuple):
    """A tensor's place among the elements."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def view_of(self, elements: torch.Tensor) -> torch.Tensor:
        end = self.offset + math.prod(self.shape) * self.dtype.itemsize
        return elements[self.offset : end].view(self.dtype).view(self.shape)


def send(group: Group, values: dict[str, Any], dst: int) -> list[Work[None]]:
    """Sends a copy in the background, so that the stage can start on its next batch."""
    outline, slots, size = dict(values), {}, 0
    for key, x in values.items():
        if isinstance(x, torch.Tensor):
            outline[key] = slots[key] = _Slot(size, x.dtype, tuple(x.shape))
            size += _aligned(x.nbytes)
    pickled = pickle.dumps(outline)
    buffer, head, elements = _new_buffer(len(pickled), size)
    head[:] = pickled
    for key, slot in slots.items():
        slot.view_of(elements).copy_(values[key].detach())
    messages = np.array([len(pickled), size], np.int64), buffer
    return [group.send(message, dst, _TAG, async_op=True) for message in messages]


def recv(group: Group, src: int) -> dict[str, Any]:
    """Waits with no timeout, since the stage before may be idle. Its death still ends the wait."""
    lengths = group.recv(2, np.int64, src, _TAG, timeout=math.inf)
    buffer, head, elements = _new_buffer(*lengths.tolist())
    group.recv_like(buffer, src, _TAG, out=buffer)
    outline = pickle.loads(head)
    return {key: x.view_of(elements) if isinstance(x, _Slot) else x for key, x in outline.items()}


def _new_buffer(head_size: int, size: int) -> tuple[torch.Tensor, memoryview, torch.Tensor]:
    """A buffer, and its two parts."""
    buffer = torch.empty(_aligned(head_size) + size, dtype=torch.uint8)
    return buffer, buffer.numpy().data[:head_size], buffer[_aligned(head_size) :]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
