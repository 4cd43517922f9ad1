"""Collectives on Python objects."""

import os
import pickle
import random
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from ranks import in_processes, job_variables, on_processes, on_threads

import tutti
from tutti import _objects

LARGE = 1 << 18  # bytes from which a buffer travels apart from its pickle
# Each call takes the object of this rank.
CALLS = {
    "broadcast": lambda g, obj, **k: g.broadcast_object(obj, 1, **k),
    "gather": lambda g, obj, **k: g.gather_object(obj, 0, **k),
    "allgather": lambda g, obj, **k: g.allgather_object(obj, **k),
    "scatter": lambda g, obj, **k: g.scatter_object([obj] * g.size, 1, **k),
}


def random_object(*seed):
    """Its pickle may be short, near the room in a record, or long, and has 0 to 3 large buffers."""
    rng = random.Random(str(seed))
    text = rng.randbytes(rng.choice([0, 10, rng.randrange(940, 990), 5000, LARGE]))
    arrays = [
        np.frombuffer(rng.randbytes(LARGE + 16 * rng.randrange(-1, 9)), np.int64).reshape(2, -1)
        for _ in range(rng.choice([0, 0, 1, 3]))
    ]
    return rng.choice([None, text, {"text": text, "arrays": [x.T for x in arrays]}, arrays])


@pytest.mark.parametrize(
    ("on_ranks", "size"), [(on_threads, 1), (on_threads, 2), (on_processes, 3)]
)
def test_random_objects_arrive(on_ranks, size):
    def rank(group):
        for seed in range(12):
            everyone = [random_object(seed, r) for r in range(size)]
            mine, root, posts = everyone[group.rank], seed % size, (seed + group.rank) % 2 == 0
            results = [
                group.broadcast_object(mine, root, async_op=posts),
                group.gather_object(mine, root, async_op=posts, label="state", timeout=60),
                group.allgather_object(mine, async_op=posts),
                group.scatter_object(
                    everyone if group.rank == root else None, root, async_op=posts
                ),
            ]
            np.testing.assert_equal(
                [work.wait() for work in results] if posts else results,
                [everyone[root], everyone if group.rank == root else None, everyone, mine],
            )

    on_ranks(size, rank)


def test_every_length_around_the_room_in_a_record():
    def rank(group):
        for length in range(950, 1000):
            assert group.allgather_object(b"x" * length * group.rank) == [b"", b"x" * length]

    on_threads(2, rank)


def test_a_split_of_many_ranks_carries_tensors():
    def rank(group):
        assert group.allgather_object(str(group.rank) * 450) == [str(r) * 450 for r in range(36)]
        with group.split(0 if group.rank % 16 == 0 else None) or group as part:
            if part is not group:
                tensors = part.allgather_object(torch.tensor(group.rank, dtype=torch.bfloat16))
                assert torch.stack(tensors).tolist() == [0, 16, 32]

    on_threads(36, rank)


def test_the_sender_gets_a_copy_and_large_arrays_are_copied_once():
    def rank(group):
        state = {"weights": np.ones(8 << 20, np.uint8), "steps": [1]}
        tracemalloc.start()
        copy = group.broadcast_object(state)
        assert tracemalloc.get_traced_memory()[1] < 9 << 20
        copy["weights"] += 1
        copy["steps"].append(2)
        assert state["weights"].max() == 1 and state["steps"] == [1]

    on_processes(2, rank)


class FailsToLoad:
    def __init__(self, process):
        self.process = process

    def __reduce__(self):
        return eval, (f"1 / (__import__('os').getpid() - {self.process})",)


def test_a_failure_of_pickle_leaves_the_ranks_in_step():
    def rank(group):
        process = group.broadcast_object(os.getpid())
        for name, call in CALLS.items():
            bad = [np.ones(LARGE), threading.Lock() if group.rank == 1 else None]
            text = f"rank 1 cannot pickle its object for {name}_object: TypeError: .*_thread.lock"
            with pytest.raises(tutti.PickleError, match=text) as caught:
                call(group, bad)
            assert caught.value.rank == 1
            assert isinstance(caught.value.__cause__, TypeError) == (group.rank == 1)

            fragile = [FailsToLoad(process), np.ones(LARGE)] if group.rank == 1 else None
            if group.rank == 0:
                text = "rank 0 cannot unpickle the object of rank 1: ZeroDivisionError"
                with pytest.raises(tutti.PickleError, match=text):
                    call(group, fragile)
            else:
                call(group, fragile)
            assert group.allreduce(1) == 3
        with pytest.raises(tutti.PickleError, match=r"rank 0 \(and 2 more\) cannot pickle"):
            group.allgather_object(lambda: 0, async_op=True).wait()

    on_processes(3, rank)


def test_different_calls_are_a_mismatch_and_unpickle_nothing(monkeypatch):
    monkeypatch.setattr(pickle, "loads", lambda *_, **__: pytest.fail("bytes were unpickled"))
    record = np.zeros(1024, np.uint8)  # the very bytes that allgather_object(None) sends
    head = pickle.dumps(None, 5)
    _objects._RECORD.pack_into(record.data, 0, 0, len(head), 0, len(head), 0)
    record[_objects._RECORD.size :][: len(head)] = list(head)
    pairs = [
        (lambda g: g.allgather_object(1), lambda g: g.allgather(record, rows=[1024] * 2)),
        (lambda g: g.broadcast_object(1, 1), lambda g: g.allgather(record, rows=[1024] * 2)),
        (lambda g: g.scatter_object(None, 1), lambda g: g.alltoall(np.tile(record, 2))),
        (lambda g: g.allgather_object(1), lambda g: g.gather_object(1)),
        (lambda g: g.broadcast_object(1, 0), lambda g: g.broadcast_object(1, 1)),
        (lambda g: g.gather_object(1, label="a"), lambda g: g.gather_object(1, label="b")),
    ]

    def rank(group):
        with pytest.raises(tutti.InvalidArgument, match="reserved"):
            group.allgather(record, rows=[1024] * 2, label="<tutti allgather_object>")
        for pair in pairs:
            with group.split(0) as part, pytest.raises(tutti.Mismatch, match="_object"):
                pair[group.rank](part)

    on_threads(2, rank)


@pytest.mark.parametrize(
    ("record", "error", "text"),
    [
        ((0, 2**62, 0, 2**62, 0), tutti.SystemFailure, f"{2**62} of them from rank 1"),
        ((0, 8, 2, 8, 2), tutti.Mismatch, "rank 1 has sent malformed"),
        ((0, 0, 0, 0, 2**40), tutti.Mismatch, "rank 1 has sent malformed"),
        ((2**40, 0, 0, 0, 0), tutti.Mismatch, "rank 1 has sent malformed"),
        ((0, 8, 1, 8, 1, 2**63), tutti.SystemFailure, f"{2**63} of them from rank 1"),
    ],
)
def test_a_length_beyond_reason_is_refused(record, error, text):
    def rank(group):
        if group.rank == 0:
            return group.allgather_object(None)
        forged, rows = np.zeros(128, np.uint64), np.zeros(256, np.uint64)
        forged[: len(record)] = record
        options = _objects.reserved_options("allgather_object")
        spans = _objects._span(forged), _objects._span(rows)
        group._comm.allgather(*spans, _objects._UINT8, options, False)

    with pytest.raises(error, match=text):
        on_threads(2, rank)


def test_refused_calls():
    def rank(group):
        for text, call in {
            "root is 2": lambda: group.broadcast_object(1, 2),
            "3 objects, but 2 ranks": lambda: group.scatter_object("abc", group.rank),
            "not NoneType": lambda: group.scatter_object(None, group.rank),
            "longer than 255": lambda: group.allgather_object(1, label="x" * 250),
        }.items():
            with pytest.raises(tutti.InvalidArgument, match=text):
                call()
        assert group.allgather_object(group.rank) == [0, 1]
        group.close()
        with pytest.raises(tutti.InvalidArgument, match="closed"):
            group.allgather_object(1)

    on_threads(2, rank)


@pytest.mark.parametrize("phase", ["_exchange_records", "_move_heads", "_move_buffers"])
def test_a_rank_that_is_lost_before_any_phase(phase):
    def objects(rank):
        return [str(rank) * 5000, np.full(LARGE, rank)]

    def rank(rank):
        world = tutti.init(survive=True)
        for name, call in CALLS.items():
            group = world.split(0)
            group.barrier()
            if rank == 1:
                with pytest.MonkeyPatch.context() as patch, pytest.raises(EOFError), group:
                    patch.setattr(_objects._ObjectCall, phase, lambda *_: pickle.loads(b""))
                    call(group, objects(rank))
            elif name in ("broadcast", "scatter"):
                with pytest.raises(tutti.PeerLost, match="rank 1"):
                    call(group, objects(rank))
            else:
                gets_all = name == "allgather" or rank == 0
                expected = [objects(0), None, objects(2)] if gets_all else None
                np.testing.assert_equal(call(group, objects(rank)), expected)
                assert group.active == (True, False, True)
            if rank != 1:
                assert group.allgather_object(rank) == [0, None, 2]
        world.barrier()

    in_processes(3, rank, job_variables(3))
