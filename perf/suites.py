"""The commands behind each section of docs/performance.md. perf/measure runs them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

# Install prefixes that perf/measure builds, relative to the root of the checkout.
CURRENT, BASELINE = "build/measure/current", "build/measure/baseline"
YARDSTICK, CLUSTER = "perf/yardstick/yardstick.py", "perf/yardstick/cluster.py"
OTHER_COLLECTIVES = "allreduce_out allgather reduce_scatter broadcast alltoall barrier"
TINY = "--scenarios shm2 --sizes 8 --rounds 1 --hop 0"
TORCHRUN = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
TCP = "TUTTI_TRANSPORTS=tcp "


@dataclass
class Suite:
    # Shell commands by name. Each gets `--json FILE` appended, unless `wall_clock` is set.
    commands: dict[str, str]
    # All the commands run once in each round, so a drift in the machine's speed affects all alike.
    rounds: int = 1
    # The result is the duration of the whole command.
    wall_clock: bool = False
    needs_python: bool = False
    # The Debian package that gives each library's version, if the commands do not report it.
    packages: dict[str, str] = field(default_factory=dict)

    def has_baseline(self) -> bool:
        return any(BASELINE in command for command in self.commands.values())


@dataclass
class Options:
    smoke: bool
    has_baseline: bool
    openssl: Path | None

    def pick(self, full: str, smoke: str) -> str:
        return smoke if self.smoke else full

    def prefixes(self) -> str:
        return f"--prefix {CURRENT}" + (f" --baseline {BASELINE}" if self.has_baseline else "")


def with_and_without(name: str, setting: str, command: str) -> dict[str, str]:
    return {f"{name}: with": f"{setting} {command}", f"{name}: without": command}


def yardstick(options: Options) -> Suite:
    flags = options.pick("", " --scenarios shm2 tcp2 --sizes 8 16384 --rounds 1 --hop 0")
    return Suite({"allreduce": f"{YARDSTICK} {options.prefixes()}{flags}"})


def bfloat16(options: Options) -> Suite:
    flags = options.pick("--sizes 8 16384 4194304 67108864 --rounds 2", TINY)
    return Suite({"allreduce": f"{YARDSTICK} --prefix {CURRENT} --dtype bfloat16 {flags}"})


def cores(options: Options) -> Suite:
    command = f"{YARDSTICK} --prefix {CURRENT} --rounds {options.pick('2', '1')}"
    each = options.pick("shm4x1 shm8x1 shm16x1", "shm2x1 --sizes 8 --hop 0")
    several = options.pick("shm2x8 shm4x4 --sizes 8 262144 4194304 33554432", "shm2x2 --sizes 8")
    return Suite(
        {
            "a core a rank": f"{command} --scenarios {each}",
            "several cores a rank": f"{command} --scenarios {several}",
        }
    )


def far(options: Options) -> Suite:
    command = f"{YARDSTICK} --prefix {CURRENT} --scenarios shm2 --hop far"
    tiny = " --sizes 8 --rounds 1"
    others = options.pick(" --sizes 8 16384 262144 4194304 --rounds 2", tiny)
    return Suite(
        {
            "allreduce": command + options.pick("", tiny),
            "collectives": f"{command} --collectives {OTHER_COLLECTIVES}{others}",
        }
    )


def collectives(options: Options) -> Suite:
    flags = options.pick("--sizes 8 16384 4194304 --rounds 2", TINY)
    command = f"{YARDSTICK} --prefix {CURRENT} --collectives {OTHER_COLLECTIVES} {flags}"
    return Suite({"collectives": command})


def hosts(options: Options) -> Suite:
    command = f"{CLUSTER} --prefix {CURRENT}"
    command += options.pick(" --rounds 3", " --scenarios hosts2 --sizes 262144")
    return Suite(
        {
            "host by host": command,
            "interleaved": f"{command} --interleave",
            "two links": f"{command} --links 2",
        }
    )


def delay(options: Options) -> Suite:
    command = f"{CLUSTER} {options.prefixes()} --plain"
    if options.smoke:
        return Suite({"1 ms": f"{command} --delay 1 --scenarios hosts2x1 --sizes 262144"})
    pairs, sizes = "--scenarios hosts2x1 hosts2x2", "--sizes 8 262144 33554432"
    return Suite(
        {
            "1 ms": f"{command} --delay 1 {pairs} {sizes} --rounds 3",
            "10 ms": f"{command} --delay 10 {pairs} hosts4x1 {sizes}",
            "10 ms, 1 Gbit/s": f"{command} --delay 10 --limit --scenarios hosts2x1 --rounds 3",
        }
    )


def encryption(options: Options) -> Suite:
    command = f"{CLUSTER} --prefix {CURRENT} --no-limit --plain --scenarios hosts2x1"
    sizes = "8 1024 16384 262144 1048576 4194304 16777216 67108864 --rounds 5"
    other = f" --openssl {options.openssl}" if options.openssl else ""
    return Suite({"no limit": f"{command}{other} --sizes {options.pick(sizes, '8 --hop 0')}"})


def algorithms(options: Options) -> Suite:
    command = f"{CLUSTER} --prefix {CURRENT} --forced"
    command += options.pick(" --sizes 8 16384 4194304 --rounds 3", " --sizes 8")
    scenarios = options.pick("shm2 shm8 tcp2 tcp4 hosts2", "shm2")
    return Suite(
        {
            "built-in costs": f"{command} --scenarios {scenarios}",
            "after tutti-tune": f"{command} --scenarios {options.pick('hosts2', 'tcp2')} --tune",
        }
    )


def many(options: Options) -> Suite:
    flags = options.pick(
        "hosts4x8 hosts8x8 hosts16x8 --sizes 8 262144 4194304 --rounds 2", "hosts3x3 --sizes 8"
    )
    command = f"{CLUSTER} --prefix {CURRENT} --forced --within 4 --hop 0 --scenarios {flags}"
    return Suite({"built-in costs": command})


def ucx(options: Options) -> Suite:
    command = f"perf/yardstick/rdma.sh {CURRENT}"
    rounds = options.pick("3", "1")
    return Suite(
        {
            "shared memory": f"{command} ucx-shm {rounds}",
            "TCP": f"{command} ucx-tcp {rounds}",
        },
        packages={"Open MPI": "openmpi-bin", "UCX": "libucx0"},
    )


def call_options(options: Options) -> Suite:
    two = "tutti-run -n 2 allreduce_perf"
    small, many = f"{two} -b 8 -e 8", f"{TCP}{two} -b 1K -e 1K"
    commands = {
        "`--async`; 2 ranks, shared memory: with": f"{small} --async",
        "`--async`; 2 ranks, shared memory: without": small,
        "one batch of 100 calls; 2 ranks, TCP: with": f"{many} --batch 100",
        "one batch of 100 calls; 2 ranks, TCP: without": f"{many} --separate 100",
    }
    large = options.pick("64M", "32K")
    commands |= with_and_without(
        "`reproducible=1`; 4 ranks, TCP",
        "TUTTI_REPRODUCIBLE=1",
        f"{TCP}tutti-run -n 4 allreduce_perf -b 16 -e {large} -f 2048",
    )
    commands |= with_and_without(
        "`single_copy=1`; alltoall, 8 ranks, shared memory",
        "TUTTI_SINGLE_COPY=1",
        f"tutti-run -n 8 alltoall_perf {options.pick('-b 4M -e 64M -f 16', '-e 1M')}",
    )
    for threads, ranks, where in [(1, 1, "1 rank"), (8, 8, "8 ranks, shared memory")]:
        commands |= with_and_without(
            f"`threads={threads}`; {where}",
            f"TUTTI_THREADS={threads}",
            f"tutti-run -n {ranks} allreduce_perf {options.pick('-b 32M -e 32M', '-b 4M -e 4M')}",
        )
    for dtype in ("bfloat16", "float16"):
        name = f"{dtype}, not float32; 2 ranks, shared memory"
        commands[f"{name}: with"] = f"{two} -b 4M -e 4M -d {dtype}"
        commands[f"{name}: without"] = f"{two} -b 4M -e 4M"
    return Suite(commands, rounds=3)


def memory(options: Options) -> Suite:
    cases = [(2, "1M")] if options.smoke else [(2, "64M"), (2, "640M"), (8, "64M")]
    return Suite(
        {
            f"{ranks} ranks, {size}": f"tutti-run -n {ranks} allreduce_perf -b {size} -e {size}"
            for ranks, size in cases
        }
    )


def partials(options: Options) -> Suite:
    program = f"allreduce_perf -d bfloat16 -b 16K -e {options.pick('16M', '16K')} -f 32"
    ring = "TUTTI_ALGORITHM=ring "
    commands: dict[str, str] = {}
    for name, variables, ranks in [
        ("shared memory", "", 2),
        ("shared memory", "", 4),
        ("shared memory, `algorithm=ring`", ring, 4),
        ("TCP", TCP, 4),
        ("TCP, `algorithm=ring`", TCP + ring, 4),
    ]:
        command = f"{variables}tutti-run -n {ranks} {program}"
        commands |= with_and_without(f"{ranks} ranks, {name}", "TUTTI_NARROW_PARTIALS=1", command)
    return Suite(commands, rounds=3)


def survival(options: Options) -> Suite:
    program = f"allreduce_perf -b 8 -e {options.pick('4M', '8')} -f 524288"
    commands = {"recovery": f"tutti-run -n {options.pick('8', '3')} --restart 100 recovery_perf"}
    for name, variables, ranks in [
        ("shared memory", "", 2),
        ("shared memory", "", 8),
        ("TCP", TCP, 2),
    ]:
        command = f"{variables}tutti-run -n {ranks} {program}"
        commands |= with_and_without(f"{ranks} ranks, {name}", "TUTTI_SURVIVE=1", command)
    return Suite(commands, rounds=3)


def startup(options: Options) -> Suite:
    ranks, many = options.pick("64", "2"), options.pick("256", "4")
    ours = "ulimit -n 1024; tutti-run -n"
    mpirun = f"ulimit -n 1024; mpirun.openmpi --oversubscribe -n {ranks}"
    return Suite(
        {
            f"tutti, {ranks} ranks under `tutti-run`": f"{ours} {ranks} member sum",
            f"tutti, {ranks} ranks under `mpirun`": f"{mpirun} member sum",
            f"Open MPI, {ranks} ranks under `mpirun`": f"{mpirun} member mpi=libmpi.so.40",
            f"tutti, {many} ranks under `tutti-run`": f"{ours} {many} member sum",
        },
        rounds=3,
        wall_clock=True,
        packages={"Open MPI": "openmpi-bin"},
    )


def nccl(options: Options) -> Suite:
    program = f"--bind-to core nccl_perf{options.pick('', ' --rounds 1 -n 1')}"
    commands = {"1 rank": f"tutti-run -n 1 {program}", "2 ranks": f"tutti-run -n 2 {program}"}
    return Suite(commands, rounds=9)


def python(options: Options) -> Suite:
    command = "MPI4PY_LIBMPI=libmpi.so.40 mpirun.openmpi -n 2 python perf/python/libraries.py"
    command += options.pick("", " --sizes 8 --rounds 1")
    return Suite({"libraries": command}, needs_python=True)


def pytorch(options: Options) -> Suite:
    command = f"{TORCHRUN} perf/python/backends.py{options.pick('', ' --sizes 8 --rounds 1')}"
    return Suite({"backends": command}, needs_python=True)


def frameworks(options: Options) -> Suite:
    command = f"python perf/python/frameworks.py{options.pick('', ' --sizes 8 --rounds 1')}"
    commands = {binding: f"{command} --bind-to {binding}" for binding in ("core", "none")}
    commands["endings"] = f"python perf/python/endings.py --rounds {options.pick('10', '1')}"
    return Suite(commands, needs_python=True, packages={"Open MPI": "libopenmpi3"})


def kills(options: Options) -> Suite:
    command = f"python perf/python/kills.py --runs {options.pick('50', '1 --steps 60')}"
    return Suite({"kills": command}, needs_python=True)


def fused(options: Options) -> Suite:
    program, tiny = "matmul_reduce_scatter_perf", "16x64x32 --rounds 1"
    shapes = "8x8x8 16x512x256 128x512x256 512x512x512 1024x64x1024 2048x512x2048 --rounds 41"
    commands = {"shared memory": f"tutti-run -n 2 {program} {options.pick(shapes, tiny)}"}
    for rate, shape in [(300, "2048x4096x512"), (600, "2048x2048x1024"), (2400, "2048x512x2048")]:
        flags = options.pick(f"{shape} --rounds 9", tiny)
        commands[f"{rate} Mbit/s"] = f"perf/two_hosts.sh {rate}mbit {program} {flags}"
    commands["PyTorch"] = f"{TORCHRUN} perf/python/fused.py{options.pick('', ' ' + tiny)}"
    return Suite(commands, needs_python=True)


SUITES: dict[str, Callable[[Options], Suite]] = {
    "yardstick": yardstick,
    "bfloat16": bfloat16,
    "cores": cores,
    "collectives": collectives,
    "far": far,
    "hosts": hosts,
    "delay": delay,
    "encryption": encryption,
    "algorithms": algorithms,
    "many": many,
    "ucx": ucx,
    "options": call_options,
    "memory": memory,
    "partials": partials,
    "survival": survival,
    "startup": startup,
    "nccl": nccl,
    "python": python,
    "pytorch": pytorch,
    "frameworks": frameworks,
    "kills": kills,
    "fused": fused,
}
