"""Leaving a group: posted work is finished, and no failure goes unseen."""

import gc
import time

import numpy as np
import pytest
from ranks import await_file, in_processes, interpreters, job_variables, on_threads

import tutti

UNSEEN = "exits with a failure that no call has raised"


@pytest.mark.parametrize("count", [2**14, 2**18])
@pytest.mark.parametrize("handling", ["dropped", "held", "polled", "followed by others"])
def test_close_raises_a_failure_that_nobody_has_seen(handling, count):
    def rank(group):
        if group.rank == 0:
            work = group.send(np.ones(count, "f4"), 1, timeout=0.05, async_op=True)
            if handling == "dropped":
                del work
            elif handling != "held":
                assert work.done(60)
            for _ in range(20 if handling == "followed by others" else 0):
                group.send(1, 0, async_op=True), group.recv((), int, 0)
            with pytest.raises(tutti.Timeout, match="rank 1"):
                group.close()
            group.close()
        else:
            with pytest.raises(tutti.PeerLost):
                group.recv((), int, 0, tag=1)

    on_threads(2, rank)


def test_close_does_not_raise_a_failure_twice():
    def rank(group):
        works = [group.allreduce(np.ones(2**16 + group.rank), async_op=True)]
        try:
            works += [group.barrier(async_op=True) for _ in range(3)]
            works[-1].wait()
        except tutti.Mismatch:
            return group.close() or "raised once"

    assert on_threads(2, rank) == ["raised once"] * 2


def test_threads_raise_the_failure_of_a_dropped_handle():
    def rank(group):
        group.allreduce(np.ones(1 + group.rank), async_op=True).done(60)

    with pytest.raises(tutti.Mismatch):
        on_threads(2, rank)


@pytest.mark.parametrize(
    ("last", "text"),
    [
        ("group.broadcast(1, root=group.rank)", "broadcast"),
        ("group.allreduce(numpy.ones(1 + group.rank), async_op=True)", "allreduce"),
        ("group.split(0).allreduce(numpy.ones(1 + group.rank), async_op=True)", "allreduce"),
        ("group.send(numpy.ones(2**18), group.rank, timeout=0.05, async_op=True)", "send"),
    ],
)
def test_an_unseen_failure_sets_the_exit_status(last, text):
    source = f"""
        import atexit
        atexit.register(print, "the other handlers ran")
        import numpy, tutti
        group = tutti.init()
        {last}
    """
    with interpreters(source, job_variables(2)) as processes:
        ends = [(*process.communicate(timeout=60), process.returncode) for process in processes]
    assert [output for output, _, _ in ends] == ["the other handlers ran\n"] * 2
    failed = [errors.splitlines() for _, errors, status in ends if status == 1]
    assert failed and all(text in "".join(lines) for lines in failed)
    assert text == "broadcast" or all(UNSEEN in errors for _, errors, _ in ends)


@pytest.mark.parametrize("fails", ["before the exit", "during the exit"])
def test_a_receive_that_nobody_reads_does_not_set_the_exit_status(fails):
    source = f"""
        import time, tutti
        group = tutti.init()
        if group.rank == 0:
            work = group.recv(3, "f4", 1, async_op=True)
            assert {fails != "before the exit"} or work.done(60)
        elif {fails == "during the exit"}:
            time.sleep(0.5)
    """
    with interpreters(source, job_variables(2)) as processes:
        errors = [process.communicate(timeout=60)[1] for process in processes]
        assert [process.returncode for process in processes] == [0, 0], errors


def test_exit_waits_for_a_late_rank():
    """The rank is later than the grace period, for which even a failing program waits."""
    source = """
        import sys, time, numpy, tutti
        group = tutti.init()
        part = group.split(0)
        if group.rank == 0:
            group.allreduce(numpy.ones((999, 999)).T, async_op=True)
            part.send(numpy.ones(2**20), 1, async_op=True)
            del part
        else:
            time.sleep(5)
            print(group.allreduce(numpy.ones((999, 999))).min(), part.recv(2**20, "f8", 0).min())
    """
    with interpreters(source, job_variables(2)) as processes:
        assert [process.communicate(timeout=60) for process in processes] == [
            ("", ""),
            ("2.0 1.0\n", ""),
        ]
        assert [process.returncode for process in processes] == [0, 0]


def test_a_failing_program_does_not_wait_for_its_work():
    endings = {
        "1 / 0": 1,
        "sys.exit(3)": 3,
        "raise KeyboardInterrupt": -2,
        "try: 1 / 0\nfinally: group.close()": 1,
    }
    source = """
        import os, sys, tutti
        group = tutti.init(timeout=600)
        if group.rank == 1:
            sys.stdin.read()
        group.barrier(async_op=True)
        exec(os.environ["ENDING"])
    """
    variables = [own | {"ENDING": ending} for ending in endings for own in job_variables(2)]
    with interpreters(source, variables) as processes:
        assert [process.wait(100) for process in processes[::2]] == list(endings.values())


def test_a_dropped_group_does_not_wait_for_its_work():
    def rank(group):
        part, out = group.split(0), np.zeros(3)
        if group.rank == 0:
            part.allreduce(np.ones(3), out=out, async_op=True)
            del part
            gc.collect()
        group.barrier()
        if group.rank == 1:
            part.allreduce(np.ones(3), out=out)
        while not out.all():
            time.sleep(0.01)
        return out.tolist()

    assert on_threads(2, rank) == [[2, 2, 2]] * 2


@pytest.mark.parametrize("trouble", ["exception", "posted work", "bad out"])
def test_a_ranks_own_error_loses_that_rank_alone(trouble, tmp_path):
    def rank(rank):
        group = tutti.init(survive=True)
        group.barrier()
        if rank == 0:
            with pytest.raises((KeyError, tutti.InvalidArgument)), group:
                if trouble == "posted work":
                    group.recv(3, "f4", 1, async_op=True)
                elif trouble == "bad out":
                    group.allgather(np.ones(1), out=np.ones(7))
                raise KeyError("weights")
            return await_file(tmp_path / "summed")
        assert group.allgather(np.ones(1)).sum() == 2
        with pytest.raises(tutti.PeerLost):
            group.scatter(None, root=0)
        total = group.allreduce(10**rank).item()
        group.close()
        (tmp_path / "summed").touch()
        return total

    assert in_processes(3, rank, job_variables(3)) == [None, 110, 110]
