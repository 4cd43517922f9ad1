"""Group.scan, built from the library's collectives and a local accumulation.

Every rank gathers all of a small array. A large one is cut into a block for each rank: an alltoall
brings a rank its block of every input, and another takes the prefixes back. Either way an element
is accumulated in rank order, so the bits are the same.
"""

import ctypes
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from tutti import _core
from tutti._arrays import DLPACK_TYPES, NUMPY, Span
from tutti._calls import (
    OPERATORS,
    CallOptions,
    blocks,
    destination,
    operator_code,
    reserved_options,
    split_span,
)
from tutti._dispatch import adapter_for
from tutti._errors import Unsupported
from tutti._group_base import GroupBase
from tutti._prefixes import Prefixes
from tutti._two_phase import TwoPhaseCall, after
from tutti._work import Work

_MAX_GATHERED_BYTES = 256 << 10  # all ranks' arrays together


def scan(
    self: GroupBase,
    x: Any,
    op: str = "sum",
    out: Any = None,
    *,
    exclusive: bool = False,
    async_op: bool = False,
    **options: Unpack[CallOptions],
) -> Any:
    """The elementwise reduction of the x of ranks 0 to this one, in rank order.

    An exclusive scan leaves this rank out, and gives rank 0 the identity of op.
    """
    op = list(OPERATORS)[operator_code(op)]
    adapter = adapter_for(x)
    if adapter.on_gpu or (out is not None and adapter_for(out).on_gpu):
        raise Unsupported("scan takes only arrays in host memory")
    source, dtype, shape = adapter.read(x)
    prefixes = Prefixes(dtype, op, bool(exclusive))
    target, finish = destination(adapter, shape, dtype, out)
    name = f"{'exclusive ' if exclusive else ''}scan, {op}, shape {tuple(shape)}"
    call = _Scan(self, source, target, dtype, prefixes, reserved_options(name, **options))
    is_small = self.size * source[1] <= _MAX_GATHERED_BYTES
    work = Work(self, call.by_gathering() if is_small else call.by_blocks(), finish)
    return work if async_op else work.wait()


class _Scan:
    """Each method returns the handle of the last collective, at whose end the target is filled."""

    def __init__(
        self,
        group: GroupBase,
        source: Span,
        target: Span,
        dtype: int,
        prefixes: Prefixes,
        options: _core.Options,
    ) -> None:
        self._group = group
        self._comm = group._comm
        self._source = source
        self._target = target
        self._dtype = dtype
        self._width = DLPACK_TYPES[dtype][1] // 8
        self._prefixes = prefixes
        self._options = options

    def by_gathering(self) -> _core.Work:
        rows = np.empty((self._group.size, self._source[1]), np.uint8)
        span = NUMPY.read(rows)[0]
        handle = self._comm.allgather(self._source, span, self._dtype, self._options, True)
        assert handle
        handle.wait()
        ranks = np.flatnonzero(handle.active()[: self._group.rank + 1])
        self._fill_target(self._prefixes.last(rows[ranks]))
        return handle

    def by_blocks(self) -> _core.Work:
        if self._comm.survives():  # A barrier tells the ranks which of them can take a block.
            barrier = self._comm.barrier(None, None, 0, self._options, True)
            return after(self._comm, barrier, self._attempt)
        return self._exchange([1] * self._group.size, self._target, lambda handle: handle)

    def _attempt(self, previous: _core.Work) -> _core.Work:
        """A rank that is lost takes its block with it, so the others then start again.

        The target may be the source, and so is written only once an attempt has succeeded.
        """
        active = previous.active()
        result = np.empty(self._target[1], np.uint8)

        def check(handle: _core.Work) -> _core.Work:
            if handle.active() != active:
                return self._attempt(handle)
            self._fill_target(result)
            return handle

        return self._exchange(
            active, NUMPY.read(result)[0], lambda last: after(self._comm, last, check)
        )

    def _exchange(
        self, active: list[int], target: Span, then: Callable[[_core.Work], _core.Work]
    ) -> _core.Work:
        """Posts the two alltoalls among the active ranks, and returns then(the second's handle)."""
        ranges = iter(blocks(self._source[1] // self._width, sum(active)))
        counts = [len(range(*next(ranges))) if takes_part else 0 for takes_part in active]
        rows = np.empty((sum(active), counts[self._group.rank] * self._width), np.uint8)

        def alltoall(sources: list[Span], targets: list[Span]) -> _core.Work:
            handle = self._comm.alltoallv(sources, targets, self._dtype, self._options, True)
            assert handle
            return handle

        def send_back(prefixes: Any) -> _core.Work:
            sources = split_span(NUMPY.read(prefixes)[0], active)
            return then(alltoall(sources, split_span(target, counts)))

        handle = alltoall(split_span(self._source, counts), split_span(NUMPY.read(rows)[0], active))
        first = Work(self._group, handle, lambda: self._prefixes.each(rows))
        last: _core.Work = TwoPhaseCall(self._comm, first, send_back).run()
        return last

    def _fill_target(self, result: Any) -> None:
        address, size, _ = self._target
        ctypes.memmove(address, result.ctypes.data, size)
