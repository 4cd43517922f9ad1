"""tutti's libnccl.so.2 under vLLM's and CuPy's own wrappers. test_torch_nccl.py has PyTorch's."""

import ctypes
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial

import cloudpickle
import numpy as np
import pytest
import ranks
import torch
from gpu_arrays import HAS_GPU
from preload import VERSION, in_preloaded_processes, library, loaded_nccls, preloading
from test_vllm import VARIABLES, assert_equal, call, tensor_of
from torch.distributed import ReduceOp

import tutti


def load_wrapper(variables):
    """Makes this process the one from which ranks are forked, so that only it imports vLLM."""
    os.environ.update(VARIABLES | variables)
    ranks._server = multiprocessing.get_context("fork")
    import vllm.distributed.device_communicators.pynccl_wrapper  # noqa: F401

    assert_equal(torch.ones(1), torch.ones(1))  # Its first call imports for seconds.


class Rank:
    """A communicator of vLLM's wrapper. The last rank makes the id, which any process may do."""

    def __init__(self, rank, size, file):
        from vllm.distributed.device_communicators import pynccl_wrapper

        self.wrapper, self.nccl = pynccl_wrapper, pynccl_wrapper.NCCLLibrary()
        self.rank, self.size = rank, size
        if rank == size - 1:
            file.with_suffix(".part").write_bytes(self.nccl.ncclGetUniqueId())
            file.with_suffix(".part").rename(file)
        ranks.await_file(file)
        unique_id = self.nccl.unique_id_from_bytes(file.read_bytes())
        self.comm = self.nccl.ncclCommInitRank(size, unique_id, rank)

    def call(self, name, tensors, count, *rest):
        """Calls name(buffers..., count, type, rest..., comm, stream), and gives the last tensor."""
        dtype = self.wrapper.ncclDataTypeEnum.from_torch(tensors[0].dtype)
        pointers = [tensor.data_ptr() for tensor in tensors]
        getattr(self.nccl, name)(*pointers, count, dtype, *rest, self.comm, None)
        return tensors[-1]

    def op(self, op=ReduceOp.SUM):
        return self.wrapper.ncclRedOpTypeEnum.from_torch(op)

    def sum(self, x):
        return self.call("ncclAllReduce", [x, x], x.numel(), self.op())

    @contextmanager
    def group(self):
        self.nccl.ncclGroupStart()
        yield
        self.nccl.ncclGroupEnd()


@pytest.fixture(scope="module", params=["LD_PRELOAD", "VLLM_NCCL_SO_PATH"])
def server(request):
    """Without the preload, PyTorch has loaded the real NCCL, and both are in the process."""
    preloaded = request.param == "LD_PRELOAD"
    context = multiprocessing.get_context("spawn") if preloaded else ranks._server
    variables = {} if preloaded else {request.param: library()}
    with ProcessPoolExecutor(1, context, load_wrapper, (variables,)) as executor:
        with preloading() if preloaded else nullcontext():
            loaded = executor.submit(loaded_nccls).result()
        assert len(loaded) == 1 and (library() in loaded) == preloaded
        yield executor


@pytest.fixture
def on_vllm(server, tmp_path):
    """Runs function(Rank) in several processes."""

    def run(size, function, variables=None):
        def main(rank):
            return function(Rank(rank, size, tmp_path / "id"))

        job = partial(ranks.in_processes, size, main, variables)
        return server.submit(call, cloudpickle.dumps(job)).result()

    return run


def test_vllm_reduces_each_type_with_each_operator(on_vllm):
    def reduce(op, inputs, dtype):
        wide = torch.stack(inputs).double()
        mean = wide.mean(0) if dtype.is_floating_point else wide.mean(0).trunc()
        return {
            ReduceOp.SUM: wide.sum(0),
            ReduceOp.PRODUCT: wide.prod(0),
            ReduceOp.MAX: wide.amax(0),
            ReduceOp.MIN: wide.amin(0),
            ReduceOp.AVG: mean,
        }[op].to(dtype)

    def main(me):
        dtypes = list(me.wrapper.ncclDataTypeEnum._torch_to_nccl_map())
        for dtype in dtypes:
            # From 0 to 3, so that even an 8-bit float has each result.
            inputs = [(tensor_of(r, 64) % 4).to(dtype) for r in range(me.size)]
            x = inputs[me.rank]
            for op in (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MAX, ReduceOp.MIN, ReduceOp.AVG):
                expected, code = reduce(op, inputs, dtype), me.op(op)
                assert_equal(me.call("ncclAllReduce", [x, torch.empty_like(x)], 64, code), expected)
                part = me.call("ncclReduceScatter", [x, x.new_empty(32)], 32, code)
                assert_equal(part, expected.chunk(2)[me.rank])
                at_root = me.call("ncclReduce", [x, torch.zeros_like(x)], 64, code, 1)
                assert_equal(at_root, expected if me.rank == 1 else torch.zeros_like(x))
        me.nccl.ncclCommDestroy(me.comm)
        return len(dtypes)

    assert on_vllm(2, main) == [9, 9]


@pytest.mark.parametrize("variables", [{}, {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}])
def test_vllm_moves_tensors_alone_and_in_groups(on_vllm, variables):
    """The groups are those of vLLM's all_gatherv, reduce_scatterv and batch_isend_irecv."""
    size, rows = 3, [4, 0, 2]

    def check(me, width):
        inputs = [tensor_of(r, sum(rows), width) for r in range(size)]
        x, count = inputs[me.rank], sum(rows) * width
        right, left = (me.rank + 1) % size, (me.rank - 1) % size
        assert_equal(me.sum(x.clone()), sum(inputs))
        assert_equal(me.call("ncclBroadcast", [x, torch.empty_like(x)], count, 2), inputs[2])
        gathered = me.call("ncclAllGather", [x, x.new_empty(size, *x.shape)], count)
        assert_equal(gathered, torch.stack(inputs))
        if me.rank == 0:
            me.call("ncclSend", [x], count, 1)
        if me.rank == 1:
            assert_equal(me.call("ncclRecv", [torch.empty_like(x)], count, 0), inputs[0])

        joined, received = torch.empty_like(x), torch.empty_like(x)
        own = x.new_empty(rows[me.rank], width)
        with me.group():
            for root, (part, out) in enumerate(zip(x.split(rows), joined.split(rows), strict=True)):
                me.call("ncclBroadcast", [part, out], part.numel(), root)
                me.call("ncclReduce", [part, own], part.numel(), me.op(), root)
            with me.group():
                me.call("ncclRecv", [received], count, left)  # Alone, it would wait for ever.
            me.call("ncclSend", [x], count, right)
        assert_equal(joined, torch.cat([one.split(rows)[r] for r, one in enumerate(inputs)]))
        assert_equal(own, sum(inputs).split(rows)[me.rank])
        assert_equal(received, inputs[left])

    def main(me):
        for width in (0, 1, 100_000):
            check(me, width)
        me.nccl.ncclCommDestroy(me.comm)

    on_vllm(size, main, [variables] * size)


def test_vllm_registers_a_window_and_is_refused_later_features(on_vllm):
    def main(me):
        nccl, x = me.nccl, torch.ones(4096)
        assert nccl.ncclGetVersion() == ".".join(map(str, VERSION))
        window = nccl.ncclCommWindowRegister(me.comm, x.data_ptr(), x.nbytes, 1)
        assert_equal(me.sum(x), torch.full_like(x, 2))
        nccl.ncclCommWindowDeregister(me.comm, window)

        query = nccl._funcs["ncclCommQueryProperties"]
        properties = ctypes.byref(me.wrapper.ncclCommProperties())
        for name, refused in {
            "ncclCommSuspend": lambda: nccl.ncclCommSuspend(me.comm, 1),
            "ncclCommResume": lambda: nccl.ncclCommResume(me.comm),
            "ncclCommQueryProperties": lambda: nccl.NCCL_CHECK(query(me.comm, properties)),
        }.items():
            with pytest.raises(RuntimeError, match=f"(?s)invalid usage.*{name} is not supported"):
                refused()
        with pytest.raises(RuntimeError, match="(?s)invalid argument.*root"):
            me.call("ncclBroadcast", [x, x], 1, 2)
        assert_equal(me.sum(x), torch.full_like(x, 4))
        nccl.ncclCommAbort(me.comm)  # vLLM ends each communicator so.

    on_vllm(2, main)


def test_vllm_is_told_of_a_mismatch(on_vllm):
    def main(me):
        with pytest.raises(RuntimeError) as caught:
            me.sum(torch.ones(4 + me.rank))
        me.nccl.ncclCommAbort(me.comm)
        return str(caught.value)

    for text in on_vllm(2, main):
        assert "invalid usage" in text and "differs" in text
        assert "allreduce(4 x float32, sum)" in text and "allreduce(5 x float32, sum)" in text


def test_vllm_is_told_of_a_lost_rank(on_vllm, tmp_path):
    def main(me):
        (tmp_path / str(me.rank)).touch()
        if me.rank == 1:
            ranks.await_file(tmp_path / "0")
            ranks.await_file(tmp_path / "2")
            os._exit(0)  # With no word to the others, as if it were killed.
        with pytest.raises(RuntimeError, match=r"(?s)remote rank.*rank 1 \(.*\) is lost"):
            me.sum(torch.ones(4))
        me.nccl.ncclCommAbort(me.comm)

    on_vllm(3, main)


def test_vllm_and_the_tutti_package_share_a_process(on_vllm):
    """The variables of the launcher are for tutti.init, and must not disturb the other init."""

    def main(me):
        x = torch.ones(3)
        with tutti.init() as group:
            posted = group.allreduce(torch.ones(3), async_op=True)
            assert_equal(me.sum(x), posted.wait())
            me.nccl.ncclCommDestroy(me.comm)
            return group.rank, group.allreduce(x).tolist()

    assert on_vllm(2, main, ranks.job_variables(2)[::-1]) == [(1, [4] * 3), (0, [4] * 3)]


@pytest.mark.skipif(
    not (HAS_GPU and importlib.util.find_spec("cupy")), reason="it needs a GPU and CuPy"
)
@pytest.mark.parametrize("processes", [1, 2])
def test_cupy(tmp_path, processes):
    """Two ranks: one in each process, or both driven by one thread."""
    inputs = [np.arange(6, dtype=np.float32) + 10 * rank for rank in range(2)]

    def enqueue(nccl, comm, x, out, stream):
        x, out, dtype = x.data.ptr, [row.data.ptr for row in out], nccl.NCCL_FLOAT32
        comm.allReduce(x, out[0], 6, dtype, nccl.NCCL_SUM, stream.ptr)
        comm.reduce(x, out[1], 6, dtype, nccl.NCCL_MAX, 1, stream.ptr)
        comm.broadcast(x, out[2], 6, dtype, 1, stream.ptr)
        comm.allGather(x, out[3], 3, dtype, stream.ptr)
        comm.reduceScatter(x, out[4], 3, dtype, nccl.NCCL_SUM, stream.ptr)
        comm.recv(out[5], 6, dtype, 1 - comm.rank_id(), stream.ptr)
        comm.send(x, 6, dtype, 1 - comm.rank_id(), stream.ptr)

    def expected(rank):
        gathered = np.concatenate([x[:3] for x in inputs])
        part = np.pad(np.split(sum(inputs), 2)[rank], (0, 3))
        return [sum(inputs), inputs[1] * rank, inputs[1], gathered, part, inputs[1 - rank]]

    def main(process):
        import cupy
        from cupy.cuda import nccl

        cupy.cuda.Device(device := process % cupy.cuda.runtime.getDeviceCount()).use()
        if processes == 1:
            comms = nccl.NcclCommunicator.initAll([device, device])
        else:
            if process == 0:
                (tmp_path / "part").write_bytes(cloudpickle.dumps(nccl.get_unique_id()))
                (tmp_path / "part").rename(tmp_path / "id")
            ranks.await_file(tmp_path / "id")
            unique_id = cloudpickle.loads((tmp_path / "id").read_bytes())
            comms = [nccl.NcclCommunicator(2, unique_id, process)]
        own = [
            (
                comm,
                cupy.asarray(inputs[comm.rank_id()]),
                cupy.zeros((6, 6), np.float32),
                cupy.cuda.Stream(non_blocking=True),
            )
            for comm in comms
        ]
        cupy.cuda.Device().synchronize()
        nccl.groupStart()
        for arguments in own:
            enqueue(nccl, *arguments)
        nccl.groupEnd()
        cupy.cuda.Device().synchronize()
        for comm, _, out, _ in own:
            np.testing.assert_array_equal(out.get(), expected(comm.rank_id()))
            comm.check_async_error()
            comm.destroy()
        assert loaded_nccls() == {library()}

    in_preloaded_processes(processes, main)
