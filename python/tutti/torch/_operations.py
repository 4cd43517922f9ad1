"""torch.distributed's operations, under the names by which PyTorch calls a backend."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tutti import _core, _shutdown, _tensors
from tutti._calls import OPERATORS, rows_per_rank
from tutti._errors import Error, InvalidArgument, PeerLost, Unsupported
from tutti._group import Group
from tutti.torch import _work
from tutti.torch._active import ActiveRanks
from tutti.torch._any_source import AnySourceWork
from tutti.torch._layout import CommonLayout
from tutti.torch._stream import Streams
from tutti.torch._work import FINISHED, BaseWork, CoalescedWork, StagedOutputs, Tensors, Work

# One side of a call: a tensor, one for each rank, or nothing.
Side = Tensor | Sequence[Tensor] | None
Calls = Sequence[tuple[Side, Side]]

_PREMUL_SUM = hash(dist.ReduceOp.PREMUL_SUM)
# The keys are hashes: a ReduceOp's hash is its number, and much the quickest way to read that.
_OPERATORS = {
    hash(dist.ReduceOp.SUM): OPERATORS["sum"],
    hash(dist.ReduceOp.AVG): OPERATORS["avg"],
    hash(dist.ReduceOp.PRODUCT): OPERATORS["prod"],
    hash(dist.ReduceOp.MIN): OPERATORS["min"],
    hash(dist.ReduceOp.MAX): OPERATORS["max"],
    hash(dist.ReduceOp.BAND): OPERATORS["band"],
    hash(dist.ReduceOp.BOR): OPERATORS["bor"],
    hash(dist.ReduceOp.BXOR): OPERATORS["bxor"],
    _PREMUL_SUM: OPERATORS["sum"],
}
_BYTE = _tensors.CODES[torch.uint8]
_NO_TIME = timedelta(0)
_MESSAGE_OPTIONS = dist.BroadcastOptions()  # asynchronous, with no timeout of its own


class Operations:
    """What the process group and the backend have in common. `opts` are PyTorch's options."""

    def __init__(self, group: Group, timeout: float, active: ActiveRanks | None) -> None:
        self.group = group
        self._comm = group._comm
        self._active = active
        self._timeout = timeout
        self._changed_timeout: float | None = None
        self._coalesced: list[BaseWork] | None = None
        self._any_source: dict[int, AnySourceWork] = {}
        self._streams: Streams | None = None
        self._update_active()

    def allreduce(self, tensors: Tensors, opts: Any) -> BaseWork:
        tensor = _only(tensors)
        if not opts.asyncOp and not self._seconds(opts):
            op = hash(opts.reduceOp)
            if op != _PREMUL_SUM:
                if self._comm.fast_allreduce(tensor, tensor, _OPERATORS[op], False) is not None:
                    if self._active:
                        self._update_active()
                    return FINISHED
        if tensor.is_sparse:
            return self.allreduce_sparse(tensors, opts)
        layout = self._common_layout(tensor, None)
        sides = tensor, tensor
        return self._start(self._comm.allreduce, [sides], opts, opts.reduceOp, layout=layout)

    def allreduce_sparse(self, tensors: Tensors, opts: Any) -> BaseWork:
        """Blocks, since the ranks must learn how many entries each has."""
        if hash(opts.reduceOp) != hash(dist.ReduceOp.SUM):
            raise Unsupported("sparse tensors can only be summed")
        tensor = _only(tensors).detach()
        mine = tensor.coalesce()
        timeout = self._seconds(opts)
        label = f"sparse {tuple(tensor.shape)}"
        indices = self.group.allgather(mine.indices().T, timeout=timeout, label=label).T
        values = self.group.allgather(mine.values(), timeout=timeout, label=label)
        total = torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=True)
        with torch.no_grad():
            tensors[0].copy_(total.coalesce())
        self._update_active()
        return BaseWork(tensors)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> BaseWork:
        return self._start(self._comm.allreduce, _pairs(tensors, tensors), opts, opts.reduceOp)

    def reduce(self, tensors: Tensors, opts: Any) -> BaseWork:
        tensor = _only(tensors)
        sides = tensor, tensor if opts.rootRank == self._comm.rank else None
        return self._start(self._comm.reduce, [sides], opts, opts.reduceOp, opts.rootRank)

    def broadcast(self, tensors: Tensors, opts: Any) -> BaseWork:
        tensor = _only(tensors)
        sides = tensor if opts.rootRank == self._comm.rank else None, tensor
        layout = self._common_layout(tensor, opts.rootRank)
        return self._start(self._comm.broadcast, [sides], opts, None, opts.rootRank, layout=layout)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> BaseWork:
        return self._start(self._comm.allgatherv, _pairs(inputs, outputs), opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> BaseWork:
        """outputs[r][i] receives rank r's inputs[i]."""
        if any(len(tensors) != len(inputs) for tensors in outputs):
            raise InvalidArgument(f"each list of outputs must have {len(inputs)} tensors")
        by_input = list(zip(*outputs, strict=True))
        return self._start(self._comm.allgatherv, _pairs(inputs, by_input), opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> BaseWork:
        return self._start(self._comm.allgather, [(input, output)], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> BaseWork:
        return self._start(self._comm.allgather, _pairs(inputs, outputs), opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> BaseWork:
        sides = _only(inputs), _only(outputs) if opts.rootRank == self._comm.rank else None
        return self._start(self._comm.gatherv, [sides], opts, None, opts.rootRank)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> BaseWork:
        sides = input, output if opts.rootRank == self._comm.rank else None
        return self._start(self._comm.gather, [sides], opts, None, opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> BaseWork:
        sides = _only(inputs) if opts.rootRank == self._comm.rank else None, _only(outputs)
        return self._start(self._comm.scatterv, [sides], opts, None, opts.rootRank)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> BaseWork:
        return self._start(self._comm.reduce_scatterv, _pairs(inputs, outputs), opts, opts.reduceOp)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> BaseWork:
        return self._start(self._comm.reduce_scatter, [(input, output)], opts, opts.reduceOp)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> BaseWork:
        return self._start(self._comm.reduce_scatter, _pairs(inputs, outputs), opts, opts.reduceOp)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> BaseWork:
        return self._start(self._comm.alltoallv, [(inputs, outputs)], opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any,
    ) -> BaseWork:
        # Always the uneven form, since one rank may give row counts where another leaves them out.
        sides = self._split(input, input_rows, "input"), self._split(output, output_rows, "output")
        work = self._start(self._comm.alltoallv, [sides], opts)
        if work is not FINISHED:
            work._result = [output]
        return work

    def barrier(self, opts: Any) -> BaseWork:
        if _tensors.is_capturing():
            # The host has no part in a replay. An empty tensor puts the barrier on the stream.
            device = self._streams.device if self._streams else torch.device("cuda")
            nothing = torch.empty(0, dtype=torch.uint8, device=device)
            return self._start(self._comm.barrier, [(nothing, None)], opts)
        self._finish_on_gpu()
        work = self._start(self._comm.barrier, [(None, None)], opts)
        self._comm.check_streams()  # only now, since the other ranks may have nothing to raise
        return work

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Every barrier names a rank that is late."""
        self._host_barrier(self._seconds(opts))

    def admit(self) -> list[int]:
        admitted = self.group.admit()
        self._update_active()
        return admitted

    def send(self, tensors: Tensors, peer: int, tag: int) -> BaseWork:
        sides = _only(tensors), None
        return self._start(self._comm.send, [sides], _MESSAGE_OPTIONS, None, peer, _tag(tag))

    def recv(self, tensors: Tensors, peer: int, tag: int) -> BaseWork:
        earlier = self._any_source.get(tag)
        if earlier and not earlier.is_matched() and peer != self._comm.rank:
            return self._recv_in_order(tensors, peer, tag)
        return self._recv(tensors, peer, tag, False)

    def _recv(self, tensors: Tensors, peer: int, tag: int, on_host: bool) -> BaseWork:
        call = self._comm.recv, [(None, _only(tensors))], _MESSAGE_OPTIONS
        work = self._start(*call, None, peer, _tag(tag), on_host=on_host)
        work._source = peer
        return work

    def recv_anysource(self, tensors: Tensors, tag: int) -> BaseWork:
        return self._recv_in_order(tensors, None, tag)

    def _recv_in_order(self, tensors: Tensors, peer: int | None, tag: int) -> BaseWork:
        """The receive starts on another thread, and so goes through host memory."""
        if (tensor := _only(tensors)).is_cuda:
            if _tensors.is_capturing():
                raise Unsupported("a receive from any rank, or behind one, cannot be captured")
            torch.cuda.current_stream(tensor.device).synchronize()
        earlier = self._any_source = {
            other: work for other, work in self._any_source.items() if not work.is_matched()
        }
        work = earlier[tag] = AnySourceWork(
            self._comm,
            tensors,
            _tag(tag),
            self._changed_timeout or self._timeout,
            lambda source: self._recv(tensors, source, tag, True),
            earlier.get(tag),
            peer,
        )
        return work

    def start_coalescing(self, device: torch.device | None = None) -> None:
        """Operations start as they come, since sends and receives are concurrent anyway."""
        self._coalesced = []

    def end_coalescing(self, device: torch.device | None = None) -> BaseWork:
        parts, self._coalesced = self._coalesced, None
        return CoalescedWork(parts or [])

    def set_timeout(self, timeout: timedelta) -> None:
        self._changed_timeout = timeout.total_seconds()

    def abort(self) -> None:
        self.group.abort("the process group was aborted")
        self._comm.force_close(_core.GRACE_SECONDS)

    def shutdown(self) -> None:
        for work in self._any_source.values():
            work.await_match(None if _shutdown.may_block() else _core.GRACE_SECONDS)
        try:
            _shutdown.close(self._comm, raise_remote=False)
        except Error:
            _finish_destroying()
            raise

    def perform_nocolor_split(self, device: torch.device) -> None:
        """With a `device_id`, PyTorch calls this outside a new group. Those ranks have no part."""

    def getBackendName(self) -> str:
        return "tutti"

    def _update_active(self) -> None:
        if self._active:
            self._active.update(self._comm.active())

    def _finish_on_gpu(self) -> None:
        """Programs count on a barrier to end after the collectives before it."""
        if self._streams:
            self._streams.finish()

    def _host_barrier(self, timeout: float | None) -> None:
        if _tensors.is_capturing():
            raise Unsupported("monitored_barrier cannot be captured, but barrier can")
        self._finish_on_gpu()
        self.group.barrier(timeout=timeout)
        self._update_active()
        self._comm.check_streams()

    def _common_layout(self, tensor: Tensor, root: int | None) -> CommonLayout | None:
        """All ranks must decide the same, so the choice depends only on size and device."""
        if tensor.numel() < _core.MIN_LAYOUT_ELEMENTS or tensor.is_cuda:
            return None
        return CommonLayout(tensor, root)

    def _seconds(self, opts: Any) -> float | None:
        timeout: timedelta = opts.timeout
        return timeout.total_seconds() if timeout > _NO_TIME else self._changed_timeout

    def _split(self, tensor: Tensor, rows: list[int], name: str) -> Sequence[Tensor]:
        size = self._comm.size
        counts = rows_per_rank(tensor.shape, size, rows or None, f"{name}_split_sizes")
        if not rows and len(tensor) % size:
            raise InvalidArgument(
                f"the {name}'s {len(tensor)} rows do not divide among {size} ranks"
            )
        return tensor.detach().split_with_sizes(counts)

    def _start(
        self,
        operation: Callable[..., _core.Work | None],
        calls: Calls,
        opts: Any,
        op: Any = None,
        *arguments: int,
        on_host: bool = False,
        layout: CommonLayout | None = None,
    ) -> BaseWork:
        """Makes the operation for each (input, output) of `calls`, in a batch if there are many."""
        call = operation, calls, self._seconds(opts), op, arguments
        first = _first(calls)
        work: BaseWork = FINISHED
        if first is None or on_host or not first.is_cuda:
            handle, staged = self._run(*call, opts.asyncOp, on_host, layout)
            if handle:
                work = Work(handle, _result(calls), staged, self._active)
            else:
                _work.copy_back(staged)
                self._update_active()
        else:

            def enqueue(post: bool, mask: Tensor | None) -> _core.Work | None:
                handle, staged = self._run(*call, post, mask=mask)
                _work.copy_back(staged)  # on the same stream, and so after the call
                return handle

            streams = self._streams or Streams(self._comm, first.device, self._active)
            self._streams = streams
            tensors = [tensor for sides in calls for one in sides for tensor in _flat(one)]
            if opts is not _MESSAGE_OPTIONS:
                work = streams.collective(enqueue, tensors, _result(calls), opts.asyncOp)
            elif calls[0][0] is None:
                work = streams.receive(enqueue, tensors, arguments)
            else:
                work = streams.send(enqueue, tensors)
        if self._coalesced is not None and work is not FINISHED:
            self._coalesced.append(work)
        return work

    def _run(
        self,
        operation: Callable[..., _core.Work | None],
        calls: Calls,
        timeout: float | None,
        op: Any,
        arguments: tuple[int, ...],
        post: bool,
        on_host: bool = False,
        layout: CommonLayout | None = None,
        mask: Tensor | None = None,
    ) -> tuple[_core.Work | None, StagedOutputs]:
        factor = None
        if op is not None:
            number = hash(op)
            arguments = _OPERATORS[number], *arguments
            if number == _PREMUL_SUM:
                factor = float(op.__getstate__()[1])
        batch = _core.Batch(self._comm) if len(calls) != 1 else None
        options = None
        if timeout or batch or factor is not None or mask is not None:
            active = None if mask is None else _tensors.target(mask)[0]
            options = _core.Options(timeout, "", factor, batch, active)
        staged: StagedOutputs = []
        for input, output in calls:
            dtype = _dtype(input, output, op is not None)
            if layout:
                input, output = None if input is None else layout.view, layout.view
            target: Any = _target(output, staged, on_host)
            in_place = input is output and not staged
            source = target if in_place else _source(input, False, on_host)
            if layout:
                # Validates the call in a batch that is never posted, so that a refused call does
                # not leave a layout exchange behind.
                trial = _core.Options(None, "", factor, _core.Batch(self._comm))
                operation(source, target, dtype, *arguments, trial, False)
                target = layout.propose(self._comm, target, timeout)
            rest = target, dtype, *arguments, options, post and not batch
            try:
                handle = operation(source, *rest)
            except InvalidArgument:
                # Other backends copy, so programs pass overlaps that the library refuses, such as
                # all_gather(outputs, outputs[0]). Any other refusal is raised again.
                handle = operation(_source(input, True, on_host), *rest)
            except PeerLost:
                self._update_active()
                raise
        if batch:
            handle = batch.start(post)
        if layout:
            layout.restore(handle)
        return handle, staged


def _finish_destroying() -> None:
    """An error in `shutdown` would stop destroy_process_group with its other groups still open."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not inspect.unwrap(dist.destroy_process_group).__code__:
        frame = frame.f_back
    if frame:
        with contextlib.suppress(Error):  # The first failure is the one to raise.
            dist.destroy_process_group(frame.f_locals["group"])


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise InvalidArgument(f"expected one tensor for each rank, not {len(items)}")
    return items[0]


def _pairs(inputs: Sequence[Side], outputs: Sequence[Side]) -> list[tuple[Side, Side]]:
    if len(inputs) != len(outputs):
        raise InvalidArgument(f"there are {len(inputs)} inputs, but {len(outputs)} outputs")
    return list(zip(inputs, outputs, strict=True))


def _tag(tag: int) -> int:
    return tag % 2**64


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


def _dtype(input: Side, output: Side, reduces: bool) -> int:
    """A type that the library lacks can still be moved, as bytes."""
    if input is output and isinstance(input, Tensor):
        dtype = input.dtype
    else:
        dtypes = {tensor.dtype for side in (input, output) for tensor in _flat(side)}
        if len(dtypes) > 1:
            raise InvalidArgument(f"the tensors differ in type: {sorted(map(str, dtypes))}")
        dtype = dtypes.pop() if dtypes else torch.uint8
    return _tensors.TORCH.code(dtype) if reduces else _tensors.CODES.get(dtype, _BYTE)


def _source(side: Side, copy: bool, on_host: bool) -> object:
    if isinstance(side, Tensor):
        return _tensors.source(side, copy, on_host)
    return None if side is None else [_tensors.source(tensor, copy, on_host) for tensor in side]


def _target(side: Side, staged: StagedOutputs, on_host: bool) -> object:
    if not isinstance(side, Tensor):
        return None if side is None else [_target(tensor, staged, on_host) for tensor in side]
    span, staging = _tensors.target(side, on_host)
    if staging is not None:
        staged.append((side, staging))
    return span
