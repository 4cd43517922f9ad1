"""Collectives that begin with a round in which the ranks learn the shape of their result."""

from collections.abc import Callable
from typing import Any

from tutti import _core, _leaving
from tutti._calls import CallOptions
from tutti._errors import PeerLost
from tutti._work import Work


def first_round(operation: str, options: CallOptions) -> CallOptions:
    return {**options, "label": f"rows of {operation} {options.get('label', '')}".rstrip()}


class Rounds:
    """Gives second(the result of `first`).

    No other collective may come between the two, so a signal handler that calls the group while the
    first round is awaited makes the second round itself.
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
            self._comm.set_remaining_rounds(self._go_on)
            self._first.wait()
        except BaseException as error:
            self._give_up(error)
            raise
        finally:
            self._comm.set_remaining_rounds(None)
        if self._error is not None:
            raise self._error
        if not self._results:
            self._go_on()
        return self._results[0]

    def _go_on(self) -> None:
        try:
            self._results.append(self._second(self._first.wait()))
        except BaseException as error:
            self._error = error
            self._give_up(error)
            raise

    def _give_up(self, error: BaseException) -> None:
        """Half a collective can be neither taken back nor made again.

        But all ranks hear of a lost root together, and a failed group has nobody left to release.
        """
        if not (isinstance(error, PeerLost) or self._comm.closed or self._comm.has_failed()):
            _leaving.give_up(self._comm, error)
