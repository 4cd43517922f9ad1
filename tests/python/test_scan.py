"""Group.scan. Slow imports are inside their tests, since rank processes import this module."""

import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import torch
from ranks import in_processes, job_variables, on_processes, on_threads

import tutti
from tutti import _arrays, _prefixes, _scan

OPS = ["sum", "prod", "min", "max", "avg", "band", "bor", "bxor"]
LARGE = 100_003  # elements for which any scan goes by blocks


def is_float(dtype):
    return "float" in dtype.name or dtype.kind == "c"


def inputs(dtype, size, count):
    """Any bits in one half, and in the other numbers of similar sizes, zeros and limits."""
    rng = np.random.default_rng(count)
    x = np.frombuffer(rng.bytes(size * count * dtype.itemsize), dtype).reshape(size, count).copy()
    if is_float(dtype):
        pool = np.append(
            rng.normal(size=20) * 9, [0.0, -0.0, 0.0, -0.0, 1, np.inf, -np.inf, np.nan]
        )
        parts = x.view(x.real.dtype) if dtype.kind == "c" else x
        parts[:, ::2] = rng.choice(pool, parts[:, ::2].shape)
        return x
    return rng.choice([False, True], x.shape) if dtype.kind == "b" else x


def assert_same(result, expected):
    """The same bits, except that all NaNs are alike."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if is_float(result.dtype):
        result, expected = (
            x.view(x.real.dtype) if x.dtype.kind == "c" else x.astype(float)
            for x in (result, expected)
        )
        assert (np.signbit(result) == np.signbit(expected))[~np.isnan(expected)].all()
    assert np.array_equal(result, expected, equal_nan=True)


def identity(dtype, op):
    if op not in ("min", "max") or dtype.kind == "b":
        return np.array({"prod": 1, "min": 1, "band": -1}.get(op, 0)).astype(dtype)
    if not is_float(dtype):
        return np.array(getattr(np.iinfo(dtype), "max" if op == "min" else "min"), dtype)
    limit = (448 if dtype.name == "float8_e4m3fn" else np.inf) * (1 if op == "min" else -1)
    return np.array(complex(limit, limit) if dtype.kind == "c" else limit).astype(dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("by_blocks", [False, True])
def test_every_type_and_operator_has_the_bits_of_an_allreduce(by_blocks, monkeypatch):
    """On up to three ranks, the order of reproducible=1 is rank order."""
    import ml_dtypes  # noqa: F401

    monkeypatch.setattr(_scan, "_MAX_GATHERED_BYTES", 0 if by_blocks else 2**30)
    monkeypatch.setattr(_prefixes, "_TILE_BYTES", 1024)
    data = {name: inputs(np.dtype(name), 3, 1001) for name in _arrays.NAMES}

    def rank(group):
        firsts = [group.split(0 if group.rank < count else None) for count in (1, 2, 3)]
        for name, op in [(name, op) for name in data for op in OPS]:
            x = data[name][group.rank]
            try:
                expected = [part and part.allreduce(x, op) for part in firsts][group.rank]
            except tutti.Unsupported:
                with pytest.raises(tutti.Unsupported, match=f"{op} has no meaning for {name}"):
                    group.scan(x, op)
                continue
            assert_same(group.scan(x, op), expected)
            if op != "avg":
                before = group.allgather(expected[None])[group.rank - 1]
                before = before if group.rank else np.full(x.shape, identity(x.dtype, op))
                assert_same(group.scan(x, op, exclusive=True), before)

    on_threads(3, rank, reproducible=True)


@pytest.mark.parametrize(("on_ranks", "size"), [(on_threads, 1), (on_processes, 5)])
def test_sums_are_in_rank_order_and_round_once(on_ranks, size):
    def rank(group):
        for shape in [(), (0, 3), (2,), (7, 3), (LARGE,)]:
            rng, me = np.random.default_rng(1), group.rank
            for dtype in [np.float32, np.float16]:
                everyone = rng.random((size, *shape), np.float32).astype(dtype)
                sums = np.cumsum(everyone.astype(np.float32), axis=0)
                assert_same(group.scan(everyone[me]), np.asarray(sums[me].astype(dtype)))
        rows = [[2**63 - 1 - r, r - 2**63, -r, 7 * r - 9] for r in range(me + 1)]
        means = [int(Fraction(sum(column), me + 1)) for column in zip(*rows, strict=True)]
        assert group.scan(np.array(rows[me]), "avg").tolist() == means
        assert group.scan(me + 1, exclusive=True) == me * (me + 1) // 2

    on_ranks(size, rank)


@pytest.mark.parametrize("count", [4, LARGE])
def test_kinds_of_array_and_of_out(count):
    import array_api_strict
    import jax.numpy as jnp
    import mlx.core as mx

    def rank(group):
        total = group.rank + 1
        for ones, dtype in [
            (torch.ones, torch.bfloat16),
            (jnp.ones, jnp.bfloat16),
            (mx.ones, mx.bfloat16),
            (array_api_strict.ones, array_api_strict.int8),
        ]:
            x = ones((count, 3), dtype=dtype)
            result = group.scan(x)
            assert (type(result), result.dtype, result.shape) == (type(x), dtype, x.shape)
            assert int(result[-1, -1]) == total
        for make in (np.ones, torch.ones):
            x = make((count, 4))
            view, shifted = x[:, ::2], make(count + 1)
            group.scan(view, out=view, async_op=True)  # A later collective finds `out` filled.
            assert group.scan(x, "max", x) is x and x[-1].tolist() == [total, 1, total, 1]
            assert (group.scan(shifted[1:], out=shifted[:-1]) == total).all()
        x = np.ones(count)
        work = group.allreduce(x, out=x, async_op=True)
        assert (group.scan(x, async_op=True).wait() == 2 * total).all() and work.done()

    on_threads(2, rank)


def test_memory_does_not_grow_with_the_ranks_and_tags_are_left_alone():
    def rank(group):
        x = np.ones(4 << 20, np.int8)
        sent = group.send(group.rank, (group.rank + 1) % 5, async_op=True)
        tracemalloc.start()
        group.scan(x, out=x)
        assert tracemalloc.get_traced_memory()[1] < 2.2 * x.nbytes
        assert x.min() == x.max() == group.rank + 1
        assert group.recv((), int, (group.rank - 1) % 5) == (group.rank - 1) % 5
        sent.wait()

    on_processes(5, rank)


def test_the_floating_point_mode_does_not_matter():
    def rank(group):
        denormal = np.array([1], np.int32).view(np.float32)
        torch.set_flush_denormal(True)
        before = (denormal + denormal).tobytes()
        assert group.scan(denormal).view(np.int32) == group.rank + 1
        assert (denormal + denormal).tobytes() == before

    on_processes(2, rank)


def test_mismatches_and_refusals():
    x, large = np.ones((2, 3)), np.ones(LARGE)
    others = [
        lambda g: g.scan(x, "max"),
        lambda g: g.scan(x, exclusive=True),
        lambda g: g.scan(x.T),
        lambda g: g.scan(x.astype(np.int64)),
        lambda g: g.scan(large),
        lambda g: g.allgather(x, rows=[2, 2]),
    ]
    pairs = [(lambda g: g.scan(x), other) for other in others]
    pairs.append((lambda g: g.scan(large), lambda g: g.scan(large[1:])))

    def rank(group):
        with pytest.raises(tutti.Unsupported, match="avg has no identity"):
            group.scan(x, "avg", exclusive=True)
        with pytest.raises(tutti.InvalidArgument, match="out is"):
            group.scan(x, out=large)
        for pair in pairs:
            with group.split(0) as part, pytest.raises(tutti.Mismatch, match="scan, sum, shape"):
                pair[group.rank](part)

    on_threads(2, rank)


def test_a_lost_rank_is_left_out():
    def leave(*_):
        raise EOFError

    # The size of the array, and the function in which rank 1 leaves.
    cases = [
        (3, _scan._Scan, "by_gathering"),
        (LARGE, _scan._Scan, "by_blocks"),
        (LARGE, _scan._Scan, "_exchange"),
        (LARGE, _prefixes.Prefixes, "each"),
    ]

    def rank(rank):
        world = tutti.init(survive=True)
        for count, owner, function in cases:
            group, x = world.split(0), np.full(count, 2.0 + rank)
            group.barrier()
            if rank == 1:
                with pytest.MonkeyPatch.context() as patch, pytest.raises(EOFError), group:
                    patch.setattr(owner, function, leave)
                    group.scan(x, "prod")
                continue
            work = group.scan(x, "prod", x, async_op=True)
            assert set(work.wait()) == {[2, None, 8, 40][rank]}
            assert work.active == (True, False, True, True)
            assert set(group.scan(x, "avg")) == {[2, None, 5, 50 / 3][rank]}
        world.barrier()

    in_processes(4, rank, job_variables(4))
