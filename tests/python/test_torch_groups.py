"""How process groups are made, how they fail, and how they end."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import (
    await_file,
    in_processes,
    interpreters,
    on_torch,
    output_of,
    reserved_port,
    when_blocked,
)
from test_torch_operations import BACKENDS

import tutti
import tutti.torch

SHORT = timedelta(seconds=0.3)


def master_variables(size):
    port = str(reserved_port())
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": str(size)}
    return [common | {"RANK": str(rank)} for rank in range(size)]


def test_a_program_under_spawn(tmp_path):
    """Where PyTorch has the entry point, the program does not import tutti."""
    (tmp_path / "program.py").write_text(f"""
import torch, torch.distributed as dist, torch.multiprocessing as mp
{"" if torch.__version__ >= (2, 14) else "import tutti.torch"}

def work(rank):
    dist.init_process_group("tutti", rank=rank, world_size=2)
    results = [dist.get_backend()]
    for op in "SUM", "PRODUCT", "MIN", "MAX":
        dist.all_reduce(x := torch.tensor(rank + 2), getattr(dist.ReduceOp, op))
        results.append(x.item())
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        print(*results)

if __name__ == "__main__":
    mp.spawn(work, nprocs=2)
""")
    variables = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserved_port())}
    assert output_of(sys.executable, tmp_path / "program.py", env=variables) == "tutti 5 6 2 3\n"


def test_beside_another_backend():
    def rank(rank, size):
        group = dist.new_group(backend="tutti", pg_options=tutti.torch.Options(reproducible=True))
        # In the fixed order, 256 + 1 + 1 is added as float32, and rounded only once.
        dist.all_reduce(x := torch.tensor(256 if rank == 0 else 1).bfloat16(), group=group)
        assert x == 258
        if torch.__version__ >= (2, 14):
            for string in ["cpu:tutti,cuda:gloo", "cuda:gloo,cpu:tutti"]:
                mixed = dist.new_group(backend=string)
                names = [mixed._get_backend(torch.device(d)).name() for d in ("cpu", "cuda")]
                assert names == ["tutti", "gloo"]
        else:
            with pytest.raises(tutti.Unsupported, match="from PyTorch 2.14"):
                dist.new_group(backend="cpu:tutti,cuda:gloo")
        dist.barrier()

    on_torch(3, rank, backend="gloo")


def test_options_reach_the_library():
    with pytest.raises(tutti.InvalidArgument, match="reproducable"):
        tutti.torch.Options(reproducable=True)

    def rank(rank, size):
        with pytest.raises(tutti.Mismatch, match="reproducible"):
            dist.new_group(pg_options=tutti.torch.Options(reproducible=rank))
        dist.barrier()

    on_torch(2, rank)


def test_a_store_with_stale_keys_from_earlier_workers():
    """torchrun keeps its store across restarts. In the first attempt, rank 1 never joins."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = store.port

    def attempt(rank, size, seconds, delay=0):
        time.sleep(delay)
        client = dist.TCPStore("127.0.0.1", port)
        limit = timedelta(seconds=seconds)
        dist.init_process_group("tutti", store=client, rank=rank, world_size=size, timeout=limit)
        dist.all_reduce(x := torch.ones(()))
        dist.destroy_process_group()
        return x.item()

    def alone(rank):
        with pytest.raises(tutti.Timeout, match="rank 1"):
            attempt(2 * rank, 3, 2)

    in_processes(2, alone)
    for size, slow in [(3, 0), (3, 2), (2, 0)]:
        results = in_processes(
            size, lambda r, n=size, slow=slow: [attempt(r, n, 60, 0.1 * (r == slow)) for _ in "ab"]
        )
        assert results == [[size, size]] * size


def test_a_launchers_ticket_and_address_do_not_override_the_store():
    def rank(rank):
        dist.init_process_group("tutti")
        dist.all_reduce(x := torch.ones(()), group=dist.new_group())
        dist.destroy_process_group()
        return x.item()

    variables = [
        own | {"TUTTI_TICKET": "not a ticket", "TUTTI_ADDRESS": f"127.0.0.1:{reserved_port()}"}
        for own in master_variables(2)
    ]
    assert in_processes(2, rank, variables) == [2, 2]


@pytest.mark.parametrize("method", ["check", "set", "get"])
def test_an_exception_in_the_store_reaches_the_caller(method):
    def rank(_):
        class BrokenStore(dist.Store):
            def check(self, keys):
                self.fail_in("check")
                return method == "get"

            def set(self, key, value):
                self.fail_in("set")

            def get(self, key):
                self.fail_in("get")

            def fail_in(self, name):
                if name == method:
                    raise ConnectionError(f"{name} failed") from OSError("the cause")

        store = BrokenStore()
        with pytest.raises(ConnectionError, match=f"{method} failed") as caught:
            dist.init_process_group("tutti", store=store, rank=int(method == "get"), world_size=2)
        assert str(caught.value.__cause__) == "the cause"

    in_processes(1, rank)


def test_a_signal_handler_may_make_a_group(tmp_path):
    """The handler's init runs on a background thread, which must take the GIL to use the store."""

    def rank(rank, size):
        def make_group():
            (tmp_path / "began").touch()
            dist.all_reduce(x, group=dist.new_group())

        x = torch.ones(())
        if rank == 0:
            when_blocked(make_group)
        else:
            await_file(tmp_path / "began")
            make_group()
        dist.barrier()
        return x.item()

    assert on_torch(2, rank) == [2, 2]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_dead_rank_fails_waits_and_futures(backend):
    def rank(rank, size):
        if rank == 2:
            os._exit(0)
        work = dist.all_reduce(torch.ones(3), async_op=True)
        chained = work.get_future().then(lambda future: future.value()[0] + 1)
        for wait in (chained.wait, work.get_future().wait, work.wait, dist.barrier):
            with pytest.raises(RuntimeError, match="rank 2"):
                wait()
        assert work.is_completed()
        return True

    assert on_torch(3, rank, backend) == [True, True, None]


def test_a_dead_rank_fails_the_backward_pass_of_ddp():
    def rank(rank, size):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        if rank == 1:
            os._exit(0)
        with pytest.raises(RuntimeError, match="rank 1"):
            loss.backward()
        return True

    assert on_torch(2, rank) == [True, None]


@pytest.mark.parametrize("backend", BACKENDS)
def test_timeouts(backend, tmp_path):
    def rank(rank, size):
        groups = [dist.new_group(timeout=timedelta(seconds=3)), dist.new_group(), dist.new_group()]
        if rank == 1:
            await_file(tmp_path / "timed out")
            dist.all_reduce(torch.ones(1))
            return
        expiring = dist.barrier(groups[0], async_op=True)
        work = dist.all_reduce(x := torch.ones(1), async_op=True)
        with pytest.raises(RuntimeError, match="still running"):
            work.wait(SHORT)
        assert not work.is_completed()

        groups[1].set_timeout(SHORT)
        with pytest.raises(RuntimeError, match="no rank has sent"):
            dist.recv(torch.ones(1), group=groups[1])
        with pytest.raises(RuntimeError, match="rank 1"):
            dist.all_reduce(torch.ones(1), group=groups[1])
        with pytest.raises(RuntimeError, match="rank 1"):
            groups[2].monitored_barrier(SHORT)
        with pytest.raises(RuntimeError, match="rank 1"):
            expiring.wait()
        (tmp_path / "timed out").touch()
        assert work.wait() and x == 2

    on_torch(2, rank, backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_abort_unblocks_every_rank(backend, tmp_path):
    def rank(rank, size):
        (tmp_path / str(rank)).touch()
        if rank == 0:
            await_file(tmp_path / "1")
            work = dist.irecv(torch.ones(1), 1)
            threading.Timer(0.1, dist.distributed_c10d._abort_process_group).start()
        with pytest.raises(RuntimeError, match="the process group was aborted"):
            work.wait() if rank == 0 else dist.recv(torch.ones(1), 0)
        while rank == 0 and dist.is_initialized():
            time.sleep(0.01)

    on_torch(2, rank, backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_destroy_finishes_posted_work(backend, tmp_path):
    def rank(rank, size):
        if rank == 1:
            await_file(tmp_path / "posted")
            time.sleep(4.5 if backend == "tutti" else 0.1)  # longer than the grace period
            dist.send(torch.ones(2**16), 0)
        else:
            dist.irecv(message := torch.zeros(2**16))
        dist.all_reduce(x := torch.ones(3, 2).T, async_op=True)
        (tmp_path / "posted").touch()
        dist.destroy_process_group()
        assert (x == 2).all() and (rank == 1 or message.all())

    on_torch(2, rank, backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_destroy_raises_an_unseen_failure_and_destroys_every_group(backend):
    def rank(rank, size):
        groups = [dist.new_group() for _ in range(3)]
        groups[0].set_timeout(SHORT)
        dist.irecv(torch.ones(1), group=groups[0])
        dist.barrier(groups[1])
        work = dist.all_reduce(torch.ones(1 + rank), group=groups[1], async_op=True)
        while not work.is_completed():
            time.sleep(0.01)
        with pytest.raises((tutti.Timeout, tutti.PeerLost)):
            dist.destroy_process_group(groups[0])
        with pytest.raises(tutti.Mismatch, match="allreduce"):
            dist.destroy_process_group()
        assert not dist.is_initialized()

    on_torch(2, rank, backend)


def test_destroy_does_not_wait_for_work_whose_wait_timed_out():
    def rank(rank, size):
        for tag, source in enumerate([1 - rank, None]):
            with pytest.raises(tutti.Timeout, match="still running"):
                dist.irecv(torch.ones(1), source, tag=tag).wait(timedelta(seconds=0.01))
        dist.barrier()

    on_torch(2, rank, timeout=1800)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_signal_handler_may_call_the_group_destroy_it_and_exit(backend, tmp_path):
    def rank(rank, size):
        x, y = torch.ones(2**18), torch.ones(2, 3).T

        def save():
            (tmp_path / "began").touch()
            dist.all_reduce(y)
            dist.all_gather_object(ranks := [None] * size, rank)
            dist.destroy_process_group()
            sys.exit(0 if ranks == [0, 1] else 1)

        if rank == 0:
            when_blocked(save)
        else:
            await_file(tmp_path / "began")
        with pytest.raises(SystemExit, match="0"):
            dist.all_reduce(x)
            save()
        assert (x == 2).all() and (y == 2).all()

    on_torch(2, rank, backend)


def test_a_futures_callback_may_wait_for_another_collective():
    def rank(rank, size):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        if rank == 1:
            time.sleep(0.1)  # so that rank 0's callback runs on the thread for callbacks
        return dist.all_reduce(torch.ones(()), async_op=True).get_future().then(again).wait().item()

    assert on_torch(2, rank) == [4, 4]


def test_destroy_does_not_wait_for_an_interrupted_receive_from_any_rank():
    source = """
        import signal, sys, torch, torch.distributed as dist, tutti.torch
        dist.init_process_group("tutti")
        if dist.get_rank() == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            try:
                dist.recv(torch.ones(3))
            except KeyboardInterrupt:
                print("interrupted")
            dist.destroy_process_group()
        else:
            sys.stdin.read()
    """
    with interpreters(source, master_variables(2)) as processes:
        output, errors = processes[0].communicate(timeout=100)
        assert (output, processes[0].returncode) == ("interrupted\n", 0), errors


def test_ctrl_c_and_exit_with_work_in_flight():
    source = """
        import os, signal, sys, threading, torch, torch.distributed as dist, tutti.torch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dist.init_process_group("tutti")
        groups = [dist.new_group() for _ in range(3)]
        x = torch.ones(3)
        if dist.get_rank() == 0:
            for wait in [
                lambda: dist.barrier(groups[0]),
                lambda: dist.recv(x, 1, groups[1]),
                lambda: dist.recv(x, group=groups[2]),
                dist.new_group,
            ]:
                threading.Timer(0.3, print, ["waiting"]).start()
                try:
                    wait()
                except KeyboardInterrupt:
                    print("interrupted")
        dist.barrier()
        dist.irecv(torch.ones(3), 1 - dist.get_rank())
        dist.all_reduce(torch.ones(2**22), async_op=True).get_future().then(lambda f: f.value())
    """
    with interpreters(source, master_variables(2)) as processes:
        for _ in range(4):
            assert processes[0].stdout.readline() == "waiting\n"
            processes[0].send_signal(signal.SIGINT)
            start = time.monotonic()
            assert processes[0].stdout.readline() == "interrupted\n"
            assert time.monotonic() - start < 10
        for process in processes:
            errors = process.communicate(timeout=60)[1]
            assert process.returncode == 0, errors


def test_exit_waits_for_the_callbacks_of_work_that_has_ended(tmp_path):
    """Python ends a thread that is still in PyTorch at exit, and that aborts the process."""
    source = f"""
        import pathlib, time, torch, torch.distributed as dist, tutti.torch
        def compute(future):
            until = time.monotonic() + 0.2
            while time.monotonic() < until:
                future.value()[0].add_(0)
            print(future.value()[0].item())
        dist.init_process_group("tutti")
        posted = pathlib.Path({str(tmp_path / "posted")!r})
        while dist.get_rank() == 1 and not posted.exists():
            time.sleep(0.01)
        for value in (1, 2):
            dist.all_reduce(torch.tensor(value), async_op=True).get_future().then(compute)
        posted.touch()
    """
    with interpreters(source, master_variables(2)) as processes:
        for process in processes:
            output, errors = process.communicate(timeout=60)
            assert (sorted(output.split()), process.returncode) == (["2", "4"], 0), errors
