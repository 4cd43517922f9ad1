"""MLX's own wheel on tutti. test_mpi.py has what it shares with JAX, such as lost ranks."""

import json
import os
import subprocess

import pytest
from ranks import (
    PROGRAMS,
    ROOT,
    cause_in,
    ends_of,
    interpreters,
    job_variables,
    output_of,
    reserved_port,
)

START = "import mlx.core as mx, tutti.mlx; world = tutti.mlx.init(); dist = mx.distributed\n"


def mlx_launch(size, *command, **keywords):
    """mlx.launch gives the status 0 whatever its ranks do, so callers check the output."""
    launcher = [PROGRAMS / "mlx.launch", "-n", size, "--starting-port", reserved_port()]
    return output_of(*launcher, *command, stdin=subprocess.PIPE, **keywords)


def test_all_of_mx_distributed_under_its_own_launcher(tmp_path):
    # MLX's ranks would race to write a compiled kernel to one file.
    own_folder = 'export TMPDIR=$(mktemp -d -p .); exec "$@" 2>&1'
    program = [PROGRAMS / "python", ROOT / "tests/python/mlx_ranks.py"]
    output = mlx_launch(8, "--", "/bin/sh", "-c", own_folder, "sh", *program, cwd=tmp_path)
    assert sorted(output.splitlines()) == [f"rank {rank} of 8 has passed" for rank in range(8)]


def test_one_rank_under_its_own_launcher(tmp_path):
    (program := tmp_path / "one.py").write_text(START + "print(dist.all_sum(mx.array(5)).item())")
    assert mlx_launch(1, PROGRAMS / "python", program) == "5\n"


@pytest.mark.parametrize(
    "call, phrases",
    [
        ("dist.all_sum(mx.ones(5 if odd else 4))", ["MPI_Allreduce", "rank 2", "5", "4"]),
        ("dist.all_gather(mx.ones(4, mx.float16 if odd else mx.bfloat16))", ["rank 2", " float16"]),
        (
            "(dist.all_min if odd else dist.all_max)(mx.ones(4, mx.float16))",
            ["rank 2", "min", "max"],
        ),
        (
            "dist.all_sum(mx.ones(5 if odd else 4), group=world.split(world.rank() % 2))",
            ["ranks 0,2"],
        ),
        (
            "dist.recv((5,), mx.float32, 0) if odd else dist.send(mx.ones(4), 2)",
            ["MPI_Recv", "rank 0"],
        ),
    ],
    ids=["count", "type", "operator", "in a part", "message"],
)
def test_a_rank_that_differs_is_named_and_no_array_is_given(call, phrases):
    source = f"{START}odd = world.rank() == 2\nmx.eval({call})\nprint('an array')\ninput()"
    with interpreters(source, job_variables(3)) as processes:
        ends = ends_of(processes)
    assert ends[2][1] == ""
    for status, _, errors in ends:
        assert status == 1 and all(phrase in cause_in(errors) for phrase in phrases), errors


def test_an_array_past_the_limit_of_mpi_is_refused():
    source = """if True:
        import pytest
        huge = mx.broadcast_to(mx.array(1, mx.uint8), (2**16 + 1, 2**16))
        for call in [dist.all_sum, dist.all_min, dist.all_max, dist.all_gather]:
            with pytest.raises(tutti.Unsupported, match="at most 2147483647 elements"):
                call(huge)
        with pytest.raises(tutti.Unsupported):
            dist.send(huge, 1 - world.rank())
    """
    with interpreters(START + source, job_variables(2)) as processes:
        assert ends_of(processes) == [(0, "", "")] * 2


def test_calls_that_are_queued_at_exit_are_made():
    source = """if True:
        x = mx.ones((500, 500))
        for _ in range(10 * world.rank()):
            x = x @ x / 500
        total = dist.all_sum(x, group=world.split(0))
        mx.async_eval(total) if world.rank() else print(total[0, 0].item())
    """
    with interpreters(START + source, job_variables(2)) as processes:
        assert ends_of(processes) == [(0, "2.0\n", ""), (0, "", "")]


def test_init_says_if_mlx_has_another_backend_already(tmp_path):
    hostfile = tmp_path / "hosts.json"
    hostfile.write_text(json.dumps([[f"127.0.0.1:{reserved_port()}"] for _ in range(2)]))
    ring = [{"MLX_HOSTFILE": str(hostfile), "MLX_RANK": str(rank)} for rank in range(2)]
    variables = [own | more for own, more in zip(job_variables(2), ring, strict=True)]
    source = "import mlx.core as mx; mx.distributed.init(strict=True)\n" + START
    with interpreters(source, variables) as processes:
        ends = ends_of(processes)
    assert [status for status, _, _ in ends] == [1, 1]
    assert any("MLX has already chosen another backend" in errors for _, _, errors in ends)


def test_the_library_serves_mlx_without_the_python_package():
    import tutti

    library = {"MLX_MPI_LIBNAME": os.path.join(tutti.__path__[0], "lib/libtutti_mpi.so")}
    source = "import mlx.core as mx; print(mx.distributed.all_sum(mx.array(3)).item())"
    with interpreters(source, [own | library for own in job_variables(2)]) as processes:
        assert ends_of(processes) == [(0, "6\n", "")] * 2
