"""all_reduce of CUDA tensors on tutti, Gloo and NCCL, beside a copy within one GPU.

torchrun --nproc-per-node 2 perf/python/gpu.py
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from timing import argument_parser, medians, round_of, size_name, write_json

import tutti.torch

CALLS = 10  # between waits for the GPU


def repeated(call: Callable[[], object]) -> None:
    for _ in range(CALLS):
        call()
    torch.cuda.synchronize()


def all_reduce(size: int, group: dist.ProcessGroup) -> Callable[[], object]:
    x = torch.ones(size // 4, device="cuda")
    dist.all_reduce(x, group=group)
    assert (x == group.size()).all()
    return partial(dist.all_reduce, x.zero_(), group=group)


def copy(size: int, rank: int) -> Callable[[], object]:
    """The other ranks stay idle, since they may share the GPU."""
    to, source = torch.zeros(2, size, dtype=torch.uint8, device="cuda")
    return partial(to.copy_, source) if rank == 0 else lambda: None


def main() -> None:
    parser = argument_parser(__doc__, rounds=3)
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 2**20, 2**26, 2**28])
    arguments = parser.parse_args()

    if (gpus := torch.cuda.device_count()) == 0:
        parser.error("PyTorch finds no GPU")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("tutti")
    world = tutti.init()
    names = ["tutti", "gloo", "nccl"]
    if gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
        os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
        if torch.cuda.nccl.version() < (2, 30):
            names.remove("nccl")
    groups: dict[str, Any] = {name: dist.new_group(backend=name) for name in names}

    if world.rank == 0:
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {world.size} ranks")
        if "nccl" not in names:
            print("NCCL is left out, since ranks can share a GPU only from its version 2.30")
        print(f"{'microseconds':12}", *(f"{name:>10}" for name in [*names, "copy"]))
    results = {}
    for size in arguments.sizes:
        calls = {name: all_reduce(size, group) for name, group in groups.items()}
        calls["copy"] = copy(size, world.rank)
        rounds = {name: round_of(world, partial(repeated, call)) for name, call in calls.items()}
        times = {name: us / CALLS for name, us in medians(rounds, arguments.rounds).items()}
        results[size_name(size)] = times
        if world.rank == 0:
            print(f"{size_name(size):12}", *(f"{us:10.1f}" for us in times.values()), flush=True)
    write_json(arguments.json, world, {"PyTorch": torch.__version__}, results)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
