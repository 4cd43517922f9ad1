"""A tensor-parallel MLP: each rank has a share of the hidden units, and all see the same data.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import torch
import torch.distributed as dist
from torch import nn

import tutti.torch


class ParallelBlock(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        lo, hi = tutti.blocks(hidden, dist.get_world_size())[dist.get_rank()]
        self.up = nn.Linear(width, hi - lo)
        self.down = nn.Linear(hi - lo, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # One allreduce going forward, and one, for the gradient of x, going backward.
        share = self.down(self.up(tutti.torch.replicated(x)).relu())
        return x + tutti.torch.allreduce(share)


dist.init_process_group("tutti")

torch.manual_seed(1 + dist.get_rank())
model = nn.Sequential(ParallelBlock(16, 64), ParallelBlock(16, 64))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

torch.manual_seed(0)
truth = torch.randn(16, 16) / 4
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
