"""A process's life: installing, joining, Ctrl-C, forks and exit."""

import ast
import importlib.metadata
import inspect
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from ranks import PROGRAMS, ROOT, in_processes, interpreters, job_variables, output_of

import tutti


def unlogged(size):
    """For jobs that fail on purpose, whose stderr must then have nothing from Python."""
    return [variables | {"TUTTI_LOG": "off"} for variables in job_variables(size)]


def test_the_package_imports_no_pytorch():
    source = "import sys, tutti; tutti.init().allreduce(1); print('torch' in sys.modules)"
    assert output_of(sys.executable, "-c", source) == "False\n"
    assert tutti.__version__ == importlib.metadata.version("tutti-ccl")


def test_the_programs_are_on_the_path():
    example = output_of(
        PROGRAMS / "tutti-run", "-n", 3, sys.executable, ROOT / "examples/arrays.py"
    )
    assert "rank 2 of 3: the line is y = 3.00 x + 1.00" in example
    heat = output_of(PROGRAMS / "tutti-run", "-n", 3, sys.executable, ROOT / "examples/heat.py")
    assert "rank 2 has cells 67 to 99" in heat and "the same as in one process: True" in heat
    perf = output_of(PROGRAMS / "tutti-run", "-n", 2, PROGRAMS / "all_reduce_perf", "-e", 8)
    assert "# Collective test concluded: all_reduce_perf" in perf


def test_the_public_types_match_the_code():
    stub = ast.parse(Path(tutti.__file__).with_suffix(".pyi").read_text())
    for declared in (node for node in stub.body if isinstance(node, ast.ClassDef)):
        real = vars(getattr(tutti, declared.name))
        methods = [node for node in declared.body if isinstance(node, ast.FunctionDef)]
        assert {name for name in real if name[0] != "_"} <= {node.name for node in methods}
        for node in methods:
            code = inspect.getfullargspec(getattr(real[node.name], "fget", real[node.name]))
            assert [argument.arg for argument in node.args.args] == code.args
            assert [argument.arg for argument in node.args.kwonlyargs] == code.kwonlyargs


def test_no_launcher_gives_a_group_of_one():
    def rank(_):
        with pytest.raises(tutti.InvalidArgument, match="strict"):
            tutti.init(strict=True)
        group = tutti.init()
        assert (group.rank, group.size) == (0, 1)
        x = np.arange(6.0).reshape(3, 2)
        for (
            name
        ) in "allreduce reduce broadcast reduce_scatter allgather gather scatter alltoall".split():
            assert np.array_equal(getattr(group, name)(x), x)
        with pytest.raises(tutti.InvalidArgument, match="strict"):
            tutti.init(strict=True)
        assert tutti.init() is group

    in_processes(1, rank)


@pytest.mark.parametrize("size", [1, 2])
def test_init_gives_one_group_until_it_is_closed(size):
    def rank(_):
        settings = {"timeout": timedelta(minutes=1), "transports": ["tcp"], "reproducible": True}
        group = tutti.init(**settings, spin=None)
        assert tutti.init(strict=True) is group and tutti.init(**settings) is group
        with pytest.warns(RuntimeWarning, match="ignores silence"):
            assert tutti.init(silence=5) is group
        with pytest.raises(tutti.InvalidArgument, match="colour"):
            tutti.init(colour=1)
        group.barrier()
        group.close()
        with tutti.init() as again:
            assert again is not group and again.allreduce(1) == size

    in_processes(size, rank, job_variables(size))


def test_ranks_join_by_a_ticket(tmp_path):
    def rank(rank):
        if rank == 0:
            (tmp_path / "new").write_text(tutti.create_ticket())
            (tmp_path / "new").rename(tmp_path / "ticket")
        while not (tmp_path / "ticket").exists():
            time.sleep(0.01)
        with tutti.init(rank=rank, size=2, ticket=(tmp_path / "ticket").read_text()) as group:
            return group.allgather(rank).tolist()

    assert in_processes(2, rank) == [[0, 1]] * 2


@pytest.mark.parametrize(
    "wait",
    [
        "tutti.init()",
        "group.barrier()",
        "group.recv(3, 'f4', 1)",
        "group.allreduce(1, async_op=True).wait()",
        "group.recv(3, 'f4', 1, async_op=True).done(60)",
        "group.barrier(async_op=True), group.close()",
        "tutti.Threads(2).run(lambda group: group.recv(3, 'f4', 1 - group.rank))",
    ],
)
def test_ctrl_c(wait):
    source = f"""
        import os, signal, sys, threading, time, tutti
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if {wait != "tutti.init()"}:
            group = tutti.init()
        if os.environ["TUTTI_RANK"] == "1":
            sys.exit(sys.stdin.read() or 0)
        threading.Timer(0.3, print, ["waiting"]).start()  # it runs only if the wait frees the GIL
        try:
            {wait}
        except KeyboardInterrupt:
            print("interrupted")
    """
    with interpreters(source, unlogged(2)) as (waiter, _):
        assert waiter.stdout.readline() == "waiting\n"
        waiter.send_signal(signal.SIGINT)
        assert waiter.communicate(timeout=10) == ("interrupted\n", "")
        assert waiter.returncode == 0


def test_a_signal_handler_may_close_the_group_and_exit():
    source = """
        import signal, sys, threading, tutti
        group = tutti.init()
        if group.rank == 1:
            sys.exit(sys.stdin.read() or 0)
        signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
        signal.signal(signal.SIGTERM, lambda *_: (group.close(), sys.exit(7)))
        threading.Timer(0.3, print, ["waiting"]).start()
        group.barrier()
    """
    with interpreters(source, unlogged(2)) as (waiter, _):
        assert waiter.stdout.readline() == "waiting\n"
        waiter.send_signal(signal.SIGUSR1)
        assert waiter.stdout.readline() == "handled\n"
        waiter.terminate()
        assert waiter.communicate(timeout=10) == ("", "")
        assert waiter.returncode == 7


@pytest.mark.parametrize(
    "last",
    [
        "group.allreduce(numpy.ones(2**22), async_op=True)",
        "group.recv(3, 'f4', 1 - group.rank, async_op=True)",
        "group.on_abort(print); group.split(0)",
        "alone = group.split(group.rank); alone.on_abort(threading.Event().wait); alone.abort()",
        "in_background(lambda: group.recv(3, 'f4', 1 - group.rank))",
        "in_background(lambda: [group.allreduce(numpy.ones(999)) for _ in range(10**7)])",
    ],
)
def test_exit_with_work_in_flight(last):
    source = f"""
        import contextlib, threading, time, numpy, tutti
        def in_background(function):
            threading.Thread(target=quietly, args=[function], daemon=True).start()
            time.sleep(0.1)
        def quietly(function):
            with contextlib.suppress(tutti.Error):
                function()
        group = tutti.init()
        group.barrier()
        {last}
    """
    with interpreters(source, unlogged(2)) as processes:
        for process in processes:
            assert process.communicate(timeout=30)[1] == ""
            assert process.returncode == 0


def test_a_send_is_delivered_though_its_sender_exits():
    source = """
        import numpy, tutti
        group = tutti.init(transports="tcp")
        if group.rank == 0:
            group.recv((), int, 1)
            group.send(numpy.ones(2**18), 1, async_op=True)
        else:
            work = group.recv(2**18, "f8", 0, async_op=True)
            group.send(0, 0)
            print(work.wait().sum())
    """
    with interpreters(source, job_variables(2)) as (_, receiver):
        assert receiver.communicate(timeout=60) == ("262144.0\n", "")


def test_a_forked_child_that_exits_leaves_the_job_alone():
    source = """
        import os, sys, warnings, tutti
        warnings.simplefilter("ignore", DeprecationWarning)  # of forks beside threads
        group = tutti.init()
        group.on_abort(print)
        work = group.allreduce(1, async_op=True)
        if os.fork() == 0:
            sys.exit()
        print(os.wait()[1], work.wait(), group.allreduce(2))
        group.close()
    """
    with interpreters(source, job_variables(2)) as processes:
        for process in processes:
            assert process.communicate(timeout=60) == ("0 2 4\n", "")
