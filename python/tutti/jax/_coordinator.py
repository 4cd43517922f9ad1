"""Starts JAX's coordination service, through which its processes learn of each other's devices.

The service would otherwise need an address that all ranks can reach, and would take anyone there,
without encryption. So it listens on a Unix socket in a private folder of rank 0's. Each other rank
connects to a socket of its own, whose bytes tutti carries there.
"""

import contextlib
import math
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable

import jax
import numpy as np

import tutti

# tutti notices a lost rank, and waits for a late one, by its own settings.
_NO_LIMIT_SECONDS = 10**7
_CHUNK_BYTES = 16 << 10


class Coordinator:
    def __init__(self, world: tutti.Group) -> None:
        group = world.split(0, survive=False, timeout=math.inf, log="off")
        assert group is not None
        self._group = group
        self._sockets: list[socket.socket] = []
        self._threads: list[threading.Thread] = []
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            # A socket's path has at most 107 bytes, which the folder's own path may exceed.
            descriptor = os.open(folder, os.O_PATH)
            stack.callback(os.close, descriptor)
            path = f"/proc/self/fd/{descriptor}/coordinator"
            if group.rank == 0:
                for peer in range(1, group.size):
                    self._start(self._relay, peer, lambda: _connect(path))
            else:
                listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
                self._start(self._relay, 0, lambda: listener.accept()[0])
            jax.config.update("jax_check_proxy_envs", False)
            jax.distributed.initialize(
                f"unix:{path}",
                group.size,
                group.rank,
                coordinator_bind_address=f"unix:{path}",
                cluster_detection_method="deactivate",
                initialization_timeout=_NO_LIMIT_SECONDS,
                heartbeat_timeout_seconds=_NO_LIMIT_SECONDS,
                shutdown_timeout_seconds=_NO_LIMIT_SECONDS,
            )

    def close(self) -> None:
        """Waits until all ranks have called it."""
        jax.distributed.shutdown()
        for connection in self._sockets if self._group.rank != 0 else []:
            connection.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._group.close()

    def _start(self, function: Callable[..., None], *arguments: object) -> None:
        def run() -> None:
            # A lost rank ends the process through the MPI library, which names it.
            with contextlib.suppress(tutti.Error):
                function(*arguments)

        self._threads.append(threading.Thread(target=run, name="tutti-jax", daemon=True))
        self._threads[-1].start()

    def _relay(self, peer: int, connect: Callable[[], socket.socket]) -> None:
        """Each chunk follows its length, and an empty one ends a direction."""
        connection = connect()
        self._sockets.append(connection)
        self._start(self._relay_out, connection, peer)
        while length := int(self._group.recv((), np.uint16, peer)):
            chunk = self._group.recv(length, np.uint8, peer)
            with contextlib.suppress(ConnectionError):
                connection.sendall(chunk)
        connection.shutdown(socket.SHUT_RDWR)

    def _relay_out(self, connection: socket.socket, peer: int) -> None:
        with contextlib.suppress(ConnectionError):
            while chunk := connection.recv(_CHUNK_BYTES):
                self._group.send(np.array(len(chunk), np.uint16), peer)
                self._group.send(np.frombuffer(chunk, np.uint8), peer)
        self._group.send(np.array(0, np.uint16), peer)


def _connect(path: str) -> socket.socket:
    """The service starts inside jax.distributed.initialize, which gives no sign of it."""
    connection = socket.socket(socket.AF_UNIX)
    while connection.connect_ex(path) != 0:
        time.sleep(0.005)
    return connection
