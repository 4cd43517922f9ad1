"""Threads as ranks."""

import threading
from collections.abc import Callable
from typing import TypeVar

from tutti import _core, _settings, _shutdown
from tutti._callbacks import OneShotEvent
from tutti._calls import checked_int
from tutti._errors import Aborted, PeerLost
from tutti._group import Group

T = TypeVar("T")


class Threads:
    """Runs a function on `size` threads, each a rank of one group. Once aborted, it stays so."""

    def __init__(self, size: int, **settings: object) -> None:
        self.size = checked_int(size, "size", 1, 2**16 - 1)
        self._settings = _settings.encode(settings)
        _core.check_settings(self._settings)
        self._abort_event = OneShotEvent()
        self._reason: object = None
        self._groups: set[Group] = set()

    def run(self, function: Callable[[Group], T]) -> list[T]:
        """Returns function(group) of each rank, in rank order. A single rank runs on this thread.

        If a rank raises, the others get Aborted, and `run` raises the same exception.
        """
        # Each run has groups of its own, so a rank that returns too early is seen to have left.
        groups = [Group(comm) for comm in _core.init_all(self._settings, self.size)]
        self._groups.update(groups)
        results: dict[int, T] = {}
        errors: list[BaseException] = []

        def run_rank(group: Group) -> None:
            try:
                group.on_abort(self._abort_event.set)
                results[group.rank] = function(group)
                has_failed = not group._comm.closed and group._comm.has_failed()
                if has_failed:
                    self._abort_event.set()
                _shutdown.close(group._comm, raise_remote=not has_failed)
            except BaseException as error:
                errors.append(error)
                self.abort(f"rank {group.rank} raised {type(error).__name__}: {error}")

        try:
            if self.aborted:
                raise Aborted(f"failed earlier: {self._reason or 'the group of an earlier run'}")
            if self.size == 1:
                run_rank(groups[0])
            else:
                self._run_on_threads(run_rank, groups)
        finally:
            self._groups.difference_update(groups)
            for group in groups:
                group._comm.force_close(_core.GRACE_SECONDS)
        if errors:
            # Prefer the original error: the Aborted or PeerLost that it causes may be listed first.
            raise min(errors, key=lambda error: isinstance(error, Aborted | PeerLost))
        return [results[rank] for rank in range(self.size)]

    def abort(self, reason: object = "no reason was given") -> None:
        """Unblocks all ranks with Aborted, and runs the callbacks. Any thread may call it."""
        self._reason = self._reason or reason
        for group in list(self._groups):
            group.abort(reason)
        self._abort_event.set()

    @property
    def aborted(self) -> bool:
        """Whether a rank has raised, or a group has been aborted or has failed."""
        return self._reason is not None or self._abort_event.is_set

    def on_abort(self, callback: Callable[[], object]) -> None:
        """Calls back once, on any thread, when `aborted` becomes true, or now if it is."""
        self._abort_event.add(callback)

    def _run_on_threads(self, run_rank: Callable[[Group], None], groups: list[Group]) -> None:
        threads = [
            threading.Thread(target=run_rank, args=[group], name=f"rank {group.rank}", daemon=True)
            for group in groups
        ]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except BaseException as error:  # Ctrl-C, or no more threads
            self.abort(f"the caller of run raised {type(error).__name__}: {error}")
            for thread in threads:
                if thread.is_alive():
                    thread.join()
            raise
