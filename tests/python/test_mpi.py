"""What JAX and MLX share, since both run on compat/mpi: training, and the end of a job."""

import re
import sys

import pytest
from ranks import PROGRAMS, ROOT, cause_in, ends_of, interpreters, job_variables, output_of

# Each defines `rank`, and `total`, which gives the sum of a 1 from each rank.
STARTS = {
    "jax": """if True:
        import jax, tutti.jax
        rank = tutti.jax.init().rank
        size = jax.device_count()
        rows = jax.NamedSharding(jax.make_mesh((size,), ("i",)), jax.P("i"))
        ones = jax.make_array_from_process_local_data(rows, __import__("numpy").ones(1, "f"))
        total = lambda: int(ones.sum())
""",
    "mlx": """if True:
        import mlx.core as mx, tutti.mlx
        rank = tutti.mlx.init().rank()
        total = lambda: mx.distributed.all_sum(mx.array(1)).item()
""",
}
frameworks = pytest.mark.parametrize("framework", STARTS)


def test_importing_tutti_loads_no_framework():
    loaded = output_of(sys.executable, "-c", "import sys, tutti; print(*sys.modules)").split()
    assert not {"jax", "jaxlib", "mlx", "torch", "vllm", "tutti._mpi"} & set(loaded)


@frameworks
def test_without_a_launcher_strict_is_an_error(framework):
    with interpreters(f"import tutti; tutti.{framework}.init(strict=True)", [{}]) as processes:
        [(status, _, errors)] = ends_of(processes)
    assert status == 1 and "strict" in errors.splitlines()[-1]


@pytest.mark.parametrize(
    "framework, launcher",
    [
        (
            "jax",
            ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", 3, sys.executable],
        ),
        ("mlx", [PROGRAMS / "tutti-run", "-n", 8, sys.executable]),
    ],
)
def test_training_gives_the_loss_of_a_single_process(framework, launcher, tmp_path):
    def losses(*command):
        output = output_of(*command, ROOT / f"examples/train_{framework}.py", cwd=tmp_path)
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    alone = losses(sys.executable)
    assert len(alone) == 5 and alone[-1] < alone[0] / 5
    assert losses(*launcher) == pytest.approx(alone, rel=1e-4)


@frameworks
@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_is_named_by_one_that_calls_and_one_that_does_not(framework, victim):
    source = "print(total())\ntotal() if rank == 1 else input()"
    # Neither a buffered line nor the setting `survive` may hide anything.
    variables = [own | {"TUTTI_SURVIVE": str(victim // 2)} for own in job_variables(3)]
    with interpreters(STARTS[framework] + source, variables, unbuffered=False) as processes:
        assert [process.stdout.readline() for process in processes] == ["3\n"] * 3
        (killed := processes.pop(victim)).kill()
        for status, output, errors in ends_of(processes):
            assert (status, output) == (1, "")
            assert re.search(rf"rank {victim} \(host \S+, pid {killed.pid}\)", cause_in(errors))


@pytest.mark.parametrize(
    "framework, ending, status, phrase",
    [
        ("jax", "raise ValueError('no data')", 1, "aborted: ValueError: no data"),
        ("jax", "exit()", 0, "rank 1"),
        ("mlx", "exit(3)", 3, "aborted: it exits with status 3"),
        ("mlx", "exit()", 0, "rank 1"),
    ],
)
def test_a_rank_that_ends_early_leaves_no_other_waiting(framework, ending, status, phrase):
    source = f"total()\nif rank == 1: {ending}\nprint(total())"
    with interpreters(STARTS[framework] + source, job_variables(2)) as processes:
        waiting, early = ends_of(processes)
    assert waiting[:2] == (1, "") and phrase in cause_in(waiting[2]), waiting
    assert early[0] in (status, 1 if status == 0 else status)


def test_a_jax_rank_that_exits_leaves_none_waiting_on_the_tutti_group():
    source = "import tutti; world = tutti.jax.init()\nif world.rank == 0: world.barrier()"
    with interpreters(source, job_variables(2)) as processes:
        status, _, errors = ends_of(processes)[0]
    assert status == 1 and "PeerLost: rank 1" in cause_in(errors)


def test_a_program_with_both_frameworks_and_work_after_its_last_line_ends_well():
    source = """
        import atexit, sys, threading, time
        import jax, mlx.core as mx, tutti.jax, tutti.mlx

        def total(count):
            return int(jax.numpy.ones(2 * count, out_sharding=jax.P("i")).sum())

        def late():
            time.sleep(0.2)
            with jax.set_mesh(jax.sharding.Mesh(jax.devices()[::-1], "i", mesh.axis_types)):
                print(total(1))

        def last():
            print(total(2))
            x = mx.ones((500, 500))
            for _ in range(10 * rank):
                x = x @ x / 500
            x = mx.distributed.all_sum(x)
            mx.async_eval(x) if rank else print(x[0, 0].item())

        atexit.register(last)
        rank = tutti.mlx.init().rank()
        tutti.jax.init()
        jax.set_mesh(mesh := jax.make_mesh((2,), ("i",)))
        sys.last_value = AssertionError()  # as pytest leaves it after an expected failure
        threading.Thread(target=late).start()
    """
    with interpreters(source, job_variables(2)) as processes:
        assert ends_of(processes) == [(0, "2\n4\n2.0\n", ""), (0, "2\n4\n", "")]


def test_a_rank_may_exit_while_others_go_on():
    source = """if True:
        part = mx.distributed.init().split(rank // 2)
        if rank < 2:
            input()
            print(mx.distributed.all_sum(mx.array(1), group=part).item())
    """
    with interpreters(STARTS["mlx"] + source, job_variables(3)) as processes:
        assert ends_of(processes[2:]) == [(0, "", "")]
        for process in processes[:2]:
            print(file=process.stdin, flush=True)
        assert ends_of(processes[:2]) == [(0, "2\n", "")] * 2


@pytest.mark.parametrize("function", ["MPI_Bcast", "MPIABI_Bcast"])
def test_any_other_function_fails_with_its_name(function):
    source = f"from tutti import _mpi; _mpi.library.{function}(); print('it has returned')"
    with interpreters(source, [{}]) as processes:
        [(status, output, errors)] = ends_of(processes)
    assert (status, output) == (1, "") and "MPI_Bcast is not implemented" in errors
