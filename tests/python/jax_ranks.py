"""Runs JAX's collectives, and saves what each local device has got in a file of its own.

With tutti's ranks and with one process that has as many devices, the files must be equal.
"""

import itertools
import sys
from pathlib import Path

import jax  # before tutti.jax, as in most programs
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P, lax
from jax.experimental import multihost_utils, serialize_executable
from jax.sharding import Mesh

import tutti

tutti.jax.init()
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)  # which compiles much sooner
devices = jax.devices()
size = len(devices)
results = {device: {} for device in jax.local_devices()}


def keep(name, outputs):
    for index, output in enumerate(jax.tree.leaves(outputs)):
        for shard in output.addressable_shards:
            results[shard.device][f"{name} {index}"] = np.asarray(shard.data).astype(complex)


def array(mesh, spec, shape, dtype="float32"):
    """Small integers, whose sums and products are exact."""
    real, imaginary = np.random.default_rng(0).integers(-3, 4, (2, *shape))
    whole = (real + 1j * imaginary if "complex" in dtype else real).astype(jnp.dtype(dtype))
    return jax.make_array_from_callback(
        shape, NamedSharding(mesh, spec), lambda index: whole[index]
    )


def mapped(mesh, function):
    rows = P(mesh.axis_names)
    return jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)


def collectives(x, axis):
    n = lax.axis_size(axis)
    return [
        lax.psum(x, axis),
        lax.psum_scatter(x, axis, tiled=True),
        lax.all_gather(x, axis, tiled=True),
        lax.all_to_all(x, axis, 0, 1, tiled=True),
        lax.ppermute(x, axis, [(i, (i + 1) % n) for i in range(n)]),
        lax.ppermute(x, axis, [(n - 1, 0)]),
    ]


def on_a_line():
    mesh = Mesh(np.array(devices), "i")
    # Only the first and the last rank run this, before any group exists.
    ends = Mesh(np.array([devices[-1], devices[0]]), "i")
    if set(ends.devices) & set(results):
        keep(
            "ends",
            jax.jit(mapped(ends, lambda x: collectives(x, "i")))(array(ends, P("i"), (4, 2))),
        )

    types = "int8 uint8 int16 uint16 int32 uint32 int64 uint64"
    types += " bfloat16 float32 float64 complex64 complex128"
    xs = [array(mesh, P("i"), (size * size, 2), dtype) for dtype in types.split()]
    xs += [array(mesh, P("i"), (size * size, columns)) for columns in (0, 50_000)]
    keep("types", jax.jit(mapped(mesh, lambda xs: [collectives(x, "i") for x in xs]))(xs))

    x = array(mesh, P("i"), (size * size, 2))
    extremes = mapped(mesh, lambda x: (lax.pmin(x, "i"), lax.pmax(x, "i"), lax.pmax(x > 2, "i")))
    keep("eager", mapped(mesh, lambda x: lax.psum(x, "i"))(x))
    keep("extremes", jax.jit(extremes)(x))
    every = mapped(mesh, lambda x: collectives(x, "i"))
    keep("grad", jax.jit(jax.grad(lambda x: sum((y**2).sum() for y in every(x))))(x))
    keep("vmap", jax.jit(jax.vmap(mapped(mesh, lambda x: lax.psum(x, "i")), 1, 1))(x))

    # The second has a group that is new on some ranks, and one that the others already have.
    rest = list(range(2, size))
    for groups in [[[0, 1], rest], [[1, 0], rest]]:
        uneven = mapped(mesh, lambda x, groups=groups: lax.psum(x, "i", axis_index_groups=groups))
        keep(f"groups {groups}", jax.jit(uneven)(x))

    a, b = array(mesh, P(None, "i"), (6, 4 * size)), array(mesh, P("i"), (4 * size, 2 * size))
    product = jax.value_and_grad(lambda a, b: ((a @ b) ** 2).sum(), (0, 1))
    keep("sharded jit", jax.jit(product)(a, b))
    keep(
        "reductions",
        jax.jit(lambda x: (x[:, 0].prod(), (x > 2).any(), (x > -9).all(), x.argmax()))(x),
    )
    keep("resharding", jax.jit(lambda b: b, out_shardings=NamedSharding(mesh, P(None, "i")))(b))
    stored = serialize_executable.serialize(jax.jit(jnp.cumsum).lower(x).compile())
    keep("stored", serialize_executable.deserialize_and_load(*stored)(x))
    assert (
        multihost_utils.process_allgather(np.array(jax.process_index())).size == jax.process_count()
    )


def on_a_grid():
    """XLA writes the groups of these programs in each of its notations."""
    mesh = Mesh(np.array(devices)[[2, 0, 1, 3]].reshape(2, 2), ("a", "b"))
    x = array(mesh, P(("a", "b")), (16, 4))
    axes = ["a", "b", ("a", "b")]
    keep("axes", jax.jit(mapped(mesh, lambda x: [collectives(x, axis) for axis in axes]))(x))
    backwards = mapped(mesh, lambda x: lax.all_gather(x, ("b", "a"), tiled=True))
    keep("backwards", jax.jit(backwards)(x))
    specs = [P(), P("a", "b"), P("b", "a"), P(("b", "a")), P(None, ("a", "b")), P("b")]
    pairs = list(itertools.permutations(specs, 2))
    outputs = [[NamedSharding(mesh, target), None] for _, target in pairs]
    reshard = jax.jit(lambda xs: [[x, x.sum(0)] for x in xs], out_shardings=outputs)
    keep("resharding", reshard([array(mesh, source, (8, 4)) for source, _ in pairs]))


on_a_grid() if size == 4 else on_a_line()
for device, arrays in results.items():
    np.savez(Path(sys.argv[1], f"{devices.index(device)}.npz"), **arrays)
