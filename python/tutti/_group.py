"""A group of ranks, and its operations on arrays."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack

import numpy as np

from tutti import (
    _arrays,
    _callbacks,
    _core,
    _fused,
    _objects,
    _point_to_point,
    _scan,
    _settings,
    _shutdown,
)
from tutti._arrays import Adapter, Span
from tutti._calls import (
    CallOptions,
    CollectiveOptions,
    checked_int,
    checked_rows,
    destination,
    nothing,
    operator_code,
    options_for,
    rows_per_rank,
    split_span,
)
from tutti._dispatch import adapter_for, torch_adapter
from tutti._errors import Error, InvalidArgument
from tutti._group_base import GroupBase
from tutti._two_phase import SHAPE_HEADER_LENGTH, TwoPhaseCall, shape_header, shape_phase_options
from tutti._work import Work

# The live groups by key, for torch.compile, whose graphs can hold a string but not an object.
GROUPS: "weakref.WeakValueDictionary[str, Group]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Group(GroupBase):
    """Ranks that communicate. It comes from tutti.init, Group.split or Threads.run.

    Every operation takes `timeout` (seconds) and `label` (a name that must agree between the
    ranks). Its result is `out`, or else a new array of the input's library. With async_op=True it
    returns a Work, whose `wait` gives that result. A collective on a GPU also takes `active`.
    """

    def __init__(self, comm: _core.Communicator) -> None:
        super().__init__(comm)
        self._abort_event: _callbacks.OneShotEvent | None = None
        self._key = f"tutti:{next(_numbers)}"
        GROUPS[self._key] = self
        weakref.finalize(self, comm.close_in_background).atexit = False

    def __repr__(self) -> str:
        return f"<tutti.Group: rank {self.rank} of {self.size}>"

    # Collectives whose arrays have one shape on all ranks

    def allreduce(
        self,
        x: Any,
        op: str = "sum",
        out: Any = None,
        *,
        async_op: bool = False,
        **options: Unpack[CollectiveOptions],
    ) -> Any:
        """The elementwise reduction of all ranks' x."""
        code = operator_code(op)
        if not (async_op or options):
            result = self._comm.fast_allreduce(x, out, code, True)
            if result is not None:
                return result
        adapter = adapter_for(x)
        source, dtype, shape = adapter.read(x)
        target, finish = destination(adapter, shape, dtype, out)
        call = options_for(shape, **options)
        handle = self._comm.allreduce(source, target, dtype, code, call, async_op)
        return Work(self, handle, finish) if handle else finish()

    def reduce(
        self,
        x: Any,
        op: str = "sum",
        root: int = 0,
        out: Any = None,
        *,
        async_op: bool = False,
        **options: Unpack[CollectiveOptions],
    ) -> Any:
        """The elementwise reduction of all ranks' x on the root, and None elsewhere."""
        on_root = self._rank(root, "root") == self.rank
        adapter = adapter_for(x)
        source, dtype, shape = adapter.read(x)
        target, finish = destination(adapter, shape, dtype, out) if on_root else (None, nothing)
        call = options_for(shape, **options)
        handle = self._comm.reduce(source, target, dtype, operator_code(op), root, call, async_op)
        return Work(self, handle, finish) if handle else finish()

    def broadcast(
        self,
        x: Any,
        root: int = 0,
        out: Any = None,
        *,
        async_op: bool = False,
        **options: Unpack[CollectiveOptions],
    ) -> Any:
        """The root's x. On the other ranks, x gives only the shape, the type and the library."""
        on_root = self._rank(root, "root") == self.rank
        adapter = adapter_for(x)
        source, dtype, shape = adapter.read(x)
        target, finish = destination(adapter, shape, dtype, out)
        call = options_for(shape, **options)
        handle = self._comm.broadcast(
            source if on_root else None, target, dtype, root, call, async_op
        )
        return Work(self, handle, finish) if handle else finish()

    def reduce_scatter(
        self,
        x: Any,
        op: str = "sum",
        out: Any = None,
        *,
        rows: Sequence[int] | None = None,
        async_op: bool = False,
        **options: Unpack[CollectiveOptions],
    ) -> Any:
        """This rank's rows of the reduction. Rank r gets rows[r], by default by `blocks`."""
        adapter = adapter_for(x)
        source, dtype, shape = adapter.read(x)
        rows = rows_per_rank(shape, self.size, rows, "rows")
        target, finish = destination(adapter, (rows[self.rank], *shape[1:]), dtype, out)
        rest = target, dtype, operator_code(op), options_for(shape, **options), async_op
        if min(rows) == max(rows):
            handle = self._comm.reduce_scatter(source, *rest)
        else:
            handle = self._comm.reduce_scatterv(split_span(source, rows), *rest)
        return Work(self, handle, finish) if handle else finish()

    def barrier(self, *, async_op: bool = False, **options: Unpack[CollectiveOptions]) -> Any:
        """Completes once every rank has called barrier."""
        return self._barrier(nothing, async_op, options)

    # Collectives that may need a first, blocking phase to learn the shape of their result

    def allgather(
        self,
        x: Any,
        out: Any = None,
        *,
        rows: Sequence[int] | None = None,
        async_op: bool = False,
        **options: Unpack[CollectiveOptions],
    ) -> Any:
        """All ranks' x, joined along axis 0. A scalar counts as one row.

        If all ranks pass `rows`, the row count of each, they skip the exchange of row counts.
        """
        adapter = adapter_for(x)
        source, dtype, shape = adapter.read(x)
        own_rows, *row = shape or (1,)

        def transfer(counts: Sequence[int]) -> Any:
            counts = self._checked_rows(counts, own_rows, "rows")
            if self.size == 1 and shape and out is None:
                return self._barrier(lambda: x, async_op, options)
            target, finish = destination(adapter, (sum(counts), *row), dtype, out)
            rest = dtype, options_for(("n", *row), **options), async_op
            if min(counts) == max(counts):
                handle = self._comm.allgather(source, target, *rest)
            else:
                handle = self._comm.allgatherv(source, split_span(target, counts), *rest)
            return Work(self, handle, finish) if handle else finish()

        if rows is not None:
            return transfer(rows)
        first = shape_phase_options("allgather", options)
        work = self.allgather(np.int64(own_rows), rows=[1] * self.size, async_op=True, **first)
        return TwoPhaseCall(self._comm, work, transfer).run()

    def gather(
        self,
        x: Any,
        root: int = 0,
        out: Any = None,
        *,
        rows: Sequence[int] | None = None,
        async_op: bool = False,
        **options: Unpack[CollectiveOptions],
    ) -> Any:
        """As allgather on the root, and None elsewhere."""
        on_root = self._rank(root, "root") == self.rank
        adapter = adapter_for(x)
        source, dtype, shape = adapter.read(x)
        own_rows, *row = shape or (1,)

        def transfer(counts: Sequence[int] | None) -> Any:
            targets, finish = None, nothing
            if counts is not None:
                counts = self._checked_rows(counts, own_rows, "rows")
                if self.size == 1 and shape and out is None:
                    return self._barrier(lambda: x, async_op, options)
                if on_root:
                    target, finish = destination(adapter, (sum(counts), *row), dtype, out)
                    targets = split_span(target, counts)
            call = options_for(("n", *row), **options)
            handle = self._comm.gatherv(source, targets, dtype, root, call, async_op)
            return Work(self, handle, finish) if handle else finish()

        if rows is not None:
            return transfer(rows)
        first = shape_phase_options("gather", options)
        work = self.gather(np.int64(own_rows), root, rows=[1] * self.size, async_op=True, **first)
        return TwoPhaseCall(self._comm, work, transfer).run()

    def scatter(
        self,
        x: Any,
        root: int = 0,
        out: Any = None,
        *,
        rows: Sequence[int] | None = None,
        async_op: bool = False,
        **options: Unpack[CollectiveOptions],
    ) -> Any:
        """This rank's rows of the root's x. Rank r gets rows[r] of them, by default by `blocks`.

        Only the root's x and rows are read. The others get a tensor if x is one, or else NumPy's.
        """
        sources: list[Span] | None = None
        headers = None
        adapter: Adapter = _arrays.NUMPY
        if self._rank(root, "root") == self.rank:
            adapter = adapter_for(x)
            source, dtype, shape = adapter.read(x)
            rows = rows_per_rank(shape, self.size, rows, "rows")
            if self.size == 1 and out is None:
                return self._barrier(lambda: x, async_op, options)
            sources = split_span(source, rows)
            headers = [shape_header(adapter, dtype, (count, *shape[1:])) for count in rows]

        def transfer(header: Any) -> Any:
            is_torch, on_gpu, dtype, dimensions, *lengths = header.tolist()
            shape = tuple(lengths[:dimensions])
            if sources is None and on_gpu and not is_torch and out is None:
                raise InvalidArgument("the root scatters an array on a GPU, so pass `out`")
            result_adapter = torch_adapter(on_gpu) if sources is None and is_torch else adapter
            target, finish = destination(result_adapter, shape, dtype, out)
            call = options_for(("n", *shape[1:]), **options)
            handle = self._comm.scatterv(sources, target, dtype, root, call, async_op)
            return Work(self, handle, finish) if handle else finish()

        span, header = _arrays.NUMPY.new((SHAPE_HEADER_LENGTH,), _arrays.CODES["int64"])
        first = options_for((), **shape_phase_options("scatter", options))
        handle = self._comm.scatterv(headers, span, _arrays.CODES["int64"], root, first, True)
        assert handle
        return TwoPhaseCall(self._comm, Work(self, handle, lambda: header), transfer).run()

    def alltoall(
        self,
        x: Any,
        out: Any = None,
        *,
        send_rows: Sequence[int] | None = None,
        recv_rows: Sequence[int] | None = None,
        async_op: bool = False,
        **options: Unpack[CollectiveOptions],
    ) -> Any:
        """Sends rank r the next send_rows[r] rows of x, and joins those that come, in rank order.

        Without send_rows, x has one shape on all ranks and is split by `blocks`. With it, the ranks
        first exchange row counts, unless they all pass recv_rows too.
        """
        adapter = adapter_for(x)
        source, dtype, shape = adapter.read(x)
        sent = rows_per_rank(shape, self.size, send_rows, "send_rows")

        def transfer(counts: Sequence[int]) -> Any:
            counts = self._checked_rows(counts, sent[self.rank], "recv_rows")
            target, finish = destination(adapter, (sum(counts), *shape[1:]), dtype, out)
            if send_rows is None and recv_rows is None and min(sent) == max(sent):
                call = options_for(shape, **options)
                handle = self._comm.alltoall(source, target, dtype, call, async_op)
            else:
                call = options_for(("n", *shape[1:]), **options)
                spans = split_span(source, sent), split_span(target, counts)
                handle = self._comm.alltoallv(*spans, dtype, call, async_op)
            return Work(self, handle, finish) if handle else finish()

        if recv_rows is not None:
            return transfer(recv_rows)
        if send_rows is None:
            return transfer([sent[self.rank]] * self.size)
        work = self.alltoall(
            np.array(sent), async_op=True, **shape_phase_options("alltoall", options)
        )
        return TwoPhaseCall(self._comm, work, transfer).run()

    # A product fused with its collective

    def matmul_reduce_scatter(
        self,
        a: Any,
        b: Any,
        bias: Any = None,
        row_scale: Any = None,
        column_scale: Any = None,
        out_dtype: Any = None,
        mode: str = "auto",
        *,
        bias_place: str = "after_sum",
        tiles: int | None = None,
        out: Any = None,
        **options: Unpack[CallOptions],
    ) -> Any:
        """This rank's rows, by `blocks`, of the sum of all ranks' a @ b. b may be a Weights.

        The scales multiply each rank's product of int8. The bias is added "after_sum", or on each
        rank "before_scaling". The mode is "auto", "host" or "direct".
        """
        operands = a, b, bias, row_scale, column_scale
        return _fused.matmul_reduce_scatter(
            self._comm, *operands, out_dtype, mode, bias_place, tiles, out, options
        )

    # The operations that have a module of their own

    scan = _scan.scan
    broadcast_object = _objects.broadcast_object
    gather_object = _objects.gather_object
    allgather_object = _objects.allgather_object
    scatter_object = _objects.scatter_object
    send = _point_to_point.send
    recv = _point_to_point.recv
    recv_like = _point_to_point.recv_like
    sendrecv = _point_to_point.sendrecv

    # The group itself

    def split(self, color: int | None, key: int = 0, **settings: object) -> "Group | None":
        """A collective: the ranks of one color form a group, ordered by key and then by rank.

        A color that is None or negative gives None.
        """
        color = -1 if color is None else checked_int(color, "color", -(2**31), 2**31 - 1)
        key = checked_int(key, "key", -(2**31), 2**31 - 1)
        child = self._comm.split(color, key, _settings.encode(settings))
        return Group(child) if child else None

    @property
    def active(self) -> tuple[bool, ...]:
        """For each rank, whether it took part in the last collective."""
        return tuple(map(bool, self._comm.active()))

    def admit(self) -> list[int]:
        """A collective: takes in the processes that wait to replace lost ranks, and lists them."""
        return [rank for rank, admitted in enumerate(self._comm.admit()) if admitted]

    def ticket(self) -> str:
        """The `ticket` setting that leads a replacement to this rank."""
        return self._comm.ticket()

    def shrink(self, **settings: object) -> "Group":
        """A collective of the ranks that are left, also after a failure: a new group of them."""
        return Group(self._comm.shrink(_settings.encode(settings)))

    def abort(self, reason: object = "no reason was given") -> None:
        """Fails the group on every rank, with Aborted and the reason. Any thread may call it."""
        _shutdown.abort(self._comm, reason)

    @property
    def aborted(self) -> bool:
        """Whether the group has been aborted or has failed."""
        try:
            self._comm.check()
        except InvalidArgument:
            raise
        except Error:
            return True
        return False

    def on_abort(self, callback: Callable[[], object]) -> None:
        """Calls back once, on any thread, when the group is aborted or fails, or now if it has."""
        if self._comm.has_failed():
            callback()
            return
        if self._abort_event is None:
            self._abort_event = _callbacks.OneShotEvent()
            token = _callbacks.subscribe(self._comm, self._abort_event.set)
            weakref.finalize(self, _callbacks.cancel, token)
        self._abort_event.add(callback)

    def close(self) -> None:
        """Finishes posted work, and leaves the group. Raises a failure that no call has raised."""
        _shutdown.close(self._comm, raise_remote=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            _shutdown.abort_or_leave(self._comm, error)
            self._comm.force_close(_core.GRACE_SECONDS)

    def _checked_rows(self, rows: Sequence[int], own_rows: int, name: str) -> list[int]:
        counts = checked_rows(rows, self.size, name)
        if counts[self.rank] != own_rows:
            raise InvalidArgument(
                f"{name}[{self.rank}] is {counts[self.rank]}, not this rank's {own_rows}"
            )
        return counts

    def _barrier(
        self, finish: Callable[[], Any], async_op: bool, options: CollectiveOptions
    ) -> Any:
        handle = self._comm.barrier(None, None, 0, options_for((), **options), async_op)
        return Work(self, handle, finish) if handle else finish()
