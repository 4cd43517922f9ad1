"""Starts other libraries on the ranks of a tutti group, all on one host."""

import json
import os
import socket
import tempfile
from typing import Any

import numpy as np

import tutti


def free_addresses(group: tutti.Group) -> list[str]:
    """One for each rank."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        own = listener.getsockname()[1]
    # The listener is closed first, or it would swallow the connection of a rank that is quicker.
    return [f"127.0.0.1:{port}" for port in group.allgather(np.array(own))]


def join_mlx_ring(group: tutti.Group) -> Any:
    import mlx.core as mx

    with tempfile.NamedTemporaryFile("w") as hostfile:
        json.dump([[address] for address in free_addresses(group)], hostfile)
        hostfile.flush()
        os.environ.update(MLX_HOSTFILE=hostfile.name, MLX_RANK=str(group.rank))
        return mx.distributed.init(strict=True, backend="ring")
