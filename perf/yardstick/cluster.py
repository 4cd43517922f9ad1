#!/usr/bin/env python3
"""Time allreduce over slow or long links beside Gloo, and `auto` beside each forced algorithm.

A host is a network namespace. All are inside this script's own namespace, and vanish with it.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import programs
import scenarios
import yardstick

LINK_BYTES_PER_SECOND = 125e6
STREAMS = {"one way": [(0, 1)], "both ways": [(0, 1), (1, 0)]}
SHAPER = "root tbf rate 1gbit burst 256kb latency 20ms"

Row = dict[str, Any]  # One element of the JSON's "results".


@dataclass
class Scenario:
    """Where the ranks run, and with which variables."""

    hosts: list[int]  # of each rank
    env: dict[str, str]


@dataclass
class Column:
    """A library, or one of tutti's algorithms."""

    program: str
    env: dict[str, str]
    sizes: list[int]


def shell(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True)


def address(host: int) -> str:
    return f"192.0.2.{host + 1}"


def on_host(host: int, *command: str) -> list[str]:
    return ["ip", "netns", "exec", f"host{host}", *command]


def make_hosts(count: int) -> None:
    shell("mkdir -p /run/netns; mount -t tmpfs tmpfs /run/netns")
    for host in range(count):
        shell(f"ip netns add host{host}; ip -n host{host} link set lo up")


def connect_by_switches(count: int, limited: bool) -> None:
    """Each host gets two links, which may be limited in both directions."""
    for link, network in enumerate(["192.0.2", "198.51.100"]):
        shell(f"ip link add switch{link} up type bridge")
        for host in range(count):
            port, inside = f"port{host}-{link}", f"ip -n host{host}"
            shell(f"""
                ip link add {port} up master switch{link} type veth \
                    peer name eth{link} netns host{host}
                {inside} address add {network}.{host + 1}/24 dev eth{link}
                {inside} link set eth{link} up""")
            if limited:
                shell(f"tc qdisc add dev {port} {SHAPER}")
                shell(f"tc -n host{host} qdisc add dev eth{link} {SHAPER}")


def connect_by_relay(count: int, delay_ms: float, limited: bool) -> subprocess.Popen[bytes]:
    """Each host gets one link. The relay ends when its input closes, at the latest with us."""
    command = [programs.helper("delay"), str(delay_ms), *map(address, range(count))]
    relay = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    if not (relay.stdout and relay.stdout.readline()):
        sys.exit("The relay did not start.")
    for host in range(count):
        shell(f"""
            ip link set far{host} netns host{host} name eth0
            ip -n host{host} address add {address(host)}/24 dev eth0
            ip -n host{host} link set eth0 up""")
        if limited:
            shell(f"tc -n host{host} qdisc add dev eth0 {SHAPER}")
    return relay


def stream_rate(*directions: tuple[int, int]) -> float:
    """The mean bytes a second of plain TCP streams that run at once, each from a host to a host."""
    stream = programs.helper("stream")
    receivers = [
        subprocess.Popen(on_host(to, stream, "receive", "5001"), stdout=subprocess.PIPE)
        for _, to in directions
    ]
    senders = [
        subprocess.Popen(on_host(source, stream, "send", "5001", address(to)))
        for source, to in directions
    ]
    if any([sender.wait() for sender in senders]):
        for receiver in receivers:
            receiver.kill()
        sys.exit("A plain TCP stream failed.")
    return statistics.mean(float(receiver.communicate()[0]) for receiver in receivers)


def scenario_named(name: str, interleave: bool, links: int) -> Scenario:
    if match := re.fullmatch(r"(shm|tcp)([1-9]\d*)", name):
        return Scenario([0] * int(match[2]), {"TUTTI_TRANSPORTS": match[1]})
    if not (match := re.fullmatch(r"hosts([1-9]\d*)(?:x([1-9]\d*))?", name)):
        sys.exit(f"There is no scenario {name}: write shmN, tcpN, hostsH or hostsHxR.")
    count, each = int(match[1]), int(match[2] or 2)
    hosts = [rank % count if interleave else rank // each for rank in range(count * each)]
    return Scenario(hosts, {"TUTTI_INTERFACE": ",".join(f"eth{link}" for link in range(links))})


def launch(scenario: Scenario, command: list[str], env: dict[str, str]) -> str:
    """Returns what rank 0 printed."""
    cores = scenarios.usable_cpus()
    with tempfile.TemporaryDirectory() as store:
        ranks = []
        for rank, host in enumerate(scenario.hosts):
            place = {"RANK": str(rank), "WORLD_SIZE": str(len(scenario.hosts))}
            place |= {"MASTER_ADDR": address(0), "MASTER_PORT": "29500"}
            place |= {"YARDSTICK_STORE": store, "YARDSTICK_ADDRESS": address(host)}
            bind = ["taskset", "-c", str(cores[rank])] if len(scenario.hosts) <= len(cores) else []
            ranks.append(
                subprocess.Popen(
                    on_host(host, *bind, *command),
                    env=os.environ | place | scenario.env | env,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
        outputs = [process.communicate()[0] for process in ranks]
    if any(process.returncode for process in ranks):
        sys.exit(f"{command[0]} failed with {env}")
    return outputs[0]


def algorithms(scenario: Scenario, size: int, args: argparse.Namespace) -> list[str]:
    """Those that tutti has for the call, and predicts to be within --within of the fastest."""
    ranks = ",".join(map(str, Counter(scenario.hosts).values()))
    command = [f"{args.prefix}/bin/tutti-info", "plan", args.collective.removesuffix("_out")]
    command += ["--bytes", str(size), "--dtype", args.dtype, "--ranks", ranks]
    command += ["--interleaved"] if args.interleave else []
    env = os.environ | scenario.env | programs.library_path(args.prefix / "lib")
    plan = subprocess.check_output(command, env=env, text=True)
    predicted = {name: float(us) for name, us in re.findall(r"^(\w+) +(\d+\.\d+)", plan, re.M)}
    limit = min(predicted.values()) * args.within if args.within else math.inf
    return sorted(name for name, us in predicted.items() if us <= limit)


def columns_for(scenario: Scenario, args: argparse.Namespace) -> dict[str, Column]:
    tutti, env = programs.tutti_harness(args.prefix, args.dtype)
    columns = {"tutti": Column(tutti, env, args.sizes)}
    if args.openssl:
        folder = {"LD_LIBRARY_PATH": f"{args.openssl.resolve()}/lib:{env['LD_LIBRARY_PATH']}"}
        columns["tutti, other OpenSSL"] = Column(tutti, env | folder, args.sizes)
    if args.plain:
        columns["tutti, plain text"] = Column(tutti, env | {"TUTTI_ENCRYPTION": "0"}, args.sizes)
    if args.baseline:
        baseline = programs.tutti_harness(args.baseline, args.dtype)
        columns["tutti baseline"] = Column(*baseline, args.sizes)
    if not args.forced:
        return columns | {"Gloo": Column(programs.harness("gloo", args.dtype), {}, args.sizes)}
    for size in args.sizes:
        for name in algorithms(scenario, size, args):
            forced = Column(tutti, env | {"TUTTI_ALGORITHM": name}, [])
            columns.setdefault(name, forced).sizes.append(size)
    return columns


def measure(scenario: Scenario, args: argparse.Namespace) -> list[Row]:
    """The columns alternate. Each one's shortest time counts, and its largest growth of memory."""
    rows: dict[int, Row] = {
        size: {"bytes": size, "us": {}, "memory_growth": {}} for size in args.sizes
    }
    columns = columns_for(scenario, args)
    for _ in range(args.rounds):
        for name, column in columns.items():
            cases = [f"{args.collective}:{size}" for size in column.sizes]
            for line in launch(scenario, [column.program, *cases], column.env).splitlines():
                size, us, growth = line.split()[2:]
                times, memory = rows[int(size)]["us"], rows[int(size)]["memory_growth"]
                times[name] = min(float(us), times.get(name, math.inf))
                memory[name] = max(int(growth), memory.get(name, 0))
    return list(rows.values())


def compare(row: Row, hosts: int, streams: dict[str, float], args: argparse.Namespace) -> list[str]:
    """Adds the limits of the link to the row, and returns notes on tutti's time."""
    times, notes = row["us"], []
    # An allreduce makes each host send at least this many bytes.
    sent = 2 * (hosts - 1) / hosts * row["bytes"] if args.collective.startswith("allreduce") else 0
    if sent and (args.limit or not (args.delay or args.no_limit)):
        row["link_limit_us"] = sent / LINK_BYTES_PER_SECOND * 1e6
        notes.append(f"{row['link_limit_us'] / times['tutti']:.0%} of one link's limit")
    if sent and streams:
        shares = {column: sent / streams["one way"] * 1e6 / us for column, us in times.items()}
        row |= {"stream_bytes_per_second": streams, "share_of_stream": shares}
        notes.append(", ".join(f"{share:.0%}" for share in shares.values()) + " of the stream")
    if args.forced:
        best = min((name for name in times if not name.startswith("tutti")), key=times.get)
        notes.append(f"{times['tutti'] / times[best]:.2f} times {best}")
        notes.append(f"grew by {row['memory_growth']['tutti'] / 2**20:.1f} MiB")
    return notes


def report(name: str, rows: list[Row], notes: list[list[str]]) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row["us"]))
    print(f"\n{name}: microseconds a call\n\n| size | " + " | ".join(columns) + " | notes |")
    print("|---" * (len(columns) + 2) + "|")
    for row, row_notes in zip(rows, notes, strict=True):
        times = [yardstick.time_text(row["us"][c]) if c in row["us"] else "-" for c in columns]
        cells = [yardstick.size_text(row["bytes"]), *times, "; ".join(row_notes)]
        print(f"| {' | '.join(cells)} |", flush=True)


def openssl_version(program: str) -> str:
    return subprocess.check_output([program, "version"], text=True).split()[1]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefix", type=Path, required=True, help="where tutti is installed")
    parser.add_argument(
        "--scenarios",
        "--scenes",
        nargs="+",
        default=["hosts2", "hosts4"],
        help="hostsHxR is H hosts of R ranks, and hostsH has 2 on each; shmN and tcpN are N ranks",
    )
    parser.add_argument("--collective", default="allreduce", choices=yardstick.COLLECTIVES)
    parser.add_argument("--sizes", nargs="+", type=int, default=[32 << 20], help="in bytes")
    parser.add_argument("--interleave", action="store_true", help="rank r on host r mod hosts")
    parser.add_argument("--links", type=int, default=1, choices=[1, 2], help="for each host")
    parser.add_argument("--delay", type=float, default=0, metavar="MS", help="one way")
    parser.add_argument("--limit", action="store_true", help="keep to 1 Gbit/s with --delay too")
    parser.add_argument("--no-limit", action="store_true", help="do not keep to 1 Gbit/s")
    parser.add_argument("--plain", action="store_true", help="also time tutti with encryption=0")
    parser.add_argument(
        "--openssl", type=Path, metavar="PREFIX", help="also time tutti with the OpenSSL there"
    )
    parser.add_argument("--forced", action="store_true", help="time each algorithm, and not Gloo")
    parser.add_argument(
        "--tune", action="store_true", help="run tutti-tune first, and use its file"
    )
    parser.add_argument(
        "--within",
        type=float,
        metavar="FACTOR",
        help="force only the algorithms that tutti predicts to be within this factor of the best",
    )
    parser.add_argument("--rounds", type=int, default=1, help="the best round counts")
    yardstick.add_shared_arguments(parser)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.delay < 0 or (args.delay and args.links > 1):
        parser.error("--delay needs a positive time, and one link")
    if args.delay and not all(re.match("hosts(?!1(x|$))", name) for name in args.scenarios):
        parser.error("--delay needs scenarios of two hosts or more")
    return args


def main() -> None:
    args = parse_arguments()
    if not args.inside:
        os.execvp("unshare", ["unshare", "--net", "--mount", sys.executable, *sys.argv, "--inside"])

    programs.use_packed_tools()
    # Beside a delay the hop is negligible, and waiting for one would leave the link idle.
    hop = scenarios.choose_hop("0" if args.delay else args.hop)
    if hop is None:
        sys.exit("This machine did not place its cores far apart.")
    scenarios.require_hop(hop)
    named = {name: scenario_named(name, args.interleave, args.links) for name in args.scenarios}
    count = 1 + max(max(scenario.hosts) for scenario in named.values())
    make_hosts(count)
    relay = connect_by_relay(count, args.delay, args.limit) if args.delay else None
    if not relay:
        connect_by_switches(count, not args.no_limit)

    streams = {
        kind: max(stream_rate(*directions) for _ in range(args.rounds))
        for kind, directions in STREAMS.items()
        if relay
    }
    for kind, rate in streams.items():
        print(f"A plain TCP stream, {kind}: {rate / 1e6:,.0f} MB/s", flush=True)

    results = []
    for name, scenario in named.items():
        if args.tune:
            tuning = str(programs.CACHE / f"{name}.json")
            libraries = programs.library_path(args.prefix / "lib")
            launch(scenario, [f"{args.prefix}/bin/tutti-tune", tuning], libraries)
            scenario.env["TUTTI_TUNING"] = tuning
        rows, hosts = measure(scenario, args), len(set(scenario.hosts))
        report(name, rows, [compare(row, hosts, streams, args) for row in rows])
        cores = min(len(scenario.hosts), len(scenarios.usable_cpus()))
        place = {"scenario": name, "cores": cores, "collective": args.collective}
        results += [place | row for row in rows]
    if relay:
        relay.communicate()
    if args.json:
        versions = {} if args.forced else {"Gloo": programs.gloo_version()}
        versions["OpenSSL"] = openssl_version("openssl")
        if args.openssl:
            versions["other OpenSSL"] = openssl_version(f"{args.openssl}/bin/openssl")
        content = {
            "versions": versions,
            "hop_ns": hop,
            "dtype": args.dtype,
            "delay_ms": args.delay,
            "results": results,
        }
        args.json.write_text(json.dumps(content, indent=1))


if __name__ == "__main__":
    main()
