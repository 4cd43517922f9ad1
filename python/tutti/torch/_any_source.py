"""A receive from any rank: it probes them all, and receives from the first that has a message.

A later receive with the same tag, even from one given rank, starts only once the earlier receive is
matched. Otherwise it could take the message that the probe has found.
"""

import concurrent.futures
import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable

import numpy as np

from tutti import _arrays, _callbacks, _core
from tutti._errors import Error, PeerLost, Timeout
from tutti.torch._interpreter import never_compiled
from tutti.torch._work import BaseWork, Tensors, seconds_until

# A probe cannot be cancelled, so each has a short timeout and is posted again while it is needed.
_PROBE_OPTIONS = _core.Options(timeout=0.25)


@never_compiled
class AnySourceWork(BaseWork):
    def __init__(
        self,
        comm: _core.Communicator,
        tensors: Tensors,
        tag: int,
        timeout: float,
        receive: Callable[[int], BaseWork],
        previous: "AnySourceWork | None",
        peer: int | None,
    ) -> None:
        super().__init__(tensors)
        self._comm = comm
        self._tag = tag
        self._timeout = timeout
        self._deadline = math.inf  # As on Gloo, the timeout counts from a wait.
        self._receive = receive
        self._only_peer = peer
        self._previous = previous
        self._is_abandoned = False
        self._peers = set(range(comm.size))
        self._lock = threading.RLock()
        self._matched: concurrent.futures.Future[BaseWork] = concurrent.futures.Future()
        self._last_probe: _core.Work | None = None
        # Two receives that probed at once would both find the same message.
        if previous is None:
            self._start()
        else:
            previous._matched.add_done_callback(lambda _: self._start())

    def is_matched(self) -> bool:
        return self._matched.done()

    def await_match(self, seconds: float | None) -> None:
        if not self._is_abandoned:
            self._start_timeout()
            concurrent.futures.wait([self._matched], seconds)

    def _start_timeout(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + self._timeout)
        if self._previous:  # This receive starts only after that one.
            self._previous._start_timeout()

    def _has_ended(self) -> bool:
        if not self._matched.done():
            return False
        return self._matched.exception() is not None or self._matched.result()._has_ended()

    def _failure(self) -> Error | None:
        if not self._matched.done():
            return None
        error = self._matched.exception()
        return error if isinstance(error, Error) else self._matched.result()._failure()

    def _abandon(self) -> None:
        self._is_abandoned = True
        self._matched.add_done_callback(
            lambda matched: None if matched.exception() else matched.result()._abandon()
        )

    def _is_done(self) -> bool:
        if not self._matched.done():
            return False
        return self._matched.exception() is not None or self._matched.result()._is_done()

    def _wait_for(self, seconds: float | None) -> bool:
        if seconds is None:
            self._start_timeout()
        deadline = None if seconds is None else time.monotonic() + seconds
        try:
            work = self._matched.result(seconds)
        except TimeoutError:
            return False
        except Error:
            if self._last_probe:
                self._last_probe.set_seen(True)
                with contextlib.suppress(Error):
                    self._comm.check()  # marks a failure of the whole group as seen too
            raise
        except BaseException:  # such as Ctrl-C, after which the program wants to leave
            self._abandon()
            raise
        return work._wait_for(seconds_until(deadline))

    def _on_done(self, callback: Callable[[], object]) -> None:
        self._matched.add_done_callback(
            lambda matched: (
                callback() if matched.exception() else matched.result()._on_done(callback)
            )
        )

    def _start(self) -> None:
        self._previous = None
        if self._only_peer is not None:
            self._step(functools.partial(self._match, self._only_peer))
            return
        if self._comm.size > 1:
            self._peers.remove(self._comm.rank)
        for peer in sorted(self._peers):
            self._step(functools.partial(self._probe, peer))

    def _step(self, action: Callable[[], None]) -> None:
        with self._lock:
            if not self._matched.done():
                try:
                    action()
                except Error as error:
                    if self._last_probe and not (self._is_abandoned or self._comm.closed):
                        # The probe carries the failure, so that `close` raises it if no wait does.
                        self._last_probe.set_seen(False)
                    self._matched.set_exception(error)

    def _match(self, peer: int) -> None:
        self._source = peer
        self._matched.set_result(self._receive(peer))

    def _probe(self, peer: int) -> None:
        span, dtype, _ = _arrays.NUMPY.read(np.empty(2, np.uint64))
        probe = self._comm.probe(None, span, dtype, peer, self._tag, _PROBE_OPTIONS, True)
        assert probe
        probe.set_seen(True)
        _callbacks.subscribe(probe, lambda: self._step(lambda: self._on_probe_done(probe, peer)))

    def _on_probe_done(self, probe: _core.Work, peer: int) -> None:
        self._last_probe = probe
        error = probe.error()
        if error is None:
            self._match(peer)
        elif isinstance(error, PeerLost) and len(self._peers) > 1:
            self._peers.remove(peer)  # That peer may have finished, while others still send
        elif not isinstance(error, Timeout):
            raise error
        elif time.monotonic() < self._deadline:
            self._probe(peer)
        else:
            raise Timeout(
                f"no rank has sent rank {self._comm.rank} a message with tag {self._tag} "
                f"within {self._timeout:g} s"
            )
