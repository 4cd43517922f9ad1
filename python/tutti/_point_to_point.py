"""The methods of Group that send to one rank and receive from one rank."""

import ctypes
import math
import time
from collections.abc import Callable
from typing import Any, Unpack

from tutti import _core
from tutti._arrays import CODES, NAMES, NUMPY, Adapter, Shape, ShapeLike, Span, shape_of
from tutti._calls import (
    CallOptions,
    CopyBack,
    checked_int,
    destination,
    nothing,
    options_for,
    reserved_options,
)
from tutti._dispatch import adapter_for, adapter_for_dtype, torch_adapter
from tutti._errors import InvalidArgument, Mismatch, Unsupported
from tutti._group_base import GroupBase
from tutti._two_phase import MAX_DIMENSIONS, SHAPE_HEADER_LENGTH, TwoPhaseCall, shape_header
from tutti._work import Work


def send(
    self: GroupBase,
    x: Any,
    dst: int,
    tag: int = 0,
    *,
    async_op: bool = False,
    **options: Unpack[CallOptions],
) -> Any:
    """Sends x to rank dst. It may wait for the receive, so one to oneself needs async_op."""
    source, dtype, shape = adapter_for(x).read(x)
    rest = self._rank(dst, "dst"), _tag(tag), options_for(shape, **options), async_op
    handle = self._comm.send(source, None, dtype, *rest)
    return Work(self, handle, nothing) if handle else None


def recv(
    self: GroupBase,
    shape: ShapeLike,
    dtype: Any,
    src: int,
    tag: int = 0,
    *,
    async_op: bool = False,
    **options: Unpack[CallOptions],
) -> Any:
    """The next message from rank src, which must have this shape and type.

    It is a tensor if dtype is PyTorch's, and otherwise a NumPy array.
    """
    adapter, code = adapter_for_dtype(dtype)
    return _recv(self, adapter, shape_of(shape), code, src, tag, None, async_op, options)


def recv_like(
    self: GroupBase,
    x: Any,
    src: int,
    tag: int = 0,
    out: Any = None,
    *,
    async_op: bool = False,
    **options: Unpack[CallOptions],
) -> Any:
    """As recv, with the shape, the type and the library of x."""
    adapter = _result_adapter(x)
    _, dtype, shape = adapter.read(x)
    return _recv(self, adapter, shape, dtype, src, tag, out, async_op, options)


def sendrecv(
    self: GroupBase,
    x: Any,
    dst: int | None,
    src: int | None,
    tag: int = 0,
    out: Any = None,
    *,
    recv_tag: int | None = None,
    like: Any = None,
    any_shape: bool = False,
    async_op: bool = False,
    **options: Unpack[CallOptions],
) -> Any:
    """Sends x to rank dst while it receives from rank src. A peer of None skips that half.

    The message from src has the shape and type of `like`, or else of `out`, or else of x. If both
    ends pass any_shape, the sender tells them. `out` may overlap x.
    """
    dst = None if dst is None else self._rank(dst, "dst")
    src = None if src is None else self._rank(src, "src")
    tags = _tag(tag), _tag(tag if recv_tag is None else recv_tag)
    if any_shape and not (out is None and like is None):
        raise InvalidArgument("any_shape makes a new array, and so takes neither out nor like")
    if dst is None and src is None:
        return _Exchange(self, None, None, nothing).result(async_op)
    if any_shape:
        return _exchange_any_shape(self, x, dst, src, tags, options).result(async_op)

    # Whatever can refuse either half comes before the send.
    finish: Callable[[], Any] = nothing
    if src is not None:
        like = next((array for array in (like, out) if array is not None), x)
        adapter = _result_adapter(like)
        _, dtype, shape = adapter.read(like)
        target, finish = destination(adapter, shape, dtype, out)
        receive = None, target, dtype, src, tags[1], options_for(shape, **options)
    sent = received = None
    if dst is not None:
        source, dtype, shape = adapter_for(x).read(x)
        if src is not None and _may_be_overwritten(source, target, finish):
            source = _copy_of(source)
        call = options_for(shape, **options)
        sent = self._comm.send(source, None, dtype, dst, tags[0], call, async_op or _is_awaited(x))
    # The send comes first because a receive on a GPU blocks its stream.
    if src is not None:
        received = self._comm.recv(*receive, async_op or _is_awaited(like if out is None else out))
    if not (sent or received):
        return finish()
    return _Exchange(self, sent, received, finish).result(async_op)


class _Exchange(Work[Any]):
    """The work of a sendrecv, which ends once both halves have."""

    __slots__ = ("_halves",)

    def __init__(
        self,
        group: GroupBase,
        sent: _core.Work | None,
        received: _core.Work | None,
        finish: Callable[[], Any],
    ) -> None:
        self._halves = [half for half in (received, sent) if half]
        # With no peer at all, an empty batch gives a handle, or says that the group is unusable.
        handle = received or sent or _core.Batch(group._comm).start(True)
        assert handle
        super().__init__(group, handle, finish)

    def result(self, async_op: bool) -> Any:
        return self if async_op else self.wait()

    def wait(self) -> Any:
        try:
            for half in self._halves:
                half.ends_within(math.inf)
        finally:  # One exception stands for both halves, so `close` must not raise the other's.
            for half in self._halves:
                half.set_seen(True)
        for half in self._halves:
            half.wait()
        return super().wait()

    def done(self, timeout: float = 0) -> bool:
        deadline = time.monotonic() + timeout
        return super().done(timeout) and all(
            half.ends_within(max(deadline - time.monotonic(), 0)) for half in self._halves[1:]
        )


def _exchange_any_shape(
    group: GroupBase,
    x: Any,
    dst: int | None,
    src: int | None,
    tags: tuple[int, int],
    options: CallOptions,
) -> _Exchange:
    """A header goes before the data. Each has a label that no other receive matches."""
    comm, int64 = group._comm, CODES["int64"]
    adapter = NUMPY if x is None and dst is None else _result_adapter(x)
    if adapter.on_gpu:
        raise Unsupported("any_shape takes only arrays in host memory; on a GPU, pass like or out")
    header_call = reserved_options("sendrecv, any shape", **options)

    def data_call(shape: Shape) -> _core.Options:
        return reserved_options(f"sendrecv, any shape: {tuple(shape)}", **options)

    sent = None
    if dst is not None:
        source, dtype, shape = adapter.read(x)
        span, call = shape_header(adapter, dtype, shape), data_call(shape)
        first = comm.send(span, None, int64, dst, tags[0], header_call, True)
        assert first
        first.set_seen(True)  # If the header is lost, the data's send or its receive fails.
        sent = comm.send(source, None, dtype, dst, tags[0], call, True)
    if src is None:
        return _Exchange(group, sent, None, nothing)

    span, header = NUMPY.new((SHAPE_HEADER_LENGTH,), int64)
    handle = comm.recv(None, span, int64, src, tags[1], header_call, True)
    assert handle

    def receive(_: None) -> _Exchange:
        if handle.has_failed():
            return _Exchange(group, sent, handle, nothing)
        is_torch, _, dtype, dimensions, *lengths = header.tolist()
        if not (0 <= dtype < len(NAMES) and 0 <= dimensions <= MAX_DIMENSIONS):
            raise Mismatch(f"rank {src} has sent a malformed shape")
        shape = shape_of(lengths[:dimensions])
        library = torch_adapter() if x is None and is_torch else adapter
        target, finish = destination(library, shape, dtype, None)
        received = comm.recv(None, target, dtype, src, tags[1], data_call(shape), True)
        return _Exchange(group, sent, received, finish)

    result: _Exchange = TwoPhaseCall(comm, _Ended(group, handle, nothing), receive).run()
    return result


class _Ended(Work[None]):
    """Waits without raising, since a receive that fails is no reason to abort the group."""

    def wait(self) -> None:
        self._handle.ends_within(math.inf)


def _recv(
    group: GroupBase,
    adapter: Adapter,
    shape: Shape,
    dtype: int,
    src: int,
    tag: int,
    out: Any,
    async_op: bool,
    options: CallOptions,
) -> Any:
    target, finish = destination(adapter, shape, dtype, out)
    rest = group._rank(src, "src"), _tag(tag), options_for(shape, **options), async_op
    handle = group._comm.recv(None, target, dtype, *rest)
    return Work(group, handle, finish) if handle else finish()


def _tag(tag: int) -> int:
    return checked_int(tag, "tag", 0, 2**64 - 1)


def _result_adapter(x: Any) -> Adapter:
    """The adapter for a message that looks like x. Autograd must not take it to depend on x."""
    adapter = adapter_for(x)
    return adapter_for(x.detach()) if adapter.is_torch else adapter


def _is_awaited(array: Any) -> bool:
    """Whether a call without async_op waits for the array. A CUDA tensor is left to its stream."""
    adapter = adapter_for(array)
    return not (adapter.is_torch and adapter.on_gpu)


def _may_be_overwritten(source: Span, target: Span, finish: Callable[[], Any]) -> bool:
    """Whether the receive may write to the source while the send still reads it."""
    (start, size, owner), (target_start, target_size, _) = source, target
    # A staged input is a copy already, and on a GPU the stream puts the receive after the send.
    if isinstance(owner, _core.StagedInput | _core.GpuOwner):
        return False
    if isinstance(finish, CopyBack):  # The target is a staging array, and `out` may lie anywhere.
        return True
    return start < target_start + target_size and target_start < start + size


def _copy_of(source: Span) -> Span:
    address, size, _ = source
    copy, _ = NUMPY.new((size,), CODES["uint8"])
    ctypes.memmove(copy[0], address, size)
    return copy
