"""DLPack arrays in CUDA memory."""

import ctypes
import importlib.util

import gpu_arrays as gpu
import numpy as np
import pytest
from ranks import in_processes, job_variables

import tutti

pytestmark = pytest.mark.skipif(
    not (gpu.HAS_GPU or gpu.STAND_IN.exists()),
    reason="there is no GPU, and scripts/build has not made the stand-in for one",
)


def on_two_processes(function):
    def rank(_):
        with tutti.init() as group:
            function(group)

    in_processes(2, rank, job_variables(2), fresh=True)


def check_operations(group, array):
    """`array` copies a NumPy array to the GPU."""

    def values(rank, rows=5):
        return np.random.default_rng(rank).integers(0, 99, (rows, 3)).astype(np.float32)

    def check(result, expected):
        assert type(result) is type(x)
        np.testing.assert_array_equal(result.get(), expected, strict=True)

    me, x = group.rank, array(values(group.rank))
    total, mine = values(0) + values(1), slice(*tutti.blocks(5, 2)[group.rank])
    check(group.allreduce(x), total)
    check(group.allreduce(x, "max", async_op=True).wait(), np.maximum(values(0), values(1)))
    check(group.allreduce(array(np.int8(3))), np.array(6, np.int8))
    check(group.allreduce(array(np.ones((0, 2)))), np.ones((0, 2)))
    check(group.broadcast(x, 1), values(1))
    check(group.reduce_scatter(x), total[mine])
    check(group.allgather(array(values(me, 1 + me))), np.vstack([values(0, 1), values(1, 2)]))
    check(group.alltoall(x), np.vstack([values(0)[mine], values(1)[mine]]))
    check(group.scatter(x, 1, out=array(0 * total[mine])), values(1)[mine])
    reduced, gathered = group.reduce(x, root=1), group.gather(x, 1)
    if me == 1:
        check(reduced, total)
        check(gathered, np.vstack([values(0), values(1)]))
        check(group.recv_like(x, 0), values(0))
        group.send(x, 0)
    else:
        group.send(x, 1)
        np.testing.assert_array_equal(group.recv((5, 3), np.float32, 1), values(1))
    assert group.allreduce(x, out=x) is x
    check(x, total)


def test_processes_on_the_default_stream():
    def rank(group):
        gpu.start(own_stream=False)
        check_operations(group, gpu.array)

        x = gpu.array(np.ones((2, 2)))
        frozen = gpu.array(np.ones((2, 2)))
        frozen.view.flags.writeable = False
        for call, text in [
            (lambda: group.allreduce(gpu.Array(x.view.T)), "C-contiguous"),
            (lambda: group.allreduce(x, out=np.ones((2, 2))), "all on a GPU"),
            (lambda: group.allreduce(frozen, out=frozen), "read-only"),
        ]:
            with pytest.raises(tutti.InvalidArgument, match=text):
                call()
        assert (group.allreduce(frozen).get() == 2).all()
        with pytest.raises(tutti.Mismatch, match="differs"):
            group.allreduce(x, label=f"rank {group.rank}'s")

    on_two_processes(rank)


CUBLAS_STAND_INS = list(gpu.STAND_IN.parent.glob("libcublasLt.so.*"))


@pytest.mark.skipif(not (gpu.HAS_GPU or CUBLAS_STAND_INS), reason="it was built without cuBLASLt")
def test_the_fused_product():
    def rank(group):
        gpu.start(own_stream=group.rank == 0)
        if not gpu.HAS_GPU:
            ctypes.CDLL(CUBLAS_STAND_INS[0])
        random = np.random.default_rng(0)
        a, b = (random.integers(-128, 128, shape, np.int8) for shape in [(2, 5, 7), (2, 7, 3)])
        total = (np.int32(a) @ b).sum(0)[slice(*tutti.blocks(5, 2)[group.rank])]
        a, b, call = a[group.rank], b[group.rank], group.matmul_reduce_scatter
        x, y, twos = (gpu.array(np.float32(values)) for values in (a, b, [2, 2, 2]))
        np.testing.assert_array_equal(call(x, y, twos).get(), total + 2)

        a, weights = gpu.array(a), tutti.Weights(gpu.array(b))
        out = gpu.empty(total.shape, np.float32)
        assert call(a, weights, column_scale=twos, mode="host", tiles=2, out=out) is out
        np.testing.assert_array_equal(out.get(), 2 * total)

        with pytest.raises(tutti.InvalidArgument, match="pass `out`"):
            call(a, weights)
        with pytest.raises(tutti.InvalidArgument, match="all on a GPU"):
            call(x, np.float32(b))
        with pytest.raises(tutti.Mismatch, match="differs"):
            call(x, y, label=f"rank {group.rank}'s")

    on_two_processes(rank)


def test_each_thread_uses_its_own_stream():
    def rank(group):
        gpu.start(own_stream=True)
        check_operations(group, gpu.array)
        x = gpu.array([1, 2])
        group.barrier()
        release = gpu.block_stream()
        group.barrier()
        work = group.allreduce(x, async_op=True)
        assert not work.done(0.02)
        release()
        assert work.wait().get().tolist() == [2, 4]

    in_processes(1, lambda _: tutti.Threads(2).run(rank), fresh=True)


@pytest.mark.skipif(
    not (gpu.HAS_GPU and importlib.util.find_spec("cupy")), reason="it needs a GPU and CuPy"
)
def test_cupy():
    def rank(group):
        import cupy

        check_operations(group, cupy.asarray)
        with cupy.cuda.Stream(non_blocking=True):
            check_operations(group, cupy.asarray)

    on_two_processes(rank)
