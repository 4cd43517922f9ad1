#!/usr/bin/env python3
"""Time tutti beside Open MPI, UCC, MPICH, Intel MPI, oneCCL and Gloo, with one harness."""

from __future__ import annotations

import argparse
import functools
import json
import math
import os
import re
import select
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import programs
import scenarios
import variants
from scenarios import Scenario
from variants import Variant

SIZES = [8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20]
SCENARIOS = ["shm2", "tcp2", "shm8on2", "tcp4on2"]
COLLECTIVES = [
    "allreduce",
    "allreduce_out",
    "allgather",
    "reduce_scatter",
    "broadcast",
    "alltoall",
    "barrier",
]
# Every run gets a network with loopback alone, so no library can pick another interface.
SET_UP = 'ip link set lo up && hostname localhost && exec "$@"'
ISOLATE = ["unshare", "--net", "--uts", "sh", "-c", SET_UP, "-"]
COUNT_BYTES = ["sh", "-c", 'grep lo: /proc/net/dev; "$@" && { grep lo: /proc/net/dev; true; }', "-"]

Case = tuple[str, int]  # A collective, and a size in bytes.
Sample = tuple[float, bool]  # Microseconds, and whether the cores had the wanted placement.

# What made a comparison less fair. It goes into the JSON, and from there onto the performance page.
warnings: list[str] = []


def warn(text: str) -> None:
    warnings.append(text)
    print(text, file=sys.stderr)


@functools.cache
def isolation() -> list[str]:
    if subprocess.run([*ISOLATE, "true"], capture_output=True).returncode == 0:
        return ISOLATE
    warn("There was no right to make a network namespace, so the runs were not isolated")
    return []


def run_while_it_prints(
    command: list[str], env: dict[str, str], silence: float
) -> tuple[bool, str]:
    """Ends the job once it prints nothing for `silence` seconds. Returns success and output."""
    with tempfile.TemporaryDirectory() as store:
        job = subprocess.Popen(
            command,
            env=os.environ | env | {"YARDSTICK_STORE": store},
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert job.stdout
        output = b""
        while select.select([job.stdout], [], [], silence)[0]:
            if not (more := os.read(job.stdout.fileno(), 1 << 16)):
                break
            output += more
        else:
            os.killpg(job.pid, signal.SIGTERM)
        return job.wait() == 0, output.decode(errors="replace")


def measure(variant: Variant, cases: list[Case], scenario: Scenario) -> dict[Case, Sample] | None:
    """Returns None if the library failed."""
    command = [*isolation(), *COUNT_BYTES, "taskset", "-c", scenarios.cpu_list(scenario.cpus)]
    command += variant.command + [f"{name}:{size}" for name, size in cases]
    silence = 20 + max(size for _, size in cases) / (16 << 20)
    succeeded, output = run_while_it_prints(command, variant.env, silence)
    rows = re.findall(r"^(placed|misplaced) (\S+) (\d+) (\S+)", output, re.MULTILINE)
    times = {(name, int(size)): (float(us), kind == "placed") for kind, name, size, us in rows}
    # Some kernels count no bytes on the loopback interface, or do not list it.
    counts = [int(count) for count in re.findall(r"^ *lo: *(\d+)", output, re.MULTILINE)]
    counted = len(counts) == 2 and (isolation() or counts[1] > 0)
    avoided_tcp = counted and counts[1] - counts[0] < sum(size for _, size in times)
    if succeeded and not (scenario.transport == "tcp" and avoided_tcp):
        return times
    reason = "did not use TCP" if succeeded else "failed or hung"
    warn(f"A variant of {variant.column} {reason} in {scenario.name}")
    print(output[-600:], file=sys.stderr)
    if variant.column.startswith("tutti"):
        sys.exit(1)
    return None


def best_times(
    runs: list[Variant], cases: list[Case], scenario: Scenario, rounds: int
) -> dict[Case, dict[str, float]]:
    """Variants alternate, and the best round counts, since other load only adds time."""
    measured: list[list[dict[Case, Sample]]] = [[] for _ in runs]
    for done in range(rounds):
        for variant, so_far in zip(runs, measured, strict=True):
            # A variant that has failed is not run again.
            if len(so_far) == done and (result := measure(variant, cases, scenario)) is not None:
                so_far.append(result)
    table: dict[Case, dict[str, float]] = {case: {} for case in cases}
    for variant, results in zip(runs, measured, strict=True):
        for case, row in table.items():
            samples = [result[case] for result in results if case in result]
            times = [us for us, placed in samples if placed]
            if samples and not times:
                warn(f"{variant.column}, {case[0]} of {case[1]} B in {scenario.name}: wrong hop")
                times = [us for us, _ in samples]
            if times:
                row[variant.column] = min(row.get(variant.column, math.inf), *times)
    return table


def leads(row: dict[str, float]) -> dict[str, float]:
    """The best other library's time, divided by that of each of tutti's columns and each floor."""
    ours_or_floor = [column for column in row if column.startswith(("tutti", "floor"))]
    best = min(us for column, us in row.items() if column not in ours_or_floor)
    return {column: best / row[column] for column in ours_or_floor}


def size_text(size: int) -> str:
    return next(
        (f"{size >> shift} {unit}" for shift, unit in ((20, "MiB"), (10, "KiB")) if size >> shift),
        f"{size} B",
    )


def time_text(us: float) -> str:
    return f"{us:.3g}" if us < 999.5 else f"{us:,.0f}"


def report(scenario: str, table: dict[Case, dict[str, float]]) -> None:
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    print(f"\n{scenario}: microseconds a call; in brackets, the lead over the others\n")
    print(
        "| collective | size | " + " | ".join(columns) + " |\n" + "|---" * (len(columns) + 2) + "|"
    )
    for (name, size), row in table.items():
        lead = leads(row)
        texts = {c: time_text(us) for c, us in row.items()}
        texts = {c: f"{text} ({lead[c]:.2f}x)" if c in lead else text for c, text in texts.items()}
        print(
            f"| {name} | {size_text(size)} | "
            + " | ".join(texts.get(c, "-") for c in columns)
            + " |"
        )
    for column in columns:
        if found := [leads(row)[column] for row in table.values() if column in leads(row)]:
            mean = statistics.geometric_mean(found)
            print(f"{scenario} {column}: geometric mean {mean:.2f}x, worst {min(found):.2f}x")


def run_scenario(scenario: Scenario, args: argparse.Namespace) -> list[dict[str, Any]]:
    cases = [
        (name, size)
        for name in args.collectives
        for size in ([0] if name == "barrier" else args.sizes)
    ]
    runs = variants.others(scenario, args.dtype)
    if args.prefix:
        runs += variants.tutti(scenario, args.dtype, args.prefix)
    if args.baseline:
        runs += variants.tutti(scenario, args.dtype, args.baseline, "tutti baseline")
    if len(set(map(scenarios.core_of, scenario.cpus))) < scenario.cores:
        warn(f"In {scenario.name}, some of the cores are hardware threads of one core")
    table = best_times(runs, cases, scenario, args.rounds)
    report(scenario.name, table)
    place = {"scenario": scenario.name, "cores": scenario.cores}
    return [
        place | {"collective": name, "bytes": size, "us": row, "lead": leads(row)}
        for (name, size), row in table.items()
    ]


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--baseline", type=Path, help="where another tutti is, to time beside it")
    parser.add_argument("--dtype", default="float32", choices=programs.DTYPES)
    parser.add_argument("--hop", default="close", help="close, far, nanoseconds, or 0 for any hop")
    parser.add_argument("--json", type=Path, help="also write the results to this file")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--prefix", type=Path, help="where tutti is installed; without it, only the others run"
    )
    parser.add_argument(
        "--scenarios",
        "--scenes",
        nargs="+",
        type=Scenario.named,
        default=[Scenario.named(name) for name in SCENARIOS],
        help="shm or tcp, and the ranks; then maybe xC for C cores a rank, or onC for C in all",
    )
    parser.add_argument("--collectives", nargs="+", default=["allreduce"], choices=COLLECTIVES)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="in bytes")
    parser.add_argument("--rounds", type=int, default=3)
    add_shared_arguments(parser)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    programs.use_packed_tools()
    programs.install_others()
    available = len(scenarios.usable_cpus())
    # One hop describes two cores, so other scenarios take the cores as they come.
    pairs = any(scenario.cores == 2 for scenario in args.scenarios)
    hop = scenarios.choose_hop(args.hop if pairs else "0")
    records = []
    for scenario in args.scenarios:
        if scenario.cores > available:
            warn(f"Skipped {scenario.name}: it needs {scenario.cores} cores, not {available}")
        elif hop is None:
            warn(f"Skipped {scenario.name}: this machine did not place its cores far apart")
        else:
            scenarios.require_hop(hop if scenario.cores == 2 else 0)
            records += run_scenario(scenario, args)
    if args.json:
        content = {
            "versions": programs.other_versions(),
            "hop_ns": hop or 0,
            "dtype": args.dtype,
            "warnings": warnings,
            "results": records,
        }
        args.json.write_text(json.dumps(content, indent=1))


if __name__ == "__main__":
    main()
