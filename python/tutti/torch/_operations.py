"""torch.distributed's operations, under the names by which PyTorch calls a backend."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tutti import _core, _tensors
from tutti._arrays import is_expanded
from tutti._calls import rows_per_rank
from tutti._errors import InvalidArgument, Unsupported
from tutti._group import Group
from tutti.torch._active import ActiveRanks
from tutti.torch._any_source import AnySourceWork
from tutti.torch._callers import check_whole
from tutti.torch._interpreter import never_compiled, shorten_switch_interval
from tutti.torch._layout import CommonLayout
from tutti.torch._submission import OPERATOR_CODES, PREMUL_SUM, Side, Submission
from tutti.torch._work import BaseWork, CoalescedWork, Tensors

_COMBINE: dict[int, Callable[[Tensor, Tensor], Tensor]] = {
    hash(dist.ReduceOp.SUM): torch.add,
    hash(dist.ReduceOp.AVG): torch.add,  # Gloo divides by the number of ranks alone.
    hash(dist.ReduceOp.PRODUCT): torch.mul,
    hash(dist.ReduceOp.MIN): torch.minimum,
    hash(dist.ReduceOp.MAX): torch.maximum,
    hash(dist.ReduceOp.BAND): torch.bitwise_and,
    hash(dist.ReduceOp.BOR): torch.bitwise_or,
    hash(dist.ReduceOp.BXOR): torch.bitwise_xor,
}


@never_compiled
class Operations(Submission):
    def __init__(self, group: Group, timeout: timedelta, active: ActiveRanks | None) -> None:
        super().__init__(group, timeout, active)
        self._any_source: dict[int, AnySourceWork] = {}
        self._deferred_receives: list[Callable[[], BaseWork]] = []

    def allreduce(self, tensors: Tensors, opts: Any) -> BaseWork:
        if len(tensors) != 1:
            return self._allreduce_several(tensors, opts)
        tensor = tensors[0]
        if not (opts.asyncOp or self._seconds(opts) or self._survives and self._pytorch_caller()):
            if (op := hash(opts.reduceOp)) != PREMUL_SUM:
                shorten_switch_interval()
                if self._comm.fast_allreduce(tensor, tensor, OPERATOR_CODES[op], False) is not None:
                    self._collectives += 1
                    self._update_active()
                    return BaseWork(tensors)
        if tensor.is_sparse:
            return self.allreduce_sparse(tensors, opts)
        layout = self._common_layout(tensor, None)
        sides = tensor, tensor
        return self._collective(self._comm.allreduce, [sides], opts, opts.reduceOp, layout=layout)

    def _allreduce_several(self, tensors: Tensors, opts: Any) -> BaseWork:
        """As on Gloo, each of a rank's tensors is one more term, and gets the result."""
        if not tensors or (combine := _COMBINE.get(hash(opts.reduceOp))) is None:
            raise InvalidArgument(f"this operator takes one tensor, not {len(tensors)}")
        if tensors[0].is_sparse:
            return self.allreduce_sparse(tensors, opts)
        mine = functools.reduce(combine, map(Tensor.detach, tensors))
        calls = [(mine, tensor) for tensor in tensors]
        return self._collective(self._comm.allreduce, calls, opts, opts.reduceOp)

    def allreduce_sparse(self, tensors: Tensors, opts: Any) -> BaseWork:
        """Blocks, since the ranks must learn how many entries each has."""
        if hash(opts.reduceOp) != hash(dist.ReduceOp.SUM):
            raise Unsupported("sparse tensors can only be summed")
        tensor = functools.reduce(torch.add, map(Tensor.detach, tensors))
        mine = tensor.coalesce()
        timeout = self._seconds(opts)
        label = f"sparse {tuple(tensor.shape)}"
        indices = self.group.allgather(mine.indices().T, timeout=timeout, label=label).T
        values = self.group.allgather(mine.values(), timeout=timeout, label=label)
        total = torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=True)
        with torch.no_grad():
            for output in tensors:
                output.copy_(total.coalesce())
        self._update_active()
        if caller := self._pytorch_caller():
            check_whole(self._comm.active(), caller)
        return BaseWork(tensors)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> BaseWork:
        return self._collective(self._comm.allreduce, _pairs(tensors, tensors), opts, opts.reduceOp)

    def reduce(self, tensors: Tensors, opts: Any) -> BaseWork:
        tensor = _only(tensors)
        sides = tensor, tensor if opts.rootRank == self._comm.rank else None
        return self._collective(self._comm.reduce, [sides], opts, opts.reduceOp, opts.rootRank)

    def broadcast(self, tensors: Tensors, opts: Any) -> BaseWork:
        if not 0 <= opts.rootTensor < len(tensors):
            raise InvalidArgument(f"rootTensor is {opts.rootTensor}, with {len(tensors)} tensors")
        outputs, source = list(tensors), None
        if opts.rootRank == self._comm.rank:
            source = outputs[opts.rootTensor]
            if source.layout is torch.strided and is_expanded(source.shape, source.stride()):
                source = outputs[opts.rootTensor] = source.detach().contiguous()
        layout = self._common_layout(outputs[0], opts.rootRank) if len(outputs) == 1 else None
        call = self._comm.broadcast, [(source, x) for x in outputs], opts, None, opts.rootRank
        return _giving(self._collective(*call, layout=layout, needs_all=False), lambda: tensors)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> BaseWork:
        if len(inputs) == 1:
            return self._collective(self._comm.allgatherv, _pairs(inputs, outputs), opts)
        # As on Gloo, each list of outputs gets all the inputs of all the ranks.
        calls = [(x, part[i :: len(inputs)]) for part in outputs for i, x in enumerate(inputs)]
        return _giving(self._collective(self._comm.allgatherv, calls, opts), lambda: outputs)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> BaseWork:
        """outputs[r][i] receives rank r's inputs[i]."""
        if any(len(tensors) != len(inputs) for tensors in outputs):
            raise InvalidArgument(f"each list of outputs must have {len(inputs)} tensors")
        by_input = list(zip(*outputs, strict=True))
        work = self._collective(self._comm.allgatherv, _pairs(inputs, by_input), opts)
        return _giving(work, lambda: _unless_single(outputs))

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> BaseWork:
        work = self._collective(self._comm.allgather, [(input, output)], opts)
        return _giving(work, lambda: self._by_rank(output))

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> BaseWork:
        work = self._collective(self._comm.allgather, _pairs(inputs, outputs), opts)
        return _giving(
            work,
            lambda: _unless_single([*map(list, zip(*map(self._by_rank, outputs), strict=False))]),
        )

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> BaseWork:
        sides = _only(inputs), _only(outputs) if opts.rootRank == self._comm.rank else None
        work = self._collective(self._comm.gatherv, [sides], opts, None, opts.rootRank)
        return _giving(work, lambda: sides[1] or [])

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> BaseWork:
        sides = input, output if opts.rootRank == self._comm.rank else None
        return self._collective(self._comm.gather, [sides], opts, None, opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> BaseWork:
        sides = _only(inputs) if opts.rootRank == self._comm.rank else None, _only(outputs)
        call = self._comm.scatterv, [sides], opts, None, opts.rootRank
        return self._collective(*call, needs_all=False)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> BaseWork:
        return self._collective(
            self._comm.reduce_scatterv, _pairs(inputs, outputs), opts, opts.reduceOp
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> BaseWork:
        return self._collective(self._comm.reduce_scatter, [(input, output)], opts, opts.reduceOp)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> BaseWork:
        return self._collective(
            self._comm.reduce_scatter, _pairs(inputs, outputs), opts, opts.reduceOp
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> BaseWork:
        return self._collective(self._comm.alltoallv, [(inputs, outputs)], opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any,
    ) -> BaseWork:
        # Always the uneven form, since one rank may give row counts where another leaves them out.
        sides = (
            self._blocks(input, input_rows, "input"),
            self._blocks(output, output_rows, "output"),
        )
        return _giving(self._collective(self._comm.alltoallv, [sides], opts), lambda: [output])

    def barrier(self, opts: Any) -> BaseWork:
        if _tensors.is_capturing():
            # The host has no part in a replay. An empty tensor puts the barrier on the stream.
            device = self._streams.device if self._streams else torch.device("cuda")
            nothing = torch.empty(0, dtype=torch.uint8, device=device)
            return self._collective(self._comm.barrier, [(nothing, None)], opts, needs_all=False)
        self._finish_on_gpu()
        work = self._collective(self._comm.barrier, [(None, None)], opts, needs_all=False)
        self._comm.check_streams()  # only now, since the other ranks may have nothing to raise
        return work

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Every barrier names a rank that is late."""
        self._host_barrier(self._seconds(opts))

    def send(self, tensors: Tensors, peer: int, tag: int) -> BaseWork:
        return self._message(self._comm.send, (_only(tensors), None), peer, _tag(tag))

    def recv(self, tensors: Tensors, peer: int, tag: int) -> BaseWork | None:
        earlier = self._any_source.get(tag)
        if earlier and not earlier.is_matched() and peer != self._comm.rank:
            return self._recv_in_order(tensors, peer, tag)
        receive = functools.partial(self._recv, tensors, peer, tag, False)
        if self._coalesced is None or not _only(tensors).is_cuda:
            return receive()
        # A receive blocks its stream, and so perhaps a send that shares its hardware queue.
        self._deferred_receives.append(receive)
        return None

    def _recv(self, tensors: Tensors, peer: int, tag: int, on_host: bool) -> BaseWork:
        work = self._message(self._comm.recv, (None, _only(tensors)), peer, _tag(tag), on_host)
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
            self._changed_timeout or self._timeout.total_seconds(),
            lambda source: self._recv(tensors, source, tag, True),
            earlier.get(tag),
            peer,
        )
        return work

    @property
    def supports_coalescing(self) -> bool:
        """batch_isend_irecv gives one work if this is set, as on NCCL, and otherwise one for each.

        PyTorch does not say for which device it asks.
        """
        return bool(torch.cuda.is_initialized())

    def start_coalescing(self, device: torch.device | None = None) -> None:
        """Operations start as they come, except receives on a GPU, which come last."""
        self._coalesced = []

    def end_coalescing(self, device: torch.device | None = None) -> BaseWork:
        parts, self._coalesced = self._coalesced or [], None
        receives, self._deferred_receives = self._deferred_receives, []
        return CoalescedWork(parts + [receive() for receive in receives])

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

    def _by_rank(self, output: Tensor) -> Tensors:
        """An allgather's result has a tensor for each rank on Gloo, and one in all on NCCL."""
        if output.is_cuda:
            return [output]
        with torch._C.DisableTorchFunctionSubclass():
            return list(output.detach().chunk(self._comm.size))

    def _common_layout(self, tensor: Tensor, root: int | None) -> CommonLayout | None:
        """All ranks must decide the same, so the choice depends only on size and device."""
        if tensor.numel() < _core.MIN_LAYOUT_ELEMENTS or tensor.is_cuda:
            return None
        return CommonLayout(tensor, root)

    def _blocks(self, tensor: Tensor, rows: list[int], name: str) -> Sequence[Tensor]:
        size = self._comm.size
        counts = rows_per_rank(tensor.shape, size, rows or None, f"{name}_split_sizes")
        if not rows and len(tensor) % size:
            raise InvalidArgument(
                f"the {name}'s {len(tensor)} rows do not divide among {size} ranks"
            )
        return tensor.detach().split_with_sizes(counts)


def _giving(work: BaseWork, result: Callable[[], Any]) -> BaseWork:
    work._arrange = result
    return work


def _unless_single(lists: list[Tensors]) -> list[Tensors] | Tensors:
    return lists[0] if len(lists) == 1 else lists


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
