"""PyTorch's ways to train give the results that they give on Gloo."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from ranks import PROGRAMS, ROOT, on_torch, output_of
from test_torch_operations import BACKENDS
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def network():
    return nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 7))


def train(model, seed, draw=lambda generator: torch.randn(4, 5, generator=generator)):
    """The losses and the final parameters."""
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        loss = model(draw(generator)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, whole(model)


def whole(model):
    return [(x.full_tensor() if isinstance(x, DTensor) else x).detach() for x in model.parameters()]


def ddp(rank, size, folder):
    torch.manual_seed(rank)  # DDP must make the ranks' models equal
    results = [
        train(DistributedDataParallel(nn.Sequential(network(), nn.BatchNorm1d(7)), **options), rank)
        for options in [
            {"bucket_cap_mb": 1e-4},
            {"find_unused_parameters": True, "gradient_as_bucket_view": True},
        ]
    ]
    model = DistributedDataParallel(nn.Embedding(9, 3, sparse=True))
    results.append(
        train(model, rank, lambda generator: torch.randint(9, (4,), generator=generator))
    )
    power = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    for state, hook in [(None, default_hooks.allreduce_hook), (power, powerSGD_hook.powerSGD_hook)]:
        model = DistributedDataParallel(network())
        model.register_comm_hook(state, hook)
        results.append(train(model, rank))
    model = DistributedDataParallel(network())
    with model.join():  # ranks that have unequal amounts of data
        for _ in range(rank + 1):
            model(torch.ones(5)).sum().backward()
    return results, whole(model)


def sharded(size, seed):
    torch.manual_seed(seed)
    model, mesh = network(), init_device_mesh("cpu", (size,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp2(rank, size, folder):
    return train(sharded(size, 0), rank)


def tensor_parallel(rank, size, folder):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (size,))
    model = parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    x = distribute_tensor(torch.randn(7, 5), mesh, [Shard(0)])
    partial = DTensor.from_local(torch.full((7, 5), rank + 1.0), mesh, [Partial()])
    moved = [y.redistribute(mesh, [to]) for y in (x, partial) for to in (Shard(1), Replicate())]
    return train(model, 0), [y.to_local() + 0 for y in moved]


def functional_collectives(rank, size, folder):
    group = dist.group.WORLD

    def chain(x):
        x = functional.all_reduce(x * 2, "sum", group) + rank
        x = functional.all_gather_tensor(x, 0, group)
        x = functional.all_to_all_single(x * (rank + 1), None, None, group)
        x = functional.reduce_scatter_tensor(x, "sum", 0, group)
        y, z = functional.all_reduce_coalesced([x + 1, x + 2], "max", group)
        return functional.broadcast(y * z, size - 1, group) + x

    def in_place(x):
        dist.all_reduce(x := x + 1)
        return x * 2

    inputs = [torch.arange(6.0).view(2, 3) + rank + step for step in range(2)]
    functions = [chain, in_place]
    functions += [torch.compile(f, backend="aot_eager", fullgraph=True) for f in functions]
    pending = functional.all_reduce(inputs[0], "sum", group)
    dist.all_reduce(pending)
    return [function(x) for function in functions for x in inputs], pending + 0


def checkpoints(rank, size, folder):
    model = sharded(size, 1)
    checkpoint.save(model.state_dict(), checkpoint_id=folder / "now")
    checkpoint.async_save(model.state_dict(), checkpoint_id=folder / "later").result()
    results = []
    for name, other in [("now", sharded(size, 2)), ("later", network())]:
        checkpoint.load(other.state_dict(), checkpoint_id=folder / name)
        results.append(whole(other))
        torch.testing.assert_close(results[-1], whole(model), rtol=0, atol=0)
    return results


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("job", [ddp, fsdp2, tensor_parallel, functional_collectives, checkpoints])
def test_as_on_gloo(job, size, tmp_path):
    """One set of processes serves all backends in turn, so PyTorch warms up only once."""

    def rank(rank, size):
        results = []
        for index, backend in enumerate(["gloo", *BACKENDS]):
            folder = tmp_path / str(index)
            dist.destroy_process_group()
            torch.compiler.reset()
            dist.init_process_group(backend, f"file://{folder}.store", rank=rank, world_size=size)
            results.append(job(rank, size, folder))
            dist.barrier()
        for result in results[1:]:
            torch.testing.assert_close(result, results[0], rtol=1e-5, atol=1e-5)

    on_torch(size, rank)


def test_two_dimensions_of_ranks():
    def rank(rank, size):
        torch.manual_seed(0)
        model = network()
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        return train(fully_shard(model, mesh=mesh), rank)

    torch.testing.assert_close(on_torch(4, rank), on_torch(4, rank, "gloo"), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("example", ["ddp", "fsdp", "tensor_parallel"])
def test_example_under_torchrun(example):
    output = output_of(
        *(PROGRAMS / "torchrun", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"),
        ROOT / "examples" / f"{example}.py",
    )
    first, last = map(float, re.search(r"the loss fell from (\S+) to (\S+)", output).groups())
    assert last < first / 5
