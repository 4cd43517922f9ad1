"""The GPU yardstick's table, and how its figures stand against the three targets."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product
from statistics import geometric_mean, median
from typing import Any, NamedTuple

LIBRARIES = ["tutti", "bare", "nccl", "copy"]
RANKS = [2, 4, 8]
MODES = ["plain", "graph"]
SIZES = [8, 64, 512, *(4**power for power in range(6, 15))]


class Cell(NamedTuple):
    ranks: int
    mode: str
    size: int

    def __str__(self) -> str:
        return f"{self.ranks} ranks, {self.mode}, {size_name(self.size)}"


# The median microseconds of a library in a cell.
Times = dict[tuple[str, Cell], float]


def size_name(size: int) -> str:
    for unit, shift in (("MiB", 20), ("KiB", 10)):
        if size % 2**shift == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def times_of(runs: Iterable[dict[str, Any]]) -> Times:
    return {
        (run["library"], Cell(run["ranks"], run["mode"], int(size))): median(rounds)
        for run in runs
        for size, rounds in run["microseconds"].items()
    }


def cells_of(modes: Iterable[str], sizes: Iterable[int]) -> list[Cell]:
    return [Cell(*each) for each in product(RANKS, modes, sizes)]


def ratios(times: Times, over: str, under: str, cells: Iterable[Cell]) -> dict[Cell, float]:
    return {
        cell: times[over, cell] / times[under, cell]
        for cell in cells
        if (over, cell) in times and (under, cell) in times
    }


def verdict(holds: bool, measured: int, wanted: int) -> str:
    """A target is met only if all its cells were measured."""
    if measured < wanted:
        return f"INCOMPLETE, {measured} of {wanted} cells"
    return "met" if holds else "MISSED"


def against_bare(times: Times, title: str, cells: list[Cell], limit: float) -> list[str]:
    found = ratios(times, "tutti", "bare", cells)
    holds = all(ratio <= limit for ratio in found.values())
    lines = [f"{title}, at most {limit}x the bare kernel: {verdict(holds, len(found), len(cells))}"]
    if found:
        worst = max(found, key=found.__getitem__)
        lines.append(f"  the worst is {found[worst]:.2f}x ({worst})")
    return lines


def against_nccl(times: Times, goal: float = 1.5) -> list[str]:
    """The mean is geometric, so that no cell's large ratio outweighs the rest."""
    cells = cells_of(MODES, SIZES)
    found = ratios(times, "nccl", "tutti", cells)
    means = {
        mode: geometric_mean(its)
        for mode in MODES
        if (its := [ratio for cell, ratio in found.items() if cell.mode == mode])
    }
    behind = {cell: ratio for cell, ratio in found.items() if ratio < 1}
    holds = not behind and all(mean >= goal for mean in means.values())
    return [
        f"8 B to 256 MiB, {goal}x as fast as NCCL on average and no cell behind: "
        + verdict(holds, len(found), len(cells)),
        *(f"  {mode}: {mean:.2f}x on average" for mode, mean in means.items()),
        *(f"  behind: {ratio:.2f}x ({cell})" for cell, ratio in behind.items()),
    ]


def table(times: Times) -> list[str]:
    lines = [f"{'microseconds':26}" + "".join(f"{library:>10}" for library in LIBRARIES)]
    for cell in sorted({cell for _, cell in times}):
        found = (times.get((library, cell)) for library in LIBRARIES)
        figures = ("-" if time is None else f"{time:.2f}" for time in found)
        lines.append(f"{cell!s:26}" + "".join(f"{figure:>10}" for figure in figures))
    return lines


def summary(runs: Iterable[dict[str, Any]]) -> str:
    times = times_of(runs)
    small = cells_of(["graph"], [size for size in SIZES if size <= 16 << 10])
    return "\n".join(
        [
            *table(times),
            "",
            *against_bare(times, "Up to 16 KiB in a graph", small, 1.3),
            *against_bare(times, "256 MiB", cells_of(MODES, [256 << 20]), 1.1),
            *against_nccl(times),
        ]
    )
