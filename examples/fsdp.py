"""FSDP2: each rank keeps a share of the parameters, and gathers a layer when it needs it.

torchrun --nproc-per-node 2 examples/fsdp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tutti.torch  # noqa: F401 (needed only before PyTorch 2.14)

dist.init_process_group("tutti")

torch.manual_seed(0)
truth = torch.randn(16, 4) / 4
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
for module in (model[0], model[2], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

torch.manual_seed(1 + dist.get_rank())  # each rank has its own data
losses = []
for _ in range(60):
    x = torch.randn(32, 16)
    loss = nn.functional.mse_loss(model(x), x @ truth)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

if dist.get_rank() == 0:
    print(f"the loss fell from {losses[0]:.4f} to {losses[-1]:.4f}")
dist.destroy_process_group()
