"""The kinds of array, their memory, and how long it lives."""

import gc
import os
import threading
import time
import tracemalloc
import weakref

import array_api_strict
import mlx.core
import numpy as np
import pytest
import torch
from ranks import in_processes, job_variables, on_processes, on_threads

import tutti


def test_tensors_give_tensors(on_ranks):
    def rank(group):
        for dtype in [torch.bfloat16, torch.float8_e5m2, torch.int16, torch.complex64]:
            x = torch.ones(2, 3).to(dtype)
            results = [
                group.allreduce(x, "max"),
                group.allgather(x)[2:],
                group.scatter(torch.cat([x, x]) if group.rank == 0 else None),
            ]
            sent = group.send(x, 1 - group.rank, async_op=True)
            results.append(group.recv((2, 3), dtype, 1 - group.rank))
            sent.wait()
            for result in results:
                assert (type(result), result.dtype, result.tolist()) == (
                    torch.Tensor,
                    dtype,
                    x.tolist(),
                )

    on_ranks(2, rank)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_the_fast_path_matches_a_rank_on_the_general_path(make):
    def rank(group):
        options = {"timeout": 60} if group.rank else {}  # any option takes the general path
        for shape in [(), (0, 2), (3,), (1, 4, 1), (2,) * 8, (2,) * 9]:
            x = make(np.arange(float(np.prod(shape))).reshape(shape))
            expected = (x * 2).tolist()
            assert group.allreduce(x, **options).tolist() == expected
            assert group.allreduce(x, out=make(np.zeros(shape)), **options).tolist() == expected
            assert group.allreduce(x, out=np.zeros(shape), **options).tolist() == expected
            assert group.allreduce(x, out=x, **options).tolist() == expected

    on_threads(2, rank)


def test_lazy_views_of_tensors():
    def rank(group):
        z = torch.tensor([1 + 2j])
        assert group.allreduce(z.conj()).tolist() == [2 - 4j]
        assert group.allreduce(z.conj().imag).tolist() == [-4]
        out = torch.zeros(1, dtype=z.dtype)
        group.allreduce(z, out=out.conj())
        assert out.tolist() == [2 - 4j]
        assert group.allreduce(torch.ones(1).expand(3)).tolist() == [2, 2, 2]
        weight = torch.nn.Parameter(torch.ones(2, 2))
        group.allreduce(weight.T, out=weight.T)
        assert weight.tolist() == [[2, 2]] * 2

    on_threads(2, rank)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "complex64", "bool_"])
def test_mlx_arrays_give_mlx_arrays(dtype):
    def rank(group):
        mx = mlx.core
        inputs = [(mx.arange(6).reshape(2, 3) * r).astype(getattr(mx, dtype)).T for r in (1, 2)]
        x = inputs[group.rank]
        for result, expected in [
            (group.allreduce(x), inputs[0] + inputs[1]),
            (group.allgather(x, async_op=True).wait(), mx.concatenate(inputs)),
        ]:
            assert (type(result), result.dtype) == (mx.array, x.dtype)
            assert result.tolist() == expected.tolist()

    on_processes(2, rank)


def test_mlx_transformations_are_refused_and_outputs_are_not_shared():
    def rank(group):
        mx = mlx.core
        x = mx.ones(3)
        for transform in (mx.grad, mx.vmap, mx.compile):
            for call in (group.allreduce, group.allgather, lambda y: group.send(y, 1 - group.rank)):
                with pytest.raises(tutti.Unsupported, match="traced by mx.grad"):
                    transform(lambda y, call=call: call(2 * y).sum())(x)
        assert mx.grad(lambda y: (y * group.allreduce(x)).sum())(x + 0).tolist() == [2, 2, 2]
        for async_op in (False, True):
            mx.eval(x := mx.ones(3) + 0)
            copy, unevaluated = mx.array(x), x + 10
            group.allreduce(x, out=x, async_op=async_op)
            group.barrier()
            assert [y.tolist() for y in (x, copy, unevaluated)] == [[2] * 3, [1] * 3, [11] * 3]

    on_processes(2, rank)


def test_jax_arrays():
    def rank(_):
        import jax

        def check(group):
            x = jax.numpy.arange(6.0).reshape(2, 3).astype("bfloat16")
            result = group.allreduce(x)
            assert (type(result), result.dtype) == (type(x), x.dtype)
            assert result.tolist() == (2 * x).tolist()
            for out in (x, np.asarray(x)):
                with pytest.raises(tutti.InvalidArgument, match="immutable|read-only"):
                    group.allreduce(x, out=out)
            assert x.tolist() == [[0, 1, 2], [3, 4, 5]]
            for transform in (jax.grad, jax.vmap, jax.jit):
                with pytest.raises(tutti.Unsupported, match="traced by jax.grad"):
                    transform(lambda y: group.allreduce(y).sum())(x)

        on_threads(2, check)

    in_processes(1, rank, [{"JAX_PLATFORMS": "cpu"}])


def test_no_gradient_is_silently_lost():
    def rank(group):
        weight = torch.nn.Parameter(torch.ones(2, 2))
        for call in (group.allreduce, group.allgather, group.broadcast, group.reduce_scatter):
            for async_op in (False, True):
                result = call(weight * 3, async_op=async_op)
                loss = (result.wait() if async_op else result).sum() + weight.sum()
                with pytest.raises(tutti.Unsupported, match="no gradient"):
                    loss.backward()
        assert group.allreduce(weight.sum()).item() == 8
        with pytest.raises(tutti.Unsupported, match="no gradient"):
            group.allreduce(weight * 3, out=torch.empty(2, 2))
        for transform in (torch.vmap, torch.func.grad):
            with pytest.raises(tutti.Unsupported, match="traced by torch.vmap"):
                transform(lambda x: group.allreduce(x).sum())(torch.ones(2))
        with torch.no_grad():
            assert not group.allreduce(weight).requires_grad
        group.send(weight, group.rank, async_op=True)
        assert not group.recv_like(weight, group.rank).requires_grad

    on_processes(2, rank)


def test_ndarray_subclasses_with_state_are_refused(tmp_path):
    class Metres(np.ndarray):
        def __array_finalize__(self, other):
            self.unit = "m"

    class Named(np.ndarray):
        pass

    def rank(group):
        plain = np.ones(2)
        for x in (np.ma.array(plain, mask=[0, 1]), plain.view(Metres)):
            for arguments in [(x,), (plain, "sum", x)]:
                with pytest.raises(tutti.Unsupported, match=f"a {type(x).__name__} is more than"):
                    group.allreduce(*arguments)
        with pytest.raises(tutti.InvalidArgument, match="expanded"):
            group.allreduce(plain, out=torch.ones(1).double().expand(2))
        mapped = np.memmap(tmp_path / str(group.rank), float, "w+", shape=2)
        return group.allreduce(plain.view(Named), out=mapped).tolist()

    assert on_threads(2, rank) == [[2, 2]] * 2


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64", "complex128"])
def test_a_strided_array_is_written_and_read_in_call_order(dtype):
    values = (np.arange(3 * 40 * 5).reshape(3, 40, 5) % 13).astype(dtype)
    values = values * (1 + 1j) if dtype == "complex128" else values
    views = [
        lambda: np.zeros((5, 40, 3), dtype).T,
        lambda: np.zeros((3, 5, 40), dtype).swapaxes(1, 2),
        lambda: np.zeros((6, 40, 7), dtype)[::-2, :, 1:6],
        lambda: torch.from_numpy(np.zeros((40, 5, 3), dtype)).permute(2, 0, 1),
    ]
    if dtype == "complex128":
        views.append(lambda: torch.zeros(values.shape, dtype=torch.complex128).conj())
    if dtype == "float32":
        views.append(lambda: torch.zeros(values.shape, dtype=torch.complex64).conj().imag)
    posted = threading.Event()

    def rank(group):
        assert group.rank == 0 or posted.wait(60)
        outs = [view() for view in views]
        for out in outs:
            group.allreduce(values, out=out, async_op=True)
            group.allreduce(out, out=out, async_op=True)
        posted.set()
        group.barrier()
        for out in outs:
            assert out.tolist() == (4 * values).tolist()
        group.broadcast(values, out=outs[0], async_op=True)
        group.close()
        assert outs[0].tolist() == values.tolist()

    on_threads(2, rank)


def test_any_dlpack_array():
    class Exporter:
        """An array that has the DLPack protocol and nothing else."""

        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **keywords):
            return self.array.__dlpack__(**keywords)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    def rank(group):
        x = array_api_strict.asarray([[1, 2], [3, 4]], dtype=array_api_strict.uint16)
        result = group.allreduce(x.T)
        assert (type(result), result.dtype) == (type(x), x.dtype)
        assert np.from_dlpack(result).tolist() == [[2, 6], [4, 8]]
        assert group.allreduce(x[0, 1]).shape == ()

        frozen, out = np.arange(3.0), np.zeros((3, 2))
        frozen.flags.writeable = False
        assert group.allreduce(Exporter(frozen)).tolist() == [0, 2, 4]
        group.allreduce(frozen, out=Exporter(out[:, 1]))
        assert out.tolist() == [[0, 0], [0, 2], [0, 4]]
        with pytest.raises(tutti.InvalidArgument, match="read-only"):
            group.allreduce(frozen, out=Exporter(frozen))

    on_threads(2, rank)


def test_contiguous_arrays_are_not_copied():
    def rank(group):
        x, out = np.ones((1024, 1024)), np.empty((2048, 1024))
        peaks = []
        for source in [x, x.T]:
            tracemalloc.start()
            group.allgather(source, out=out)
            group.allreduce(source, out=out[:1024])
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        assert peaks[0] < x.nbytes / 10 < x.nbytes <= peaks[1]

        tensor = torch.ones(1000)
        with torch.profiler.profile(profile_memory=True) as profile:
            group.allreduce(tensor, out=tensor)
        assert not any(event.cpu_memory_usage for event in profile.events())

    on_processes(2, rank)


@pytest.mark.parametrize("dtype", [np.float32, "int16", torch.bfloat16])
def test_mapped_arrays(dtype):
    def mapping_of(address):
        for line in open("/proc/self/maps"):
            lo, hi = (int(end, 16) for end in line.split()[0].split("-"))
            if lo <= address < hi:
                return line

    def rank(group):
        x, y = tutti.empty((512, 1024), dtype), tutti.empty((512, 1024), dtype)
        is_tensor = isinstance(dtype, torch.dtype)
        assert (type(x), x.dtype) == (torch.Tensor if is_tensor else np.ndarray, dtype)
        assert "memfd" in mapping_of(x.data_ptr() if is_tensor else x.ctypes.data)
        x[:] = group.rank + 1
        assert (group.allreduce(x, out=y) == 3).all()
        view = y[5]
        del x, y
        gc.collect()
        assert (view == 3).all()
        return [tuple(tutti.empty(shape, dtype).shape) for shape in [(), 4, (0, 3)]]

    assert on_processes(2, rank) == [[(), (4,), (0, 3)]] * 2


def test_dropped_work_keeps_its_arrays_until_it_has_ended():
    dropped = threading.Event()

    def rank(group):
        x, out = np.ones(2**20), np.zeros(2**20)
        if group.rank == 1:
            assert dropped.wait(60)
            assert (group.allreduce(x) == 2).all()
        else:
            references = weakref.ref(x), weakref.ref(out)
            group.allreduce(x, out=out, async_op=True)
            del x, out
            gc.collect()
            assert all(reference() is not None for reference in references)
            dropped.set()
        group.barrier()
        for _ in range(2):
            group.barrier(async_op=True).wait()
        assert group.rank == 1 or all(reference() is None for reference in references)

    on_threads(2, rank)


@pytest.mark.parametrize("count", [8, 2**15])
def test_the_arrays_of_ended_work_are_released(count):
    def rank(rank):
        group = tutti.init()
        unmatched = group.recv((), int, rank, async_op=True)
        for work in [group.barrier(async_op=True) for _ in range(100)]:
            work.wait()
        references = []
        for last in (group.barrier, None):
            for _ in range(20):
                references.append(weakref.ref(x := np.ones(count)))
                group.allreduce(x, async_op=True)
            del x
            if last:
                last()
                assert not any(reference() is not None for reference in references)
        while any(reference() is not None for reference in references):  # with no call at all
            time.sleep(0.01)
        group.send(1, rank, async_op=True)
        unmatched.wait()
        group.close()

    in_processes(2, rank, job_variables(2))


def test_work_can_be_polled_and_waited_on_again():
    polled = threading.Event()

    def rank(group):
        if group.rank == 1:
            assert polled.wait(60)
            return group.allreduce(np.ones(3)).tolist()
        work = group.allreduce(np.ones(3), async_op=True)
        assert not work.done() and not work.done(timeout=0.01)
        polled.set()
        while not work.done():
            pass
        group.close()
        assert work.wait() is work.wait()
        return work.wait().tolist()

    assert on_threads(2, rank) == [[2, 2, 2]] * 2


def test_dropped_groups_leak_nothing():
    def rank(group):
        counts = []
        for _ in range(30):
            assert group.split(0).allreduce(1, async_op=True).wait() == 2
            group.barrier()
            counts.append(len(os.listdir("/proc/self/fd")))
        # The other rank's closing message may still be in flight.
        assert counts[-1] < counts[4] + 10

    on_processes(2, rank)
