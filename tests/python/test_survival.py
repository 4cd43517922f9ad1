"""Groups that carry on without lost ranks."""

import os

import numpy as np
import pytest
from ranks import in_processes, job_variables, on_processes

import tutti


def test_the_survivors_agree_on_the_sum_and_the_mask():
    def rank(group):
        mine = np.array([10**group.rank])
        assert group.allreduce(mine) == 111
        assert group.active == (True, True, True)
        if group.rank == 0:
            os._exit(0)
        work = group.allreduce(mine, async_op=True)
        assert work.wait() == 110
        assert work.active == group.active == (False, True, True)
        assert group.allgather(mine).tolist() == [10, 100]
        with pytest.raises(tutti.PeerLost, match="rank 0"):
            group.broadcast(mine, root=0)
        return group.allreduce(np.array([float(group.rank)]), "avg").item()

    assert on_processes(3, rank, survive=True) == [None, 1.5, 1.5]


def test_shrinking_after_a_failure():
    def rank(rank):
        group = tutti.init()
        group.barrier()
        if rank == 1:
            os._exit(0)
        with pytest.raises(tutti.PeerLost):
            group.barrier()
        with group.shrink() as rest:
            return rest.rank, rest.allgather(np.array([rank])).tolist()

    assert in_processes(3, rank, job_variables(3)) == [(0, [0, 2]), None, (1, [0, 2])]


def test_a_replacement_joins_by_a_ticket(tmp_path):
    ticket = tmp_path / "ticket"
    os.mkfifo(ticket)

    def process(number):
        if number == 2:
            group = tutti.init(rank=1, size=2, survive=True, rejoin=True, ticket=ticket.read_text())
        else:
            group = tutti.init(survive=True)
            group.barrier()
        if number == 1:
            os._exit(0)
        if number == 0:
            group.barrier()
            assert group.active == (True, False)
            ticket.write_text(group.ticket())
        while not (admitted := group.admit()):
            pass
        return admitted, group.allgather(np.array([number])).tolist()

    together = [1], [0, 2]
    assert in_processes(3, process, [*job_variables(2), {}]) == [together, None, together]
