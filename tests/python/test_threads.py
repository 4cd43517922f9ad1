"""Threads as ranks."""

import threading

import numpy as np
import pytest

import tutti


def test_results_come_in_rank_order_run_after_run():
    threads = tutti.Threads(4)
    for step in range(3):
        results = threads.run(lambda group, step=step: (group.rank, group.allreduce(step).item()))
        assert results == [(rank, 4 * step) for rank in range(4)]
    assert not threads.aborted


def test_a_group_of_one_runs_on_the_caller_and_copies_nothing():
    x = np.ones((3, 2)).T

    def rank(group):
        assert group.allgather(x) is x and group.gather(x) is x and group.scatter(x) is x
        assert group.allgather(x, async_op=True).wait() is x
        assert group.allgather(np.array(1.0)).shape == (1,)
        return threading.current_thread()

    assert tutti.Threads(1).run(rank) == [threading.current_thread()]


@pytest.mark.parametrize("size", [1, 4])
def test_an_exception_unblocks_the_other_ranks(size):
    original, woken, outcomes = ZeroDivisionError("rank's own"), threading.Event(), {}

    def rank(group):
        if group.rank == size - 1:
            raise original
        if group.rank == 0:
            outcomes[0] = woken.wait(60)
            return
        try:
            group.allreduce(1)
        except tutti.Aborted as error:
            outcomes[group.rank] = "rank 3 raised ZeroDivisionError" in str(error)
            raise

    threads = tutti.Threads(size)
    calls = []
    threads.on_abort(woken.set)
    threads.on_abort(lambda: calls.append(1))
    with pytest.raises(ZeroDivisionError) as caught:
        threads.run(rank)
    assert caught.value is original
    assert threads.aborted and woken.is_set() and calls == [1]
    assert outcomes == dict.fromkeys(range(size - 1), True)
    with pytest.raises(tutti.Aborted, match="failed earlier.*ZeroDivisionError"):
        threads.run(lambda group: None)


def test_a_groups_abort_runs_the_callbacks():
    threads, woken = tutti.Threads(2), threading.Event()
    threads.on_abort(woken.set)

    def rank(group):
        if group.rank == 0:
            group.abort("enough")
        assert woken.wait(60)
        group.barrier()

    with pytest.raises(tutti.Aborted, match="enough"):
        threads.run(rank)
    assert threads.aborted


def test_later_callbacks_run_after_one_that_raises(capsys):
    threads, calls = tutti.Threads(2), []
    threads.on_abort(lambda: 1 / 0)
    threads.on_abort(lambda: calls.append(1))
    threads.abort()
    assert calls == [1] and "ZeroDivisionError" in capsys.readouterr().err


def test_a_rank_that_returns_early_is_named():
    with pytest.raises(tutti.PeerLost, match="rank 1"):
        tutti.Threads(3).run(lambda group: group.rank == 1 or group.allreduce(1))


def test_bad_settings_are_refused_at_once():
    with pytest.raises(tutti.InvalidArgument, match="size is 0"):
        tutti.Threads(0)
    with pytest.raises(tutti.InvalidArgument, match="timout.*timeout"):
        tutti.Threads(2, timout=3)
