"""CUDA tensors. Two ranks take a GPU each, or share the only one."""

import copy
import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import in_processes, reserved_port
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import tutti
import tutti.torch as tt
from tutti.torch._submission import Submission

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def serve(rank, port, checks, mask_device):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    active = mask_device and torch.tensor([0, 7], dtype=torch.int32, device=mask_device)
    options = tt.Options(active_ranks=active, timeout=60)
    bound = device if DEVICE == "cuda" else None  # A barrier makes a tensor on that device.
    dist.init_process_group("tutti", rank=rank, world_size=2, pg_options=options, device_id=bound)
    for check in checks:
        check(rank)
    dist.destroy_process_group()
    assert active is None or active.tolist() == [1, 1]


def spawn(*checks, mask_device=None):
    torch.multiprocessing.spawn(serve, (reserved_port(), checks, mask_device), nprocs=2)


def values(rank, device=None):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 9, (4, 3), generator=generator).float().to(device or DEVICE)


def keep_the_stream_busy():
    torch.cuda._sleep(200_000_000)  # cycles


def operations(rank):
    both = torch.stack([values(0), values(1)])
    results = {
        "SUM": both.sum(0),
        "PRODUCT": both.prod(0),
        "MIN": both.amin(0),
        "MAX": both.amax(0),
    }
    for op, expected in results.items():
        dist.all_reduce(x := values(rank), getattr(dist.ReduceOp, op))
        assert_close(x, expected)
    for async_op in (False, True):
        work = dist.all_reduce((x := values(rank))[:, 1], async_op=async_op)
        assert work is None or work.wait()
        assert_close(x[:, 1], both.sum(0)[:, 1])
        assert_close(x[:, ::2], values(rank)[:, ::2])
    dist.all_gather(list(x := torch.zeros_like(both)), values(rank))
    assert_close(x, both)
    x = torch.zeros_like(both)
    dist.gather(values(rank), list(x) if rank == 1 else None, 1)
    assert_close(x, both * rank)
    dist.scatter(x := values(9), list(both) if rank == 0 else None)
    assert_close(x, values(rank))
    dist.reduce(x, 1)
    assert_close(x, both.sum(0) if rank == 1 else values(0))
    dist.broadcast(x, 1)
    assert_close(x, both.sum(0))
    dist.reduce_scatter_tensor(x := values(9)[:2], values(rank))
    assert_close(x, both.sum(0).chunk(2)[rank])
    dist.all_to_all_single(x := values(9), values(rank))
    assert_close(x, both.chunk(2, 1)[rank].flatten(0, 1))
    for work in [dist.irecv(x := values(9), 1 - rank), dist.isend(values(rank), 1 - rank)]:
        work.wait()
    assert_close(x, values(1 - rank))
    dist.all_reduce(x := values(rank, "cpu"))
    assert_close(x, both.sum(0).cpu())
    dist.barrier()


def streams(rank):
    """Each input is written late, so a call that does not wait for its stream gives zeros."""
    mine, total = values(rank), values(0) + values(1)
    for finish in (lambda work: work.wait(), lambda work: work.get_future().wait()):
        x = torch.zeros_like(mine)
        keep_the_stream_busy()
        work = dist.all_reduce(x.copy_(mine), async_op=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            finish(work)
            assert_close(x, total)
        assert work.is_completed()
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros_like(mine)
        keep_the_stream_busy()
        dist.all_reduce(x.copy_(mine))
        assert_close(x, total)


def dropped_inputs(rank):
    """Rank 0 frees its input and allocates as much again, while its call waits for rank 1."""
    out = torch.empty(1 << 23, device=DEVICE)
    if rank == 1:
        keep_the_stream_busy()
    x = torch.ones(1 << 24, device=DEVICE)
    work = dist.reduce_scatter_tensor(out, x, async_op=True)
    del x
    torch.zeros(1 << 24, device=DEVICE)
    work.wait()
    assert (out == 2).all()


def training(rank):
    torch.manual_seed(0)
    alone = torch.nn.Linear(3, 2).to(DEVICE)
    model = DistributedDataParallel(copy.deepcopy(alone))
    for _ in range(3):
        model(values(rank)).square().mean().backward()
        alone(torch.cat([values(0), values(1)])).square().mean().backward()
        assert_close(model.module.weight.grad, alone.weight.grad)


def transforms(rank):
    def results(device):
        x = values(rank, device)
        twice = torch.compile(lambda x: 2 * tt.allreduce(x), backend="aot_eager", fullgraph=True)
        return [
            torch.func.grad(lambda x: tt.allreduce(x).square().sum())(x),
            torch.func.grad(lambda x: tt.allgather(x).square().sum())(x),
            twice(x),
            twice(x + 1),
            torch.vmap(tt.allreduce)(x),
        ]

    total = values(0, "cpu") + values(1, "cpu")
    expected = [2 * total, 2 * values(rank, "cpu"), 2 * total, 2 * total + 4, total]
    assert_close(results("cpu"), expected)
    assert_close(results(DEVICE), [x.to(DEVICE) for x in expected])


def fused_product(rank):
    a, b = values(rank).requires_grad_(), values(2 + rank).T
    y = tt.matmul_reduce_scatter(a, b)
    assert_close(y, sum(values(r) @ values(2 + r).T for r in range(2)).chunk(2)[rank])
    y.sum().backward()
    assert_close(a.grad, b.sum(1).expand_as(a))
    assert_close(tt.matmul_reduce_scatter(a.detach(), tutti.Weights(b)), y)


def graphs(rank):
    """Strided tensors, a group's own methods and allocations, which the stand-in cannot run."""
    x, graph = values(rank), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = 2 * x
        dist.all_reduce(y[:, 0])
        dist.all_reduce(y[:, 1], async_op=True).get_future().wait()
        total = tt.allreduce(x)
    for step in range(3):
        x.copy_(values(rank + step))
        graph.replay()
        assert_close(total, values(step) + values(1 + step))
        assert_close(y, 2 * torch.cat([total[:, :2], x[:, 2:]], 1))


def any_source(rank):
    if rank == 0:
        assert dist.recv(x := values(9)) == 1
        assert_close(x, values(1))
    else:
        dist.send(values(1), 0)


def subgroups(rank):
    groups = [dist.new_group([1])]
    if torch.__version__ >= (2, 16):
        groups.append(dist.split_group(split_ranks=[[1]]))
    for group in groups:
        if rank == 1:
            dist.all_reduce(x := values(1), group=group)
            assert_close(x, values(1))


def mismatch(rank):
    dist.all_reduce(torch.ones(3 + rank, device=DEVICE))
    with pytest.raises(tutti.Mismatch, match="differs"):
        dist.barrier()


@needs_gpu
def test_a_process_group():
    spawn(
        operations,
        streams,
        dropped_inputs,
        training,
        transforms,
        fused_product,
        graphs,
        any_source,
        subgroups,
        mismatch,
    )


@needs_gpu
@pytest.mark.parametrize("mask_device", ["cpu", "cuda"])
def test_a_process_group_that_survives(mask_device):
    spawn(operations, streams, training, mask_device=mask_device)


@needs_gpu
def test_threads_on_streams_of_their_own():
    # Nothing is allocated or loaded while a peer's kernel may be waiting.
    inputs = [values(rank) for rank in range(2)]
    outputs = [torch.zeros(8, 3, device=DEVICE) for _ in range(2)]
    torch.cuda.synchronize()

    def rank(group):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            group.allgather(inputs[group.rank], out=outputs[group.rank])
            stream.synchronize()

    tutti.Threads(2).run(rank)
    assert_close(outputs, [torch.cat(inputs)] * 2)


@pytest.mark.skipif(DEVICE == "cuda", reason="the tests above run the same code on the GPU")
@pytest.mark.parametrize("mask_device", [None, "cpu"])
def test_the_control_flow_with_cuda_mocked(mask_device):
    """Calls run on the host here, so this shows nothing about their order or about memory."""
    port = reserved_port()

    def rank(rank):
        handles, copy_back, run = [], tutti._tensors.copy_back, Submission._run

        def run_and_note(*arguments, **keywords):
            handle, staged = run(*arguments, **keywords)
            handles.extend([handle] if handle else [])
            return handle, staged

        def catch_up(*_):
            while handles:
                handles.pop().wait()

        stream = mock.Mock(cuda_stream=0)
        stream.wait_event.side_effect = catch_up
        empty, future = torch.empty, torch.futures.Future.__init__
        for name, replacement in {
            "torch.Tensor.is_cuda": True,
            "torch.Tensor.record_stream": stream.record,
            "torch.cuda.Stream": lambda *_, **__: stream,
            "torch.cuda._sleep": lambda _: None,
            "torch.cuda.current_stream": lambda _: stream,
            "torch.cuda.device_count": lambda: 1,
            "torch.cuda.get_device_capability": lambda _: (9, 0),
            "torch.cuda.set_device": lambda _: None,
            "torch.cuda.stream": nullcontext,
            "torch.empty": lambda *shape, pin_memory=False, **rest: empty(*shape, **rest),
            "torch.futures.Future.__init__": lambda self, devices=None: future(self),
            "tutti._core.Communicator.fast_allreduce": lambda *_: None,
            "tutti._core.GpuOwner": lambda tensor, *_, **__: tensor,
            "tutti._core.fast_span": lambda _: None,
            "tutti._tensors.copy_back": lambda *pair: (catch_up(), copy_back(*pair)),
            "tutti.torch._submission.Submission._run": run_and_note,
        }.items():
            mock.patch(name, replacement).start()
        serve(rank, port, [operations, streams, training, any_source, subgroups], mask_device)
        return stream.wait_event.called

    assert in_processes(2, rank) == [True, True]
