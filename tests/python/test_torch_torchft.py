"""ProcessGroupTutti, with torchft's own wheel. Only the ranks import torchft."""

import os
import signal
import socket
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import await_file, in_processes, reserved_port
from torch import nn
from torch._C import _distributed_c10d as c10d

import tutti

TIMEOUT = timedelta(seconds=60)
VARIABLES = {"TORCHFT_USE_OTEL": "false", "CUDA_VISIBLE_DEVICES": ""}
STEPS, FATAL_STEP = 5, 2


def serve_store():
    """By itself, a TCPStore would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def on_replicas(size, function, variables=None, fresh=False, **keywords):
    """Runs function(group, rank, configure). configure(quorum) joins the others."""
    store = serve_store()
    address = f"127.0.0.1:{store.port}"

    def replica(rank):
        from tutti.torch.torchft import ProcessGroupTutti

        group = ProcessGroupTutti(**keywords)

        def configure(quorum, rank=rank, size=size):
            group.configure(f"{address}/torchft/{quorum}", str(rank), rank, size, quorum)

        return function(group, rank, configure)

    return in_processes(size, replica, [VARIABLES | (variables or {})] * size, fresh)


def start_sum(group):
    return group.allreduce([torch.ones(1)], c10d.AllreduceOptions())


def total(group, value):
    assert group.allreduce([x := torch.tensor([value])], dist.ReduceOp.SUM).wait()
    return x.item()


def model_and_optimizer(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def loss_of(model, replica, step):
    return model(torch.arange(4.0).add(2 * step + replica).sin()).sub(1).square().sum()


def weights_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def train_replica(replica, lighthouse, seed, dies=False):
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    from tutti.torch.torchft import ProcessGroupTutti

    model, inner = model_and_optimizer(seed)
    group, store = ProcessGroupTutti(), serve_store()

    def load(state):
        model.load_state_dict(state["model"])
        inner.load_state_dict(state["optimizer"])

    manager = torchft.Manager(
        group,
        load,
        lambda: {"model": model.state_dict(), "optimizer": inner.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{lighthouse}",
        replica_id=f"replica{replica}",
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
        init_sync=False,
    )
    # With small buckets, some allreduces start after the failure.
    wrapped = torchft.DistributedDataParallel(manager, model, bucket_cap_mb=1e-5)
    optimizer, history = torchft.Optimizer(manager, inner), []
    while (step := manager.current_step()) < STEPS:
        optimizer.zero_grad()
        if dies and step == FATAL_STEP:
            manager.wait_quorum()
            os.kill(os.getpid(), signal.SIGKILL)
        loss_of(wrapped, replica, step).backward()
        optimizer.step()
        error = manager.errored()
        history.append(type(error.original_exception) if error else manager.current_step())
    manager.shutdown()
    return history, weights_of(model)


def test_a_killed_replica_rejoins_and_heals():
    address = f"127.0.0.1:{reserved_port()}"

    def replica(rank):
        from torchft.coordination import LighthouseServer

        if rank == 0:
            # Every quorum needs both replicas, so the history does not depend on timing.
            lighthouse = LighthouseServer(address, 2, 100, 10, heartbeat_timeout_ms=60_000)
            result = train_replica(0, address, seed=0)
            lighthouse.shutdown()
            return result
        if (first_life := os.fork()) == 0:
            try:
                train_replica(1, address, seed=0, dies=True)
            finally:
                traceback.print_exc()
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(first_life, 0)[1]) == -signal.SIGKILL
        return train_replica(1, address, seed=1)

    def reference(_):
        model, optimizer = model_and_optimizer(0)
        for step in range(STEPS):
            replicas = [0] if step == FATAL_STEP else [0, 1]  # One that heals adds no gradient.
            optimizer.zero_grad()
            torch.stack([loss_of(model, replica, step) for replica in replicas]).mean().backward()
            optimizer.step()
        return weights_of(model)

    (survivor, weights), (newcomer, healed) = in_processes(2, replica, [VARIABLES] * 2)
    assert survivor == [1, 2, tutti.PeerLost, 3, 4, 5]
    assert newcomer == [3, 4, 5]
    assert weights == healed == pytest.approx(in_processes(1, reference)[0], abs=1e-6)


def test_every_call_of_torchfts_interface():
    def calls(group, rank, configure):
        configure(0)
        assert (group.size(), group.getBackendName()) == (2, "torchft-tutti")

        def call(name, inputs, *options, output=None):
            """Each argument is a function of a tensor that gives its form in the call."""
            x = torch.tensor([1.0, 2.0]) + 2 * rank
            y = x if output is None else torch.zeros(output[1])
            outputs = [] if output is None else [output[0](y)]
            getattr(group, name)(*outputs, inputs(x), *options).get_future().wait()
            return y.tolist()

        def listed(x):
            return [x]

        def halves(x):
            return [list(x.chunk(2))]

        def same(x):
            return x

        gathering, scattering = c10d.AllgatherOptions(), c10d.ReduceScatterOptions()
        assert call("allreduce", listed, c10d.AllreduceOptions()) == [4, 6]
        assert call("allreduce_coalesced", listed, c10d.AllreduceCoalescedOptions()) == [4, 6]
        assert call("broadcast", listed, c10d.BroadcastOptions()) == [1, 2]
        for name, form in ("allgather", halves), ("allgather_into_tensor_coalesced", listed):
            assert call(name, listed, gathering, output=(form, 4)) == [1, 2, 3, 4]
        for name, form in ("reduce_scatter", halves), ("reduce_scatter_tensor_coalesced", listed):
            assert call(name, form, scattering, output=(listed, 1)) == [4 + 2 * rank]
        exchanged = call("alltoall_base", same, [], [], c10d.AllToAllOptions(), output=(same, 2))
        assert exchanged == [1 + rank, 3 + rank]
        assert call(["send", "recv"][rank], listed, 1 - rank, 7) == [1, 2]
        dist.all_reduce(x := torch.ones(1), group=group)
        assert x == 2
        group.barrier(c10d.BarrierOptions()).wait()
        assert group.errored() is None
        group.shutdown()

    on_replicas(2, calls)


def test_abort_ends_the_calls_in_flight_and_configure_starts_afresh(tmp_path):
    def abort(group, rank, configure):
        configure(0)
        if rank == 0:
            work = start_sum(group)
            future, receive = work.get_future(), group.recv([torch.ones(1)], 1, 0)
            with pytest.raises(RuntimeError, match="not ended"):
                work.wait(timedelta(milliseconds=1))
            assert group.errored() is None and not work.is_completed()
            await_file(tmp_path / "configured")
            with ThreadPoolExecutor() as pool:
                waiter = pool.submit(work.wait)
                group.abort()
                assert waiter.result() is False
            future.wait()
            with pytest.raises(RuntimeError, match="aborted"):
                receive.wait()
        else:
            (tmp_path / "configured").touch()
            while group.errored() is None:
                time.sleep(0.01)
        assert isinstance(group.errored(), tutti.Aborted)
        late = start_sum(group)
        configure(1)
        assert late.wait() is False
        late.get_future().wait()
        assert total(group, rank + 1) == 3 and group.errored() is None
        group.shutdown()

    on_replicas(2, abort)


def test_configure_ends_the_calls_in_flight_too(tmp_path):
    def go_on_alone(group, rank, configure):
        configure(0)
        if rank == 0:
            work = start_sum(group)
            await_file(tmp_path / "configured")
            configure(1, size=1)
            assert work.is_completed() and work.wait() is False
            assert total(group, 1) == 1 and group.errored() is None
            (tmp_path / "done").touch()
        (tmp_path / "configured").touch()
        await_file(tmp_path / "done")

    on_replicas(2, go_on_alone)


def test_a_late_replica_fails_the_group_at_the_timeout(tmp_path):
    def wait_alone(group, rank, configure):
        configure(0)
        if rank == 0:
            options = c10d.AllreduceOptions()
            options.timeout = timedelta(milliseconds=50)
            await_file(tmp_path / "configured")
            assert group.allreduce([torch.ones(1)], options).wait() is False
            assert isinstance(group.errored(), tutti.Timeout)
            group.set_timeout(options.timeout)
            with pytest.raises(tutti.Timeout):
                configure(1)
            assert group.errored()
            (tmp_path / "done").touch()
        (tmp_path / "configured").touch()
        await_file(tmp_path / "done")

    on_replicas(2, wait_alone)


def test_settings_reach_tutti_and_bad_ones_are_refused(tmp_path):
    def check(group, rank, configure):
        for settings in {"survive": True}, {"active_ranks": torch.ones(2)}, {"no_such": 1}:
            with pytest.raises(tutti.InvalidArgument, match=next(iter(settings))):
                type(group)(**settings)
        with pytest.raises(tutti.InvalidArgument, match="not been configured"):
            total(group, 1)
        configure(0)
        group.shutdown()

    on_replicas(1, check, trace=str(tmp_path))
    assert list(tmp_path.iterdir())


def test_a_sum_never_lacks_a_replica():
    def lose_one(group, rank, configure):
        configure(0)
        with pytest.raises(RuntimeError):  # A refused call fails no group, and so must raise.
            group.allreduce([torch.ones(1)], dist.ReduceOp.BXOR)
        assert total(group, 1) == 2
        if rank == 1:
            group.shutdown()
        else:
            assert start_sum(group).wait() is False
            assert isinstance(group.errored(), tutti.PeerLost)

    on_replicas(2, lose_one, {"TUTTI_SURVIVE": "1"})


def test_rebuilding_leaks_no_thread_descriptor_or_shared_memory(tmp_path):
    rounds = 20

    def held():
        with open("/proc/self/maps") as maps:
            shared = sum(line.split()[1].endswith("s") for line in maps)
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), shared

    def rebuild(group, rank, configure):
        counts = []
        for quorum in range(rounds):
            configure(f"{quorum}/alone/{rank}", rank=0, size=1)
            assert total(group, 1) == 1
            configure(quorum)
            assert total(group, 1) == 2
            counts.append(held())
            # The next configure aborts this group, so the peer must have its result by then.
            (tmp_path / f"{quorum}.{rank}").touch()
            await_file(tmp_path / f"{quorum}.{1 - rank}")
        # A thread that has been told to end may still be listed.
        assert max(last - first for first, last in zip(counts[0], counts[-1], strict=True)) < 10

    on_replicas(2, rebuild)


def test_a_failure_that_nothing_has_read_leaves_the_exit_status_at_0(tmp_path):
    def lose_one(group, rank, configure):
        configure(0)
        if rank == 1:
            await_file(tmp_path / "posted")
            os._exit(0)
        sys.kept_until_the_exit = group
        work = group.parent.allreduce([torch.ones(1)])
        (tmp_path / "posted").touch()
        while not work.is_completed():
            time.sleep(0.01)

    on_replicas(2, lose_one, fresh=True)
