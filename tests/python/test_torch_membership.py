"""Groups whose ranks change: subgroups after a loss, shrink_group and reconfigure."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from ranks import await_file, in_processes, job_variables, on_torch
from test_torch_groups import master_variables
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tutti
import tutti.torch

IS_NEW = torch.__version__ >= (2, 16)


def needs_2_16(test):
    """Earlier releases do not have the test, since they lack what it tests."""
    return test if IS_NEW else None


def total(number, group=None):
    dist.all_reduce(x := torch.tensor(number), group=group)
    return x.item()


def lose(victim):
    dist.barrier()
    if dist.get_rank() == victim:
        os._exit(0)


def surviving(size, function, has_store):
    """With a store, it is in rank 0's process."""

    def rank(rank):
        if has_store:
            dist.init_process_group("tutti", pg_options=tutti.torch.Options(survive=True))
        else:
            tutti.torch.init(survive=True)
        result = function(rank)
        dist.destroy_process_group()
        return result

    return in_processes(size, rank, (master_variables if has_store else job_variables)(size))


@pytest.mark.parametrize("victim", [0, 2])
def test_pytorchs_own_code_is_told_of_a_lost_rank(victim, tmp_path):
    def rank(rank):
        x, mesh = torch.ones(2, 6), init_device_mesh("cpu", (3,))
        plain = DistributedDataParallel(nn.Linear(6, 6))
        sparse = DistributedDataParallel(nn.Embedding(3, 2, sparse=True))
        with_buffers = DistributedDataParallel(nn.BatchNorm1d(6))
        sharded = fully_shard(nn.Linear(6, 6), mesh=mesh)
        lose(victim)
        for call in [
            lambda: plain(x).sum().backward(),
            lambda: sparse(torch.tensor([1])).sum().backward(),
            lambda: with_buffers(x).sum().backward(),
            lambda: sharded(x),
            lambda: dist.all_gather_object([None] * 3, rank),
            lambda: dist.gather_object(rank, [None] * 3 if rank == 1 else None, 1),
            lambda: checkpoint.save({"x": x}, checkpoint_id=tmp_path),
        ]:
            with pytest.raises(RuntimeError, match=f"(?s)rank {victim} .*lost.*SurvivingDDP"):
                call()
            assert total(1) == 2
        dist.broadcast_object_list(found := [rank], 1)
        assert found == [1]

        left = dist.new_group(tutti.torch.active_ranks())
        dist.all_gather_object(found := [None] * 2, rank, left)
        assert found == sorted({0, 1, 2} - {victim})
        checkpoint.save({"x": x}, checkpoint_id=tmp_path, process_group=left)
        checkpoint.load(state := {"x": x * 0}, checkpoint_id=tmp_path, process_group=left)
        return state["x"].sum().item()

    assert surviving(3, rank, True) == [None if rank == victim else 12 for rank in range(3)]


@pytest.mark.parametrize("has_store", [False, True])
@pytest.mark.parametrize("victim", [0, 1])
def test_subgroups_survive_too(victim, has_store):
    def rank(rank):
        subgroup = dist.new_group()
        strict = dist.new_group(pg_options=tutti.torch.Options(survive=False))
        lose(victim)
        with pytest.raises(tutti.PeerLost, match=f"rank {victim} is lost.*active_ranks") as caught:
            dist.new_group()  # No collective has met the loss yet.
        assert caught.value.rank == victim
        assert total(1, subgroup) == 2 and victim not in tutti.torch.active_ranks(subgroup)
        with pytest.raises(tutti.PeerLost):
            total(1, strict)
        return total(1)

    assert surviving(3, rank, has_store) == [None if rank == victim else 2 for rank in range(3)]


def test_a_job_with_no_store_says_so():
    def rank(rank):
        with pytest.raises(RuntimeError, match="has no store"):
            dist.new_group(backend="gloo")
        mesh = init_device_mesh("cpu", (2, 2))
        return total(total(rank, mesh.get_group(0)), mesh.get_group(1))

    assert surviving(4, rank, False) == [6] * 4


def test_shrink_group_leaves_out_a_rank_that_runs(tmp_path):
    def rank(rank, size):
        group = dist.new_group()
        if not IS_NEW:
            with pytest.raises(TypeError, match="does not support shrinking"):
                dist.shrink_group([1], group)
        elif rank != 1:
            rest = dist.shrink_group([1], group)
            assert (rest.rank(), rest.size(), total(10**rank, rest)) == (rank // 2, 2, 101)
        return total(1)

    assert on_torch(3, rank) == [3] * 3


@needs_2_16
@pytest.mark.parametrize("flags", [0, 1])
@pytest.mark.parametrize("survive", [False, True])
@pytest.mark.parametrize("has_store", [False, True])
def test_shrink_group_after_each_of_two_deaths(has_store, survive, flags, tmp_path):
    def rank(rank):
        if has_store:
            options = tutti.torch.Options(survive=survive)
            place = {"store": dist.FileStore(f"{tmp_path}/store"), "world_size": 4}
            dist.init_process_group("tutti", rank=rank, pg_options=options, **place)
        else:
            tutti.torch.init(survive=survive)
        for size in (3, 2):
            total(1)
            (tmp_path / f"{size} {dist.get_rank()}").touch()
            if dist.get_rank() == 0:
                for other in range(size + 1):
                    await_file(tmp_path / f"{size} {other}")
                os._exit(0)
            if survive:
                assert total(1) == size
            else:
                with pytest.raises(tutti.PeerLost):
                    total(1)
            dist.shrink_group([0], shrink_flags=flags)
            assert (dist.get_world_size(), dist.get_rank()) == (size, rank - 4 + size)
        result = total(10**rank), total(1, dist.new_group())
        dist.destroy_process_group()
        return result

    assert in_processes(4, rank, job_variables(4)) == [None, None, (1100, 2), (1100, 2)]


@needs_2_16
def test_shrink_group_says_what_it_lacks():
    def rank(rank):
        lose(0)
        total(1)
        with pytest.raises(tutti.PeerLost, match="rank 0 is lost, so .* exclude it too"):
            dist.shrink_group([3 - rank])
        with pytest.raises(tutti.PeerLost, match="rank 0 is lost with PyTorch's store"):
            dist.shrink_group([0])

    surviving(3, rank, True)


@needs_2_16
def test_reconfigure(tmp_path):
    """Each process starts alone, with a store of its own."""

    def handles(uuid, rank, ranks):
        (draft := tmp_path / f"draft {rank}").write_text(dist._get_reconfigure_handle())
        draft.rename(tmp_path / f"{uuid} {rank}")
        for other in ranks:
            await_file(tmp_path / f"{uuid} {other}")
        return [(tmp_path / f"{uuid} {other}").read_text() for other in ranks]

    def rank(rank):
        place = {"store": dist.HashStore(), "rank": rank, "world_size": 4}
        dist.init_process_group("tutti", enable_reconfigure=True, **place)
        assert dist._supports_reconfigure()
        with pytest.raises(RuntimeError, match="until a reconfigure"):
            total(1)
        if rank < 3:
            old = handles(1, rank, [2, 0, 1])
            dist._reconfigure(1, old).wait()
            assert (dist.get_rank(), dist.get_world_size()) == ((rank + 1) % 3, 3)
            assert total(10**rank) == 111
            for uuid, given, text in [(1, old, "has been used"), (9, [], "not among")]:
                with pytest.raises(tutti.InvalidArgument, match=text):
                    dist._reconfigure(uuid, given)
            handles(2, rank, range(3))
            if rank == 2:
                os._exit(0)
            with pytest.raises(tutti.PeerLost):
                total(1)
            with pytest.raises((tutti.Timeout, tutti.PeerLost)):
                given = handles(3, rank, [0, 1]) + handles(2, rank, [2])
                dist._reconfigure(3, given, timeout=timedelta(seconds=1))
        dist._reconfigure(4, set(handles(4, rank, [0, 1, 3]))).wait()
        model = DistributedDataParallel(nn.Linear(1, 1))
        model(torch.tensor([3.0 * rank])).backward()
        result = dist.get_rank(), total(10**rank), model.module.weight.grad.item()
        dist.destroy_process_group()
        return result

    assert in_processes(4, rank) == [(0, 1011, 4), (1, 1011, 4), None, (2, 1011, 4)]
