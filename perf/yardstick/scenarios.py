"""Where the ranks of a run are, and how far apart its cores are."""

from __future__ import annotations

import os
import re
import statistics
import subprocess
from dataclasses import dataclass
from pathlib import Path

import programs

# A shorter hop means two threads of one core, and a longer one means cores that share no cache.
CLOSE_NS, FAR_NS = 45, 150


def core_of(cpu: int) -> str:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings.read_text() if siblings.exists() else str(cpu)


def usable_cpus() -> list[int]:
    """One hardware thread of each core comes first, so that few ranks get a whole core each."""
    allowed = sorted(os.sched_getaffinity(0))
    cores = [core_of(cpu) for cpu in allowed]
    threads = [cores[:index].count(core) for index, core in enumerate(cores)]
    return [cpu for _, cpu in sorted(zip(threads, allowed, strict=True))]


def cpu_list(cpus: list[int]) -> str:
    return ",".join(map(str, cpus))


@dataclass
class Scenario:
    name: str
    transport: str
    ranks: int
    cores: int

    @staticmethod
    def named(name: str) -> Scenario:
        """shm4 has a core for each rank if it can, shm4x2 two for each, and shm4on2 two for all."""
        if not (match := re.fullmatch(r"(shm|tcp)([1-9]\d*)(?:(x|on)([1-9]\d*))?", name)):
            raise ValueError(name)
        ranks = int(match[2])
        if match[3] == "x":
            cores = ranks * int(match[4])
        else:
            cores = min(ranks, int(match[4] or len(usable_cpus())))
        return Scenario(name, match[1], ranks, cores)

    @property
    def oversubscribed(self) -> bool:
        return self.ranks > self.cores

    @property
    def cores_per_rank(self) -> int:
        return max(self.cores // self.ranks, 1)

    @property
    def cpus(self) -> list[int]:
        """The hardware threads of one core are neighbours, so that they go to one rank."""
        return sorted(
            usable_cpus()[: self.cores], key=lambda cpu: int(re.split(r"\D", core_of(cpu))[0])
        )

    def shares(self) -> list[list[int]]:
        """The CPUs of each rank."""
        if self.oversubscribed:
            return [self.cpus] * self.ranks
        each = self.cores_per_rank
        return [self.cpus[rank * each : (rank + 1) * each] for rank in range(self.ranks)]


def choose_hop(wanted: str) -> float | None:
    """`wanted` is `close`, `far` or nanoseconds. Returns None if the cores were never far apart."""
    os.environ["YARDSTICK_CORES"] = cpu_list(usable_cpus()[:2])
    if wanted not in ("close", "far"):
        return float(wanted)
    if len(usable_cpus()) < 2:
        return 0 if wanted == "close" else None
    hops = sorted(map(float, subprocess.check_output([programs.helper("hop")]).split()))
    if wanted == "far":
        # A few long hops are only samples that other load disturbed.
        far = [sample for sample in hops if sample >= FAR_NS]
        return statistics.median(far) if len(far) >= len(hops) / 10 else None
    hops = [sample for sample in hops if sample >= CLOSE_NS] or hops
    return statistics.median(sample for sample in hops if sample < 1.5 * hops[len(hops) // 50])


def require_hop(hop: float) -> None:
    """Later runs count only batches with this hop, or all batches if it is 0."""
    os.environ["YARDSTICK_HOP"] = str(hop)
    if hop:
        print(f"\nTiming with the cores {hop:.0f} ns apart ({'close' if hop < FAR_NS else 'far'}).")
