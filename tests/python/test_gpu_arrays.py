"""DLPack arrays in CUDA memory."""

import contextlib
import ctypes
import importlib.util
import os

import gpu_arrays as gpu
import numpy as np
import pytest
from ranks import in_processes, job_variables

import tutti

pytestmark = pytest.mark.skipif(
    not (gpu.HAS_GPU or gpu.STAND_IN.exists()),
    reason="there is no GPU, and scripts/build has not made the stand-in for one",
)


needs_cupy = pytest.mark.skipif(
    not (gpu.HAS_GPU and importlib.util.find_spec("cupy")), reason="it needs a GPU and CuPy"
)


def on_two_processes(function, **settings):
    def rank(_):
        with tutti.init(**settings) as group:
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
    check(group.sendrecv(x, 1 - me, 1 - me), values(1 - me))
    check(group.sendrecv(x, me, me, async_op=True).wait(), values(me))
    swapped = array(values(me))
    check(group.sendrecv(swapped, 1 - me, 1 - me, out=swapped), values(1 - me))
    np.testing.assert_array_equal(group.sendrecv(x, 1 - me, 1 - me, like=total), values(1 - me))
    for refused in (lambda: group.scan(x), lambda: group.sendrecv(x, me, me, any_shape=True)):
        with pytest.raises(tutti.Unsupported, match="host memory"):
            refused()
    assert group.allreduce(x, out=x) is x
    check(x, total)


def check_replays(group, array, capture):
    """The capture holds the group's first call on the GPU."""
    me, other = group.rank, 1 - group.rank
    x, mask = array(np.zeros(4, np.float32)), array(np.zeros(2, np.int32))
    total, most, got, own = (array(np.zeros(4, np.float32)) for _ in range(4))
    joined = array(np.zeros(8, np.float32))
    with capture() as replay:
        group.allreduce(x, out=total, active=mask)
        work = group.allreduce(x, "max", most, async_op=True)
        assert work.done() and work.wait() is most
        group.allgather(x, joined)
        group.scatter(joined, 1, own)
        group.send(x, other)
        group.recv_like(x, other, out=got)
    with pytest.raises(tutti.InvalidArgument, match="each replay"):
        _ = work.active
    assert not total.get().any()
    for step in (10, 20, 30):
        x.set(np.full(4, step + me, np.float32))
        mask.set(np.zeros(2, np.int32))
        replay()
        assert total.get().tolist() == [2 * step + 1] * 4
        assert most.get().tolist() == [step + 1] * 4
        assert joined.get().tolist() == [step] * 4 + [step + 1] * 4
        assert own.get().tolist() == [step + me] * 4
        assert got.get().tolist() == [step + other] * 4
        assert mask.get().tolist() == [1, 1]
        assert group.allreduce(x, "min").get().tolist() == [step] * 4


def check_a_loss(group, array, capture):
    x, total = array(np.ones(3, np.float32)), array(np.zeros(3, np.float32))
    mask, replayed = array(np.zeros(2, np.int32)), array(np.zeros(2, np.int32))
    with capture() as replay:
        group.allreduce(x, out=total, active=replayed)
    replay()
    assert (total.get().tolist(), replayed.get().tolist()) == ([2] * 3, [1, 1])
    group.barrier()
    if group.rank == 1:
        os._exit(0)
    replay()
    assert (total.get().tolist(), replayed.get().tolist()) == ([1] * 3, [1, 0])
    work = group.allreduce(x, active=mask, async_op=True)
    assert work.wait().get().tolist() == [1] * 3
    assert work.active == group.active == (True, False)
    assert mask.get().tolist() == [1, 0]
    with pytest.raises(tutti.PeerLost):
        group.broadcast(x, 1)
    assert group.allgather(x).get().tolist() == [1] * 3


@pytest.mark.parametrize(
    ("check", "survive"), [(check_replays, False), (check_replays, True), (check_a_loss, True)]
)
def test_graphs(check, survive):
    def rank(group):
        gpu.start(own_stream=True)
        check(group, gpu.array, gpu.capture)

    on_two_processes(rank, survive=survive)


def test_a_replay_that_fails():
    def rank(group):
        gpu.start(own_stream=True)
        x, mask = gpu.array([1, 1]), gpu.array(np.zeros(2, np.int32))
        with gpu.capture() as replay:
            group.allreduce(x, out=x, active=mask)
        replay()
        assert x.get().tolist() == [2, 2]
        if group.rank == 1:
            group.recv((), np.int64, 0)
            return group.abort("enough")
        group.send(0, 1)
        replay()
        assert x.get().tolist() == mask.get().tolist() == [-1, -1]
        assert group.aborted

    on_two_processes(rank)


def test_every_collective_writes_its_mask():
    def rank(group):
        gpu.start(own_stream=True)
        check_operations(group, gpu.array)
        x, mask = gpu.array(np.ones(2)), gpu.array(np.zeros(2, np.int32))
        for name in "allreduce reduce broadcast reduce_scatter allgather gather alltoall".split():
            getattr(group, name)(x, active=mask)
            assert mask.get().tolist() == [1, 1], name
            mask.set(0)
        group.scatter(x, out=gpu.array([0.0]), active=mask)
        assert mask.get().tolist() == [1, 1]
        mask.set(0)
        group.allreduce(x, active=mask if group.rank else None)
        assert mask.get().tolist() == [group.rank] * 2
        group.barrier(active=mask)
        assert mask.get().tolist() == [1, 1]

        for error, text, array, active in [
            (tutti.Unsupported, "work.active", x, np.zeros(2, np.int32)),
            (tutti.InvalidArgument, "int32", x, x),
            (tutti.InvalidArgument, "2 ranks", x, gpu.array(np.zeros(1, np.int32))),
            (tutti.InvalidArgument, "all on a GPU", np.ones(2), mask),
        ]:
            with pytest.raises(error, match=text):
                group.allreduce(array, active=active)
        with pytest.raises(tutti.Unsupported, match="collective"):
            group.send(x, 1 - group.rank, active=mask)

    on_two_processes(rank, survive=True)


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


@needs_cupy
def test_cupy():
    def rank(group):
        import cupy

        check_operations(group, cupy.asarray)
        with cupy.cuda.Stream(non_blocking=True):
            check_operations(group, cupy.asarray)

    on_two_processes(rank)


@needs_cupy
@pytest.mark.parametrize(("check", "survive"), [(check_replays, False), (check_a_loss, True)])
def test_graphs_of_cupy(check, survive):
    def rank(group):
        import cupy

        @contextlib.contextmanager
        def capture():
            stream.begin_capture()
            yield lambda: graph.launch(stream)
            graph = stream.end_capture()

        with cupy.cuda.Stream(non_blocking=True) as stream:
            check(group, cupy.asarray, capture)

    on_two_processes(rank, survive=survive)
