"""Process groups that carry on without lost ranks."""

import os

import pytest
import torch
import torch.distributed as dist
from ranks import in_processes
from test_torch_groups import master_variables
from test_torch_operations import BACKENDS

import tutti
import tutti.torch


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_operation_with_a_wrong_initial_mask(backend):
    def rank(rank):
        active = torch.tensor([0, 7], dtype=torch.int32)
        dist.init_process_group(backend, pg_options=tutti.torch.Options(active_ranks=active))
        assert active.tolist() == [1, 1]
        for op, expected in {"SUM": 5, "PRODUCT": 6, "MIN": 2, "MAX": 3}.items():
            dist.all_reduce(x := torch.tensor(rank + 2), getattr(dist.ReduceOp, op))
            assert x == expected
        mine, both = torch.tensor([rank + 2]), [torch.tensor([0]), torch.tensor([0])]
        dist.gather(mine, both if rank == 0 else None)
        dist.scatter(mine, both[::-1] if rank == 0 else None)
        dist.all_gather(both, mine)
        dist.reduce(mine, 1)
        dist.barrier()
        dist.destroy_process_group()
        return torch.cat(both).tolist(), mine.item(), active.tolist()

    assert in_processes(2, rank, master_variables(2)) == [([3, 2], 3, [1, 1]), ([3, 2], 5, [1, 1])]


@pytest.mark.parametrize("first_call", ["blocking", "asynchronous", "rooted"])
def test_rank_0_is_lost_and_replaced(tmp_path, first_call):
    os.mkfifo(signal := tmp_path / "signal")

    def process(number):
        rank, replaces = number % 3, number == 3
        if replaces:
            signal.read_text()
        active = torch.zeros(3, dtype=torch.int32)
        settings = {"blocking": {"rejoin": replaces}, "rooted": {"rejoin": ["No", "On"][replaces]}}
        if replaces and first_call not in settings:
            os.environ["TUTTI_REJOIN"] = "true"
        options = tutti.torch.Options(active_ranks=active, **settings.get(first_call, {}))
        store = dist.FileStore(str(tmp_path / "store"))
        dist.init_process_group("tutti", store=store, rank=rank, world_size=3, pg_options=options)
        if not replaces:
            dist.barrier()
            if rank == 0:
                os._exit(0)
            x = torch.tensor([10**rank])
            if first_call == "rooted":
                with pytest.raises(tutti.PeerLost):
                    dist.broadcast(x, 0)
            elif first_call == "asynchronous":
                dist.all_reduce(x, async_op=True).get_future().wait()
            else:
                dist.all_reduce(x)
            assert x == (10**rank if first_call == "rooted" else 110)
            assert active.tolist() == [0, 1, 1]
            if rank == 1:
                signal.write_text("")
        while not (admitted := tutti.torch.admit()):
            pass
        dist.all_reduce(x := torch.tensor([10**number]))
        dist.destroy_process_group()
        return admitted, x.item(), active.tolist()

    assert in_processes(4, process) == [None] + [([0], 1110, [1, 1, 1])] * 3


@pytest.mark.parametrize("mask", [torch.zeros(1), torch.zeros(2, dtype=torch.int32)])
def test_a_mask_of_the_wrong_kind_is_named(mask):
    def rank(_):
        with pytest.raises(tutti.InvalidArgument, match=r"must be torch.int32 of shape \(1,\)"):
            dist.init_process_group("tutti", pg_options=tutti.torch.Options(active_ranks=mask))

    in_processes(1, rank, master_variables(1))
