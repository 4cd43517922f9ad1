"""JAX's own wheel on tutti. test_mpi.py has what it shares with MLX, such as lost ranks."""

import os
import sys

import numpy as np
import pytest
from ranks import PROGRAMS, ROOT, ends_of, interpreters, job_variables, output_of


@pytest.mark.parametrize("size", [3, 4], ids=["a line", "a grid"])
def test_collectives_give_what_they_give_in_one_process(size, tmp_path):
    program = ROOT / "tests/python/jax_ranks.py"
    (alone := tmp_path / "alone").mkdir()
    (together := tmp_path / "together").mkdir()
    output_of(sys.executable, program, alone, env=os.environ | {"JAX_NUM_CPU_DEVICES": str(size)})
    output_of(PROGRAMS / "tutti-run", "-n", size, sys.executable, program, together, cwd=tmp_path)
    for device in range(size):
        expected, results = (np.load(folder / f"{device}.npz") for folder in (alone, together))
        assert results.files == expected.files and len(results.files) > 70
        for name in expected.files:
            np.testing.assert_array_equal(results[name], expected[name], name)


def test_each_notation_for_groups_is_read():
    source = """
        from tutti.jax._hlo import parse_groups

        for text, groups in {
            "": [[0, 1, 2, 3]],
            "{}, dimensions={0}": [[0, 1, 2, 3]],
            "{{3,0},{1},{2}}, dimensions={0}": [[3, 0], [1], [2]],
            "[2,2]<=[4]": [[0, 1], [2, 3]],
            "[2,3]<=[3,2]T(1,0), x": [[0, 2, 4], [1, 3, 5]],
            "mesh['a'=2,'b'=3] {'a'}": [[0, 3], [1, 4], [2, 5]],
            "mesh['a'=2,'b'=2] {'b','a'}": [[0, 2, 1, 3]],
            "mesh['a'=1,'b'=2,'c'=2] {'a','b'}": [[0, 2], [1, 3]],
            "mesh['a'=8] {'a':(2)2}": [[0, 2], [1, 3], [4, 6], [5, 7]],
            "mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'b'}": [[0, 2], [1, 3]],
            "mesh['a'=2,'b'=2], device_ids=(3,0,1,2) {'b'}": [[3, 0], [1, 2]],
        }.items():
            assert parse_groups(text, 4) == groups, text
    """
    with interpreters(source, [{}]) as processes:
        assert ends_of(processes) == [(0, "", "")]


def test_limits_raise_and_a_rank_that_exits_first_finishes_its_calls(tmp_path):
    source = """
        import os, time
        import tutti.jax  # before jax, which needs no symbol table
        import jax, pytest

        world = tutti.jax.init(timeout=50)
        assert tutti.jax.init() is world is tutti.init() and "MPITRAMPOLINE_LIB" not in os.environ

        mesh = jax.make_mesh((2,), ("i",))
        rows = jax.NamedSharding(mesh, jax.P("i"))

        def mapped(function):
            specs = dict(in_specs=rows.spec, out_specs=rows.spec)
            return jax.jit(jax.shard_map(function, mesh=mesh, **specs))

        def compiled(function, elements):
            x = jax.ShapeDtypeStruct((2, elements), "float32", sharding=rows)
            return mapped(function).lower(x).compile()

        psum = lambda x: jax.lax.psum(x, "i")
        swap = lambda x: jax.lax.ppermute(x, "i", [(0, 1), (1, 0)])
        compiled(psum, 2**31 - 1), compiled(swap, 2**29 - 1)
        with pytest.raises(tutti.Unsupported, match="elements to all-reduce, not 4294967297"):
            compiled(psum, 2**32 + 1)
        with pytest.raises(tutti.Unsupported, match="bytes to collective-permute"):
            compiled(swap, 2**30 + 1)
        with pytest.raises(jax.errors.JaxRuntimeError, match="f16"):
            mapped(psum)(jax.numpy.ones(2, "float16", device=rows)).block_until_ready()

        x, twice = jax.numpy.ones((2, 10**6), device=rows), mapped(lambda x: swap(psum(x)))
        twice(x).block_until_ready()
        if world.rank == 0:
            time.sleep(0.3)
        for _ in range(5):
            x = twice(x)
        if world.rank == 0:
            print(x.addressable_data(0)[0, 0])
    """
    (folder := tmp_path / ("long" * 40)).mkdir()
    variables = [own | {"TMPDIR": str(folder)} for own in job_variables(2)]
    with interpreters(source, variables) as processes:
        assert ends_of(processes) == [(0, "32.0\n", ""), (0, "", "")]
    assert list(folder.iterdir()) == []


def test_several_devices_in_a_process_are_refused():
    source = """
        import jax, tutti.jax
        tutti.jax.init()
        rows = jax.NamedSharding(jax.make_mesh((4,), ("i",)), jax.P("i"))
        jax.numpy.ones(4, device=rows).sum()
    """
    variables = [own | {"JAX_NUM_CPU_DEVICES": "2"} for own in job_variables(2)]
    with interpreters(source, variables) as processes:
        for status, _, errors in ends_of(processes):
            assert status == 1 and "need one CPU device in each process" in errors
