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
        ports = group.allgather(np.array(listener.getsockname()[1]))
    return [f"127.0.0.1:{port}" for port in ports]


def join_mlx_ring(group: tutti.Group) -> Any:
    import mlx.core as mx

    with tempfile.NamedTemporaryFile("w") as hostfile:
        json.dump([[address] for address in free_addresses(group)], hostfile)
        hostfile.flush()
        os.environ.update(MLX_HOSTFILE=hostfile.name, MLX_RANK=str(group.rank))
        return mx.distributed.init(strict=True, backend="ring")
