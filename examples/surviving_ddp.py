"""A small language model that goes on training when a rank is killed, and takes in a new one.

tutti-run -n 3 --restart 10 python examples/surviving_ddp.py

Each rank prints its process id. Kill any of them, rank 0 too.
"""

import argparse
import hashlib
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn

import tutti.torch

CONTEXT, WIDTH, BATCH = 32, 64, 16


class Transformer(nn.Module):
    """Predicts each byte of a text from those before it."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True)
            for _ in range(2)
        )
        self.output = nn.Linear(WIDTH, 256)

    def forward(self, text: Tensor) -> Tensor:
        x = self.tokens(text) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        logits: Tensor = self.output(x)
        return logits


def loss_of(model: nn.Module, text: Tensor, count: int, seed: int) -> Tensor:
    """On `count` passages. They depend only on the seed, so a replacement needs no data's state."""
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(text) - CONTEXT, (count, 1), generator=generator)
    passages = text[starts + torch.arange(CONTEXT + 1)]
    return nn.functional.cross_entropy(model(passages[:, :-1]).transpose(1, 2), passages[:, 1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--log-every", type=int, default=50)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # or ranks that share cores would fight for them

    # Slow things come before the init: from its end, the other ranks wait for a replacement.
    text = torch.tensor(list("".join(topics.values()).encode()))  # Python's own manual
    training, held_out = text.tensor_split([len(text) * 9 // 10])
    torch.manual_seed(0)
    network = Transformer()
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)

    tutti.torch.init(survive=True)
    rank, size = dist.get_rank(), dist.get_world_size()
    print(f"rank {rank} is process {os.getpid()}", flush=True)
    model = tutti.torch.SurvivingDDP(network)

    for step in model.steps(arguments.steps, optimizer, schedule, wait=60):
        loss = loss_of(model, training, BATCH, seed=step * size + rank)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        active = tutti.torch.active_ranks()
        if rank == active[0] and step % arguments.log_every == 0:
            print(f"step {step} on {len(active)} ranks: loss {loss.item():.3f}", flush=True)

    weights = nn.utils.parameters_to_vector(network.parameters()).detach()
    digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]
    with torch.no_grad():
        final = loss_of(network, held_out, 256, seed=0)
    print(f"rank {rank} ends with weights {digest} and held-out loss {final:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
