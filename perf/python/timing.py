"""Times several variants alternately, so that a drift in the machine's speed affects all alike."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

import tutti

# Runs one round, and returns the seconds for each call.
Round = Callable[[], float]

ROUND_SECONDS = 0.05


def round_of(world: tutti.Group, call: Callable[[], object]) -> Round:
    """Warms up, and finds how many calls fill a round. Times are those of the slowest rank."""

    def run(calls: int) -> float:
        world.barrier()
        call()  # wakes the threads that went to sleep while the other variants ran
        start = time.perf_counter()
        for _ in range(calls):
            call()
        seconds = (time.perf_counter() - start) / calls
        return float(world.allreduce(np.array(seconds), "max"))

    calls = 2
    while run(calls) * calls < ROUND_SECONDS:
        calls *= 2
    return lambda: run(calls)


def medians(variants: Mapping[str, Round], rounds: int) -> dict[str, float]:
    """In microseconds."""
    samples = [{name: run() for name, run in variants.items()} for _ in range(rounds)]
    return {name: 1e6 * statistics.median(sample[name] for sample in samples) for name in variants}


def argument_parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    """A parser with the flags that all these programs have."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    return parser


def write_json(
    path: Path | None,
    world: tutti.Group,
    versions: Mapping[str, str],
    results: Mapping[str, Mapping[str, float]],
) -> None:
    """`results` has the microseconds of each variant in each case. Only rank 0 writes."""
    if path and world.rank == 0:
        rows = [{"case": case, "us": times} for case, times in results.items()]
        content = {"versions": versions, "ranks": world.size, "results": rows}
        path.write_text(json.dumps(content, indent=1))


def size_name(size: int) -> str:
    for unit, scale in [("MiB", 2**20), ("KiB", 2**10)]:
        if size % scale == 0:
            return f"{size // scale} {unit}"
    return f"{size} B"
