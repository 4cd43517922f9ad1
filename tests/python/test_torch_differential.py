"""Whatever Gloo accepts gives the same result on tutti.

DIFFERENTIAL_SEEDS=100:400 runs those seeds in place of the usual ones.
"""

import collections
import faulthandler
import functools
import os
import pickle
import tempfile
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import on_torch
from torch_programs import Program, compiled_program, eager_program, make_groups
from torch_steps import KINDS, TIMEOUT, Failed, Step

EAGER_SEEDS, COMPILED_SEEDS = range(4), range(1)
if seeds := os.environ.get("DIFFERENTIAL_SEEDS"):
    EAGER_SEEDS = COMPILED_SEEDS = range(*map(int, seeds.split(":")))

# How long a rank whose step has failed waits for the others, which may be waiting for that rank.
GRACE = timedelta(seconds=0.5)

MAX_LINES = 6  # of the report on one step

# `seen` is a Failed, or what the step noted. It is None on a rank that had no part in the step.
Outcome = collections.namedtuple("Outcome", "choices seen")
ENDED = Outcome({}, Failed("the process ended or hung"))


def run_step(program, index, groups, contiguous):
    """The outcome, and how this rank's groups fare: "unused", "used", "refused" or "spoiled"."""
    kind, traits = KINDS[program.kinds[index]]
    step = None
    try:
        step = Step(f"{program.seed} {index}", groups, traits, program.compiler, contiguous)
        if ("peers" in traits and step.size == 1) or ("members" in traits and not step.is_member):
            return Outcome(step.choices, None), "unused"
        return Outcome(step.choices, step.run(kind)), "used" if step.is_member else "unused"
    except Exception as error:
        frames = "".join(traceback.format_tb(error.__traceback__, -3))
        outcome = Outcome(step.choices if step else {}, Failed(f"{frames}{error!r:.400}"))
        if not (step and step.is_member):
            return outcome, "unused"
        return outcome, "spoiled" if step.pending else "refused"


def run_rank(program, backend, indices, contiguous, folder, rank, size):
    """Logs the steps' outcomes, and leaves as soon as the ranks' groups may be out of step."""
    warnings.simplefilter("ignore")
    referee = dist.ProcessGroupGloo(dist.FileStore(f"{folder}/store", size), rank, size)
    groups = make_groups(program.seed, size)
    referee.barrier().wait()
    with open(f"{folder}/{rank}", "wb", buffering=0) as log:
        for index in indices:
            faulthandler.dump_traceback_later(1.5 * TIMEOUT.total_seconds(), exit=True)
            log.write(pickle.dumps((index, ENDED)))
            outcome, state = run_step(program, index, groups, contiguous)
            log.write(pickle.dumps((index, outcome)))
            votes = torch.tensor([state == "used", state == "refused", state == "spoiled"])
            try:
                work = referee.allreduce([votes], dist.ReduceOp.MAX)
                work.wait(GRACE if state in ("refused", "spoiled") else 2 * TIMEOUT)
            except RuntimeError:
                os._exit(0)
            # Only Gloo is sure to go on, and only after a call that all its ranks have refused.
            used, refused, spoiled = votes.tolist()
            if spoiled or (refused and (used or backend != "gloo")):
                os._exit(0)


def read_log(path):
    outcomes = {}
    with path.open("rb") as log:
        while log.peek():
            index, outcomes[index] = pickle.load(log)
    return outcomes


def run(program, backend, indices, contiguous=False):
    """The ranks' outcomes for each step. New processes take over after a step ends the old ones."""
    outcomes = {}
    while left := [index for index in indices if index not in outcomes]:
        with tempfile.TemporaryDirectory() as folder:
            job = functools.partial(run_rank, program, backend, left, contiguous, folder)
            crash = None
            try:
                on_torch(program.size, job, backend, TIMEOUT.total_seconds())
            except AssertionError as error:
                crash = error
            logs = [read_log(path) for path in sorted(Path(folder).glob("[0-9]"))]
        begun = sorted(set().union(*logs))
        outcomes |= {index: [log.get(index, ENDED) for log in logs] for index in begun}
        if crash and not (begun and has_failed(outcomes[begun[-1]])):
            raise crash
    return outcomes


def has_failed(outcomes):
    return any(isinstance(outcome.seen, Failed) for outcome in outcomes)


def differences(on_tutti, *on_gloo):
    """Lines for what tutti's ranks saw, and Gloo's ranks saw in none of the given runs."""
    if has_failed(on_tutti):
        ranks = enumerate(on_tutti)
        return [f"rank {rank}: {seen}" for rank, (_, seen) in ranks if isinstance(seen, Failed)]
    lines = []
    for rank, (_, seen) in enumerate(on_tutti):
        for name in on_gloo[0][rank].seen or ():
            actual = seen.get(name)
            expected = [outcomes[rank].seen.get(name) for outcomes in on_gloo]
            if not isinstance(expected[0], Failed) and actual not in expected:
                lines.append(f"rank {rank}, {name}:\n   gloo: {expected[-1]}\n  tutti: {actual}")
    return lines


@functools.cache
def compare(program):
    """The kinds of the steps that were compared, and a report for each step that differs."""
    on_gloo = run(program, "gloo", range(len(program.kinds)))
    accepted = [index for index, outcomes in on_gloo.items() if not has_failed(outcomes)]
    on_tutti = run(program, "tutti", accepted)
    suspects = [index for index in accepted if differences(on_tutti[index], on_gloo[index])]
    # Gloo takes many views for contiguous, and then reads or writes the wrong elements. Its result
    # for the same values in contiguous tensors proves that, and so tutti may give that one instead.
    views = [index for index in suspects if "layout" in on_gloo[index][0].choices]
    on_contiguous = run(program, "gloo", views, contiguous=True)
    reports = []
    for index in suspects:
        runs = [on_gloo[index]]
        if index in on_contiguous and not has_failed(on_contiguous[index]):
            runs.append(on_contiguous[index])
        elif index in on_contiguous and not has_failed(on_tutti[index]):
            continue  # Gloo accepted the views only because it was handed copies of them.
        if lines := differences(on_tutti[index], *runs):
            step = f"seed {program.seed}, step {index}, {program.size} ranks"
            choices = max((outcome.choices for outcome in on_gloo[index]), key=len)
            reports.append(
                "\n".join([f"{step}: {program.kinds[index]} {choices}", *lines[:MAX_LINES]])
            )
    ran = [index for index in accepted if any(outcome.seen for outcome in on_gloo[index])]
    return [program.kinds[index] for index in ran], reports


def check(program):
    compared, reports = compare(program)
    if reports:
        pytest.fail("\n\n".join(reports), pytrace=False)
    assert len(compared) > len(program.kinds) / 2


@pytest.mark.parametrize("seed", EAGER_SEEDS)
def test_eager(seed):
    check(eager_program(seed))


def test_every_kind_of_step_is_compared():
    programs = [eager_program(seed) for seed in EAGER_SEEDS]
    compared = {kind for program in programs for kind in compare(program)[0]}
    lacking_in_gloo = {"all_to_all"} if torch.__version__ < (2, 16) else set()
    assert compared >= set(programs[0].kinds) - lacking_in_gloo


@pytest.mark.parametrize("seed", COMPILED_SEEDS)
def test_compiled(seed):
    check(compiled_program(seed))


def test_inductor():
    check(Program(0, 2, ("chain",), "inductor"))
