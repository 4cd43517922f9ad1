"""PyTorch's own NCCL backend on tutti's libnccl.so.2. Two ranks take a GPU each, or share one."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from preload import TUTTI_NCCL, VERSION, in_preloaded_processes, library, loaded_nccls
from ranks import output_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

RANKS = 2


def test_pytorch_imports_and_has_no_other_nccl():
    source = """
import torch

version = torch.distributed.ProcessGroupNCCL.get_runtime_nccl_version()
first_id = torch.cuda.nccl.unique_id()

from preload import loaded_nccls  # which imports tutti, after the library has loaded libtutti
import tutti

sums = tutti.Threads(2).run(lambda group: group.allreduce(torch.ones(1)).item())
print(version, first_id != torch.cuda.nccl.unique_id(), sums, loaded_nccls())
"""
    output = output_of(TUTTI_NCCL, sys.executable, "-c", source)
    assert output == f"{VERSION} True [2.0, 2.0] { ({library()}) }\n"


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3))


def train(model, device, rows=slice(None)):
    """The loss of each step, on these rows of its batch."""
    generator = torch.Generator().manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(10):
        x = torch.randn(8 * RANKS, 8, generator=generator)[rows].to(device)
        optimizer.zero_grad()
        loss = (model(x) - x[:, :3]).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def ddp(rank, device):
    # Each rank has another seed, since DDP must broadcast rank 0's parameters.
    return DistributedDataParallel(network(rank).to(device), bucket_cap_mb=1e-4)


def fsdp(rank, device):
    return FullyShardedDataParallel(network(0).to(device), device_id=device)


def fsdp2(rank, device):
    model, mesh = network(0).to(device), init_device_mesh(device.type, (RANKS,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


@needs_gpu
@pytest.mark.parametrize("eager_init", [False, True])
def test_training_reaches_the_loss_of_one_process(tmp_path, eager_init):
    def main(rank):
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
        store, limit = f"file://{tmp_path}/store", timedelta(seconds=60)
        bound = device if eager_init else None
        dist.init_process_group("nccl", store, limit, RANKS, rank, device_id=bound)
        rows = slice(rank, None, RANKS)
        losses = {
            way.__name__: train(way(rank, device), device, rows) for way in (ddp, fsdp, fsdp2)
        }
        dist.destroy_process_group()
        assert loaded_nccls() == {library()}
        return losses

    results, alone = in_preloaded_processes(RANKS, main), torch.tensor(train(network(0), "cpu"))
    means = {way: torch.tensor([one[way] for one in results]).mean(0) for way in results[0]}
    assert_close(means, dict.fromkeys(means, alone), rtol=1e-4, atol=0)
