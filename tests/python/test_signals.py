"""Signal handlers that use a group while the main thread waits in it."""

import functools
import os
import signal
import sys

import numpy as np
import pytest
from ranks import await_file, in_processes, job_variables, on_processes, when_blocked

import tutti
from tutti._prefixes import Prefixes


def exchange(group):
    sent = group.send(np.full(2**16, group.rank + 1), 1 - group.rank, async_op=True)
    received = group.recv(2**16, int, 1 - group.rank)
    sent.wait()
    return received[-1].item() + group.rank + 1


def gathered_sum(group):
    parts = group.gather(np.ones(group.rank + 1, int))
    return 3 if parts is None else parts.sum().item()


# Each call returns 3 on both ranks.
CALLS = [
    lambda g: g.allreduce(np.array(g.rank + 1)).item(),
    lambda g: g.allreduce(g.rank + 1, async_op=True).wait().item(),
    lambda g: g.allgather(np.ones(g.rank + 1, int)).sum().item(),
    lambda g: g.allgather(np.ones(g.rank + 1, int), rows=[1, 2]).sum().item(),
    lambda g: g.alltoall(np.ones(2 * g.rank + 2, int), send_rows=[g.rank + 1] * 2).sum().item(),
    lambda g: g.scatter(np.array([3, 3]) if g.rank else None, root=1).item(),
    gathered_sum,
    lambda g: g.split(0, key=-g.rank).rank + g.rank + 2,
    exchange,
]
CALLS_IN_PHASES = [
    lambda g: g.sendrecv(g.rank + 1, 1 - g.rank, 1 - g.rank, any_shape=True).item() + g.rank + 1,
    lambda g: sum(x[0] for x, _ in g.allgather_object((np.full(2**16, g.rank + 1), "x" * 2000))),
    lambda g: g.scan(np.ones(2**16, int))[-1].item() + 2 - g.rank,
]


@pytest.mark.parametrize("same_group", [True, False])
def test_a_handlers_call_comes_after_the_one_that_it_interrupts(same_group, tmp_path):
    pairs = [(call, call) for call in CALLS] + list(zip(CALLS, CALLS[1:] + CALLS[:1], strict=True))
    pairs += [(call, call) for call in CALLS_IN_PHASES if same_group]

    def rank(group):
        other = group if same_group else group.split(0)
        results = []

        def handler(began, call):
            began.touch()
            results.append(call(other))

        for number, (outer, inner) in enumerate(pairs):
            began = tmp_path / str(number)
            if group.rank == 0:
                when_blocked(functools.partial(handler, began, inner))
                results.append(outer(group))
            else:
                await_file(began)
                order = [(outer, group), (inner, other)]
                results += [call(on) for call, on in (order if same_group else order[::-1])]
        return results

    assert on_processes(2, rank) == [[3, 3] * len(pairs)] * 2


def test_a_handlers_call_comes_after_a_scan_that_is_accumulating():
    def rank(group):
        each, results = Prefixes.each, []

        def interrupted(*arguments):
            Prefixes.each = each
            signal.raise_signal(signal.SIGUSR1)
            return each(*arguments)

        if group.rank == 0:
            signal.signal(signal.SIGUSR1, lambda *_: results.append(group.allreduce(1)))
            Prefixes.each = interrupted
        x = np.ones(2**16)
        assert set(group.scan(x, out=x)) == {group.rank + 1}
        assert (results or [group.allreduce(1)]) == [2]

    on_processes(2, rank)


def test_a_handler_may_wait_for_the_work_that_it_interrupts(tmp_path):
    def rank(group):
        if group.rank == 1:
            await_file(tmp_path / "began")
        out, seen = np.zeros((2, 2)).T, []
        work = group.allreduce(np.eye(2), out=out, async_op=True)
        if group.rank == 0:
            when_blocked(lambda: ((tmp_path / "began").touch(), seen.append(work.wait().sum())))
        return work.wait().sum(), seen

    assert on_processes(2, rank) == [(4, [4]), (4, [])]


def test_an_exception_ends_the_wait_of_another_handler(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    def rank(group):
        if group.rank == 1:
            await_file(tmp_path / "over")
            with pytest.raises(tutti.Aborted):
                group.barrier(), group.barrier()
            return
        when_blocked(lambda: (when_blocked(interrupt), group.barrier()))
        with pytest.raises(KeyboardInterrupt):
            group.barrier()
        (tmp_path / "over").touch()

    on_processes(2, rank)


@pytest.mark.parametrize("call", CALLS[:3] + CALLS_IN_PHASES)
def test_a_handler_that_closes_and_exits_lets_the_call_end(call, tmp_path):
    def rank(rank):
        group = tutti.init()
        if rank == 1:
            await_file(tmp_path / "began")
            result = call(group)
            with pytest.raises(tutti.PeerLost, match="rank 0"):
                group.barrier()
            return result
        when_blocked(lambda: ((tmp_path / "began").touch(), group.close(), sys.exit()))
        with pytest.raises(SystemExit):
            call(group)
        group.close()

    assert in_processes(2, rank, job_variables(2)) == [None, 3]


def test_a_handler_cannot_start_init_again():
    def rank(_):
        when_blocked(tutti.init)
        with pytest.raises(tutti.InvalidArgument, match="during tutti.init"):
            tutti.init()

    in_processes(1, rank, job_variables(2))


@pytest.mark.parametrize(
    "call", [lambda g: g.barrier(), lambda g: g.allgather(1), lambda g: g.split(0)]
)
def test_a_rank_that_exits_from_a_handler_is_lost_alone(call, tmp_path):
    def rank(rank):
        group = tutti.init(survive=True)
        group.barrier()
        if rank == 0:
            when_blocked(lambda: sys.exit(3))
            with pytest.raises(SystemExit), group:
                call(group)
            (tmp_path / "left").touch()
            os._exit(0)
        await_file(tmp_path / "left")
        call(group)
        return group.allreduce(10**rank).item()

    assert in_processes(3, rank, job_variables(3)) == [None, 110, 110]
