"""The streams on which a process group runs its calls on CUDA tensors.

The host learns that a call has ended from the library's handle, and never from an event or a
stream. A query of those on any thread would invalidate a capture.
"""

import math
from collections.abc import Callable

import torch

from tutti import _core, _tensors
from tutti._errors import Unsupported
from tutti.torch._active import ActiveRanks
from tutti.torch._interpreter import never_compiled
from tutti.torch._work import BaseWork, PostedWork, Tensors

# enqueue(post, mask) puts a call on the current stream, and returns its handle if `post` is set.
Enqueue = Callable[[bool, torch.Tensor | None], _core.Work | None]

# A high priority lets tutti's kernels run between the thread blocks of a long computation. PyTorch
# hands out the same few streams of each priority in turn. A receive blocks its stream, so receives
# have a priority of their own, and never get the stream of a send or a collective.
_PRIORITY = -1
_RECEIVE_PRIORITY = -2


class SideCall:
    """A call that has just been put on a side stream. It keeps no tensor beyond its end."""

    def __init__(self, stream: torch.cuda.Stream, handle: _core.Work) -> None:
        self.stream = stream
        self.handle = handle
        self.ended = stream.record_event()
        self._is_captured = _tensors.is_capturing()
        self._joined_by: torch.cuda.Stream | None = None

    def can_be_joined(self) -> bool:
        """No event leads into or out of a capture.

        None needs to: torch.cuda.graph first waits for the device, and a replay is ordered by the
        stream that it is launched on.
        """
        return self._is_in_open_capture() if self._is_captured else not _tensors.is_capturing()

    def join(self) -> None:
        self._joined_by = torch.cuda.current_stream(self.stream.device)
        self._joined_by.wait_event(self.ended)

    def could_delay(self, current: torch.cuda.Stream) -> bool:
        """Whether a call from `current` could start later for sharing this call's stream."""
        if self._joined_by is not None and self._joined_by == current:
            return False
        return self._is_in_open_capture() or not self.handle.ends_within(0)

    def _is_in_open_capture(self) -> bool:
        if not self._is_captured:
            return False
        with torch.cuda.stream(self.stream):
            return _tensors.is_capturing()


class Streams:
    def __init__(
        self, comm: _core.Communicator, device: torch.device, active: ActiveRanks | None
    ) -> None:
        self.device = device
        self._comm = comm
        self._survives = comm.survives()
        self._active = active
        self._collectives = torch.cuda.Stream(device, priority=_PRIORITY)
        self._sends = torch.cuda.Stream(device, priority=_PRIORITY)
        self._receives: dict[tuple[int, ...], SideCall] = {}  # the last on each stream
        # The library keeps collectives in order, whatever their streams.
        self._last_stream = self._collectives
        self._last_handle: _core.Work | None = None
        self._has_captured = False

    def collective(
        self, enqueue: Enqueue, tensors: Tensors, result: Tensors, is_async: bool
    ) -> BaseWork:
        active = self._active
        if not is_async and (active is None or active.is_writable_on(self.device)):
            self._check_call()
            # With `survive`, a call may fail alone, which only a handle shows.
            handle = enqueue(self._survives, active.lend() if active else None)
            if handle:
                handle.leave_on_stream()
            self._note_collective(torch.cuda.current_stream(self.device), handle)
            return BaseWork(result)
        # The call has a mask of its own, since the program may still be reading an earlier one.
        mask = active.new_mask(self.device) if active and not active.is_on_host else None
        call = self._run(self._collectives, enqueue, tensors, mask)
        self._note_collective(call.stream, call.handle)
        work = StreamWork(self, call, result, active, mask)
        if is_async:
            return work
        work.wait()
        return BaseWork(result)

    def send(self, enqueue: Enqueue, tensors: Tensors) -> BaseWork:
        """One stream serves all sends, since none waits long for its receiver."""
        call = self._run(self._sends, enqueue, tensors, None)
        return StreamWork(self, call, tensors, self._active if self.host_waits else None, None)

    def receive(self, enqueue: Enqueue, tensors: Tensors, source: tuple[int, ...]) -> BaseWork:
        """Receives with one `source`, a peer and a tag, share a stream, and so keep their order."""
        current = torch.cuda.current_stream(self.device)
        free = (key for key, call in self._receives.items() if not call.could_delay(current))
        reused = source if source in self._receives else next(free, source)
        if earlier := self._receives.get(reused):
            stream = earlier.stream
        else:
            stream = torch.cuda.Stream(self.device, priority=_RECEIVE_PRIORITY)
        call = self._run(stream, enqueue, tensors, None)
        self._receives.pop(reused, None)
        self._receives[source] = call
        return StreamWork(self, call, tensors, self._active if self.host_waits else None, None)

    @property
    def host_waits(self) -> bool:
        """A mask in host memory can be written only once the host has seen the call end."""
        return self._active is not None and self._active.is_on_host

    def check(self, handle: _core.Work) -> None:
        """Raises the failure of the call or of the group, if that is known by now.

        With `survive`, a call that has failed alone is left to a barrier: the ranks learn of it at
        different times, and would go different ways.
        """
        if handle.has_failed() and not self._survives:
            handle.wait()
        if not self._comm.closed:
            self._comm.check()

    def finish(self) -> None:
        """Waits for every collective so far, and raises the group's failure."""
        self._last_stream.synchronize()
        if self._has_captured:  # Only the program knows where it has launched a replay.
            torch.cuda.current_stream(self.device).synchronize()
        if self._last_handle:
            self._last_handle.ends_within(math.inf)
        self._comm.check()

    def _check_call(self) -> None:
        if self.host_waits and _tensors.is_capturing():
            raise Unsupported("a replay cannot write active_ranks on the host; put it on the GPU")
        if not self._survives:
            self._comm.check_streams()

    def _note_collective(self, stream: torch.cuda.Stream, handle: _core.Work | None) -> None:
        if _tensors.is_capturing():
            self._has_captured = True
        else:
            self._last_stream, self._last_handle = stream, handle

    def _run(
        self,
        stream: torch.cuda.Stream,
        enqueue: Enqueue,
        tensors: Tensors,
        mask: torch.Tensor | None,
    ) -> SideCall:
        """Enqueues a call after the current stream's work so far, concurrent with later work."""
        self._check_call()
        for tensor in map(_tensors.dense, tensors if mask is None else [*tensors, mask]):
            if tensor.is_cuda:  # `enqueue` will refuse any other tensor
                tensor.record_stream(stream)  # or the allocator could reuse it too soon
        stream.wait_stream(torch.cuda.current_stream(self.device))  # This also joins a capture.
        # Staging tensors are allocated on this stream too, and so are safe to drop.
        with torch.cuda.stream(stream):
            handle = enqueue(True, mask)
            assert handle
            handle.leave_on_stream()
            return SideCall(stream, handle)


@never_compiled
class StreamWork(PostedWork):
    """As with NCCL, a wait without a timeout blocks the current stream, and not the host."""

    def __init__(
        self,
        streams: Streams,
        call: SideCall,
        result: Tensors,
        active: ActiveRanks | None,
        mask: torch.Tensor | None,
    ) -> None:
        super().__init__(call.handle, result)
        self._streams = streams
        self._call = call
        self._active = active
        self._mask = mask

    def get_future(self) -> torch.futures.Future[Tensors]:
        # Each future has a stream of its own, so only the side stream keeps the masks in order.
        if self._active and self._mask is not None and self._call.can_be_joined():
            with torch.cuda.stream(self._call.stream):
                self._update_active()
            self._call.ended = self._call.stream.record_event()
        return super().get_future()

    def _is_done(self) -> bool:
        if not self._handle.ends_within(0):
            return False
        self._join()
        return True

    def _wait_for(self, seconds: float | None) -> bool:
        handle = self._handle
        blocks_host = seconds is not None or self._streams.host_waits
        if blocks_host and not handle.ends_within(math.inf if seconds is None else seconds):
            return False
        self._join()
        if blocks_host:
            handle.wait()
        self._streams.check(handle)
        return True

    def _on_done(self, callback: Callable[[], object]) -> None:
        if self._streams.host_waits:
            self._on_end(callback)
        else:
            callback()

    def _join(self) -> None:
        if self._call.can_be_joined():
            self._call.join()
            self._update_active()

    def _update_active(self) -> None:
        if active := self._active:
            if self._mask is None:
                active.update(self._handle.active())
            else:
                active.copy_from(self._mask)
            self._active = None  # or a later wait would write an outdated mask
