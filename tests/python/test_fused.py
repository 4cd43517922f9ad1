"""Group.matmul_reduce_scatter, against NumPy in float64."""

import shutil
import sys
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from ranks import on_processes, on_threads, output_of

import tutti

MODES = "host", "direct"


def own_rows(group, x):
    return x[slice(*tutti.blocks(len(x), group.size)[group.rank])]


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_eight_ranks_as_on_ascend(transport):
    random = np.random.default_rng(0)
    shapes = (8, 128, 512), (8, 512, 256)
    a, b = (random.uniform(-1, 1, shape).astype(np.float16) for shape in shapes)
    c, d = (random.integers(-10, 10, shape, np.int8) for shape in shapes)
    rows = random.standard_normal((8, 128, 1), np.float32)
    columns = random.standard_normal((8, 1, 256), np.float32)
    scaled = product(c, d) * columns
    expected = product(a, b).sum(0), scaled.sum(0), (scaled * rows).sum(0)

    def rank(group):
        r, call = group.rank, group.matmul_reduce_scatter
        for mode in MODES:
            yield call(a[r], b[r], mode=mode), 0, np.float16
            for dtype in np.float16, ml_dtypes.bfloat16:
                yield call(c[r], d[r], None, None, columns[r], dtype, mode), 1, dtype
                yield call(c[r], d[r], None, rows[r], columns[r], dtype, mode), 2, dtype

    results = on_processes(8, lambda group: list(rank(group)), transports=transport)
    for r, its in enumerate(results):
        for actual, case, dtype in its:
            assert actual.dtype == dtype
            np.testing.assert_allclose(
                actual.astype(np.float64), expected[case][16 * r : 16 * r + 16], 0.05, 0.05
            )


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_shapes_layouts_and_the_ends_of_int8(transport):
    def rank(group):
        random = np.random.default_rng(0)
        for m, k, n in (0, 3, 5), (3, 0, 5), (5, 3, 0), (1, 1, 1), (2, 7, 1), (31, 13, 17):
            a = random.choice(np.int8([-128, 127]), (3, m, 2 * k))[..., ::2]
            b = random.choice(np.int8([-128, 127]), (3, k, n))
            bias = random.integers(-9, 9, n, np.int32)
            total = own_rows(group, product(a, b).sum(0))
            for dtype in np.int8, np.float32, np.float16, ml_dtypes.bfloat16:
                x, y = a[group.rank].astype(dtype, copy=False), b[group.rank].astype(dtype)
                turned = np.asfortranarray(y)
                for weights, mode in zip(
                    [y, turned, tutti.Weights(y), tutti.Weights(turned)], MODES * 2, strict=True
                ):
                    once = group.matmul_reduce_scatter(
                        x, weights, bias, None, None, "float32", mode
                    )
                    np.testing.assert_array_equal(once, np.float32(total + bias), strict=True)
                out = np.zeros(total.shape[::-1], np.float32).T
                each = group.matmul_reduce_scatter(
                    x, y, bias[None], bias_place="before_scaling", tiles=3, out=out
                )
                assert each is out
                np.testing.assert_array_equal(out, total + 3 * bias)

    on_threads(3, rank, transports=transport)


def test_refusals_leave_the_group_usable():
    a, b = np.ones((4, 3), np.float32), np.ones((3, 2), np.float32)
    invalid, unsupported = tutti.InvalidArgument, tutti.Unsupported

    def rank(group):
        for error, text, changes in [
            (invalid, r"a has the shape \(3,\)", {"a": a[0]}),
            (invalid, r"b has the shape \(\)", {"b": 2.0}),
            (invalid, r"b cannot be float32 of shape \(2, 3\)", {"b": b.T}),
            (invalid, "b cannot be float16", {"b": tutti.Weights(np.float16(b))}),
            (invalid, r"bias has the shape \(3,\)", {"bias": a[0]}),
            (
                invalid,
                "mode is 'device', but must be one of auto, host, direct",
                {"mode": "device"},
            ),
            (invalid, "bias_place is", {"bias_place": "first"}),
            (invalid, "tiles is 0", {"tiles": 0}),
            (invalid, "timeout", {"timeout": 0}),
            (invalid, "out is float32 of shape", {"out": a}),
            (unsupported, "a is float64", {"a": np.float64(a), "b": np.float64(b)}),
            (unsupported, "out_dtype is int8", {"out_dtype": np.int8}),
            (unsupported, "row_scale is float64", {"row_scale": np.ones(4)}),
            (unsupported, "only to a product of int8", {"column_scale": b[0]}),
        ]:
            with pytest.raises(error, match=text):
                group.matmul_reduce_scatter(**{"a": a, "b": b, **changes})
        assert group.matmul_reduce_scatter(a, b, mode=" Host").tolist() == [[6, 6], [6, 6]]
        group.close()
        with pytest.raises(invalid, match="closed"):
            group.matmul_reduce_scatter(a, b)

    on_threads(2, rank)


def test_failures_are_those_of_any_collective():
    a = np.ones((4, 4), np.float32)

    def differ(group):
        group.matmul_reduce_scatter(a, a[:, group.rank :], label="down")

    with pytest.raises(tutti.Mismatch, match=r"4 x 4.*down.*4 x 3"):
        on_threads(2, differ)

    def fail(group):
        group.matmul_reduce_scatter(a, a)
        both_done.wait()
        if group.rank == 1:
            raise KeyError
        with pytest.raises(tutti.Aborted, match="KeyError"):
            group.matmul_reduce_scatter(a, a)
        released.set()

    both_done, released = threading.Barrier(2), threading.Event()
    with pytest.raises(KeyError):
        on_threads(2, fail)
    assert released.is_set()

    def come_late(group):
        if group.rank == 0:
            group.matmul_reduce_scatter(a, a, timeout=0.2)
        gave_up = threading.Event()
        group.on_abort(gave_up.set)
        gave_up.wait()

    with pytest.raises(tutti.Timeout, match="first matmul_reduce_scatter"):
        on_threads(2, come_late)


def test_the_package_works_without_the_fused_library(tmp_path):
    package = Path(tutti.__file__).parent
    shutil.copytree(
        package, tmp_path / "tutti", ignore=shutil.ignore_patterns("*_fused.so*", "bin")
    )
    (tmp_path / "tutti_ccl.libs").symlink_to(package.with_name("tutti_ccl.libs"))
    source = """
import numpy, tutti
x = tutti.init().allreduce(numpy.ones((1, 1), "float32"))
try:
    tutti.init().matmul_reduce_scatter(x, x)
except tutti.Unsupported as error:
    print(error)
"""
    assert "built with oneDNN" in output_of(sys.executable, "-c", source, cwd=tmp_path)
