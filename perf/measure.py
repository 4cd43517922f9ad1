"""Build this checkout, run benchmark suites, and write perf/results/SUITE.json for each.

Run it as root on an idle machine, and then run perf/figures.py. In an archive from --pack, it runs
the programs that the archive holds.
"""

import argparse
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from suites import BASELINE, CURRENT, SUITES, Options, Suite

SCRATCH = Path("build/measure")
PYTHON_PACKAGES = SCRATCH / "python"
MANIFEST = Path("pack.json")  # Only an archive from --pack has it.
TARGETS = """tutti-run tutti-info tutti-tune tutti_ucx allreduce_perf alltoall_perf recovery_perf
             matmul_reduce_scatter_perf nccl_perf member""".split()


def run(*command: str | Path, cwd: Path | None = None) -> None:
    subprocess.run(command, check=True, cwd=cwd)


def output_of(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def build(source: Path, prefix: Path, targets: list[str], *flags: str) -> None:
    """The prefix links to the build tree, since an install would leave out some programs."""
    run("cmake", "--preset", "release", "--log-level=WARNING", *flags, cwd=source)
    run("cmake", "--build", source / "build", "--target", *targets)
    shutil.rmtree(prefix, ignore_errors=True)
    prefix.mkdir(parents=True)
    for folder in (source / "build/bin", source / "build/lib", source / "include"):
        (prefix / folder.name).symlink_to(folder.resolve())


def build_baseline(commit: str) -> None:
    source = SCRATCH / commit
    if not source.exists():
        run("git", "archive", f"--prefix={commit}/", "-o", SCRATCH / "baseline.tar", commit)
        run("tar", "-xf", "baseline.tar", cwd=SCRATCH)
    build(source, Path(BASELINE), ["tutti", "tutti-run"], "-DTUTTI_BUILD_TESTS=OFF")


def build_python(environment: Path) -> None:
    """The wheel and mpi4py go into a folder of their own, which leaves the environment as it is."""
    run("packaging/build", "wheel")
    shutil.rmtree(PYTHON_PACKAGES, ignore_errors=True)
    install = ["build/python/tools/bin/uv", "pip", "install", "--quiet", "--no-deps"]
    wheels = Path("build/dist").glob("*.whl")
    run(*install, "--python", environment, "--target", PYTHON_PACKAGES, "mpi4py", *wheels)


def describe_machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    info = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    # A hypervisor often gives only the brand, so the numbers identify the generation.
    cpu = f"{info['model name']} (family {info['cpu family']}, model {info['model']})"
    return {
        "cpu": cpu,
        "cores": len(os.sched_getaffinity(0)),
        "virtual": "hypervisor" in info["flags"].split(),
    }


def current_commit() -> str:
    changes = output_of(
        "git", "status", "--porcelain", "-uno", ":!perf/results", ":!*.md", ":!docs"
    )
    return output_of("git", "rev-parse", "--short", "HEAD") + ("-dirty" if changes else "")


def run_command(command: str, wall_clock: bool, variables: dict[str, str]) -> Any:
    print(f"\n$ {command}", flush=True)
    if wall_clock:
        start = time.perf_counter()
        subprocess.run(command, shell=True, check=True, env=variables, stdout=subprocess.DEVNULL)
        return {"seconds": time.perf_counter() - start}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "output.json"
        subprocess.run(
            f"{command} --json {shlex.quote(str(file))}", shell=True, check=True, env=variables
        )
        return json.loads(file.read_text())


def run_suite(
    suite: Suite, rounds: int, compiler: str, variables: dict[str, str]
) -> dict[str, Any]:
    """Returns the libraries' versions, and each command's JSON output in each round."""
    versions = {"Linux": platform.release().split("-")[0], "compiler": compiler}
    for name, package in suite.packages.items():
        versions[name] = output_of("dpkg-query", "-Wf", "${Version}", package)
    runs: dict[str, dict[str, Any]] = {
        name: {"command": command, "rounds": []} for name, command in suite.commands.items()
    }
    for _ in range(rounds):
        for name, command in suite.commands.items():
            output = run_command(command, suite.wall_clock, variables)
            versions |= output.pop("versions", {})
            runs[name]["rounds"].append(output)
    return {"versions": versions, "runs": runs}


def command_variables(environment: Path) -> dict[str, str]:
    """The caller's TUTTI_ settings are removed, since the record would not show them."""
    variables = {key: value for key, value in os.environ.items() if not key.startswith("TUTTI_")}
    return variables | {
        "PATH": f"{Path(CURRENT).absolute()}/bin:{environment.absolute()}/bin:{os.environ['PATH']}",
        "PYTHONPATH": str(PYTHON_PACKAGES.absolute()),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="perf/measure", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (all)")
    parser.add_argument("--baseline", metavar="COMMIT", help="also time it, where a suite can")
    parser.add_argument(
        "--openssl", type=Path, metavar="PREFIX", help="another OpenSSL 3, for `encryption`"
    )
    parser.add_argument(
        "--venv",
        type=Path,
        default=Path("build/python/newest"),
        help="a Python environment with PyTorch and MLX (%(default)s, from tests/python/prepare)",
    )
    parser.add_argument(
        "--smoke", action="store_true", help=f"run tiny cases, and write to {SCRATCH}/smoke"
    )
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="in place of perf/results")
    parser.add_argument(
        "--pack",
        type=Path,
        metavar="FILE",
        help="run nothing, and write a .tar.xz for another machine",
    )
    args = parser.parse_args()
    if MANIFEST.exists() and not args.suites:
        parser.error("name the suites, since the archive cannot run all")
    if unknown := [name for name in args.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]}; choose from {', '.join(SUITES)}")
    return args


def choose_suites(args: argparse.Namespace, has_baseline: bool) -> dict[str, Suite]:
    options = Options(args.smoke, has_baseline, args.openssl)
    return {name: SUITES[name](options) for name in args.suites or SUITES}


def build_all(args: argparse.Namespace) -> dict[str, str]:
    """Returns what was built: the commit, the baseline's commit if any, and the compiler."""
    suites = choose_suites(args, args.baseline is not None).values()
    needs_python = not args.pack and any(suite.needs_python for suite in suites)
    if needs_python and not (args.venv / "bin/torchrun").exists():
        sys.exit(f"{args.venv} has no PyTorch: run tests/python/prepare, or give --venv")
    compiler = output_of(os.environ.get("CXX", "c++"), "--version").splitlines()[0]
    origin = {"commit": current_commit(), "compiler": compiler}
    if any(suite.has_baseline() for suite in suites):
        origin["baseline"] = output_of("git", "rev-parse", "--short", f"{args.baseline}^0")

    build(Path(), Path(CURRENT), TARGETS, "-DTUTTI_BUILD_TESTS=ON")
    if "baseline" in origin:
        build_baseline(origin["baseline"])
    if needs_python:
        build_python(args.venv)
    return origin


def main() -> None:
    args = parse_arguments()
    origin = json.loads(MANIFEST.read_text())["origin"] if MANIFEST.exists() else build_all(args)
    if args.pack:
        prefixes = Options(args.smoke, "baseline" in origin, None).prefixes().split()
        run("perf/yardstick/pack.py", args.pack, *prefixes, "--origin", json.dumps(origin))
        return

    suites = choose_suites(args, "baseline" in origin)
    results = args.results or (SCRATCH / "smoke" if args.smoke else Path("perf/results"))
    results.mkdir(parents=True, exist_ok=True)
    failed = []
    for name, suite in suites.items():
        record = {
            "command": f"perf/measure {name}",
            **describe_machine(),
            "commit": origin["commit"],
        }
        if suite.has_baseline():
            record["command"] += f" --baseline {origin['baseline']}"
            record["baseline"] = origin["baseline"]
        if args.smoke:
            record["command"] += " --smoke"
        start = time.monotonic()
        try:
            rounds = 1 if args.smoke else suite.rounds
            record |= run_suite(suite, rounds, origin["compiler"], command_variables(args.venv))
        except subprocess.CalledProcessError as error:
            print(f"== {name}: {error}", file=sys.stderr)
            failed.append(name)
            continue
        outputs = [output for run in record["runs"].values() for output in run["rounds"]]
        if all(output.get("results") == [] for output in outputs):
            print(f"== {name}: this machine can run none of it, so its file is unchanged")
            continue
        (results / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
        print(f"== {name}: {time.monotonic() - start:.0f} s", flush=True)
    if failed:
        sys.exit(f"These suites failed, and their files are unchanged: {' '.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as failure:
        sys.exit(str(failure))
