"""Group.sendrecv."""

import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch
from ranks import in_processes, job_variables, on_threads

import tutti

LARGE = 1 << 20  # elements, whose send waits for its receive


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_ring_with_any_overlap(on_ranks, size):
    views = [
        (lambda a: a[0], lambda a: a[1]),
        (lambda a: a, lambda a: a),
        (lambda a: a.ravel()[1:], lambda a: a.ravel()[:-1]),
        (lambda a: a.ravel()[:-1], lambda a: a.ravel()[1:]),
        (lambda a: a, lambda a: a[::-1]),
        (lambda a: a[::-1], lambda a: a),
    ]

    def rank(group):
        right, left = (group.rank + 1) % size, (group.rank - 1) % size
        for count in [0, 3, LARGE // 4]:
            values = np.arange(2 * count).reshape(2, count)
            assert np.array_equal(group.sendrecv(values + group.rank, right, left), values + left)
            for sent, received in views:
                mine = values + group.rank
                out = received(mine)
                assert group.sendrecv(sent(mine), right, left, out=out) is out
                assert np.array_equal(out, sent(values + left))

    on_ranks(size, rank)


@pytest.mark.parametrize("any_shape", [False, True])
def test_a_chain_whose_links_differ(any_shape):
    messages = [np.ones((2, 3), np.int8), np.arange(float(LARGE)), np.array(True), None]

    def rank(group):
        me = group.rank
        peers = me + 1 if me < 3 else None, me - 1 if me else None
        shape = {"any_shape": True} if any_shape else {"like": messages[me - 1]}
        work = group.sendrecv(
            messages[me], *peers, tag=me + 1, recv_tag=me, label="a", async_op=True, **shape
        )
        assert work.done(60)
        assert group.sendrecv(None, None, None, any_shape=any_shape) is None
        return work.wait()

    results = on_threads(4, rank)
    assert results[0] is None
    for result, message in zip(results[1:], messages, strict=False):
        assert result.dtype == message.dtype and np.array_equal(result, message)


def test_the_halves_match_send_and_recv_and_both_must_end():
    def rank(group):
        x = np.ones((LARGE, 2))
        if group.rank == 1:
            group.send(np.int8(7), 0)
            group.barrier()
            assert group.recv(x.shape, float, 0).all()
            return
        work = group.sendrecv(x, 1, 1, like=np.int8(0), async_op=True)
        assert not work.done(0.05)
        group.barrier()
        assert work.wait() == 7

    on_threads(2, rank)


def test_the_result_has_the_library_of_x():
    def rank(group):
        other = 1 - group.rank
        for make in [torch.tensor, jnp.array, mx.array]:
            x = make([[group.rank, 5]])
            for result in [
                group.sendrecv(x, other, other),
                group.sendrecv(x, other, other, any_shape=True),
                *([] if make is jnp.array else [group.sendrecv(x, other, other, out=x)]),
            ]:
                assert (type(result), result.tolist()) == (type(x), [[other, 5]])
        peers = (None, 0) if group.rank else (1, None)
        x = None if group.rank else torch.ones(1, dtype=torch.bfloat16)
        return group.sendrecv(x, *peers, any_shape=True)

    assert on_threads(2, rank)[1].dtype == torch.bfloat16


def test_a_refusal_starts_neither_half():
    def rank(group):
        x, frozen = np.zeros(2), np.frombuffer(bytes(16))
        for text, call in {
            "src is 1": lambda: group.sendrecv(x, 0, 1),
            "dst is -1": lambda: group.sendrecv(x, -1, 0),
            "tag is -1": lambda: group.sendrecv(x, 0, 0, recv_tag=-1),
            "read-only": lambda: group.sendrecv(x, 0, 0, out=frozen),
            "out is": lambda: group.sendrecv(x, 0, 0, out=np.ones(3), like=x),
            "not str": lambda: group.sendrecv("text", 0, 0, out=x),
            "longer": lambda: group.sendrecv(x, 0, 0, like=np.ones((1, 2)), label="x" * 250),
            "neither out": lambda: group.sendrecv(x, 0, 0, out=x, any_shape=True),
            "timeout": lambda: group.sendrecv(x, 0, 0, timeout=0),
        }.items():
            with pytest.raises(tutti.InvalidArgument, match=text):
                call()
        assert group.sendrecv(x + 1, 0, 0).tolist() == [1, 1]
        group.close()
        for peer in (0, None):
            with pytest.raises(tutti.InvalidArgument, match="closed"):
                group.sendrecv(x, peer, peer)

    on_threads(1, rank)


def test_a_failure_leaves_the_group_usable():
    def rank(group):
        other = 1 - group.rank
        with pytest.raises(tutti.Mismatch, match=r"shape \(2, 3\)"):
            group.sendrecv(np.ones((2 + group.rank, 3 - group.rank)), other, other)
        for any_shape in (False, True):  # Both halves time out, and `close` raises neither again.
            with pytest.raises(tutti.Timeout):
                tags = {"tag": 1 + any_shape, "recv_tag": 9}
                group.sendrecv(
                    np.ones(LARGE), other, other, timeout=0.05, any_shape=any_shape, **tags
                )
        assert group.sendrecv(group.rank, other, other) == other
        with pytest.raises(tutti.Mismatch, match="any shape"):
            group.sendrecv(1, other, other, any_shape=group.rank == 0)
        group.barrier()

    on_threads(2, rank)


def test_the_loss_of_one_peer_spares_the_other_half():
    def rank(rank):
        group = tutti.init(survive=True)
        group.barrier()
        if rank == 0:
            return group.close()
        group.barrier()
        for any_shape in (False, True):
            if rank == 1:
                with pytest.raises(tutti.PeerLost, match="rank 0"):
                    group.sendrecv(np.ones(LARGE), 2, 0, any_shape=any_shape)
            else:
                assert group.sendrecv(np.zeros(LARGE), None, 1, any_shape=any_shape).all()
        group.close()

    in_processes(3, rank, job_variables(3))
