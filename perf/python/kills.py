"""Runs examples/surviving_ddp.py once undisturbed, and then with a kill at a seeded moment.

python perf/python/kills.py --runs 50

It fails unless all ranks of each run end with the same weights, and with nearly the same loss as
in the undisturbed run.
"""

import argparse
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "surviving_ddp.py"
LOSS_TOLERANCE = 0.03


@dataclass
class Run:
    victim: int | None = None
    kill_step: int | None = None
    step_ms: float = 0  # the median, while all ranks take part
    next_step_ms: float | None = None  # from the kill to the end of the first step without the rank
    return_ms: float | None = None  # from the kill to the end of a step with its replacement
    loss: float = 0


def train(ranks: int, steps: int, seed: int | None) -> Run:
    run, draw = Run(), random.Random(seed)
    if seed is not None:
        run.victim, run.kill_step = draw.randrange(ranks), draw.randrange(1, steps * 3 // 4)
    command: list[object] = ["tutti-run", "-n", ranks, "--restart", 1]
    command += [sys.executable, EXAMPLE, "--steps", steps, "--log-every", 1]
    processes: dict[int, int] = {}
    endings: list[tuple[str, ...]] = []
    intervals: list[float] = []
    killed_at, stepped_at = None, time.monotonic()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout or ():
            now = time.monotonic()
            if found := re.search(r"rank (\d+) is process (\d+)", line):
                processes[int(found[1])] = int(found[2])
            elif found := re.search(r"weights (\w+) and held-out loss (\S+)", line):
                endings.append(found.groups())
            elif found := re.search(r"step (\d+) on (\d+) ranks", line):
                is_whole = int(found[2]) == ranks
                intervals += [now - stepped_at] if is_whole else []
                stepped_at = now
                if killed_at and not is_whole and run.next_step_ms is None:
                    run.next_step_ms = 1e3 * (now - killed_at)
                elif killed_at and is_whole and run.next_step_ms and run.return_ms is None:
                    run.return_ms = 1e3 * (now - killed_at)
                if run.victim is not None and int(found[1]) == run.kill_step:
                    time.sleep(draw.random() * intervals[-1])  # to any point of the next step
                    killed_at = time.monotonic()
                    os.kill(processes[run.victim], signal.SIGKILL)
    if job.returncode != 0 or len(endings) != ranks or len(set(endings)) != 1:
        sys.exit(f"seed {seed}: the status is {job.returncode}, and the ranks ended with {endings}")
    run.step_ms, run.loss = 1e3 * statistics.median(intervals), float(endings[0][1])
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()

    runs = []
    for seed in [None, *range(arguments.runs)]:
        runs.append(run := train(arguments.ranks, arguments.steps, seed))
        print(f"seed {seed}: {run}", flush=True)
        if abs(run.loss / runs[0].loss - 1) > LOSS_TOLERANCE:
            sys.exit(f"seed {seed}: the loss is {run.loss}, and undisturbed it is {runs[0].loss}")
    if arguments.json:
        content = {
            "versions": {"PyTorch": torch.__version__},
            "ranks": arguments.ranks,
            "results": list(map(asdict, runs)),
        }
        arguments.json.write_text(json.dumps(content, indent=1))


if __name__ == "__main__":
    main()
