"""group.allreduce beside the C call, mpi4py and MLX's ring backend, for ranks on one host.

    pip install mpi4py 'mlx[cpu]' torch
    mpirun -n 2 python perf/python/libraries.py

Each sums float32. "new" makes a new array for the result, and "out" fills a given one.
"""

import json
import os
import platform
import subprocess
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mpi4py import MPI
from peers import free_addresses, join_mlx_ring
from timing import Round, argument_parser, medians, round_of, size_name, write_json

import tutti


def c_round(group: tutti.Group, size: int, folder: Path) -> Round:
    """Each rank runs allreduce_perf on its own cores, and sleeps meanwhile."""
    program = Path(tutti.__file__).parent / "bin" / "allreduce_perf"
    report = folder / "report.json"

    def run() -> float:
        place = {"RANK": group.rank, "SIZE": group.size, "ADDRESS": free_addresses(group)[0]}
        subprocess.run(
            [program, "-b", str(size), "-e", str(size), "--json", report],
            env=os.environ | {f"TUTTI_{key}": str(value) for key, value in place.items()},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        microseconds = 0
        if group.rank == 0:
            microseconds = json.loads(report.read_text())["results"][0]["out_of_place"]["time_us"]
        return float(group.broadcast(np.array(microseconds / 1e6)))

    return run


def python_calls(group: tutti.Group, ring: Any, size: int) -> dict[str, Callable[[], Any]]:
    x, y = np.ones(size // 4, np.float32), np.empty(size // 4, np.float32)
    tensor, filled, array = torch.from_numpy(x), torch.from_numpy(y), mx.array(x)
    world = MPI.COMM_WORLD

    def with_mpi() -> Any:
        world.Allreduce(x, y)
        return y

    def with_mlx() -> Any:
        mx.eval(total := mx.distributed.all_sum(array, group=ring))
        return total

    return {
        "NumPy new": lambda: group.allreduce(x),
        "NumPy out": lambda: group.allreduce(x, out=y),
        "torch new": lambda: group.allreduce(tensor),
        "torch out": lambda: group.allreduce(tensor, out=filled),
        "mpi4py out": with_mpi,
        "MLX new": with_mlx,
    }


def main(folder: Path) -> None:
    parser = argument_parser(__doc__, rounds=5)
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 2**14, 2**22, 2**26])
    arguments = parser.parse_args()

    group = tutti.init(strict=True)
    ring = join_mlx_ring(group)
    columns = {}
    for size in arguments.sizes:
        variants = {"C out": c_round(group, size, folder)}
        for name, call in python_calls(group, ring, size).items():
            assert (np.asarray(call()) == group.size).all(), name
            variants[name] = round_of(group, call)
        columns[size_name(size)] = medians(variants, arguments.rounds)

    if group.rank == 0:
        print(f"allreduce, {group.size} ranks, microseconds")
        print(" " * 12 + "".join(f"{title:>12}" for title in columns))
        for name in variants:
            print(f"{name:12}" + "".join(f"{times[name]:12.2f}" for times in columns.values()))
    versions = {name: version(name) for name in ("NumPy", "mpi4py", "MLX")}
    versions |= {"Python": platform.python_version(), "PyTorch": torch.__version__}
    mpi, numbers = MPI.get_vendor()
    versions[mpi] = ".".join(map(str, numbers))
    write_json(arguments.json, group, versions, columns)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
