"""torch.distributed on tutti beside PyTorch's Gloo backend, in the same processes.

torchrun --nproc-per-node 2 perf/python/backends.py
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from timing import Round, argument_parser, medians, round_of, size_name, write_json
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import tutti.torch

Call = Callable[[], object]
BUSY = ", beside a busy thread"


def all_reduce(size: int, group: dist.ProcessGroup) -> Call:
    x = torch.ones(size // 4)
    dist.all_reduce(x, group=group)
    assert (x == group.size()).all()
    return partial(dist.all_reduce, x.zero_(), group=group)


def ddp_step(width: int, group: dist.ProcessGroup) -> Call:
    """An MLP of four layers, and 32 samples on each rank."""
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = DistributedDataParallel(nn.Sequential(*layers), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    x = torch.randn(32, width)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


@contextlib.contextmanager
def busy_thread() -> Iterator[None]:
    """A thread that never gives up the GIL by itself, as one that prepares data in Python."""
    stop = threading.Event()

    def spin() -> None:
        while not stop.is_set():
            pass

    (thread := threading.Thread(target=spin)).start()
    yield
    stop.set()
    thread.join()


def from_rest(run: Round) -> Round:
    """Lets tutti restore Python's switch interval first, so that Gloo does not gain from it."""

    def rested() -> float:
        time.sleep(0.3)
        return run()

    return rested


class DecoderLayer(nn.Module):
    """This rank's heads and hidden units, with a cache of 128 tokens."""

    def __init__(self, width: int, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group = group
        heads = max(width // 64 // group.size(), 1)
        self.project = nn.Linear(width, 3 * 64 * heads)
        self.merge = nn.Linear(64 * heads, width, bias=False)
        self.up = nn.Linear(width, 4 * 64 * heads)
        self.down = nn.Linear(4 * 64 * heads, width, bias=False)
        self.norm = nn.LayerNorm(width)
        self.cache = torch.randn(2, 1, heads, 128, 64)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.project(self.norm(x)).view(3, 1, -1, 1, 64)
        self.cache[..., -1:, :] = projected[1:]
        attended = nn.functional.scaled_dot_product_attention(
            projected[0], self.cache[0], self.cache[1]
        )
        x = x + self.summed(self.merge(attended.view(1, -1)))
        return x + self.summed(self.down(nn.functional.gelu(self.up(self.norm(x)))))

    def summed(self, share: Tensor) -> Tensor:
        dist.all_reduce(share, group=self.group)
        return share


def token(group: dist.ProcessGroup) -> Call:
    """One token through the 12 layers of a decoder as wide as GPT-2."""
    model = nn.Sequential(*(DecoderLayer(768, group) for _ in range(12)))
    return partial(torch.inference_mode()(model), torch.randn(1, 768))


def main() -> None:
    parser = argument_parser(__doc__, rounds=9)
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 2**14, 2**22, 2**26])
    arguments = parser.parse_args()

    dist.init_process_group("tutti")
    groups: dict[str, Any] = {name: dist.new_group(backend=name) for name in ("gloo", "tutti")}
    world = tutti.init()
    jobs: dict[str, Callable[[dist.ProcessGroup], Call]] = {
        f"all_reduce, {size_name(size)}": partial(all_reduce, size) for size in arguments.sizes
    }
    for width, parameters in [(32, "4 K"), (1024, "4.2 M"), (2048, "17 M")]:
        for condition in ("", BUSY):
            jobs[f"DDP step, {parameters} parameters{condition}"] = partial(ddp_step, width)
    jobs[f"all_reduce, 8 B{BUSY}"] = partial(all_reduce, 8)
    jobs["tensor-parallel token"] = token

    if world.rank == 0:
        print(f"PyTorch {torch.__version__}, {world.size} ranks, microseconds")
        print(f"{'':50}{'gloo':>10}{'tutti':>10}{'ratio':>8}")
    results = {}
    for title, job in jobs.items():
        is_busy = title.endswith(BUSY)
        with busy_thread() if is_busy else contextlib.nullcontext():
            variants = {name: round_of(world, job(group)) for name, group in groups.items()}
            if is_busy:
                variants = {name: from_rest(run) for name, run in variants.items()}
            results[title] = medians(variants, arguments.rounds)
        gloo, ours = results[title].values()
        if world.rank == 0:
            print(f"{title:50}{gloo:10.1f}{ours:10.1f}{gloo / ours:8.2f}", flush=True)
    write_json(arguments.json, world, {"PyTorch": torch.__version__}, results)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
