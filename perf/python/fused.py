"""The fused product beside torch.matmul followed by a reduce-scatter, on Gloo and on tutti.

torchrun --nproc-per-node 2 perf/python/fused.py
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from timing import argument_parser, medians, round_of, write_json
from torch import Tensor

import tutti.torch

# Its name before PyTorch 2.14 was reduce_scatter_tensor.
reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def apart(a: Tensor, b: Tensor, product: Tensor, out: Tensor, group: dist.ProcessGroup) -> Tensor:
    reduce_scatter(out, torch.matmul(a, b, out=product), group=group)
    return out


def main() -> None:
    parser = argument_parser(__doc__, rounds=9)
    parser.add_argument("shapes", nargs="*", default=["128x512x256", "2048x512x2048"])
    arguments = parser.parse_args()

    dist.init_process_group("tutti")
    groups: dict[str, Any] = {name: dist.new_group(backend=name) for name in ("gloo", "tutti")}
    world = tutti.init()
    if world.rank == 0:
        print(f"PyTorch {torch.__version__}, {world.size} ranks, float32, microseconds")
        print(f"{'':16}{'gloo':>10}{'tutti':>10}{'fused':>10}")
    results = {}
    for shape in arguments.shapes:
        m, k, n = map(int, shape.split("x"))
        a, b = torch.randn(m, k), torch.randn(k, n)
        buffers = torch.empty(m, n), torch.empty(m // world.size, n)
        calls = {name: partial(apart, a, b, *buffers, group) for name, group in groups.items()}
        calls["fused"] = partial(tutti.torch.matmul_reduce_scatter, a, b)
        torch.testing.assert_close(calls["fused"](), calls["gloo"](), rtol=1e-3, atol=1e-3)
        rounds = {name: round_of(world, call) for name, call in calls.items()}
        results[shape] = medians(rounds, arguments.rounds)
        times = results[shape].values()
        if world.rank == 0:
            print(f"{shape:16}" + "".join(f"{time:10.1f}" for time in times), flush=True)
    write_json(arguments.json, world, {"PyTorch": torch.__version__}, results)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
