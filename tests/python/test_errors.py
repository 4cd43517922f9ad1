"""Calls that are refused, and calls that fail."""

import os
import pickle
import queue
import time

import numpy as np
import pytest
import torch
from ranks import in_processes, job_variables, on_processes, on_threads

import tutti

X = np.ones((4, 2), np.float32)
FROZEN = np.broadcast_to(X, X.shape)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda g: g.allreduce("text"), tutti.InvalidArgument, "array, not str"),
        (lambda g: g.allreduce(X, "mean"), tutti.InvalidArgument, "one of sum, prod"),
        (lambda g: g.allreduce(X, "band"), tutti.Unsupported, "band"),
        (lambda g: g.allreduce(X.astype(">f4")), tutti.Unsupported, "no type >f4"),
        (lambda g: g.allreduce(X.astype(object)), tutti.Unsupported, "no type object"),
        (lambda g: g.allreduce(torch.ones(2, device="meta")), tutti.Unsupported, "on meta"),
        (lambda g: g.allreduce(torch.ones(2).to_sparse()), tutti.Unsupported, "sparse"),
        (lambda g: g.allreduce(X, out=X.T.copy()), tutti.InvalidArgument, r"shape \(2, 4\)"),
        (lambda g: g.allreduce(X, out=X.astype("i4")), tutti.InvalidArgument, "out is int32"),
        (lambda g: g.allreduce(X, out=FROZEN), tutti.InvalidArgument, "read-only"),
        (lambda g: g.allreduce(1.0, out=2.0), tutti.InvalidArgument, "a number"),
        (lambda g: g.allreduce(X[:2], out=X[1:3]), tutti.InvalidArgument, "overlap"),
        (lambda g: g.allreduce(X, timeout=0), tutti.InvalidArgument, "timeout"),
        (lambda g: g.allreduce(X, label="a\0b"), tutti.InvalidArgument, "zero byte"),
        (lambda g: g.allreduce(X, label="a" * 300), tutti.InvalidArgument, "label"),
        (lambda g: g.allreduce(X, lable="x"), TypeError, "lable"),
        (lambda g: g.allgather(X, lable="x"), TypeError, "lable"),
        (lambda g: g.broadcast(X, root=2), tutti.InvalidArgument, "root is 2"),
        (lambda g: g.gather(X, root=-1), tutti.InvalidArgument, "root is -1"),
        (lambda g: g.allgather(X, rows=[4]), tutti.InvalidArgument, "2 counts"),
        (lambda g: g.allgather(X, rows=[3, 3]), tutti.InvalidArgument, "this rank's 4"),
        (lambda g: g.reduce_scatter(X, rows=[5, -1]), tutti.InvalidArgument, "2 counts"),
        (lambda g: g.reduce_scatter(X, rows=[1, 1]), tutti.InvalidArgument, "has 4 rows"),
        (lambda g: g.reduce_scatter(1.0), tutti.InvalidArgument, "no rows"),
        (lambda g: g.scatter(None, root=g.rank), tutti.InvalidArgument, "not NoneType"),
        (lambda g: g.send(X, g.rank), tutti.InvalidArgument, "self"),
        (lambda g: g.send(X, 2), tutti.InvalidArgument, "dst is 2"),
        (lambda g: g.send(X, 2**40), tutti.InvalidArgument, "dst"),
        (lambda g: g.send(X, 1 - g.rank, tag=-1), tutti.InvalidArgument, "tag is -1"),
        (lambda g: g.recv((-1,), "f4", 0), tutti.InvalidArgument, "negative"),
        (lambda g: g.recv(3, "real", 0), tutti.InvalidArgument, "'real' is not a type"),
        (lambda g: g.split(0, timeout="soon"), tutti.InvalidArgument, "timeout"),
        (lambda g: tutti.blocks(-1, 2), tutti.InvalidArgument, "n is -1"),
        (lambda g: tutti.blocks(1, 0), tutti.InvalidArgument, "size is 0"),
        (lambda g: tutti.empty(2**70, "f4"), tutti.InvalidArgument, "bytes"),
    ],
)
def test_a_refused_call_was_never_made(call, error, text):
    def rank(group):
        with pytest.raises(error, match=text):
            call(group)
        return group.allreduce(1).item()

    assert on_threads(2, rank) == [2, 2]


def test_a_refusal_after_the_shape_exchange_aborts(on_ranks):
    def rank(group):
        with pytest.raises(tutti.Error, match=r"result is float32 of shape \(8, 2\)") as caught:
            group.allgather(X, out=X.copy() if group.rank == 0 else None)
        return caught.type

    assert on_ranks(2, rank) == [tutti.InvalidArgument, tutti.Aborted]


def test_a_message_of_another_shape_fails_only_its_receive(on_ranks):
    def rank(group):
        if group.rank == 0:
            group.send(np.ones((2, 3)), 1)
            group.send(np.ones((2, 3)), 1)
        else:
            for shape in [(3, 2), 6]:
                with pytest.raises(tutti.Mismatch, match=r"shape \(2, 3\)"):
                    group.recv(shape, np.float64, 0)
        group.barrier()

    on_ranks(2, rank)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda g: g.allreduce(X.T if g.rank else X), r"shape \(2, 4\)"),
        (lambda g: g.allreduce(X, label=f"layer {g.rank}"), "layer 1"),
        (lambda g: g.allreduce(X, async_op=True, op=["min", "max"][g.rank]).wait(), "max"),
        (lambda g: g.allgather(X.T if g.rank else X), r"shape \(n, 4\)"),
        (lambda g: g.allgather(X.view("i4") if g.rank else X), "int32"),
        (lambda g: g.allgather(X) if g.rank else g.barrier(), "rows of allgather"),
    ],
)
def test_ranks_that_disagree(call, text):
    def rank(group):
        with pytest.raises(tutti.Mismatch, match=text):
            call(group)
        assert group.aborted

    on_processes(2, rank)


def test_a_rank_that_exits_after_init():
    def rank(rank):
        group = tutti.init()
        if rank == 2:
            os._exit(0)
        with pytest.raises(tutti.PeerLost, match="rank 2"):
            group.allreduce(X)
        with pytest.raises(tutti.PeerLost, match="failed earlier.*rank 2"):
            group.barrier()
        return True

    assert in_processes(3, rank, job_variables(3)) == [True, True, None]


@pytest.mark.parametrize(
    "call",
    [
        lambda g: g.allreduce(X),
        lambda g: g.allreduce(X, async_op=True).wait(),
        lambda g: g.allreduce(np.ones(2**16), async_op=True).wait(),  # reported by a callback
        lambda g: g.recv(3, "f4", 1),
        lambda g: g.split(0),  # runs on a background thread
        lambda g: (g.barrier(async_op=True), g.close()),
    ],
)
def test_an_error_has_the_rank_that_it_blames(call):
    def rank(rank):
        group = tutti.init()
        if rank == 1:
            os._exit(0)
        with pytest.raises(tutti.InvalidArgument) as refused:
            tutti.init(colour=1)
        with pytest.raises(tutti.PeerLost) as lost:
            call(group)
        return refused.value.rank, lost.value.rank, pickle.loads(pickle.dumps(lost.value)).rank

    assert in_processes(2, rank, job_variables(2)) == [(None, 1, 1), None]


def test_a_rank_that_never_starts():
    def rank(_):
        start = time.monotonic()
        with pytest.raises(tutti.Timeout, match="rank 1"):
            tutti.init(timeout=0.5)
        assert time.monotonic() - start < 20

    in_processes(1, rank, job_variables(2))


def test_a_late_rank_is_named():
    failed = queue.Queue()

    def rank(group):
        if group.rank == 1:
            failed.get(timeout=60)
        else:
            with pytest.raises(tutti.Timeout, match="rank 1") as caught:
                group.barrier(timeout=0.2)
            failed.put(None)
            assert caught.value.rank == 1

    with pytest.raises(tutti.Timeout):  # rank 1 hears of it as it closes
        on_threads(2, lambda group: (rank(group), group.barrier()))


def test_abort_reaches_every_rank(on_ranks):
    def rank(group):
        heard = queue.Queue()
        group.on_abort(lambda: heard.put("before"))
        assert not group.aborted
        # Messages, since the abort could overtake the end of a barrier.
        if group.rank == 1:
            for other in (0, 2):
                group.recv((), int, other)
            group.abort("the disk is full")
        with pytest.raises(tutti.Aborted, match="the disk is full") as caught:
            if group.rank != 1:
                group.send(1, 1)
            group.barrier()
        assert caught.value.rank == 1
        assert group.aborted and heard.get(timeout=60) == "before"
        group.on_abort(lambda: heard.put("after"))
        assert heard.get_nowait() == "after" and heard.empty()

    on_ranks(3, rank)


def test_leaving_a_with_block_by_an_exception_aborts():
    def rank(rank):
        if rank == 0:
            with pytest.raises(KeyError), tutti.init() as group:
                group.recv((), int, 1)
                raise KeyError("weights")
        else:
            group = tutti.init()
            with pytest.raises(tutti.Aborted, match="KeyError: 'weights'"):
                group.send(1, 0)
                group.barrier()
            group.close()
        with pytest.raises(tutti.InvalidArgument, match="closed"):
            group.barrier()

    in_processes(2, rank, job_variables(2))


def test_errors_are_runtime_errors_that_can_be_pickled():
    error = pickle.loads(pickle.dumps(tutti.PeerLost("rank 2")))
    assert isinstance(error, tutti.PeerLost) and isinstance(error, RuntimeError)
    assert str(error) == "rank 2"
