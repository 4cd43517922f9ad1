"""DistributedDataParallel that goes on when a rank is lost, and takes in its replacement."""

import io
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.nn.parallel import DistributedDataParallel

from tutti._errors import InvalidArgument, PeerLost
from tutti.torch._backend import backend_of
from tutti.torch._interpreter import never_compiled
from tutti.torch._work import BaseWork

_FOREVER = timedelta(days=365)  # With a limit, a wait on a GPU blocks the host, and so can raise.


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class _Position(NamedTuple):
    """Where the training was when the ranks last shared their state."""

    loop: int
    step: int


@never_compiled
class _Survivors(dist.ProcessGroup):
    """The group as DDP's own calls see it: their root, rank 0, is the first rank that is left."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group.rank(), group.size())
        self._group = group

    def allreduce(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        return self._group.allreduce(tensors, opts)

    def broadcast(self, tensors: Any, opts: Any) -> dist.Work:  # type: ignore[override]
        for root in range(self.size()):
            copy = tensors[0].clone()  # A root that is lost midway may have written a part.
            try:
                self._group.broadcast(copy, root).wait(_FOREVER)
            except PeerLost:
                backend_of(self._group)._comm.check()  # raises if this rank is the lost one
                continue
            tensors[0].copy_(copy)
            break
        return BaseWork(tensors)

    def getBackendName(self) -> str:
        return "tutti"


def _average(group: dist.ProcessGroup, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    gradients = bucket.buffer()
    if gradients.is_sparse:
        dist.all_reduce(gradients, group=group)
        work: Any = BaseWork([gradients.div_(sum(backend_of(group).group.active))])
    else:
        work = dist.all_reduce(gradients, dist.ReduceOp.AVG, group, async_op=True)
    averaged: torch.futures.Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
    return averaged


class SurvivingDDP(DistributedDataParallel):
    """DDP on a group that survives. A gradient is the mean over the ranks that took part.

    It takes DDP's arguments. The ranks get equal weights in `steps`, not here, since a replacement
    makes this object alone.
    """

    def __init__(
        self, module: nn.Module, *, process_group: dist.ProcessGroup | None = None, **keywords: Any
    ) -> None:
        group = process_group or dist.distributed_c10d._get_default_group()
        if not backend_of(group)._survives:
            raise InvalidArgument(
                "SurvivingDDP needs a group that survives: call tutti.torch.init(survive=True), or "
                "pass pg_options=tutti.torch.Options(survive=True)"
            )
        keywords["init_sync"] = False
        super().__init__(module, process_group=_Survivors(group), **keywords)
        self.register_comm_hook(group, _average)
        self._group = group
        self._keywords = keywords
        self._has_state = False
        self._loops = 0  # the calls of `steps` so far
        self._shared = _Position(0, 0)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if not self._has_state and self.training and torch.is_grad_enabled():
            raise InvalidArgument("train in the loop `for step in model.steps(count, optimizer)`")
        return super().forward(*inputs, **keywords)  # type: ignore[no-untyped-call]

    def steps(
        self, count: int | None, *stateful: Stateful, start: int = 0, wait: float = 0
    ) -> Iterator[int]:
        """Yields the steps from `start` up to `count`, and between them admits replacements.

        At the start, and after each admission, the first rank that has been training gives the
        others its step and the state of the model and of each of `stateful`, such as the optimizer.
        After the last step, the ranks wait up to `wait` seconds for those that are still lost.
        """
        backend = backend_of(self._group)
        self._loops += 1
        step, deadline = start, None
        # A replacement that has come in during a later loop skips the loops before that one.
        is_behind = self._loops <= self._shared.loop
        while True:
            if is_behind:
                step, is_behind = self._shared.step, False
            elif (admitted := backend.admit()) or not self._has_state:
                self._share(step, [self.module, *stateful], admitted)
                step, deadline = self._shared.step, None
            if self._loops < self._shared.loop:
                return
            if count is None or step < count:
                yield step
                step += 1
                continue
            deadline = deadline or time.monotonic() + wait
            is_late = backend.group.allreduce(np.array(time.monotonic() >= deadline), "max")
            if is_late or all(backend.group.active):
                return
            time.sleep(0.01)

    def _share(self, step: int, stateful: Sequence[Stateful], admitted: list[int]) -> None:
        group = backend_of(self._group).group
        self._shared = _Position(self._loops, step)
        for root in (rank for rank in range(group.size) if rank not in admitted):
            file = io.BytesIO()
            if group.rank == root:
                torch.save((tuple(self._shared), [part.state_dict() for part in stateful]), file)
            try:
                data = np.frombuffer(file.getbuffer(), np.uint8)
                size = int(group.broadcast(np.array(data.size), root))
                data = group.broadcast(data if data.size else np.empty(size, np.uint8), root)
                break
            except PeerLost as error:
                group._comm.check()  # raises if this rank is the lost one
                loss = error
        else:
            loss.add_note("No rank that has the state is left, so go on from a checkpoint.")
            raise loss
        if not self._has_state and group.rank != root:
            position, states = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            self._shared = _Position(*position)
            for part, state in zip(stateful, states, strict=True):
                part.load_state_dict(state)
        if admitted and self._has_state:
            # DDP reorders its buckets after a first step. A replacement is yet to make that step,
            # so every rank starts again as it does.
            self._restart_reducer()
        self._has_state = True

    def _restart_reducer(self) -> None:
        self._remove_autograd_hooks()  # type: ignore[no-untyped-call]
        module = self.module
        kept = [*vars(nn.Module()), "_loops", "_shared"]  # A module's own state has its hooks.
        state = {name: vars(self)[name] for name in kept}
        SurvivingDDP.__init__(self, module, process_group=self._group, **self._keywords)
        vars(self).update(state)
