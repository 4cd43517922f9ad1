"""JAX's psum and MLX's all_sum on tutti and on their other backends, with two ranks on one host.

    pip install jax 'mlx[cpu]'
    python perf/python/frameworks.py --bind-to core

A process has only one backend, so each round starts a job for each, with Open MPI's mpirun. A time
is that of one call on float32, from Python until its result is ready.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np
from peers import free_addresses, join_mlx_ring
from timing import argument_parser, round_of, size_name

import tutti

VARIANTS = ["JAX tutti", "JAX Gloo", "MLX tutti", "MLX ring", "MLX Open MPI"]
SIZES = [8, 2**8, 2**12, 2**16, 2**20, 2**22, 2**24, 2**26]

# Takes a rank's array, and returns the call that sums it.
Summer = Callable[[np.ndarray[Any, Any]], Callable[[], Any]]


def with_jax(backend: str, world: tutti.Group) -> Summer:
    import jax

    from tutti.jax import init

    if backend == "tutti":
        init()
    else:
        jax.distributed.initialize(free_addresses(world)[0], world.size, world.rank)
    mesh, rows = jax.make_mesh((world.size,), ("i",)), jax.P("i")
    psum = jax.jit(
        jax.shard_map(lambda x: jax.lax.psum(x, "i"), mesh=mesh, in_specs=rows, out_specs=jax.P())
    )

    def summer(own: np.ndarray[Any, Any]) -> Callable[[], Any]:
        x = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, rows), own)
        return lambda: psum(x).block_until_ready()

    return summer


def with_mlx(backend: str, world: tutti.Group) -> Summer:
    import mlx.core as mx

    from tutti.mlx import init

    if backend == "tutti":
        group = init()
    elif backend == "ring":
        group = join_mlx_ring(world)
    else:
        os.environ["MLX_MPI_LIBNAME"] = "libmpi.so.40"
        group = mx.distributed.init(strict=True, backend="mpi")

    def summer(own: np.ndarray[Any, Any]) -> Callable[[], Any]:
        x = mx.array(own)

        def all_sum() -> Any:
            mx.eval(total := mx.distributed.all_sum(x, group=group))
            return total

        return all_sum

    return summer


def run_rank(variant: str, sizes: list[int]) -> None:
    """Rank 0 prints the seconds for each size. `world` serves only between the timed loops."""
    world = tutti.init(strict=True)
    framework, backend = variant.split(" ", 1)
    summer = (with_jax if framework == "JAX" else with_mlx)(backend, world)
    seconds = []
    for size in sizes:
        call = summer(np.full(size // 4, world.rank + 1, np.float32))
        assert (np.asarray(call()) == world.size * (world.size + 1) / 2).all(), variant
        run = round_of(world, call)
        seconds.append(statistics.median(run() for _ in range(3)))
    if world.rank == 0:
        print(f"seconds {json.dumps(seconds)}")


def run_job(variant: str, arguments: argparse.Namespace) -> list[float]:
    command = [
        "mpirun.openmpi",
        "-n",
        "2",
        "--bind-to",
        arguments.bind_to,
        sys.executable,
        __file__,
    ]
    command += ["--as-rank-of", variant, "--sizes", *map(str, arguments.sizes)]
    output = subprocess.check_output(command, text=True, stdin=subprocess.DEVNULL)
    return list(json.loads(output.partition("seconds ")[2].splitlines()[0]))


def main() -> None:
    parser = argument_parser(__doc__, rounds=5)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--bind-to", choices=["core", "none"], default="core")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--as-rank-of", choices=VARIANTS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank_of:
        return run_rank(arguments.as_rank_of, arguments.sizes)

    rounds = [
        {name: run_job(name, arguments) for name in arguments.variants}
        for _ in range(arguments.rounds)
    ]
    results = []
    print(f"{'microseconds':14}" + "".join(f"{name:>14}" for name in arguments.variants))
    for index, size in enumerate(arguments.sizes):
        samples = {name: [1e6 * one[name][index] for one in rounds] for name in arguments.variants}
        times = {name: statistics.median(values) for name, values in samples.items()}
        results.append({"case": size_name(size), "us": times, "samples": samples})
        print(f"{size_name(size):14}" + "".join(f"{time:14.1f}" for time in times.values()))
    if arguments.json:
        versions = {name: version(name) for name in ("JAX", "MLX")} | {
            "Python": platform.python_version()
        }
        arguments.json.write_text(
            json.dumps({"versions": versions, "ranks": 2, "results": results}, indent=1)
        )


if __name__ == "__main__":
    main()
