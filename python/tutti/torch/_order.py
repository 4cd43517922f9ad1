"""Allreduce and broadcast of large tensors in the order of their memory, such as channels_last.

That needs no copy, but is right only if the ranks have one order. So a small round goes ahead of
the call, and finds a common order: a broadcast's root's, or that of all ranks, or else C's. Nobody
waits for the round. A rank with another order moves its elements as the round and the call end.
"""

import functools

import numpy as np
from torch import Tensor

from tutti import _arrays, _core, _tensors
from tutti._arrays import Span
from tutti._calls import OPERATORS

_C_ORDER = (0,) * (1 + 2 * _core.MOST_AXES)  # python/core/layout.hpp describes an order.


class CommonOrder:
    """`view` is the tensor as the call takes it: in the order of its memory, if that is dense."""

    def __init__(self, tensor: Tensor, root: int | None) -> None:
        self.view = _tensors.dense(tensor)
        self._root = root
        self._mine = _C_ORDER
        if self.view.is_cpu and not self.view.is_contiguous():
            self._permute()

    def propose(self, comm: _core.Communicator, target: Span, timeout: float | None) -> Span:
        """Posts the round. Gives `target` with an owner that also holds the round's result."""
        address, size, owner = target
        self._is_root = self._root == comm.rank
        self._proposals = _proposal(self._mine, self._root is None or self._is_root).copy()
        span, dtype, _ = _arrays.NUMPY.read(self._proposals)
        count, name = self.view.numel(), "allreduce" if self._root is None else "broadcast"
        options = _core.Options(timeout, f"layout for the {name} of {count} x {self.view.dtype}")
        self._arguments = address, count, size // count, self._mine, span[0]
        span = *span[:2], (self._proposals, owner)
        self._round = comm.allreduce(span, span, dtype, OPERATORS["bor"], options, True)
        assert self._round
        self._round.set_seen(True)  # If it fails, so does the call.
        if self._root is None and self._mine != _C_ORDER:
            self._round.on_success(_core.Reorder(*self._arguments, True))
        return address, size, span[2]

    def restore(self, handle: _core.Work | None) -> None:
        """Puts the result in this rank's order, now or as the posted call ends."""
        if self._is_root or (self._root is None and self._mine == _C_ORDER):
            return
        reorder = _core.Reorder(*self._arguments, False)
        if handle:
            handle.on_success(reorder)
        else:
            reorder()

    def _permute(self) -> None:
        squeezed = self.view.detach().squeeze()
        axes = sorted(range(squeezed.dim()), key=squeezed.stride, reverse=True)
        view = squeezed.permute(axes)
        spare = (0,) * (_core.MOST_AXES - len(axes))
        if view.is_contiguous() and len(axes) <= _core.MOST_AXES:
            self.view, self._mine = view, (len(axes), *squeezed.shape, *spare, *axes, *spare)


@functools.lru_cache(maxsize=256)
def _proposal(order: tuple[int, ...], counts: bool) -> np.ndarray:
    words = np.array(order, np.int64)
    return np.stack([words, ~words]) * counts
