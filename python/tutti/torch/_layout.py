"""Allreduce and broadcast of large tensors in the order of their memory, such as channels_last.

Sending a tensor in memory order needs no copy, but is right only if the ranks have the same layout.
So a small allreduce, the layout exchange, is posted before the call and picks a common layout: the
root's for a broadcast, the ranks' own if they agree, and otherwise C order. No rank blocks on the
exchange. A rank with another layout permutes its elements when the exchange and the call end.
"""

import functools

import numpy as np
from torch import Tensor

from tutti import _arrays, _core, _tensors
from tutti._arrays import Span
from tutti._calls import OPERATORS

_C_LAYOUT = (0,) * (1 + 2 * _core.MAX_AXES)  # python/core/layout.hpp describes a Layout.


class CommonLayout:
    """`view` is the tensor as the call takes it: in the order of its memory, if that is dense."""

    def __init__(self, tensor: Tensor, root: int | None) -> None:
        self.view = _tensors.dense(tensor)
        self._root = root
        self._local = _C_LAYOUT
        if self.view.is_cpu and not self.view.is_contiguous():
            self._permute()

    def propose(self, comm: _core.Communicator, target: Span, timeout: float | None) -> Span:
        """Posts the exchange. Returns `target` with an owner that also holds the proposals."""
        address, size, owner = target
        self._is_root = self._root == comm.rank
        self._proposals = _proposal(self._local, self._root is None or self._is_root).copy()
        span, dtype, _ = _arrays.NUMPY.read(self._proposals)
        count, name = self.view.numel(), "allreduce" if self._root is None else "broadcast"
        options = _core.Options(timeout, f"layout for the {name} of {count} x {self.view.dtype}")
        self._arguments = address, count, size // count, self._local, span[0]
        span = *span[:2], (self._proposals, owner)
        self._exchange = comm.allreduce(span, span, dtype, OPERATORS["bor"], options, True)
        assert self._exchange
        self._exchange.set_seen(True)  # If the exchange fails, so does the call.
        if self._root is None and self._local != _C_LAYOUT:
            self._exchange.on_success(_core.Relayout(*self._arguments, True))
        return address, size, span[2]

    def restore(self, handle: _core.Work | None) -> None:
        """Puts the result in this rank's layout, now or as the posted call ends."""
        if self._is_root or (self._root is None and self._local == _C_LAYOUT):
            return
        relayout = _core.Relayout(*self._arguments, False)
        if handle:
            handle.on_success(relayout)
        else:
            relayout()

    def _permute(self) -> None:
        squeezed = self.view.detach().squeeze()
        axes = sorted(range(squeezed.dim()), key=squeezed.stride, reverse=True)
        view = squeezed.permute(axes)
        spare = (0,) * (_core.MAX_AXES - len(axes))
        if view.is_contiguous() and len(axes) <= _core.MAX_AXES:
            self.view, self._local = view, (len(axes), *squeezed.shape, *spare, *axes, *spare)


@functools.lru_cache(maxsize=256)
def _proposal(layout: tuple[int, ...], proposes: bool) -> np.ndarray:
    words = np.array(layout, np.int64)
    return np.stack([words, ~words]) * proposes
