"""The stream on which a process group runs its asynchronous collectives on CUDA tensors."""

import time
from collections.abc import Callable

import torch

from tutti import _core, _tensors
from tutti.torch._work import BaseWork, Tensors

_POLL_SECONDS = 1e-4


class SideStream:
    def __init__(self, comm: _core.Communicator, device: torch.device) -> None:
        self._comm = comm
        # A high priority lets tutti's kernels run between the thread blocks of a long computation.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._last = self._stream  # The library keeps collectives in order, whatever their streams.

    def run_on_current(self, enqueue: Callable[[], object]) -> None:
        enqueue()
        self._last = torch.cuda.current_stream(self._stream.device)

    def run(self, enqueue: Callable[[], object], tensors: Tensors, result: Tensors) -> BaseWork:
        """Enqueues a call after the current stream's work so far, concurrent with later work."""
        for tensor in map(_tensors.dense, tensors):
            if tensor.is_cuda:  # `enqueue` will refuse any other tensor
                tensor.record_stream(self._stream)  # or the allocator could reuse it too soon
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        # Staging tensors are allocated on this stream too, and so are safe to drop.
        with torch.cuda.stream(self._stream):
            enqueue()
        self._last = self._stream
        return StreamWork(self._comm, self._stream, result)

    def finish(self) -> None:
        """Waits for every collective so far, and raises the error of any."""
        self._last.synchronize()
        self._comm.check()


class StreamWork(BaseWork):
    """As with NCCL, a wait without a timeout blocks the current stream, and not the host."""

    def __init__(
        self, comm: _core.Communicator, stream: torch.cuda.Stream, result: Tensors
    ) -> None:
        super().__init__(result)
        self._comm = comm
        self._device = stream.device
        self._ended = stream.record_event()

    def _wait_for(self, seconds: float | None) -> bool:
        if seconds is None:
            torch.cuda.current_stream(self._device).wait_event(self._ended)
        else:
            deadline = time.monotonic() + seconds
            while not self._ended.query():
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_POLL_SECONDS)
        if not self._comm.closed:
            self._comm.check()
        return True
