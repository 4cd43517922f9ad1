"""A tensor-parallel MLP. Inside a block each rank has a share of the hidden units, and between
blocks a share of the rows.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import torch
import torch.distributed as dist
from torch import nn

import tutti.torch

BATCH = 32


class ParallelBlock(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        lo, hi = tutti.blocks(hidden, dist.get_world_size())[dist.get_rank()]
        self.up = nn.Linear(width, hi - lo)
        self.down = nn.Linear(hi - lo, width, bias=False)
        self.bias = nn.Parameter(torch.zeros(width))  # alike on all ranks, and added once
        self.rows = [hi - lo for lo, hi in tutti.blocks(BATCH, dist.get_world_size())]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        all_rows = tutti.torch.replicated(tutti.torch.allgather(x, rows=self.rows))
        hidden = self.up(all_rows).relu()
        return x + tutti.torch.matmul_reduce_scatter(hidden, self.down.weight.T, self.bias)


dist.init_process_group("tutti")

torch.manual_seed(1 + dist.get_rank())
model = nn.Sequential(ParallelBlock(16, 64), ParallelBlock(16, 64))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

torch.manual_seed(0)
truth = torch.randn(16, 16) / 4
own_rows = slice(*tutti.blocks(BATCH, dist.get_world_size())[dist.get_rank()])
losses = []
for _ in range(60):
    x = torch.randn(BATCH, 16)[own_rows]
    loss = tutti.torch.allreduce((model(x) - x @ truth).square().sum()) / (BATCH * 16)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

if dist.get_rank() == 0:
    print(f"the loss fell from {losses[0]:.4f} to {losses[-1]:.4f}")
dist.destroy_process_group()
