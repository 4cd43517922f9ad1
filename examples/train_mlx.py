"""Data-parallel training in MLX: mlx.launch -n 4 python examples/train_mlx.py

Any number of ranks that divides the batch gives the loss of a single process.
"""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers

import tutti.mlx

world = tutti.mlx.init()

mx.random.seed(0)  # so that all ranks start with the same weights
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = optimizers.SGD(0.1)
inputs = mx.random.normal((96, 8))
x = inputs[world.rank() :: world.size()]
y = mx.sin(x[:, :1]) * x[:, 1:2]

loss_and_gradients = nn.value_and_grad(model, lambda: nn.losses.mse_loss(model(x), y))
for number in range(201):
    loss, gradients = loss_and_gradients()
    optimizer.update(model, nn.average_gradients(gradients))
    # MLX is lazy: every rank must evaluate a collective, also one whose result it does not use.
    loss = mx.distributed.all_sum(loss) / world.size()
    mx.eval(model.parameters(), loss)
    if world.rank() == 0 and number % 50 == 0:
        print(f"step {number}: loss {loss.item():.6f}")
