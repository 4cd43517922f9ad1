"""Data-parallel training in JAX: tutti-run -n 3 examples/train_jax.py

Any number of ranks that divides the batch gives the loss of a single process.
"""

import jax
import jax.numpy as jnp
import numpy as np

import tutti.jax

Weights = tuple[jax.Array, jax.Array]

world = tutti.jax.init()
mesh = jax.sharding.Mesh(np.array(jax.devices()), "batch")

random = np.random.default_rng(0)
inputs = random.normal(size=(96, 8)).astype(np.float32)
targets = np.sin(inputs[:, :1]) * inputs[:, 1:2]
first, second = (random.normal(0, 0.3, shape).astype(np.float32) for shape in [(8, 32), (32, 1)])

# Each rank has its own rows of the batch, and a copy of the weights.
x, y = jax.device_put((inputs, targets), jax.NamedSharding(mesh, jax.P("batch")))
weights = jax.device_put((first, second), jax.NamedSharding(mesh, jax.P()))


def loss_of(weights: Weights, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((jnp.tanh(x @ weights[0]) @ weights[1] - y) ** 2)


@jax.jit
def step(weights: Weights, x: jax.Array, y: jax.Array) -> tuple[Weights, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(weights, x, y)  # XLA adds the allreduce
    return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, weights, gradients), loss


for number in range(201):
    weights, loss = step(weights, x, y)
    if world.rank == 0 and number % 50 == 0:
        print(f"step {number}: loss {loss:.6f}")
