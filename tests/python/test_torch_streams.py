"""The backend's streams, graphs and masks, on a GPU or else on the stand-in for its driver."""

import os
from datetime import timedelta
from unittest import mock

import gpu_arrays as gpu
import pytest
import torch
import torch.distributed as dist
import torch_on_driver
from ranks import in_processes

import tutti
import tutti.torch as tt

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() if gpu.HAS_GPU else gpu.STAND_IN.exists()),
    reason="PyTorch finds no GPU, and scripts/build has not made the stand-in for one",
)


def put(x, values):
    torch.cuda.current_stream().synchronize()
    return x.copy_(torch.tensor(values, dtype=x.dtype))


def new(values, dtype=torch.float32):
    return put(torch.empty(len(values), dtype=dtype, device="cuda"), values)


def get(x):
    torch.cuda.current_stream().synchronize()
    return x.tolist()


def run(folder, *checks, mask=None, size=2):
    """Calls each check(rank, active_ranks) on each rank. `mask` is the device of active_ranks."""

    def rank(rank):
        if gpu.HAS_GPU:
            torch.cuda.set_device(rank % torch.cuda.device_count())
        else:
            torch_on_driver.install()
        active = mask and torch.empty(size, dtype=torch.int32, device=mask)
        options = tt.Options(active_ranks=active, timeout=30)
        address = f"file://{folder}/store"
        dist.init_process_group("tutti", address, rank=rank, world_size=size, pg_options=options)
        for check in checks:
            check(rank, active)
        dist.destroy_process_group()

    in_processes(size, rank, fresh=True)


def replays(rank, active):
    other, x = 1 - rank, new([0, 0])
    names = "total", "most", "later", "root", "swapped", "first", "second"
    out = {name: new([0, 0]) for name in names}
    joined, part, doubled = new([0] * 4), new([0]), new([0, 0])
    earlier = dist.all_reduce(new([1]), async_op=True)
    earlier.wait()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        earlier.wait()
        dist.all_reduce(out["total"])
        works = [
            dist.all_reduce(out["most"], dist.ReduceOp.MAX, async_op=True),
            dist.all_gather_into_tensor(joined, x, async_op=True),
            dist.irecv(out["first"], other),
            dist.irecv(out["second"], other),
            dist.isend(x, other),
            dist.isend(doubled, other),
        ]
        dist.all_reduce(out["later"], async_op=True).get_future().wait()
        dist.broadcast(out["root"], 1)
        dist.reduce_scatter_tensor(part, x)
        dist.all_to_all_single(out["swapped"], x)
        for work in works:
            work.wait()
        assert works[0].is_completed() and works[0].wait(timedelta(seconds=1))
        dist.barrier()
        with pytest.raises(tutti.Unsupported, match="any rank"):
            dist.irecv(x)
    works[0].wait()
    for step in (10, 20, 30):
        for tensor in (x, *out.values()):
            put(tensor, [step + rank] * 2)
        put(doubled, [2 * step] * 2)
        graph.replay()
        assert get(out["total"]) == get(out["later"]) == [2 * step + 1] * 2
        assert get(out["most"]) == get(out["root"]) == [step + 1] * 2
        assert get(joined) == [step, step, step + 1, step + 1]
        assert (get(part), get(out["swapped"])) == ([2 * step + 1], [step, step + 1])
        assert (get(out["first"]), get(out["second"])) == ([step + other] * 2, [2 * step] * 2)
        dist.all_reduce(x, async_op=True).wait()
        dist.barrier()
        assert get(x) == [2 * step + 1] * 2


def messages(rank, active):
    """A receive that waits holds up no send, no collective and no other receive."""
    other, count = 1 - rank, 1 << 17
    last, first, total = new([0]), new([0] * count), new([1])
    large = new([rank] * count)
    late = dist.irecv(last, other, tag=1)
    operations = [dist.P2POp(dist.irecv, first, other), dist.P2POp(dist.isend, large, other)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    dist.all_reduce(total, async_op=True).wait()
    assert (get(first), get(total)) == ([other] * count, [2])
    assert not late.is_completed()
    dist.barrier()
    dist.send(total, other, tag=1)
    assert late.wait(timedelta(seconds=30)) and get(last) == [2]


def the_host_never_waits(rank, active):
    """Rank 1 makes its calls only once rank 0's host is past its own."""
    x, y, go = new([1]), new([0]), torch.zeros(1)
    if rank == 1:
        dist.recv(go, 0, tag=2)
    dist.all_reduce(x)
    dist.all_reduce(x, async_op=True).wait()
    dist.send(x, 1 - rank)
    dist.recv(y, 1 - rank)
    if rank == 0:
        dist.isend(go, 1, tag=2)
    assert get(y) == [4]


def a_receive_that_fails(rank, active):
    """The next call raises a failure that no wait has."""
    if rank == 0:
        dist.send(new([1, 2]), 1)
    else:
        work = dist.irecv(x := new([0]), 0)
        while not work.is_completed():
            pass
        with pytest.raises(tutti.Mismatch):
            dist.all_reduce(x)
        assert isinstance(work.exception(), tutti.Mismatch)
    dist.barrier()


def leave(rank):
    dist.barrier()
    if rank == 1:
        os._exit(0)


def a_loss_in_stream_order(rank, active):
    x, y = new([1]), new([1])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(x, async_op=True).wait()
    graph.replay()
    before = dist.all_reduce(y, async_op=True)
    assert (get(x), get(active)) == ([2], [1, 1])
    leave(rank)
    graph.replay()
    assert (get(x), get(active)) == ([2], [1, 0])
    before.wait()
    assert (get(y), get(active)) == ([2], [1, 1])
    for call in (
        lambda: dist.all_reduce(x),
        lambda: dist.all_reduce(x, async_op=True).wait(),
        lambda: dist.all_reduce(x, async_op=True).get_future().wait(),
        lambda: dist.all_reduce(torch.ones(1)),
    ):
        put(active, [7, 7])
        call()
        assert (get(x), get(active)) == ([2], [1, 0])
    dist.broadcast(y, 1)
    dist.all_reduce(x)
    with pytest.raises(tutti.PeerLost):
        dist.barrier()
    dist.barrier()


def a_loss_on_the_host(rank, active):
    x = new([1])
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(tutti.Unsupported, match="replay"):
        dist.all_reduce(x)
    dist.all_reduce(x)
    leave(rank)
    dist.all_reduce(x)
    assert (active.tolist(), get(x)) == ([1, 0], [2])
    for call in (dist.broadcast, dist.recv):
        with pytest.raises(tutti.PeerLost):
            call(x, 1)


def test_a_group(tmp_path):
    run(tmp_path, replays, messages, the_host_never_waits, a_receive_that_fails)


def test_a_mask_on_the_gpu(tmp_path):
    run(tmp_path, replays, messages, the_host_never_waits, a_loss_in_stream_order, mask="cuda")


def test_a_mask_on_the_host(tmp_path):
    run(tmp_path, messages, a_loss_on_the_host, mask="cpu")


def test_a_batch_with_one_hardware_queue(tmp_path):
    def exchange(rank, active):
        mock.patch("torch.cuda.Stream", return_value=torch.cuda.Stream()).start()  # as one queue
        for count in (1, 1 << 17, 1 << 17):
            got, mine = new([0] * count), new([1 + rank] * count)
            batch = [dist.P2POp(dist.irecv, got, 1 - rank), dist.P2POp(dist.isend, mine, 1 - rank)]
            # Before 2.14, PyTorch does not tell the backend of a batch, so sends must come first.
            works = dist.batch_isend_irecv(batch if torch.__version__ >= (2, 14) else batch[::-1])
            assert all(work.wait() for work in works) and get(got) == [2 - rank] * count

    run(tmp_path, exchange)


@pytest.mark.parametrize("mask", ["cpu", "cuda"])
def test_one_rank_that_survives(tmp_path, mask):
    def alone(rank, active):
        dist.all_reduce(x := new([3]))
        dist.all_gather_into_tensor(y := new([0]), x, async_op=True).wait()
        assert (get(y), get(active)) == ([3], [1])

    run(tmp_path, alone, mask=mask, size=1)


def test_pytorchs_own_call_waits_to_learn_of_a_loss(tmp_path):
    def gather(rank, active):
        # As FSDP gathers its shards, from a module of PyTorch's.
        scope = {"__name__": "torch.distributed.fsdp", "dist": dist}
        call = eval("lambda *tensors: dist.all_gather_into_tensor(*tensors)", scope)
        call(whole := new([0, 0]), new([1 + rank]))
        assert get(whole) == [1, 2]
        leave(rank)
        with pytest.raises(tutti.PeerLost, match="rank 1 is lost; torch.distributed.fsdp"):
            call(whole, new([1]))

    run(tmp_path, gather, mask="cuda")
