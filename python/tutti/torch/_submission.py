"""Turns a call on tensors into one of the library, on the host or on a stream, and into a work."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tutti import _core, _tensors
from tutti._calls import OPERATORS
from tutti._errors import InvalidArgument, PeerLost
from tutti._group import Group
from tutti.torch import _callers, _work
from tutti.torch._active import ActiveRanks
from tutti.torch._interpreter import shorten_switch_interval
from tutti.torch._layout import CommonLayout
from tutti.torch._stream import Enqueue, Streams
from tutti.torch._work import BaseWork, StagedOutputs, Tensors, Work

# One side of a call: a tensor, one for each rank, or nothing.
Side = Tensor | Sequence[Tensor] | None
Calls = Sequence[tuple[Side, Side]]
Operation = Callable[..., _core.Work | None]

PREMUL_SUM = hash(dist.ReduceOp.PREMUL_SUM)
# The keys are hashes: a ReduceOp's hash is its number, and much the quickest way to read that.
OPERATOR_CODES = {
    hash(dist.ReduceOp.SUM): OPERATORS["sum"],
    hash(dist.ReduceOp.AVG): OPERATORS["avg"],
    hash(dist.ReduceOp.PRODUCT): OPERATORS["prod"],
    hash(dist.ReduceOp.MIN): OPERATORS["min"],
    hash(dist.ReduceOp.MAX): OPERATORS["max"],
    hash(dist.ReduceOp.BAND): OPERATORS["band"],
    hash(dist.ReduceOp.BOR): OPERATORS["bor"],
    hash(dist.ReduceOp.BXOR): OPERATORS["bxor"],
    PREMUL_SUM: OPERATORS["sum"],
}
_BYTE = _tensors.CODES[torch.uint8]
_NO_TIME = timedelta(0)


class Submission:
    """The state of a group's calls. `opts` are PyTorch's options of a call."""

    def __init__(self, group: Group, timeout: timedelta, active: ActiveRanks | None) -> None:
        self.group = group
        self._comm = group._comm
        self._survives = group._comm.survives()
        self._active = active
        self._timeout = timeout
        self._changed_timeout: float | None = None
        self._is_new_replacement = False  # It has not called admit yet.
        self._collectives = 0
        self._coalesced: list[BaseWork] | None = None
        self._streams: Streams | None = None
        self._update_active()

    def _update_active(self) -> None:
        if self._active:
            self._active.update(self._comm.active())

    def _seconds(self, opts: Any) -> float | None:
        timeout: timedelta = opts.timeout
        return timeout.total_seconds() if timeout > _NO_TIME else self._changed_timeout

    def _pytorch_caller(self) -> str | None:
        """The part of PyTorch that makes this call, if a lost rank has to be raised to it."""
        if not self._survives or _tensors.is_capturing():
            return None
        caller = _callers.pytorch_caller()
        if caller and self._is_new_replacement:
            _callers.check_replacement(caller)
        return caller

    def _collective(
        self,
        operation: Operation,
        calls: Calls,
        opts: Any,
        op: Any = None,
        *arguments: int,
        layout: CommonLayout | None = None,
        needs_all: bool = True,
    ) -> BaseWork:
        """Makes the operation for each (input, output) of `calls`, in a batch if there are many.

        `needs_all` says whether the result depends on every rank.
        """
        shorten_switch_interval()
        caller = self._pytorch_caller()
        is_async = opts.asyncOp
        post = is_async or caller is not None
        call = operation, calls, self._seconds(opts), op, arguments
        result = _result(calls)
        if (first := _first(calls)) is None or not first.is_cuda:
            work = self._on_host(*self._run(*call, post, layout=layout), result)
        else:
            streams, enqueue, tensors = self._on_stream(first.device, *call)
            work = streams.collective(enqueue, tensors, result, post)
        self._collectives += 1
        if caller:
            assert isinstance(work, _work.PostedWork)
            work = _callers.CheckedWork(work, caller, needs_all)
            if not is_async:
                work.wait()
        return self._note(work)

    def _message(
        self,
        operation: Operation,
        sides: tuple[Tensor, None] | tuple[None, Tensor],
        peer: int,
        tag: int,
        on_host: bool = False,
    ) -> BaseWork:
        """`on_host` takes a CUDA tensor through host memory."""
        shorten_switch_interval()
        call = operation, [sides], self._changed_timeout, None, (peer, tag)
        (tensor,) = result = _result([sides])
        if on_host or not tensor.is_cuda:
            posted = self._run(*call, True, on_host, timeout_from_wait=True)
            return self._note(self._on_host(*posted, result))
        streams, enqueue, _ = self._on_stream(tensor.device, *call)
        if sides[0] is None:
            return self._note(streams.receive(enqueue, result, (peer, tag)))
        return self._note(streams.send(enqueue, result))

    def _note(self, work: BaseWork) -> BaseWork:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _on_host(
        self, handle: _core.Work | None, staged: StagedOutputs, result: Tensors
    ) -> BaseWork:
        if handle:
            return Work(handle, result, staged, self._active)
        _work.copy_back(staged)
        self._update_active()
        return BaseWork(result)

    def _on_stream(
        self, device: torch.device, operation: Operation, calls: Calls, *rest: Any
    ) -> tuple[Streams, Enqueue, Tensors]:
        def enqueue(post: bool, mask: Tensor | None) -> _core.Work | None:
            timeout, op, arguments = rest
            handle, staged = self._run(operation, calls, timeout, op, arguments, post, mask=mask)
            _work.copy_back(staged)  # on the same stream, and so after the call
            return handle

        self._streams = self._streams or Streams(self._comm, device, self._active)
        tensors = [tensor for sides in calls for side in sides for tensor in _flat(side)]
        return self._streams, enqueue, tensors

    def _run(
        self,
        operation: Operation,
        calls: Calls,
        timeout: float | None,
        op: Any,
        arguments: tuple[int, ...],
        post: bool,
        on_host: bool = False,
        layout: CommonLayout | None = None,
        mask: Tensor | None = None,
        timeout_from_wait: bool = False,
    ) -> tuple[_core.Work | None, StagedOutputs]:
        factor = None
        if op is not None:
            number = hash(op)
            arguments = OPERATOR_CODES[number], *arguments
            if number == PREMUL_SUM:
                factor = float(op.__getstate__()[1])
        batch = _core.Batch(self._comm) if len(calls) != 1 else None
        options = None
        if timeout or batch or factor is not None or mask is not None or timeout_from_wait:
            active = None if mask is None else _tensors.target(mask)[0]
            options = _core.Options(timeout, "", factor, batch, active, timeout_from_wait)
        staged: StagedOutputs = []
        is_tangled = batch is not None and _overlap(calls)
        for input, output in calls:
            dtype = _dtype(input, output, None if op is None else arguments[0])
            if layout:
                input, output = None if input is None else layout.view, layout.view
            earlier = len(staged)
            target: Any = _target(output, staged, on_host, is_tangled)
            in_place = input is output and len(staged) == earlier
            source = target if in_place else _source(input, is_tangled, on_host)
            if layout:
                # Validates the call in a batch that is never posted, so that a refused call does
                # not leave a layout exchange behind.
                trial = _core.Options(None, "", factor, _core.Batch(self._comm))
                operation(source, target, dtype, *arguments, trial, False)
                target = layout.propose(self._comm, target, timeout)
            rest = dtype, *arguments, options, post and not batch
            try:
                handle = operation(source, target, *rest)
            except InvalidArgument:
                # Other backends copy, so programs pass overlaps that the library refuses, such as
                # all_gather(outputs, outputs[0]). Any other refusal is raised again.
                if isinstance(output, Sequence) and _overlap([(None, one) for one in output]):
                    del staged[earlier:]
                    target = _target(output, staged, on_host, True)
                handle = operation(_source(input, True, on_host), target, *rest)
            except PeerLost:
                self._update_active()
                raise
        if batch:
            handle = batch.start(post)
        if layout:
            layout.restore(handle)
        return handle, staged


def _flat(side: Side) -> Sequence[Tensor]:
    return (side,) if isinstance(side, Tensor) else side or ()


def _first(calls: Calls) -> Tensor | None:
    for sides in calls:
        for side in sides:
            for tensor in _flat(side):
                return tensor
    return None


def _result(calls: Calls) -> Tensors:
    return [x for input, output in calls for x in _flat(input if output is None else output)]


def _overlap(calls: Calls) -> bool:
    """Whether one call may write memory that another reads or writes."""
    extents = sorted(
        (*_extent(tensor), index, writes)
        for index, sides in enumerate(calls)
        for writes, side in enumerate(sides)
        for tensor in _flat(side)
        if tensor.numel()
    )
    unended: list[tuple[int, int, int]] = []
    for start, end, index, writes in extents:
        unended = [other for other in unended if other[0] > start]
        if any(other != index and (writes or wrote) for _, other, wrote in unended):
            return True
        unended.append((end, index, writes))
    return False


def _extent(tensor: Tensor) -> tuple[int, int]:
    tensor = _tensors.dense(tensor)
    start, size = tensor.data_ptr(), tensor.nbytes
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        size = (1 + sum((length - 1) * stride for length, stride in steps)) * tensor.itemsize
    return start, start + size


def _dtype(input: Side, output: Side, operator: int | None) -> int:
    """A type that the library lacks can still be moved, as bytes."""
    if input is output and isinstance(input, Tensor):
        dtype = input.dtype
    else:
        dtypes = {tensor.dtype for side in (input, output) for tensor in _flat(side)}
        if len(dtypes) > 1:
            raise InvalidArgument(f"the tensors differ in type: {sorted(map(str, dtypes))}")
        dtype = dtypes.pop() if dtypes else torch.uint8
    if operator is None:
        return _tensors.CODES.get(dtype, _BYTE)
    if dtype is torch.complex32 and operator in (OPERATORS["sum"], OPERATORS["avg"]):
        dtype = torch.float16
    return _tensors.TORCH.code(dtype)


def _source(side: Side, copy: bool, on_host: bool) -> object:
    if isinstance(side, Tensor):
        return _tensors.source(side, copy, on_host)
    return None if side is None else [_tensors.source(tensor, copy, on_host) for tensor in side]


def _target(side: Side, staged: StagedOutputs, on_host: bool, stage: bool) -> object:
    if not isinstance(side, Tensor):
        return (
            None if side is None else [_target(tensor, staged, on_host, stage) for tensor in side]
        )
    span, staging = _tensors.target(side, on_host, stage)
    if staging is not None:
        staged.append((side, staging))
    return span
