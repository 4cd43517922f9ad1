"""SurvivingDDP, against one process that trains on the same batches."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import PROGRAMS, ROOT, await_file, in_processes, on_torch, output_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tutti
import tutti.torch


class Network(nn.Module):
    """Its layers run in another order than that of its parameters, so DDP reorders its buckets."""

    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(4, 4), nn.Linear(4, 4)
        self.table = nn.Embedding(5, 4, sparse=True)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.last(self.first(x + self.table(x.argmax(1))).tanh())


def make(seed):
    torch.manual_seed(seed)
    network = Network()
    dense = [*network.last.parameters(), *network.first.parameters()]
    groups = [{"params": dense, "momentum": 0.9}, {"params": network.table.parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.1)
    return network, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def loss_of(model, step, rank):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(10 * step + rank))
    return model(x).square().mean()


def join(folder, rank, size, rejoin=False):
    options = tutti.torch.Options(survive=True, rejoin=rejoin)
    store = dist.FileStore(str(folder / "store"))
    dist.init_process_group("tutti", store=store, rank=rank, world_size=size, pg_options=options)


@pytest.mark.parametrize(
    ("victim", "fatal_step", "keywords"),
    [
        (0, 0, {}),
        (0, 1, {"bucket_cap_mb": 1e-5}),
        (2, 3, {"gradient_as_bucket_view": True}),
        (0, 3, {"find_unused_parameters": True}),
        (1, 3, {"compiled": True}),
    ],
)
def test_training_through_a_loss_and_a_replacement(tmp_path, victim, fatal_step, keywords):
    def process(number):
        rank = victim if number == 3 else number
        network, optimizer, schedule = make(seed=number)
        if number == 3:
            await_file(tmp_path / "gone on")
        join(tmp_path, rank, 3, rejoin=number == 3)
        is_compiled = keywords.pop("compiled", False)
        model = tutti.torch.SurvivingDDP(network, **keywords)
        run = torch.compile(model, backend="aot_eager") if is_compiled else model
        history = {}
        # The replacement comes while the others wait at the end of the second loop.
        for start, count, wait in [(0, 4, 0), (4, 6, 100), (6, 9, 0)]:
            for step in model.steps(count, optimizer, schedule, start=start, wait=wait):
                if number == victim and step == fatal_step:
                    os._exit(0)
                optimizer.zero_grad()
                loss_of(run, step, rank).backward()
                optimizer.step()
                schedule.step()
                history[step] = tutti.torch.active_ranks()
                if step == 5:
                    (tmp_path / "gone on").touch()
        dist.destroy_process_group()
        return history, network.state_dict()

    results = [result for result in in_processes(4, process) if result]
    history = results[0][0]
    assert [len(history[step]) for step in range(9)] == [
        2 if fatal_step <= step < 6 else 3 for step in range(9)
    ]
    assert list(results[-1][0]) == [6, 7, 8]

    network, optimizer, schedule = make(seed=0)
    for step, ranks in history.items():
        optimizer.zero_grad()
        torch.stack([loss_of(network, step, rank) for rank in ranks]).mean().backward()
        optimizer.step()
        schedule.step()
    network.calls.fill_(9)
    for _, state in results:
        torch.testing.assert_close(state, results[0][1], rtol=0, atol=0)
        torch.testing.assert_close(state, network.state_dict())


def test_a_replacement_that_goes_wrong_fails_alone(tmp_path):
    def process(number):
        if number == 2:
            await_file(tmp_path / "gone on")
        join(tmp_path, min(number, 1), 2, rejoin=number == 2)
        if number == 1:
            os._exit(0)
        if number == 2:
            with pytest.raises(tutti.InvalidArgument, match="SurvivingDDP"):
                DistributedDataParallel(nn.Linear(2, 2))
            with pytest.raises(tutti.InvalidArgument, match="after tutti.torch.admit"):
                dist.new_group()
        else:
            dist.new_group([0])  # The replacement's count of groups is now another.
            dist.barrier()
            (tmp_path / "gone on").touch()
        while not tutti.torch.admit():
            pass
        model = DistributedDataParallel(nn.Linear(1, 1), process_group=dist.new_group())
        model(torch.tensor([float(number)])).backward()
        dist.destroy_process_group()
        return model.module.weight.grad.item()

    assert in_processes(3, process) == [1, None, 1]


def test_a_replacement_whose_survivors_are_lost_too(tmp_path):
    class Fatal:
        def state_dict(self):
            if (tmp_path / "gone on").exists():
                os._exit(0)

        def load_state_dict(self, state):
            pass

    def process(number):
        if number == 2:
            await_file(tmp_path / "gone on")
        join(tmp_path, min(number, 1), 2, rejoin=number == 2)
        with pytest.raises(tutti.PeerLost, match="(?s)rank 0 .*from a checkpoint"):
            for _ in tutti.torch.SurvivingDDP(nn.Linear(1, 1)).steps(None, Fatal()):
                if number == 1:
                    os._exit(0)
                if tutti.torch.active_ranks() == [0]:
                    (tmp_path / "gone on").touch()
        return True

    assert in_processes(3, process) == [None, None, True]


def test_wrong_uses_are_named():
    def rank(rank, size):
        with pytest.raises(tutti.InvalidArgument, match="survive=True"):
            tutti.torch.SurvivingDDP(nn.Linear(1, 1))
        group = dist.new_group(pg_options=tutti.torch.Options(survive=True))
        with pytest.raises(tutti.InvalidArgument, match="model.steps"):
            tutti.torch.SurvivingDDP(nn.Linear(1, 1), process_group=group)(torch.ones(1))

    on_torch(1, rank)


def test_the_example_with_a_kill():
    command = sys.executable, ROOT / "perf/python/kills.py", "--runs=1", "--steps=100"
    output = output_of(*command, env=os.environ | {"PATH": f"{PROGRAMS}:{os.environ['PATH']}"})
    assert "seed 0: Run(victim=1" in output and "next_step_ms=None" not in output.split("\n")[1]
