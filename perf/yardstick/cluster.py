#!/usr/bin/env python3
"""Time allreduce on hosts with slow links beside Gloo, and `auto` beside each forced algorithm.

A host is a network namespace. All are inside this script's own namespace, and vanish with it.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yardstick

ALGORITHMS = (
    "one_shot star two_shot doubling butterfly ring binomial binary double_tree leaders lanes"
).split()
LINK_BYTES_PER_SECOND = 125e6
SHAPER = "root tbf rate 1gbit burst 256kb latency 20ms"


@dataclass
class Scenario:
    """Where the ranks run, and with which variables."""

    hosts: list[int]  # of each rank
    env: dict[str, str]


def shell(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True)


def make_hosts(count: int) -> None:
    """Each host has two links, which are limited in both directions."""
    shell("mkdir -p /run/netns; mount -t tmpfs tmpfs /run/netns")
    for link, network in enumerate(["192.0.2", "198.51.100"]):
        shell(f"ip link add switch{link} up type bridge")
        for host in range(count):
            port, inside = f"port{host}-{link}", f"ip -n host{host}"
            shell(f"""
                [ {link} = 1 ] || {{ ip netns add host{host}; {inside} link set lo up; }}
                ip link add {port} up master switch{link} type veth \
                    peer name eth{link} netns host{host}
                {inside} address add {network}.{host + 1}/24 dev eth{link}
                {inside} link set eth{link} up
                tc qdisc add dev {port} {SHAPER}
                tc -n host{host} qdisc add dev eth{link} {SHAPER}""")


def scenario_named(name: str, interleave: bool, links: int) -> Scenario:
    kind = name.rstrip("0123456789")
    number = int(name.removeprefix(kind))
    if kind != "hosts":
        return Scenario([0] * number, {"TUTTI_TRANSPORTS": kind})
    hosts = [rank % number if interleave else rank // 2 for rank in range(2 * number)]
    return Scenario(hosts, {"TUTTI_INTERFACE": ",".join(f"eth{link}" for link in range(links))})


def launch(scenario: Scenario, command: list[str], env: dict[str, str]) -> str:
    """Returns what rank 0 printed."""
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as store:
        ranks = []
        for rank, host in enumerate(scenario.hosts):
            place = {"RANK": str(rank), "WORLD_SIZE": str(len(scenario.hosts))}
            place |= {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500"}
            place |= {"YARDSTICK_STORE": store, "YARDSTICK_ADDRESS": f"192.0.2.{host + 1}"}
            bind = ["taskset", "-c", str(cores[rank])] if len(scenario.hosts) <= len(cores) else []
            ranks.append(
                subprocess.Popen(
                    ["ip", "netns", "exec", f"host{host}", *bind, *command],
                    env=os.environ | place | scenario.env | env,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
        outputs = [process.communicate()[0] for process in ranks]
    if any(process.returncode for process in ranks):
        sys.exit(f"{command[0]} failed with {env}")
    return outputs[0]


def microseconds(
    scenario: Scenario, program: str, cases: list[str], env: dict[str, str]
) -> list[float]:
    return [
        float(line.split()[3]) for line in launch(scenario, [program, *cases], env).splitlines()
    ]


def report(
    name: str, scenario: Scenario, args: argparse.Namespace, times: dict[str, list[float]]
) -> list[dict[str, Any]]:
    """Prints a table, and returns its rows."""
    results: list[dict[str, Any]] = []
    hosts = len(set(scenario.hosts))
    print(f"\n{name}: microseconds a call\n\n| size | " + " | ".join(times) + " | auto |")
    print("|---" * (len(times) + 2) + "|")
    for index, size in enumerate(args.sizes):
        row = {column: column_times[index] for column, column_times in times.items()}
        results.append({"scenario": name, "collective": args.collective, "bytes": size, "us": row})
        notes = []
        if hosts > 1:
            limit = 2 * (hosts - 1) / hosts * size / LINK_BYTES_PER_SECOND * 1e6
            results[-1]["link_limit_us"] = limit
            notes.append(f"{limit / row['tutti']:.0%} of one link's limit")
        if args.forced:
            best = min(ALGORITHMS, key=row.__getitem__)
            notes.append(f"{row['tutti'] / row[best]:.2f} times {best}")
        figures = " | ".join(f"{us:.3g}" if us < 1000 else f"{us:,.0f}" for us in row.values())
        print(f"| {yardstick.size_text(size)} | {figures} | {'; '.join(notes)} |", flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefix", type=Path, required=True, help="where tutti is installed")
    parser.add_argument(
        "--scenarios",
        "--scenes",
        nargs="+",
        default=["hosts2", "hosts4"],
        help="`hosts` and their number, with 2 ranks on each; or shm or tcp and a number of ranks",
    )
    parser.add_argument("--collective", default="allreduce", choices=yardstick.COLLECTIVES)
    parser.add_argument("--sizes", nargs="+", type=int, default=[32 << 20], help="in bytes")
    parser.add_argument("--interleave", action="store_true", help="rank r on host r % hosts")
    parser.add_argument("--links", type=int, default=1, choices=[1, 2], help="for each host")
    parser.add_argument("--forced", action="store_true", help="time each algorithm, and not Gloo")
    parser.add_argument(
        "--tune", action="store_true", help="run tutti-tune first, and use column_times file"
    )
    parser.add_argument("--rounds", type=int, default=1, help="the best round counts")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.inside:
        os.execvp("unshare", ["unshare", "--net", "--mount", sys.executable, *sys.argv, "--inside"])

    prefix = args.prefix.resolve()
    yardstick.CACHE.mkdir(parents=True, exist_ok=True)
    linking = yardstick.linking(prefix, "tutti")
    tutti = yardstick.build("with_tutti.cpp", "tutti", f"-I{prefix}/include", *linking)
    variants: dict[str, tuple[str, dict[str, str]]] = {"tutti": (tutti, {})}
    if args.forced:
        variants |= {name: (tutti, {"TUTTI_ALGORITHM": name}) for name in ALGORITHMS}
    else:
        variants["Gloo"] = (yardstick.build("with_gloo.cpp", "run-gloo", "-lgloo", "-pthread"), {})
    hop = yardstick.choose_placement(None)
    scenarios = {name: scenario_named(name, args.interleave, args.links) for name in args.scenarios}
    make_hosts(1 + max(max(scenario.hosts) for scenario in scenarios.values()))

    cases = [f"{args.collective}:{size}" for size in args.sizes]
    results = []
    for name, scenario in scenarios.items():
        if args.tune:
            tuning = str(yardstick.CACHE / f"{name}.json")
            launch(scenario, [f"{prefix}/bin/tutti-tune", tuning], {})
            scenario.env["TUTTI_TUNING"] = tuning
        rounds = [
            [microseconds(scenario, program, cases, env) for program, env in variants.values()]
            for _ in range(args.rounds)
        ]
        times = {
            column: [min(run[index][case] for run in rounds) for case in range(len(cases))]
            for index, column in enumerate(variants)
        }
        results += report(name, scenario, args, times)
    if args.json:
        versions = {} if args.forced else {"Gloo": yardstick.gloo_version()}
        content = {"versions": versions, "hop_ns": hop, "results": results}
        args.json.write_text(json.dumps(content, indent=1))


if __name__ == "__main__":
    main()
