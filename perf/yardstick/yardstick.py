#!/usr/bin/env python3
"""Time tutti beside Open MPI, UCC, MPICH, Intel MPI and Gloo, with one harness, in one run."""

from __future__ import annotations

import argparse
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("YARDSTICK_CACHE", Path(tempfile.gettempdir()) / "yardstick"))
CONDA = {"ompi": ["openmpi=5", "ucc", "ucx"], "mpich": ["mpich>=4.3"], "impi": ["impi_rt"]}
# The environment and the package that give each library's version.
CONDA_PACKAGES = {
    "Open MPI": ("ompi", "openmpi"),
    "UCC": ("ompi", "ucc"),
    "UCX": ("ompi", "ucx"),
    "MPICH": ("mpich", "mpich"),
    "Intel MPI": ("impi", "impi_rt"),
}
SIZES = [8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20]
SCENARIOS = ["shm2", "tcp2", "shm8", "tcp4"]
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
INSIDE = 'ip link set lo up && hostname localhost && "$@" && grep lo: /proc/net/dev'
ISOLATE = ["unshare", "--net", "--uts", "sh", "-c", INSIDE, "-"]

Case = tuple[str, int]  # A collective, and a size in bytes.
Sample = tuple[float, bool]  # Microseconds, and whether the cores had the wanted placement.


@dataclass
class Variant:
    """A library with one choice of settings. A column shows the best of its variants."""

    column: str
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    copies: int = 1


# What made a comparison less fair. It goes into the JSON, and from there onto the performance page.
warnings: list[str] = []


def warn(text: str) -> None:
    warnings.append(text)
    print(text, file=sys.stderr)


def build(source: str, name: str, *flags: str) -> str:
    binary = CACHE / name
    newest = max(file.stat().st_mtime for file in (HERE / source, *HERE.glob("*.hpp")))
    if name.startswith("tutti") or not binary.exists() or binary.stat().st_mtime < newest:
        subprocess.run(
            ["g++", "-std=c++20", "-O3", "-march=native", HERE / source, "-o", binary, *flags],
            check=True,
        )
    return str(binary)


def linking(prefix: Path, library: str) -> list[str]:
    return [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", f"-l{library}"]


def install_others() -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    for name, packages in CONDA.items():
        if not (CACHE / name / "bin/mpiexec").exists():
            create = [
                "micromamba",
                "create",
                "-y",
                "-q",
                "-p",
                str(CACHE / name),
                "-c",
                "conda-forge",
                *packages,
            ]
            subprocess.run(create, check=True, stdout=subprocess.DEVNULL)
    if subprocess.run(["dpkg", "-s", "libgloo-dev", "iproute2"], capture_output=True).returncode:
        subprocess.run(
            "apt-get update -qq && apt-get install -y -qq libgloo-dev iproute2",
            shell=True,
            check=True,
        )


def gloo_version() -> str:
    return subprocess.check_output(["dpkg-query", "-Wf", "${Version}", "libgloo-dev"], text=True)


def other_versions() -> dict[str, str]:
    versions = {}
    for name, (environment, package) in CONDA_PACKAGES.items():
        (metadata,) = (CACHE / environment / "conda-meta").glob(f"{package}-[0-9]*.json")
        versions[name] = json.loads(metadata.read_text())["version"]
    return versions | {"Gloo": gloo_version()}


def choose_placement(hop: float | None) -> float:
    """The default is the shortest hop seen, from 45 ns up: less means two threads of one core."""
    os.environ["YARDSTICK_CORES"] = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    if hop is None:
        hops = sorted(map(float, subprocess.check_output([build("hop.cpp", "hop")]).split()))
        hops = [sample for sample in hops if sample >= 45] or hops
        hop = statistics.median(sample for sample in hops if sample < 1.5 * hops[len(hops) // 50])
    os.environ["YARDSTICK_HOP"] = str(hop)
    if hop:
        print(f"Timing with the cores {hop:.0f} ns apart ({'close' if hop < 150 else 'far'}).")
    return hop


def other_variants(transport: str, ranks: int) -> list[Variant]:
    ompi, mpich, impi = (CACHE / name for name in CONDA)
    oversubscribed, tcp, n = (
        ranks > len(os.sched_getaffinity(0)),
        transport == "tcp",
        ["-n", str(ranks)],
    )

    open_mpi = [f"{ompi}/bin/mpiexec", "--allow-run-as-root", "--oversubscribe", *n]
    open_mpi += ["--bind-to", "none" if oversubscribed else "core"]
    open_mpi += [build("with_mpi.cpp", "run-ompi", f"-I{ompi}/include", *linking(ompi, "mpi"))]
    waiting = {"OMPI_MCA_mpi_yield_when_idle": str(int(oversubscribed))}
    ob1 = {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,tcp" if tcp else "self,sm",
        "OMPI_MCA_btl_tcp_if_include": "lo",
    }
    ucx = {"UCX_TLS": "self,tcp" if tcp else "self,sm"}
    over_ucx = {
        "OMPI_MCA_pml": "ucx",
        "OMPI_MCA_pml_ucx_tls": "any",
        "OMPI_MCA_pml_ucx_devices": "any",
        **ucx,
    }
    ucc = {"OMPI_MCA_coll_ucc_enable": "1", "OMPI_MCA_coll_ucc_priority": "100", **ucx}

    # Intel MPI ships no headers here; it keeps MPICH's ABI.
    intel = [
        f"{impi}/bin/mpiexec",
        *n,
        build("with_mpi.cpp", "run-impi", f"-I{mpich}/include", *linking(impi, "mpi")),
    ]
    fabric = {
        "I_MPI_ROOT": str(impi),
        "I_MPI_FABRICS": "ofi" if tcp else "shm",
        "FI_PROVIDER": "tcp",
    }
    fabric |= {"FI_PROVIDER_PATH": f"{impi}/lib", "PATH": f"{impi}/bin:{os.environ['PATH']}"}
    fabric |= {"I_MPI_SHM": "off", "I_MPI_COLL_INTRANODE": "pt2pt"} if tcp else {}
    fabric |= {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"} if oversubscribed else {}

    variants = [Variant("Open MPI", open_mpi, waiting | ob1), Variant("Intel MPI", intel, fabric)]
    if not tcp:
        variants += [
            Variant(
                "Intel MPI", intel, fabric | {"I_MPI_SHM_HEAP": "1", "YARDSTICK_OWN_MEMORY": "1"}
            )
        ]
    # UCX and MPICH never yield the core, so with more ranks than cores a call takes milliseconds.
    if not oversubscribed:
        hydra = [f"{mpich}/bin/mpiexec", "-bind-to", "core", *n]
        hydra += [build("with_mpi.cpp", "run-mpich", f"-I{mpich}/include", *linking(mpich, "mpi"))]
        variants += [
            Variant("Open MPI", open_mpi, over_ucx),
            Variant("UCC", open_mpi, ob1 | ucc),
            Variant(
                "MPICH", hydra, ucx | {"MPIR_CVAR_NOLOCAL": str(int(tcp)), "FI_PROVIDER": "tcp"}
            ),
        ]
    variants += [
        Variant("Gloo", [build("with_gloo.cpp", "run-gloo", "-lgloo", "-pthread")], copies=ranks)
    ]
    if ranks == 2:
        floor = [build("with_floor.cpp", "run-floor")]
        modes = {"floor": "tcp"} if tcp else {"floor": "staged", "floor mapped": "mapped"}
        variants += [
            Variant(column, floor, {"YARDSTICK_FLOOR": mode}) for column, mode in modes.items()
        ]
    return variants


def tutti_variants(
    prefix: Path, transport: str, ranks: int, column: str = "tutti"
) -> list[Variant]:
    command = [f"{prefix}/bin/tutti-run", "-n", str(ranks)]
    command += [build("with_tutti.cpp", column, f"-I{prefix}/include", *linking(prefix, "tutti"))]
    if transport == "tcp":
        return [Variant(column, command, {"TUTTI_TRANSPORTS": "tcp"})]
    return [
        Variant(column, command),
        Variant(f"{column} mapped", command, {"YARDSTICK_OWN_MEMORY": "1"}),
    ]


def measure(variant: Variant, cases: list[Case], transport: str) -> dict[Case, Sample]:
    command = variant.command + [f"{name}:{size}" for name, size in cases]
    if variant.copies > 1:
        start = f'RANK=$r WORLD_SIZE={variant.copies} "$@" &'
        each = f"for r in $(seq 0 {variant.copies - 1}); do {start} done; wait"
        command = ["sh", "-c", each, "-", *command]
    with tempfile.TemporaryDirectory() as store:
        env = os.environ | variant.env | {"YARDSTICK_STORE": store}
        job = subprocess.Popen(
            ISOLATE + command,
            env=env,
            text=True,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        try:
            output = job.communicate(timeout=20 + 20 * len(cases))[0]
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGTERM)
            output = job.communicate()[0] + "\ntimed out"
    rows = (
        line.split() for line in output.splitlines() if line.startswith(("placed ", "misplaced "))
    )
    times = {(name, int(size)): (float(us), kind == "placed") for kind, name, size, us in rows}
    sent = 0 if job.returncode else int(output.rsplit("lo:", 1)[1].split()[0])
    if job.returncode or (transport == "tcp" and sent < sum(size for _, size in times)):
        warn(f"{variant.column} failed in a round, or did not use {transport}")
        print(output[-600:], file=sys.stderr)
        if variant.column.startswith("tutti"):
            sys.exit(1)
        return {}
    return times


def best_times(
    variants: list[Variant], cases: list[Case], transport: str, rounds: int
) -> dict[Case, dict[str, float]]:
    """Variants alternate, and the best round counts, since other load only adds time."""
    runs = [[measure(variant, cases, transport) for variant in variants] for _ in range(rounds)]
    table: dict[Case, dict[str, float]] = {case: {} for case in cases}
    for index, variant in enumerate(variants):
        for case, row in table.items():
            samples = [run[index][case] for run in runs if case in run[index]]
            times = [us for us, placed in samples if placed]
            if samples and not times:
                warn(f"{variant.column}, {case[0]} of {case[1]} B over {transport}: wrong hop")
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


def report(scenario: str, table: dict[Case, dict[str, float]]) -> None:
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    print(f"\n{scenario}: microseconds a call; in brackets, the lead over the others\n")
    print(
        "| collective | size | " + " | ".join(columns) + " |\n" + "|---" * (len(columns) + 2) + "|"
    )
    for (name, size), row in table.items():
        lead = leads(row)
        texts = {c: f"{us:.3g}" if us < 1000 else f"{us:,.0f}" for c, us in row.items()}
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--prefix", type=Path, help="where tutti is installed; without it, only the others run"
    )
    parser.add_argument("--baseline", type=Path, help="where another tutti is, to time beside it")
    parser.add_argument(
        "--scenarios",
        "--scenes",
        nargs="+",
        default=SCENARIOS,
        help="shm or tcp, then the number of ranks",
    )
    parser.add_argument("--collectives", nargs="+", default=["allreduce"], choices=COLLECTIVES)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="in bytes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--hop", type=float, help="time with the cores this many nanoseconds apart")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()

    install_others()
    hop = choose_placement(args.hop)
    cases = [
        (name, size)
        for name in args.collectives
        for size in ([0] if name == "barrier" else args.sizes)
    ]
    records = []
    for scenario in args.scenarios:
        transport, ranks = scenario[:3], int(scenario[3:])
        variants = other_variants(transport, ranks) + (
            tutti_variants(args.prefix.resolve(), transport, ranks) if args.prefix else []
        )
        if args.baseline:
            variants += tutti_variants(args.baseline.resolve(), transport, ranks, "tutti baseline")
        table = best_times(variants, cases, transport, args.rounds)
        report(scenario, table)
        records += [
            {"scenario": scenario, "collective": name, "bytes": size, "us": row, "lead": leads(row)}
            for (name, size), row in table.items()
        ]
    if args.json:
        content = {
            "versions": other_versions(),
            "hop_ns": hop,
            "warnings": warnings,
            "results": records,
        }
        args.json.write_text(json.dumps(content, indent=1))


if __name__ == "__main__":
    main()
