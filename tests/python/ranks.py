"""Runs a function on several ranks, and gives its results in rank order.

Processes are forked from a server that has already imported PyTorch, so they start in milliseconds.
No launcher watches them: a rank that hangs after another has died is seen to hang.
"""

import contextlib
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from datetime import timedelta
from pathlib import Path

import cloudpickle

import tutti

LIMIT = 240  # seconds, after which ranks count as hanging
PROGRAMS = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["warm_up"])
_port_holders = []


def reserved_port():
    """A port that only a listener with SO_REUSEADDR can take, for as long as a test may need it.

    A port that is merely free could go to any connection before its listener starts.
    """
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    _port_holders.append(holder)
    if len(_port_holders) > 32:
        _port_holders.pop(0).close()
    return holder.getsockname()[1]


def await_file(path):
    while not path.exists():
        time.sleep(0.01)


def when_blocked(handler):
    """Runs `handler` once as a signal handler, when the main thread next blocks inside tutti."""
    package, positions = str(Path(tutti.__file__).parent), []

    def tick(_number, frame):
        positions.append((frame, frame.f_lasti))
        if positions[-3:] == [positions[-1]] * 3 and frame.f_code.co_filename.startswith(package):
            positions.clear()
            handler()
        else:
            signal.setitimer(signal.ITIMER_REAL, 0.01)

    signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, 0.01)


def _run_rank(pickled, rank, variables, pipe):
    os.environ.update(variables)
    faulthandler.dump_traceback_later(LIMIT - 1)
    try:
        outcome = True, cloudpickle.loads(pickled)(rank)
    except BaseException:
        outcome = False, f"rank {rank}: {traceback.format_exc()}"
    pipe.send_bytes(cloudpickle.dumps(outcome))


def job_variables(size):
    """For each rank, what a launcher would set."""
    address = f"127.0.0.1:{reserved_port()}"
    return [
        {"TUTTI_RANK": str(rank), "TUTTI_SIZE": str(size), "TUTTI_ADDRESS": address}
        for rank in range(size)
    ]


def in_processes(size, function, variables=None, fresh=False):
    """Runs function(rank) in `size` processes. A rank that exits with status 0 gives None.

    CUDA does not survive a fork, and so needs `fresh` interpreters.
    """
    context = multiprocessing.get_context("spawn") if fresh else _server
    pickled = cloudpickle.dumps(function)
    processes, pipes, outcomes = [], {}, {}
    try:
        for rank in range(size):
            ours, theirs = context.Pipe(duplex=False)
            arguments = pickled, rank, variables[rank] if variables else {}, theirs
            processes.append(context.Process(target=_run_rank, args=arguments))
            processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        deadline = time.monotonic() + LIMIT
        while pipes:
            ready = multiprocessing.connection.wait(pipes, deadline - time.monotonic())
            assert ready, f"ranks {sorted(pipes.values())} hang; the others gave {outcomes}"
            for pipe in ready:
                rank = pipes.pop(pipe)
                with pipe, contextlib.suppress(EOFError):
                    outcomes[rank] = cloudpickle.loads(pipe.recv_bytes())
                if not outcomes.setdefault(rank, (True, None))[0]:
                    deadline = min(deadline, time.monotonic() + 10)
        failures = [text for succeeded, text in outcomes.values() if not succeeded]
        assert not failures, "\n".join(failures)
        for process in processes:
            process.join(LIMIT)
        assert [process.exitcode for process in processes] == [0] * size
        return [outcomes[rank][1] for rank in range(size)]
    finally:
        for process in processes:
            process.kill()
            process.join()


def on_processes(size, function, **settings):
    """Runs function(group) with processes as ranks."""

    def rank(_):
        with tutti.init(**settings) as group:
            return function(group)

    return in_processes(size, rank, job_variables(size))


def on_threads(size, function, **settings):
    """Runs function(group) with threads as ranks."""
    return tutti.Threads(size, **settings).run(function)


def on_torch(size, function, backend="tutti", timeout=60, **keywords):
    """Runs function(rank, size) in processes that have a default process group."""

    def rank(rank):
        import torch.distributed as dist

        limit = timedelta(seconds=timeout)
        dist.init_process_group(backend, f"file://{folder}/store", limit, size, rank, **keywords)
        if "gloo" in backend:  # Gloo's init fails if a peer exits before all have connected.
            Path(folder, str(rank)).touch()
            for other in range(size):
                await_file(Path(folder, str(other)))
        result = function(rank, size)
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    with tempfile.TemporaryDirectory() as folder:
        return in_processes(size, rank)


@contextlib.contextmanager
def interpreters(source, variables, unbuffered=True):
    """Fresh interpreters that run `source`, one for each set of variables."""
    command = [sys.executable, *["-u"] * unbuffered, "-c", textwrap.dedent(source)]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with contextlib.ExitStack() as stack:
        processes = []
        for own in variables:
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=os.environ | own, **pipes))
            )
            stack.callback(processes[-1].kill)
        yield processes


def ends_of(processes):
    """The status, stdout and stderr of each of `interpreters`, whose stdin stays open meanwhile."""
    return [(one.wait(LIMIT), one.stdout.read(), one.stderr.read()) for one in processes]


def cause_in(errors):
    """The line with which compat/mpi has ended a rank. Another thread may log after it."""
    [line] = [line for line in errors.splitlines() if re.match(r"tutti: rank \d+ ends: ", line)]
    return line


def output_of(*command, **keywords):
    """The stdout of a command that must succeed. A hung launcher gets SIGTERM, to end its ranks."""
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen([str(word) for word in command], **pipes, **keywords) as process:
        try:
            output, errors = process.communicate(timeout=LIMIT)
        finally:
            process.terminate()
    assert process.returncode == 0, output + errors
    return output
