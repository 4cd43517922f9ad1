"""The collectives of the array API, against NumPy."""

import functools
import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ranks import on_processes, on_threads

import tutti

TOLERANCES = {"float32": 1e-6, "complex64": 1e-6, "float16": 5e-3, "bfloat16": 1e-1}
WIDE_TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", *TOLERANCES]
LENGTHS = [7, 10, 1024, 1024 * 1024]
UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def draw(seed, shape, dtype):
    """Random values from [0, 10)."""
    generator = np.random.default_rng(seed)
    values = generator.random(shape, np.float32) * 10
    if np.dtype(dtype).kind == "c":
        values = values + 1j * generator.random(shape, np.float32)
    return np.asarray(values > 7 if dtype == "bool" else values).astype(dtype)


def assert_same(actual, expected):
    assert type(actual) is np.ndarray
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert_array_equal(actual, expected)


def test_reductions_on_eight_ranks():
    def rank(group):
        for dtype in WIDE_TYPES:
            for length in LENGTHS:
                # A prime period keeps the long references cheap, and still shows a misplaced block.
                inputs = [draw(other, min(length, 4099), dtype) for other in range(8)]
                x = np.resize(inputs[group.rank], length)
                for op, ufunc in UFUNCS.items():
                    result = group.allreduce(x, op)
                    assert (result.shape, result.dtype) == (x.shape, x.dtype)
                    if op == "sum" and dtype in TOLERANCES:
                        wide = np.complex128 if dtype == "complex64" else np.float64
                        total = sum(one.astype(wide) for one in inputs)
                        period = result[: len(total)]
                        assert_allclose(period.astype(wide), total, rtol=TOLERANCES[dtype])
                        # Blocks may be summed in different orders, so take a sample of the rest.
                        sample = np.arange(0, length, 61)
                        expected = total[sample % len(total)]
                        assert_allclose(
                            result[sample].astype(wide), expected, rtol=TOLERANCES[dtype]
                        )
                    else:
                        expected = np.resize(functools.reduce(ufunc, inputs), length)
                        assert result.tobytes() == expected.tobytes(), (dtype, length, op)

    on_processes(8, rank)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_small_shapes(on_ranks, size):
    def rank(group):
        floats = ["float16", "bfloat16", "float32", "float64"]
        for dtype in ["bool", "uint8", "uint32", "int32", "int64", *floats]:
            for shape in [(), (0,), (1,), (3,), (7, 5), (1001,)]:
                # Whole numbers, whose sums are exact in each type.
                source = "bool" if dtype == "bool" else "int8"
                inputs = [draw(other, shape, source).astype(dtype) for other in range(size)]
                x = inputs[group.rank]
                for op, ufunc in UFUNCS.items():
                    assert_same(group.allreduce(x, op), np.asarray(functools.reduce(ufunc, inputs)))
                assert_same(group.allgather(x), np.concatenate([np.atleast_1d(y) for y in inputs]))

    on_ranks(size, rank)


@pytest.mark.parametrize("size", [2, 4])
def test_64_mebibytes(size):
    def rank(group):
        ramp = np.arange(2**24, dtype=np.int32)
        assert np.array_equal(group.allreduce(ramp + group.rank), ramp * size + sum(range(size)))
        mine = ramp.reshape(size, -1)[group.rank]
        assert np.array_equal(group.allgather(mine), ramp)

    on_processes(size, rank)


def test_other_operators_and_types():
    def rank(group):
        inputs = [draw(other, 33, "int32") + 1 for other in range(3)]
        references = {
            "prod": math.prod(inputs),
            "avg": sum(inputs) // 3,
            "band": inputs[0] & inputs[1] & inputs[2],
            " BOr ": inputs[0] | inputs[1] | inputs[2],
            "bxor": inputs[0] ^ inputs[1] ^ inputs[2],
        }
        for op, expected in references.items():
            assert_same(group.allreduce(inputs[group.rank], op), expected)
        for dtype in [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.uint64, np.complex128]:
            assert_same(group.allreduce(np.full(5, group.rank + 1, dtype)), np.full(5, 6, dtype))
        assert_same(group.allreduce(np.int64(-group.rank), "min"), np.array(-2))
        assert_same(group.allreduce(0.5), np.array(1.5))

    on_threads(3, rank)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("size", [2, 5])
def test_unequal_rows(on_ranks, size, dtype):
    def rank(group):
        inputs = [draw(other, (other + 1, 3), dtype) for other in range(size)]
        whole = np.concatenate(inputs)
        assert_same(group.allgather(inputs[group.rank]), whole)
        for root in range(size):
            gathered = group.gather(inputs[group.rank], root=root)
            if group.rank == root:
                assert_same(gathered, whole)
            else:
                assert gathered is None
            lo, hi = tutti.blocks(len(whole), size)[group.rank]
            assert_same(group.scatter(gathered, root=root), whole[lo:hi])
        assert group.allgather(np.ones((2, 2, 4))).shape == (2 * size, 2, 4)
        for step in range(200):
            assert group.allgather(np.array([step + group.rank])).tolist() == [
                *range(step, step + size)
            ]

    on_ranks(size, rank)


@pytest.mark.parametrize("seed", range(6))
def test_random_calls(on_ranks, seed):
    """Every collective, with random row counts, and in each way of taking its result."""
    size = 1 + seed % 4

    def rank(group):
        shared, own = np.random.default_rng(seed), np.random.default_rng([seed, group.rank])
        me = group.rank

        def check(method, expected, *arguments, **keywords):
            out = None
            if expected is not None and own.random() < 0.6:
                out = np.zeros((*expected.shape, 1 + own.integers(2)), expected.dtype)[..., 0]
            if own.random() < 0.5:
                result = method(*arguments, out=out, async_op=True, **keywords).wait()
            else:
                result = method(*arguments, out=out, **keywords)
            assert out is None or result is out
            if expected is None:
                assert result is None
            else:
                assert_same(result, expected)

        for _ in range(15):
            row = tuple(shared.integers(0, 4, shared.integers(3)))
            table = shared.integers(0, 4, (size, size))
            rows, root = table[0].tolist(), shared.integers(size)
            stated = {"rows": rows} if shared.random() < 0.5 else {}
            parts = [shared.integers(99, size=(count, *row)) for count in rows]
            whole = np.concatenate(parts)
            x, total = np.asfortranarray(whole + me), whole * size + sum(range(size))
            starts = np.cumsum([0, *rows])
            lo, hi = starts[me : me + 2] if stated else tutti.blocks(len(whole), size)[me]

            check(group.allreduce, total, x)
            check(group.reduce, total if me == root else None, x, root=root)
            check(group.broadcast, whole + root, x, root=root)
            check(group.reduce_scatter, total[lo:hi], x, **stated)
            check(group.allgather, whole, parts[me], **stated)
            check(group.gather, whole if me == root else None, parts[me], root=root, **stated)
            check(group.scatter, whole[lo:hi], whole if me == root else None, root=root, **stated)

            lo, hi = tutti.blocks(len(whole), size)[me]
            check(group.alltoall, np.concatenate([whole[lo:hi] + r for r in range(size)]), x)
            pieces = [[shared.integers(99, size=(n, *row)) for n in line] for line in table]
            check(
                group.alltoall,
                np.concatenate([line[me] for line in pieces]),
                np.concatenate(pieces[me]),
                send_rows=table[me],
                recv_rows=table[:, me] if stated else None,
            )

    on_ranks(size, rank)


def test_in_place(on_ranks):
    def rank(group):
        x = np.full(6, group.rank + 1.0)
        assert group.allreduce(x, out=x) is x and x.tolist() == [3] * 6
        mine = x[3 * group.rank :][:3]
        mine[:] = group.rank
        assert group.allgather(mine, out=x).tolist() == [0, 0, 0, 1, 1, 1]
        assert group.reduce_scatter(x, out=mine).tolist() == [2 * group.rank] * 3
        column = np.ones((4, 3))[:, 1]
        group.allreduce(column, out=column)
        assert column.base.tolist() == [[1, 2, 1]] * 4

    on_ranks(2, rank)


def test_split(on_ranks):
    def rank(group):
        half = group.split(group.rank % 2, key=-group.rank)
        few = group.split(None if group.rank == 1 else 0, reproducible=True)
        return half.rank, half.allgather(group.rank).tolist(), few and few.size

    assert on_ranks(4, rank) == [(1, [2, 0], 3), (1, [3, 1], None), (0, [2, 0], 3), (0, [3, 1], 3)]


@pytest.mark.parametrize("n", [0, 1, 7, 8, 2000])
@pytest.mark.parametrize("size", [1, 3, 8])
def test_blocks(n, size):
    ranges = [list(range(lo, hi)) for lo, hi in tutti.blocks(n, size)]
    assert ranges == [part.tolist() for part in np.array_split(np.arange(n), size)]


def test_messages_round_a_ring(on_ranks):
    def rank(group):
        right, left = (group.rank + 1) % 4, (group.rank - 1) % 4
        for dtype in WIDE_TYPES:
            for length in LENGTHS:
                x, expected = (np.resize(draw(r, 4099, dtype), length) for r in (group.rank, left))
                if group.rank % 2 == 0:
                    group.send(x, right)
                    received = group.recv(length, dtype, left)
                else:
                    received = group.recv_like(x, left)
                    group.send(x, right)
                assert (received.dtype, received.tobytes()) == (x.dtype, expected.tobytes())

    on_ranks(4, rank)


def test_tags_and_distant_ranks(on_ranks):
    def rank(group):
        tags = [0, 7, 2**64 - 1]
        for peer in [(group.rank + 2) % 4, group.rank]:
            sends = [
                group.send(np.full((2, 2), tag % 99), peer, tag, async_op=True) for tag in tags
            ]
            for tag in reversed(tags):
                assert_same(group.recv((2, 2), np.int64, peer, tag), np.full((2, 2), tag % 99))
            assert [send.wait() for send in sends] == [None] * 3

    on_ranks(4, rank)
