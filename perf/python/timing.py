"""Times several contenders by turns, so that a change in the machine's mood falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np

import tutti

# Makes one round, and gives the seconds for each call.
Round = Callable[[], float]

ROUND_SECONDS = 0.05


def round_of(judge: tutti.Group, call: Callable[[], object]) -> Round:
    """Warms up, and finds how many calls fill a round. Times are those of the slowest rank."""

    def run(calls: int) -> float:
        judge.barrier()
        call()  # wakes whatever has gone to sleep during the others' turns
        start = time.perf_counter()
        for _ in range(calls):
            call()
        seconds = (time.perf_counter() - start) / calls
        return float(judge.allreduce(np.array(seconds), "max"))

    calls = 2
    while run(calls) * calls < ROUND_SECONDS:
        calls *= 2
    return lambda: run(calls)


def medians(contenders: Mapping[str, Round], rounds: int) -> dict[str, float]:
    """In microseconds."""
    turns = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    return {name: 1e6 * statistics.median(turn[name] for turn in turns) for name in contenders}


def size_name(size: int) -> str:
    for unit, scale in [("MiB", 2**20), ("KiB", 2**10)]:
        if size % scale == 0:
            return f"{size // scale} {unit}"
    return f"{size} B"
