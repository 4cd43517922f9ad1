"""PyTorch's own tools see tutti's calls as they see Gloo's."""

import os
import pickle
import signal
import sys
import threading
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import PROGRAMS, await_file, in_processes, on_torch, output_of
from test_torch_operations import BACKENDS, Views, blocking, every_collective, every_message
from torch._C import _distributed_c10d as c10d
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

import tutti.torch

IS_NEW = torch.__version__ >= (2, 16)


def many_calls(rank, size):
    for actual, expected in [
        *every_collective(rank, size, Views("plain"), blocking),
        *every_message(rank, size, Views("plain")),
    ]:
        torch.testing.assert_close(actual, expected)
    DistributedDataParallel(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()


def common_calls(rank, size, with_ddp=True):
    """Those that Gloo has in every release."""
    x, both = torch.ones(2), torch.zeros(4)
    dist.all_reduce(x)
    dist.broadcast(x, 1, async_op=True).wait()
    dist.reduce(x.clone(), 0)
    dist.all_gather_into_tensor(both, x)
    dist.all_gather([x.clone(), x.clone()], x)
    dist.all_to_all_single(x.clone(), x)
    dist.send(x, 1) if rank == 0 else dist.recv(x)
    dist.barrier()
    if with_ddp:
        DistributedDataParallel(torch.nn.Linear(2, 2))(x).sum().backward()
    assert (both == 2).all()


def test_the_profiler_and_the_counter_of_calls():
    def rank(rank, size):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            common_calls(rank, size)
        with CommDebugMode() as counter:
            common_calls(rank, size)
        names = [event.name for event in profile.events() if event.name.startswith("c10d::")]
        return sorted(names), {str(op): count for op, count in counter.get_comm_counts().items()}

    seen = on_torch(2, rank)
    assert seen == on_torch(2, rank, "gloo")
    assert "c10d::allreduce_" in seen[0][0] and seen[0][1]["c10d.allreduce_"] == 2


def test_every_call_is_right_while_it_is_watched():
    def rank(rank, size):
        with CommDebugMode():
            many_calls(rank, size)

    on_torch(2, rank)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_debug_level_detail(backend, tmp_path):
    def rank(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.init_process_group(backend, f"file://{tmp_path}/store", rank=rank, world_size=2)
        # Under DETAIL, DDP's logger may crash in a group that has Gloo, with no tutti in it too.
        common_calls(rank, 2, with_ddp="gloo" not in backend)
        assert tutti.torch.allreduce(torch.ones(())) == 2
        with pytest.raises(RuntimeError, match="mismatch|differs"):
            dist.all_reduce(torch.ones(3 + rank))

    in_processes(2, rank)


def test_the_flight_recorder_names_the_rank_that_did_not_come(tmp_path):
    """Before 2.16 nothing is recorded, and only the error names the rank."""
    (dumps := tmp_path / "dumps").mkdir()

    def rank(rank):
        os.environ.update(TORCH_FR_DUMP_ON_TIMEOUT="1", TORCH_FR_DUMP_TEMP_FILE=f"{dumps}/rank_")
        dist.init_process_group("tutti", f"file://{tmp_path}/store", rank=rank, world_size=3)
        dist.all_reduce(torch.ones(2))
        dist.broadcast(torch.ones(2), 1, async_op=True).wait()
        if IS_NEW:
            entries = pickle.loads(c10d._dump_fr_trace(backend="tutti"))["entries"]
            assert [(entry["profiling_name"], entry["state"]) for entry in entries] == [
                ("tutti:all_reduce", "completed"),
                ("tutti:broadcast", "completed"),
            ]
        dist.barrier()
        if rank == 1:  # The dump is written without any call of this rank's.
            await_file(dumps / "rank_1" if IS_NEW else tmp_path / "timed out")
        else:
            dist.group.WORLD.set_timeout(timedelta(seconds=2))
            with pytest.raises(tutti.Timeout, match="rank 1 .* has not arrived"):
                dist.all_reduce(torch.ones(3))
            (tmp_path / "timed out").touch()
        dist.destroy_process_group()

    in_processes(3, rank)
    if IS_NEW:
        analyse = "from torch.distributed.flight_recorder.fr_trace import main; main()"
        report = output_of("sh", "-c", '"$@" 2>&1', "-", PROGRAMS / "python", "-c", analyse, dumps)
        assert "missing ranks: {1}" in report and "tutti:all_reduce" in report


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_code(backend):
    def rank(rank, size):
        linear = torch.nn.Linear(4, 4)
        model = torch.compile(DistributedDataParallel(linear), backend="aot_eager")
        for _ in range(3):
            linear.zero_grad()
            model(torch.full((1, 4), 1.0 + rank)).sum().backward()
            assert (linear.weight.grad == 1.5).all()

        @torch.compile(backend="aot_eager")
        def exchange(x):
            dist.broadcast(x := x + 1, 1)
            work = dist.all_reduce(x := x * 2, async_op=True)
            work.wait()
            dist.all_reduce(x, async_op=True).get_future().wait()
            return x + 1

        assert [exchange(torch.tensor(rank + step)) for step in (0, 1)] == [17, 25]

    on_torch(2, rank, backend)


def test_tensors_with_no_memory_and_arguments_from_numpy():
    def rank(rank, size):
        if rank == 0:  # These calls move nothing, so they need no other rank.
            dist.all_reduce(torch.empty(3, device="meta"))
            dist.broadcast(torch.empty(3, device="meta"), 1, async_op=True).wait()
            with FakeTensorMode():
                dist.all_gather_into_tensor(torch.empty(6), fake := torch.empty(3))
            dist.all_reduce(fake)
        table = np.array([[1, 2], [3, 1]])
        got, mine = torch.empty(table[:, rank].sum()), torch.full((table[rank].sum(),), 1.0 * rank)
        dist.all_to_all_single(got, mine, table[:, rank], table[rank])
        dist.broadcast(got[:1], np.int64(1))
        assert got.sum() == table[1, rank]

    on_torch(2, rank)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_work_tells_its_outcome(backend):
    def rank(rank, size):
        good = dist.all_reduce(torch.ones(1), async_op=True)
        assert good.get_future_result().wait() == int(c10d.WorkResult.SUCCESS)
        short = dist.group.WORLD.reduce(torch.ones(1), 0, dist.ReduceOp.MAX)
        assert short.wait() and short.is_completed() and short.get_future().done()
        assert good.is_completed() and good.is_success() and good.exception() is None
        bad = dist.all_reduce(torch.ones(1 + rank), async_op=True)
        assert bad.get_future_result().wait() == int(c10d.WorkResult.COMM_ERROR)
        assert not bad.is_success() and isinstance(bad.exception(), tutti.Mismatch)
        with pytest.raises(tutti.Mismatch):
            bad.wait()

    on_torch(2, rank, backend)


@pytest.mark.parametrize("source", [1, None])
def test_a_messages_timeout_counts_from_its_wait(source):
    def rank(rank, size):
        dist.group.WORLD.set_timeout(timedelta(seconds=0.3))
        x, large = torch.zeros(1), torch.full((1 << 20,), float(rank))
        if rank == 0:
            works = [dist.irecv(x, source), dist.isend(large, 1, tag=1)]
            assert all(work.wait(timedelta(seconds=60)) for work in works) and x == 1
            with pytest.raises(tutti.Timeout):
                dist.irecv(x, source).wait()
        else:
            time.sleep(1.5)
            works = [dist.isend(x + 1, 0), dist.irecv(large, 0, tag=1)]
            assert all(work.wait(timedelta(seconds=60)) for work in works) and not large.any()
        dist.group.WORLD.set_timeout(timedelta(seconds=60))
        dist.barrier()

    on_torch(2, rank)


def test_a_paused_rank_has_the_groups_whole_timeout(tmp_path):
    def rank(rank, size):
        dist.all_gather_object(processes := [None] * size, os.getpid())
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        else:
            os.dup2(os.open(tmp_path / "log", os.O_WRONLY | os.O_CREAT), 2)
            threading.Timer(23, os.kill, [processes[1], signal.SIGCONT]).start()
        dist.all_reduce(x := torch.ones(()))
        return x.item()

    assert on_torch(2, rank, timeout=1800) == [2, 2]
    (line,) = (line for line in (tmp_path / "log").open() if "silent" in line)
    assert line.startswith("tutti: rank 1 ") and "rank 0 still waits" in line


def test_the_switch_interval_is_short_only_during_calls_beside_other_threads():
    def rank(rank, size):
        sys.setswitchinterval(1 / 64)
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
        assert sys.getswitchinterval() == 1 / 64
        threading.Thread(target=(stop := threading.Event()).wait).start()
        seen = set()
        for _ in range(20):
            dist.all_reduce(torch.ones(1))
            seen.add(sys.getswitchinterval())
        stop.set()
        assert min(seen) < 1e-3
        while sys.getswitchinterval() != 1 / 64:
            time.sleep(0.01)

    on_torch(1, rank)


def test_a_group_that_is_bound_to_a_gpu():
    def rank(rank, size):
        world = dist.group.WORLD
        world.bound_device_id = torch.device("cuda", 0)
        part = dist.split_group(split_ranks=[[0, 2], [1, 3]])
        rows = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
        dist.all_reduce(x := torch.tensor(rank), group=part)
        dist.all_reduce(x, group=rows[rank // 2])
        assert x == 6 and part.bound_device_id == world.bound_device_id
        # With no GPU, NCCL itself must be the one to object. Later releases then crash at exit.
        if torch.__version__ < (2, 12) and not torch.cuda.is_available():
            with pytest.raises(ValueError, match="no GPUs found"):
                dist.new_group(backend="nccl")

    on_torch(4, rank)
