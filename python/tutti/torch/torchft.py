"""A process group for torchft, which replaces its inner group whenever the replicas change."""

import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torchft.process_group import ProcessGroupWrapper

from tutti import _core
from tutti._errors import Aborted, Error, InvalidArgument
from tutti.torch._backend import backend_of, new_process_group
from tutti.torch._options import Options

__all__ = ["ProcessGroupTutti"]

# torchft divides a sum by the size of its quorum, so a sum that lacks a replica must fail.
_FIXED: dict[str, Any] = {"survive": False, "rejoin": False, "active_ranks": None}
# An idle group closes in about a millisecond. One with calls in flight must not delay the next.
_SECONDS_TO_LEAVE = 0.1


class ProcessGroupTutti(ProcessGroupWrapper):  # type: ignore[misc]
    """The `pg` of a torchft.Manager. The keywords are tutti's settings.

    If the group fails, `allreduce` does not raise. Its outputs are then not valid, and `errored`
    gives the failure, which makes the Manager discard the step.
    """

    def __init__(self, timeout: timedelta = timedelta(seconds=60), **settings: Any) -> None:
        super().__init__(timeout)
        if refused := sorted(_FIXED.keys() & settings.keys()):
            raise InvalidArgument(f"torchft handles lost replicas, so {refused[0]} cannot be set")
        self._tutti_options = Options(**settings, **_FIXED)
        self._quorum: _Quorum | None = None

    def _create_pg(self, store: Store, rank: int, world_size: int) -> dist.ProcessGroup:
        group = new_process_group(store, rank, world_size, self._timeout, self._tutti_options)
        self._quorum = _Quorum(backend_of(group)._comm)
        return group

    def allreduce(self, tensors: list[torch.Tensor], opts: object) -> dist.Work:
        # torchft's DDP raises from the backward pass if the Manager learns of a failure before
        # should_commit.
        quorum = self._quorum
        if quorum is None:
            raise InvalidArgument("the process group has not been configured")
        work = None
        try:
            work = super().allreduce(tensors, opts)
        except Exception:
            if not quorum.failure():
                raise
        return _QuietWork(work, tensors, quorum)

    def errored(self) -> Error | None:
        """The failure of the group from the last `configure`, if it has failed."""
        return self._quorum.failure() if self._quorum else None

    def abort(self, errored: bool = True) -> None:
        """Ends the calls in flight. `configure` passes errored=False."""
        if quorum := self._quorum:
            quorum.aborted = True
            if not errored:
                # After an abort, every healthy replica would print an error at each new quorum.
                quorum.leave(_SECONDS_TO_LEAVE)
        super().abort(errored)

    def shutdown(self) -> None:
        """Leaves the group without failing the calls that other replicas have yet to finish."""
        if quorum := self._quorum:
            quorum.leave(_core.GRACE_SECONDS)
        self._quorum = None
        super().shutdown()

    def getBackendName(self) -> str:
        return "torchft-tutti"


class _Quorum:
    """The state of one inner group. A work keeps its own, since it may outlive a `configure`."""

    def __init__(self, comm: _core.Communicator) -> None:
        self._comm = comm
        self.aborted = False
        self.leave = comm.force_close
        # No Manager shuts its group down. A replica lost after the last step harms no other, and so
        # must not set their exit status, as it would after an ordinary close.
        weakref.finalize(self, comm.force_close, _core.GRACE_SECONDS)

    def failure(self) -> Error | None:
        if self.aborted:
            return Aborted("the process group was aborted")
        try:
            self._comm.check()
        except Error as error:
            return error
        return None


class _QuietWork(dist.Work):
    """A work that leaves its group's failure to `errored`. Without `work`, it could not start."""

    def __init__(self, work: dist.Work | None, result: list[torch.Tensor], quorum: _Quorum) -> None:
        super().__init__()
        self._work = work
        self._result = result
        self._quorum = quorum

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            return self._work is not None and self._work.wait(timeout or timedelta(0))
        except RuntimeError:
            if not self._quorum.failure():
                raise
            return False

    def is_completed(self) -> bool:
        return self._work is None or self._work.is_completed()

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        if self._work is not None:
            return self._work.get_future().then(self._result_of)
        done: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        done.set_result(self._result)
        return done

    def _result_of(self, future: torch.futures.Future[Any]) -> list[torch.Tensor]:
        try:
            future.wait()
        except RuntimeError:
            if not self._quorum.failure():
                raise
        return self._result
