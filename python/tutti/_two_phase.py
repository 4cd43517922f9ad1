"""Collectives in two phases: the ranks learn the shape of their result, and then move the data."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tutti import _core, _shutdown
from tutti._arrays import NUMPY, Adapter, Shape, Span
from tutti._calls import CollectiveOptions
from tutti._errors import InvalidArgument, PeerLost
from tutti._work import Work

T = TypeVar("T")

MAX_DIMENSIONS = 64
SHAPE_HEADER_LENGTH = 4 + MAX_DIMENSIONS


def shape_header(adapter: Adapter, dtype: int, shape: Shape) -> Span:
    """The first phase of a scatter or a sendrecv: an array's library, device, dtype and shape."""
    if len(shape) > MAX_DIMENSIONS:
        raise InvalidArgument(f"this call takes at most {MAX_DIMENSIONS} dimensions")
    header = np.zeros(SHAPE_HEADER_LENGTH, np.int64)
    header[: 4 + len(shape)] = adapter.is_torch, adapter.on_gpu, dtype, len(shape), *shape
    return NUMPY.read(header)[0]


def shape_phase_options(operation: str, options: CollectiveOptions) -> CollectiveOptions:
    """The first phase runs on the host, and so leaves `active` to the second."""
    label = f"rows of {operation} {options.get('label', '')}".rstrip()
    phase = options.copy()
    phase.pop("active", None)
    return {**phase, "label": label}


class TwoPhaseCall:
    """`run` waits for `first`, and returns second(its result).

    No other collective may come between the phases. So if a signal handler calls the group while
    the first phase is awaited, the handler's call runs the second phase before its own. Long
    local work between the phases therefore belongs in the `finish` of `first`, and must be safe to
    run twice. A call of more phases runs another TwoPhaseCall in `second`.
    """

    def __init__(
        self, comm: _core.Communicator, first: Work[Any], second: Callable[[Any], Any]
    ) -> None:
        self._comm = comm
        self._first = first
        self._second = second
        self._results: list[Any] = []
        self._error: BaseException | None = None

    def run(self) -> Any:
        try:
            self._comm.set_pending_phases(self._run_second)
            self._first.wait()
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self._comm.set_pending_phases(None)
        if self._error is not None:
            raise self._error
        if not self._results:
            self._run_second()
        return self._results[0]

    def _run_second(self) -> None:
        try:
            self._results.append(self._second(self._first.wait()))
        except BaseException as error:
            self._error = error
            self._fail(error)
            raise

    def _fail(self, error: BaseException) -> None:
        """Unblocks the other ranks, since half a collective can be neither undone nor retried.

        No rank is blocked if the group has failed, or after PeerLost, which all ranks get together.
        """
        if not (isinstance(error, PeerLost) or self._comm.closed or self._comm.has_failed()):
            _shutdown.abort_or_leave(self._comm, error)


def after(
    comm: _core.Communicator, handle: _core.Work | None, phase: Callable[[_core.Work], T]
) -> T:
    """Returns phase(handle) as the second phase of the posted operation `handle`."""
    assert handle
    result: T = TwoPhaseCall(comm, Work(None, handle, lambda: handle), phase).run()
    return result
