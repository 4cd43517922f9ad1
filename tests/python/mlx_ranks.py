"""Each rank of an MLX job checks its results against those computed from all ranks' inputs."""

import gc
import os

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.nn.layers.distributed import shard_linear

import tutti.mlx

world = tutti.mlx.init(strict=True)
rank, size = world.rank(), world.size()
dist = mx.distributed
INTEGERS = [mx.int8, mx.uint8, mx.int16, mx.uint16, mx.int32, mx.uint32, mx.int64, mx.uint64]
TYPES = [mx.bool_, *INTEGERS, mx.float16, mx.bfloat16, mx.float32, mx.float64, mx.complex64]


def inputs(shape, dtype=mx.float32):
    """All ranks' arrays, stacked. Their sums are exact in every type, but for wrapping."""
    real, imaginary = np.random.default_rng(len(shape)).integers(-9, 10, (2, size, *shape))
    if dtype == mx.complex64:
        return mx.array((real + 1j * imaginary).astype(np.complex64))
    return mx.array(real > 6 if dtype == mx.bool_ else real).astype(dtype)


def host(x):
    return np.array(x.astype(mx.float32) if x.dtype == mx.bfloat16 else x)


def same(result, expected, dtype=None):
    assert dtype is None or result.dtype == dtype
    expected = host(expected) if isinstance(expected, mx.array) else np.asarray(expected)
    assert result.shape == expected.shape
    np.testing.assert_array_equal(host(result), expected)


def check_collectives(group, members):
    for dtype in TYPES:
        for shape in [(), (0,), (3, 5), (20_001,)]:
            stacked = inputs(shape, dtype)
            x, parts = stacked[rank], host(stacked)[members]
            same(dist.all_sum(x, group=group), parts.sum(0, dtype=parts.dtype), dtype)
            same(dist.all_min(x, group=group), parts.min(0), dtype)
            same(dist.all_max(x, group=group), parts.max(0), dtype)
            same(dist.all_gather(x, group=group), np.concatenate(parts) if shape else parts, dtype)


def check_layouts():
    stacked = inputs((4, 6))
    same(dist.all_sum(stacked[rank].T), host(stacked).sum(0).T)
    same(dist.all_sum(stacked[rank] + 0), host(stacked).sum(0))  # MLX sums a temporary in place
    same(dist.all_gather(stacked[rank, :, ::2]), np.concatenate(host(stacked)[:, :, ::2]))


def check_narrow_floats():
    # Rounded at each step, these sums would stay at their first term.
    for dtype, large in [(mx.float16, 4096), (mx.bfloat16, 512)]:
        total = dist.all_sum(mx.array(large if rank == 0 else 1, dtype))
        same(total, mx.array(large + size - 1, mx.float32).astype(dtype))
    # As float16 these bits would be NaNs.
    huge = mx.array(2.0**121 * (1 + (rank + 1) / 16), mx.bfloat16)
    same(dist.all_min(huge), 2.0**121 * (1 + 1 / 16))
    same(dist.all_max(huge), 2.0**121 * (1 + size / 16))
    for dtype in [mx.float16, mx.bfloat16, mx.float32]:
        same(dist.all_max(mx.array(np.nan if rank == 1 else 1.0, dtype)), np.nan)


def check_messages():
    pairs = world.split(rank // 2)
    for dtype in TYPES:
        for shape in [(3,), (300, 300)]:
            stacked = inputs(shape, dtype)
            if rank % 2 == 0:
                mx.eval(dist.send(stacked[rank], rank + 1))
                same(dist.recv_like(stacked[0], 1, group=pairs), stacked[rank + 1], dtype)
            else:
                same(dist.recv(shape, dtype, rank - 1), stacked[rank - 1], dtype)
                mx.eval(dist.send(stacked[rank], 0, group=pairs))
    # Two groups of the same ranks keep their messages apart, and the other ranks need not call.
    again = world.split(0)
    if rank == 0:
        mx.eval(dist.send(mx.array(1), 1))
        mx.eval(dist.send(mx.array(2), 1, group=again))
    elif rank == 1:
        same(dist.recv((), mx.int32, 0, group=again), 2)
        same(dist.recv((), mx.int32, 0), 1)


def check_splits():
    backwards = world.split(rank % 2, size - rank)
    members = list(range(rank % 2, size, 2))[::-1]
    assert (backwards.rank(), backwards.size()) == (members.index(rank), len(members))
    check_collectives(backwards, members)
    nested = backwards.split(backwards.rank() // 2)
    same(dist.all_gather(mx.array([rank]), group=nested), members[backwards.rank() // 2 * 2 :][:2])
    assert world.split(rank).size() == 1


def check_groups_that_are_freed_early():
    """Each split and each free comes while earlier calls may still be queued."""
    slow, totals, descriptors = mx.ones((300, 300)), [], []
    for turn in range(40):
        delayed = mx.array(turn) + 0 * (slow @ slow if rank == turn % size else slow)[0, 0]
        group = world.split(rank % 2)
        totals.append(dist.all_sum(dist.all_sum(delayed), group=group))
        mx.async_eval(totals[-1])
        del group
        if turn % 20 == 19:
            gc.collect()
            mx.eval(totals, dist.all_sum(mx.array(0), group=world.split(0)))
            descriptors.append(len(os.listdir("/proc/self/fd")))
    same(mx.stack(totals), np.arange(40) * size * (size // 2))
    assert descriptors[1] - descriptors[0] < 20, descriptors


def check_transformations():
    stacked = inputs((4, 6))
    x, total = stacked[rank], host(stacked).sum(0)
    same(mx.grad(lambda x: (dist.all_sum(x) ** 2).sum())(x), 2 * total)
    same(mx.grad(lambda x: (dist.all_gather(x) ** 2).sum())(x), 2 * x)
    same(mx.vmap(dist.all_sum, 1, 1)(x), total)
    for axis in [0, 1]:
        batched = mx.vmap(dist.all_gather, axis)(x)
        same(batched, np.concatenate(np.moveaxis(host(stacked), axis + 1, 1), 1))
    same(mx.vmap(mx.vmap(dist.all_gather))(x), np.moveaxis(host(stacked), 0, -1))
    same(mx.vmap(mx.grad(lambda x: (dist.all_gather(x) ** 2).sum()))(x), 2 * x)
    same(mx.jvp(dist.all_sum, [x], [2 * x])[1][0], 2 * total)
    compiled = mx.compile(lambda x: dist.all_max(2 * dist.all_sum(x) + rank))
    for factor in [1, 3]:
        same(compiled(factor * x), 2 * factor * total + size - 1)


def check_two_streams():
    stacked, other = inputs((1000,)), world.split(0)
    streams = {world: mx.new_stream(mx.cpu), other: mx.new_stream(mx.cpu)}
    calls = [(world, 1), (other, 2)][:: 1 if rank % 2 else -1]
    totals = {
        factor: dist.all_sum(factor * stacked[rank], group=group, stream=streams[group])
        for group, factor in calls
    }
    mx.eval(*totals.values())
    for factor, total in totals.items():
        same(total, factor * host(stacked).sum(0))


def check_layers():
    gradients = {"a": inputs((5,)), "b": [inputs((2, 3)), inputs((4,), mx.bfloat16)]}
    means = nn.average_gradients(nn.utils.tree_map(lambda x: x[rank], gradients))
    nn.utils.tree_map(lambda mean, x: same(mean, host(x).mean(0), x.dtype), means, gradients)

    mx.random.seed(0)
    first, second, x = nn.Linear(16, 32), nn.Linear(32, 8), mx.random.normal((5, 16))
    whole = nn.Sequential(first, nn.Identity(), second)
    sharded = nn.Sequential(
        shard_linear(first, "all-to-sharded"), nn.Identity(), shard_linear(second, "sharded-to-all")
    )
    results = [
        mx.value_and_grad(lambda x, model=model: (model(x) ** 2).sum())(x)
        for model in (whole, sharded)
    ]
    for expected, result in zip(*results, strict=True):
        np.testing.assert_allclose(host(result), host(expected), rtol=1e-4, atol=1e-5)


assert tutti.mlx.init() is world and dist.init().size() == size == tutti.init().size
assert "MLX_MPI_LIBNAME" not in os.environ
check_collectives(world, list(range(size)))
for name, check in list(globals().items()):
    if name.startswith("check_") and check is not check_collectives:
        check()
print(f"rank {rank} of {size} has passed")
