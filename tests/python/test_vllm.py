"""The plug-in for vLLM, under vLLM's own classes from its makers' wheel.

That wheel is built for CUDA. vLLM knows a build for CPUs by its version, so the tests put such a
version in front of the wheel's. No model runs, since that needs the kernels of a real build.
"""

import contextlib
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from unittest import mock

import cloudpickle
import pytest
import ranks
import torch
import torch.distributed as dist
from torch.testing import assert_close

import tutti
from tutti.vllm._binding import binding_settings

VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or vLLM would look for a route to an outside address
    "VLLM_PLUGINS": "tutti",
    "VLLM_LOGGING_LEVEL": "WARNING",
}
TUTTI = "tutti.vllm._platform.TuttiPlatform"
CPU = "vllm.platforms.cpu.CpuPlatform"
assert_equal = partial(assert_close, rtol=0, atol=0)


def load_vllm(folder):
    """Makes this process the one from which ranks are forked, so that only it imports vLLM."""
    os.environ.update(VARIABLES)
    os.environ.pop("VLLM_TARGET_DEVICE", None)
    (folder / "vllm-0.dist-info").mkdir()
    (folder / "vllm-0.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version('vllm')}+cpu")
    sys.path.insert(0, str(folder))
    ranks._server = multiprocessing.get_context("fork")
    import vllm.model_executor.layers.linear
    import vllm.v1.worker.ubatching  # noqa: F401

    import tutti.vllm._communicator  # noqa: F401

    config_for()


def call(pickled):
    return cloudpickle.loads(pickled)()


@pytest.fixture(scope="module")
def with_vllm(tmp_path_factory):
    """ranks.in_processes, for processes that have vLLM."""
    folder = tmp_path_factory.mktemp("cpu_build")
    with ProcessPoolExecutor(1, ranks._server, load_vllm, (folder,)) as server:
        yield lambda *arguments: server.submit(
            call, cloudpickle.dumps(partial(ranks.in_processes, *arguments))
        ).result()


def config_for(**parallel):
    from vllm.config import ParallelConfig, VllmConfig

    with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # Only a model needs Triton for CPUs.
        parallel["distributed_executor_backend"] = "mp"
        return VllmConfig(parallel_config=ParallelConfig(**parallel))


@contextlib.contextmanager
def worker(rank, folder, tp=1, pp=1, dp=1, **parallel):
    """Starts and ends a rank as vLLM's CPU worker does, and gives vllm.distributed."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform

    config = config_for(
        tensor_parallel_size=tp, pipeline_parallel_size=pp, data_parallel_size=dp, **parallel
    )
    distributed.init_distributed_environment(
        tp * pp * dp, rank, f"file://{folder}/store", rank, current_platform.dist_backend
    )
    with set_current_vllm_config(config):
        distributed.initialize_model_parallel(tp, pp)
        distributed.get_world_group().barrier()  # Gloo's init fails if a peer leaves early.
        yield distributed
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def tensor_of(rank, *shape, dtype=torch.bfloat16):
    """Small integers, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-20, 20, shape, generator=generator).to(dtype)


def each_with(size, variables):
    return [variables] * size


transports = pytest.mark.parametrize("transport", ["shm", "tcp"])


def test_the_entry_point_loads_no_framework():
    source = """
from importlib.metadata import entry_points
import sys
entry_points(group="vllm.platform_plugins")["tutti"].load()
print({"torch", "vllm"} & sys.modules.keys())
"""
    assert ranks.output_of(sys.executable, "-c", source) == "set()\n"


@pytest.mark.parametrize(
    ("plugins", "build", "platform"),
    [
        ("tutti", "cpu", TUTTI),
        ("lora_filesystem_resolver,tutti", "cpu", TUTTI),
        (None, "cpu", CPU),
        ("", "cpu", CPU),
        (None, "cpu, with another plug-in", "other.Platform"),
        (None, "cuda", "vllm.platforms.cuda.CudaPlatform"),
        ("tutti", "cuda", "vllm.platforms.cuda.CudaPlatform"),
        ("tutti", "cuda, with no GPU", "vllm.platforms.interface.UnspecifiedPlatform"),
    ],
)
def test_only_a_cpu_build_that_asks_gets_the_plugin(with_vllm, tmp_path, plugins, build, platform):
    def resolve(_):
        from vllm import platforms

        if plugins is None:
            del os.environ["VLLM_PLUGINS"]
        if build.startswith("cuda"):
            del sys.path[0]
        if build == "cpu, with another plug-in":
            (info := tmp_path / "other-0.dist-info").mkdir()
            (info / "METADATA").write_text("Name: other\nVersion: 0")
            (info / "entry_points.txt").write_text("[vllm.platform_plugins]\nother = other:find")
            (tmp_path / "other.py").write_text("def find(): return 'other.Platform'")
            sys.path.append(str(tmp_path))
        gpu = "vllm.platforms.cuda.CudaPlatform" if build == "cuda" else None
        platforms.builtin_platform_plugins["cuda"] = lambda: gpu  # in place of asking the driver
        return platforms.resolve_current_platform_cls_qualname()

    assert with_vllm(1, resolve, [{"VLLM_PLUGINS": plugins or ""}]) == [platform]


@transports
def test_collectives_give_what_one_process_computes(with_vllm, tmp_path, transport):
    size, sizes = 3, [4, 0, 2]
    layouts = [lambda x: x, lambda x: x.permute(2, 0, 1), lambda x: x[:, ::2], lambda x: x[..., :1]]

    def check(tp, inputs):
        rank, x, total = tp.rank_in_group, inputs[tp.rank_in_group], sum(inputs)
        before = x.clone()
        for dim in (0, 1, 2, -1):
            joined = torch.cat(inputs, dim)
            assert_equal(result := tp.all_gather(x, dim), joined)
            assert result.is_contiguous()
            assert_equal(tp.gather(x, 1, dim), joined if rank == 1 else None)
            if x.shape[dim] % size:
                with pytest.raises(tutti.InvalidArgument, match="evenly among 3 ranks"):
                    tp.reduce_scatter(x, dim)
                continue
            assert_equal(result := tp.reduce_scatter(x, dim), total.chunk(size, dim)[rank])
            assert result.is_contiguous()
            if x.shape[dim] == sum(sizes):
                assert_equal(tp.reduce_scatterv(x, dim, sizes), total.split(sizes, dim)[rank])
                part = total.split(sizes, dim)[rank]
                assert_equal(tp.all_gatherv([part, part.int()], dim, sizes), [total, total.int()])
        assert_equal(tp.all_gatherv(x), torch.cat(inputs))
        assert_equal(x, before)
        assert tp.all_reduce(x) is x
        assert_equal(x, total)

    def main(rank):
        with worker(rank, tmp_path, tp=size) as vllm, torch.inference_mode():
            tp = vllm.get_tp_group()
            assert type(tp.device_communicator).__name__ == "TuttiCommunicator"
            assert dist.get_backend(tp.device_group) == "tutti"
            for dtype in (torch.bfloat16, torch.float16, torch.float32):
                for layout in layouts:
                    check(tp, [layout(tensor_of(r, 6, 6, 3, dtype=dtype)) for r in range(size)])
            for tokens in (0, 1, 700):  # The last is a prefill of more than 4 MiB.
                inputs = [tensor_of(r, tokens, 3072) for r in range(size)]
                total = vllm.tensor_model_parallel_all_reduce(inputs[rank].clone())
                assert_equal(total, sum(inputs))
                assert_equal(
                    vllm.tensor_model_parallel_all_gather(inputs[rank]), torch.cat(inputs, 1)
                )
            assert_equal(tp.broadcast(tensor_of(rank, 5), 2), tensor_of(2, 5))
            exchanged = tp.device_communicator.all_to_all_single(torch.arange(size) + size * rank)
            assert_equal(exchanged, torch.arange(size) * size + rank)

    # The variable is as vLLM sets it, and gives each rank all the CPUs.
    cpus = " ".join(map(str, os.sched_getaffinity(0)))
    with_vllm(
        size, main, each_with(size, {"TUTTI_TRANSPORTS": transport, "GOMP_CPU_AFFINITY": cpus})
    )


def test_parallel_layers_give_what_one_process_computes(with_vllm, tmp_path):
    shapes = (128, 16), (32, 16), (16, 32)
    table, up, down = (tensor_of(i, *shape, dtype=torch.float32) for i, shape in enumerate(shapes))
    tokens = torch.tensor([0, 127, 64, 63])

    def main(rank):
        from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
        from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

        torch.compiler.set_stance("force_eager")  # or the embedding would wait for a C++ compiler
        with worker(rank, tmp_path, tp=2), torch.no_grad():
            model = torch.nn.Sequential(
                VocabParallelEmbedding(128, 16),
                ColumnParallelLinear(16, 32, bias=False, return_bias=False),
                RowParallelLinear(32, 16, bias=False, return_bias=False),
                ColumnParallelLinear(16, 128, bias=False, return_bias=False, gather_output=True),
            )
            for layer, weight in zip(model, (table, up, down, table), strict=True):
                layer.weight_loader(layer.weight, weight)
                layer.cpu_linear = torch.nn.functional.linear  # in place of a CPU build's kernel
            assert_close(model(tokens), table[tokens] @ up.T @ down.T @ table.T)

    with_vllm(2, main)


def check_declaration(*arguments):
    """PyTorch's own check that the operator does what it declares to the compiler."""
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(torch.ops.tutti.vllm_all_reduce, arguments, test_utils=checks)


def test_a_compiled_block_gives_what_one_process_computes(with_vllm, tmp_path):
    up, down = tensor_of(0, 8, 6, dtype=torch.float32), tensor_of(1, 6, 8, dtype=torch.float32)

    def main(rank):
        with worker(rank, tmp_path, tp=2) as vllm, torch.no_grad():

            @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
            def block(x, up, down):
                partial = (x @ up).relu() @ down
                own = vllm.tensor_model_parallel_reduce_scatter(partial)
                whole = vllm.tensor_model_parallel_all_reduce(partial.T).T
                return whole + vllm.tensor_model_parallel_all_gather(own)

            for tokens in (3, 5):
                x = tensor_of(2, tokens, 8, dtype=torch.float32)
                result = block(x, up.chunk(2, 1)[rank], down.chunk(2)[rank])
                assert_equal(result, 2 * (x @ up).relu() @ down)
            tp = vllm.get_tp_group()
            check_declaration(x.T.clone(), tp.unique_name)
            # Any other call breaks the graph.
            gather = torch.compile(lambda x: tp.all_gatherv(x + 1, 0, [5, 2]) * 2, backend="eager")
            assert_equal(gather(x[: 5 - 3 * rank]), 2 * torch.cat([x, x[:2]]) + 2)

    with_vllm(2, main)


@transports
def test_a_pipeline_passes_dictionaries_and_tensors(with_vllm, tmp_path, transport):
    def batch(rank, tokens):
        return {
            "flags": tensor_of(rank, 3) > 0,
            "hidden_states": tensor_of(rank, tokens, 512),
            "residual": tensor_of(rank + 9, 512, tokens, dtype=torch.float32).T,
            "step": torch.tensor(tokens),
            "scale": None,
        }

    def main(rank):
        with worker(rank, tmp_path, tp=2, pp=2) as vllm:
            pp, tp = vllm.get_pp_group(), vllm.get_tp_group()
            for tokens in (300, 0, 1):
                if pp.is_first_rank:
                    pp.send_tensor_dict(sent := batch(rank, tokens), all_gather_group=tp)
                    sent["hidden_states"].zero_()
                pp.barrier()  # The send has not waited for its receive.
                if pp.is_last_rank:
                    received = pp.recv_tensor_dict(all_gather_group=tp)
                    assert_equal(received, expected := batch(rank - 2, tokens))
                    assert list(received) == list(expected)
                    total = sum(batch(r, tokens)["hidden_states"] for r in range(2))
                    assert_equal(tp.all_reduce(received["hidden_states"]), total)
            if pp.is_last_rank:
                pp.send(tensor_of(rank, 3, 4).T)
                pp.send_tensor_dict(batch(rank, 300))  # It is still on its way at the end.
            else:
                assert_equal(
                    pp.recv(torch.Size([4, 3]), torch.bfloat16), tensor_of(rank + 2, 3, 4).T
                )
                assert_equal(pp.recv_tensor_dict(), batch(rank + 2, 300))

    with_vllm(4, main, each_with(4, {"TUTTI_TRANSPORTS": transport}))


def test_experts_get_all_tokens_and_return_their_sums(with_vllm, tmp_path):
    tokens = [3, 1]

    def main(rank):
        from vllm.config import get_current_vllm_config
        from vllm.forward_context import get_forward_context, set_forward_context

        inputs = [
            (tensor_of(r, n, 8), tensor_of(r, n, 2).float(), tensor_of(r, n, 2).int())
            for r, n in enumerate(tokens)
        ]
        everyone = tuple(map(torch.cat, zip(*inputs, strict=True)))
        parallel = dict(data_parallel_rank=rank, enable_expert_parallel=True, is_moe_model=True)
        with worker(rank, tmp_path, dp=2, **parallel) as vllm:
            ep, counts = vllm.get_ep_group(), (tokens[rank], torch.tensor(tokens))
            with (
                set_forward_context(None, get_current_vllm_config(), *counts),
                get_forward_context().dp_metadata.sp_local_sizes(1),
            ):
                assert_equal(ep.dispatch(*inputs[rank]), everyone)
                assert_equal(ep.dispatch_router_logits(*inputs[rank][:2]), everyone[:2])
                assert_equal(ep.combine(everyone[0] * (rank + 1)), 3 * inputs[rank][0])
                output = torch.empty_like(inputs[rank][0])
                ep.combine_into_output(everyone[0], output)
                assert_equal(output, 2 * inputs[rank][0])

    with_vllm(2, main)


def test_a_stateless_group_runs_on_tutti(with_vllm):
    port = ranks.reserved_port()

    def main(rank):
        from vllm.distributed import utils

        group = utils.stateless_init_torch_distributed_process_group(
            "127.0.0.1", port, rank, 2, "tutti", group_name="stateless"
        )
        dist.all_reduce(x := torch.tensor([rank + 1]), group=group)
        utils.stateless_destroy_torch_distributed_process_group(group)
        return x.item()

    assert with_vllm(2, main) == [3, 3]


def test_batch_invariance_fixes_the_order_of_a_sum(with_vllm, tmp_path):
    inputs = torch.randn(3, 300, 1024, generator=torch.Generator().manual_seed(0))

    def main(rank):
        with worker(rank, tmp_path, tp=3) as vllm:
            for tokens in (1, 300):
                a, b, c = mine = inputs[:, :tokens]
                assert_equal(vllm.tensor_model_parallel_all_reduce(mine[rank].clone()), a + b + c)

    with_vllm(3, main, each_with(3, {"VLLM_BATCH_INVARIANT": "1", "TUTTI_ALGORITHM": "ring"}))


def test_an_idle_stage_sleeps_past_the_timeout(with_vllm, tmp_path):
    def main(rank):
        with worker(rank, tmp_path, pp=2, distributed_timeout_seconds=2) as vllm:
            pp = vllm.get_pp_group()
            if rank == 0:
                time.sleep(3)
                return pp.send_tensor_dict({"x": torch.ones(1)})
            start = time.process_time()
            assert_equal(pp.recv_tensor_dict(), {"x": torch.ones(1)})
            assert time.process_time() - start < 0.5

    with_vllm(2, main)


@transports
def test_a_dead_rank_is_named_to_the_others(with_vllm, tmp_path, transport):
    def main(rank):
        with worker(rank, tmp_path, tp=2, pp=2) as vllm:
            if rank == 1:
                os._exit(0)  # With no word to the others, as if it were killed.
            if rank == 2:
                return None
            with pytest.raises(tutti.PeerLost) as caught:
                if rank == 0:
                    vllm.tensor_model_parallel_all_reduce(torch.ones(4))
                else:
                    vllm.get_pp_group().recv_tensor_dict()
            return str(caught.value)

    texts = with_vllm(4, main, each_with(4, {"TUTTI_TRANSPORTS": transport}))
    assert "vLLM tp:0" in texts[0] and "rank 1" in texts[0]
    assert "vLLM pp:0" in texts[3] and "rank 0" in texts[3]


@pytest.mark.parametrize(
    ("variables", "settings"),
    [
        ({}, {}),
        ({"OMP_PLACES": "cores"}, {}),
        (
            {"KMP_AFFINITY": "granularity=fine,explicit,proclist=[4,5]"},
            {"cpus": [4, 5], "threads": 2},
        ),
        ({"GOMP_CPU_AFFINITY": "4 5 6"}, {"cpus": [4, 5, 6], "threads": 3}),
        ({"OMP_PLACES": str({*range(20)}).replace(" ", "")}, {"cpus": [*range(20)], "threads": 16}),
        ({"GOMP_CPU_AFFINITY": "4 5", "TUTTI_THREADS": "1"}, {"cpus": [4, 5]}),
        ({"GOMP_CPU_AFFINITY": "4 5", "TUTTI_CPUS": "7"}, {}),
    ],
)
def test_tutti_uses_the_cores_that_vllm_gave_the_worker(variables, settings):
    with mock.patch.dict(os.environ, variables, clear=True):
        assert binding_settings(spins=False) == settings
