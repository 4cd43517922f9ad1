#!/usr/bin/env python3
"""Time allreduce on CUDA memory in tutti, a bare kernel, NCCL and a copy, and judge the targets.

The programs gpu_with_* must be on PATH. The status is 1 if a run failed, whatever the figures.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import time
from itertools import product
from pathlib import Path
from typing import Any

from gpu_targets import LIBRARIES, MODES, RANKS, SIZES, summary


def execute(command: list[str], seconds: float) -> tuple[str, str | None]:
    """What the program printed, and why it failed, if it did."""
    if seconds <= 0:
        return "", "no time was left"
    try:
        done = subprocess.run(command, capture_output=True, timeout=seconds)
    except OSError as error:
        return "", str(error)
    except subprocess.TimeoutExpired as expired:
        return (expired.stdout or b"").decode(), f"stopped after {seconds:.0f} s"
    why = f"status {done.returncode}: {done.stderr.decode(errors='replace').strip()}"
    return done.stdout.decode(), why if done.returncode != 0 else None


def measure(library: str, ranks: int, mode: str, sizes: list[int], limit: float) -> dict[str, Any]:
    """A run that fails keeps the cells that it had checked by then."""
    output, error = execute([f"gpu_with_{library}", str(ranks), mode, *map(str, sizes)], limit)
    run: dict[str, Any] = {"library": library, "ranks": ranks, "mode": mode, "error": error}
    run["microseconds"] = {}
    for line in output.splitlines():
        key, _, rest = line.partition(" ")
        if key == "cell":
            size, *rounds = rest.split()
            run["microseconds"][size] = [float(each) for each in rounds]
        elif key in ("device", "version"):
            run[key] = rest
    return run


def measure_all(args: argparse.Namespace) -> list[dict[str, Any]]:
    """The file is written after each run, so a stop from outside loses only one."""
    deadline = time.monotonic() + args.seconds
    jobs = list(product(args.ranks, MODES, args.libraries))
    runs = []
    for index, (ranks, mode, library) in enumerate(jobs):
        # A run may take three times its share, so a library that hangs leaves time for the others.
        start = time.monotonic()
        limit = (deadline - start) * min(1, 3 / (len(jobs) - index))
        runs.append(run := measure(library, ranks, mode, args.sizes, limit))
        outcome = run["error"] or f"{time.monotonic() - start:.0f} s"
        print(f"{library}, {ranks} ranks, {mode}: {outcome}", flush=True)
        args.json.write_text(json.dumps({"version": 1, "runs": runs}, indent=1) + "\n")
    return runs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="the file for the times of all rounds")
    parser.add_argument("--show", action="store_true", help="run nothing, and summarise that file")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--ranks", nargs="+", type=int, choices=RANKS, default=RANKS)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="in bytes")
    parser.add_argument("--seconds", type=float, default=500, help="for all runs (%(default)s)")
    args = parser.parse_args()

    runs = json.loads(args.json.read_text())["runs"] if args.show else measure_all(args)
    print(*sorted({run["device"] for run in runs if "device" in run}), summary(runs), sep="\n")
    return int(any(run["error"] for run in runs))


if __name__ == "__main__":
    raise SystemExit(main())
