"""tutti.torch.make_default, with the frameworks' own wheels."""

import os
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import ROOT, in_processes, output_of, reserved_port
from torch.distributed.device_mesh import init_device_mesh

import tutti.torch

SCRIPT = ROOT / "tests/python/frameworks.py"
FRAMEWORKS = ["accelerator", "trainer", "lightning", "fabric"]


def environment(folder):
    return {
        "GLOO_SOCKET_IFNAME": "no-such-device",  # so no call can have run on Gloo
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HOME": str(folder),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def on_launched_ranks(size, function):
    """Runs function(rank) in processes that have torchrun's variables, and no group."""
    common = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(reserved_port()),
        "WORLD_SIZE": str(size),
        "CUDA_VISIBLE_DEVICES": "",
    }
    return in_processes(size, function, [common | {"RANK": str(rank)} for rank in range(size)])


@pytest.fixture(scope="module")
def reference():
    """The weights and the loss from a plain loop in one process."""

    def train(_):
        script = SimpleNamespace(**runpy.run_path(SCRIPT))
        model = script.Model()
        script.train(model, script.sgd(model), [torch.utils.data.default_collate(script.DATA)])
        weights = torch.nn.utils.parameters_to_vector(model.parameters())
        return weights.tolist(), script.loss_of(model)

    return in_processes(1, train)[0]


def check(folder, frameworks, reference, size=2, backend="tutti"):
    for name in (f"{framework}.{rank}" for framework in frameworks for rank in range(size)):
        used, weights, loss = torch.load(folder / name)
        assert used == backend, name
        assert weights.tolist() == pytest.approx(reference[0], abs=1e-6), name
        assert loss == pytest.approx(reference[1], abs=1e-6), name


def launch(launcher, folder, strategy, frameworks):
    command = [sys.executable, *launcher, SCRIPT, folder, strategy, *frameworks]
    output_of(*command, env=os.environ | environment(folder), cwd=folder)


def test_frameworks_train_on_tutti_under_torchrun(tmp_path, reference):
    torchrun = [
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"),
    ]
    frameworks = ["own_init", "mesh", *FRAMEWORKS]
    launch(torchrun, tmp_path, "ddp", frameworks)
    check(tmp_path, frameworks, reference)


def test_accelerate_trains_on_tutti_under_its_own_launcher(tmp_path, reference):
    # Without --multi_gpu, accelerate starts several processes only through mpirun.
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launch([*launcher, f"--main_process_port={reserved_port()}"], tmp_path, "ddp", ["accelerator"])
    check(tmp_path, ["accelerator"], reference)


@pytest.mark.parametrize(("framework", "strategy"), [("lightning", "ddp_spawn"), ("fabric", "ddp")])
def test_lightning_trains_on_tutti_under_its_own_launcher(framework, strategy, tmp_path, reference):
    launch([], tmp_path, strategy, [framework])
    check(tmp_path, [framework], reference)


def test_frameworks_start_no_group_without_a_launcher(tmp_path, reference):
    def run(_):
        sys.argv[1:] = str(tmp_path), "auto", *FRAMEWORKS
        runpy.run_path(str(SCRIPT), run_name="__main__")

    in_processes(1, run, [environment(tmp_path)])
    check(tmp_path, FRAMEWORKS, reference, size=1, backend=None)


def test_every_axis_of_a_mesh_is_on_tutti():
    def sums(rank):
        tutti.torch.make_default()
        result = []
        for group in init_device_mesh("cpu", (2, 2)).get_all_groups():
            dist.all_reduce(x := torch.tensor([1 << rank]), group=group)
            result.append((dist.get_backend(group), x.item()))
        dist.destroy_process_group()
        return result

    expected = [(0b0101, 0b0011), (0b1010, 0b0011), (0b0101, 0b1100), (0b1010, 0b1100)]
    assert on_launched_ranks(4, sums) == [[("tutti", a), ("tutti", b)] for a, b in expected]


def backend_from(name):
    dist.init_process_group(name, store=dist.HashStore(), rank=0, world_size=1)
    backend = dist.get_backend()
    dist.destroy_process_group()
    return backend


def test_gloo_remains_for_new_groups_and_for_names_with_a_device():
    def check_names(_):
        assert backend_from("gloo") == "gloo"
        tutti.torch.make_default()
        assert dist.get_default_backend_for_device("cpu") == "tutti"
        assert [backend_from(name) for name in (None, "gloo", "GLOO")] == ["tutti"] * 3
        assert backend_from("cpu:gloo") == "cpu:gloo"
        dist.init_process_group()
        tutti.torch.make_default()
        assert dist.get_backend(dist.new_group()) == "tutti"
        gloo = dist.new_group(backend="gloo")
        assert isinstance(gloo._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)
        dist.destroy_process_group()

    on_launched_ranks(1, check_names)


def test_cuda_goes_to_tutti_only_on_request():
    def check_names(_):
        # NCCL cannot start without a GPU, so the function that makes the group is a stand-in.
        asked = []

        def helper(size, rank, ranks, backend, *arguments, **keywords):
            asked.append(backend)
            raise NotImplementedError

        def choices():
            asked.clear()
            for name in (None, "nccl", "gloo"):
                with pytest.raises(NotImplementedError):
                    backend_from(name)
            return asked

        dist.distributed_c10d._new_process_group_helper = helper
        torch.accelerator.current_accelerator = mock.Mock(return_value=torch.device("cuda"))
        tutti.torch.make_default()
        assert choices() == ["undefined", "nccl", "tutti"]
        assert dist.get_default_backend_for_device("cuda") == "nccl"
        tutti.torch.make_default(["cpu", "cuda"])
        assert choices() == ["tutti"] * 3
        assert dist.get_default_backend_for_device("cuda") == "tutti"

    on_launched_ranks(1, check_names)


def test_a_wrong_device_or_a_late_call_is_refused():
    def check_errors(_):
        for devices in ("gpu", [], ["cpu", "xpu"]):
            with pytest.raises(tutti.InvalidArgument, match="devices must be"):
                tutti.torch.make_default(devices)
        dist.init_process_group("gloo")
        with pytest.raises(tutti.InvalidArgument, match="already with the backend gloo"):
            tutti.torch.make_default()
        dist.destroy_process_group()
        assert backend_from("gloo") == "gloo"

    on_launched_ranks(1, check_errors)
