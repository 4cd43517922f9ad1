"""Installs the other libraries, and compiles the harness over each."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
CACHE = Path(os.environ.get("YARDSTICK_CACHE", Path(tempfile.gettempdir()) / "yardstick"))
# In an archive from pack.py, everything is installed and compiled already.
MANIFEST = ROOT / "pack.json"
PACKED = MANIFEST.exists()
if PACKED:
    CACHE = ROOT / "cache"

CONDA = {"ompi": ["openmpi=5", "ucc", "ucx"], "mpich": ["mpich>=4.3"], "impi": ["impi_rt"]}
# The environment and the package that give each library's version.
CONDA_PACKAGES = {
    "Open MPI": ("ompi", "openmpi"),
    "UCC": ("ompi", "ucc"),
    "UCX": ("ompi", "ucx"),
    "MPICH": ("mpich", "mpich"),
    "Intel MPI": ("impi", "impi_rt"),
}
ONECCL_VERSION = "2022.2.0"
# The files to take from each wheel. The library for CPUs links to libccl.so.2, which only the
# wheel for GPUs has.
ONECCL_WHEELS = {
    "oneccl": ("lib/libccl.so.2",),
    "oneccl-cpu-devel": ("include/",),
    "oneccl-cpu": ("lib/libccl_openmp.so", "lib/libccl.so.1"),
}


def install_oneccl() -> None:
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        # The Python that runs this may have no pip.
        download = 'source scripts/common.sh; install_tools; "$tools/pip" download -q "$@"'
        wheels = [f"{name}=={ONECCL_VERSION}" for name in ONECCL_WHEELS]
        arguments = ["--no-deps", "-d", str(Path(folder).absolute()), *wheels]
        subprocess.run(["bash", "-ec", download, "bash", *arguments], cwd=ROOT, check=True)
        for name, wanted in ONECCL_WHEELS.items():
            stem = f"{name.replace('-', '_')}-{ONECCL_VERSION}"
            data = f"{stem}.data/data/"
            with zipfile.ZipFile(next(Path(folder).glob(f"{stem}-*.whl"))) as wheel:
                for file in wheel.namelist():
                    if (path := file.removeprefix(data)).startswith(wanted):
                        target = Path(folder, "ccl", path)
                        target.parent.mkdir(parents=True, exist_ok=True)
                        target.write_bytes(wheel.read(file))
        Path(folder, "ccl").rename(CACHE / "ccl")


def use_packed_tools() -> None:
    """An archive from pack.py has `ip`, `tc`, and the system's libraries that its programs need."""
    if PACKED:
        os.environ.update(library_path(ROOT / "lib"), PATH=f"{ROOT}/bin:{os.environ['PATH']}")


def install_others() -> None:
    if PACKED:
        return
    CACHE.mkdir(parents=True, exist_ok=True)
    for name, packages in CONDA.items():
        if not (CACHE / name / "bin/mpiexec").exists():
            create = ["micromamba", "create", "-y", "-q", "-p", str(CACHE / name)]
            create += ["-c", "conda-forge", *packages]
            subprocess.run(create, check=True, stdout=subprocess.DEVNULL)
    if not (CACHE / "ccl").exists():
        install_oneccl()
    subprocess.run([ROOT / "scripts/packages", "yardstick"], check=True)


def gloo_version() -> str:
    if PACKED:
        return other_versions()["Gloo"]
    return subprocess.check_output(["dpkg-query", "-Wf", "${Version}", "libgloo-dev"], text=True)


def other_versions() -> dict[str, str]:
    if PACKED:
        return dict(json.loads(MANIFEST.read_text())["versions"])
    versions = {}
    for name, (environment, package) in CONDA_PACKAGES.items():
        (metadata,) = (CACHE / environment / "conda-meta").glob(f"{package}-[0-9]*.json")
        versions[name] = json.loads(metadata.read_text())["version"]
    return versions | {"oneCCL": ONECCL_VERSION, "Gloo": gloo_version()}


def linking(environment: str, library: str) -> list[str]:
    """The program finds the library relative to itself, so that the cache can be moved."""
    return [f"-L{CACHE / environment}/lib", f"-Wl,-rpath,$ORIGIN/{environment}/lib", library]


# Intel MPI comes with no headers. It keeps MPICH's ABI, except that its mpi.h gives bfloat16
# another handle.
INTEL_MPI = [f"-I{CACHE}/mpich/include", "-DYARDSTICK_MPI_BFLOAT16=0x4c000247"]
INTEL_MPI += linking("impi", "-lmpi")
# The source and the compiler's flags of each program.
HELPERS = {name: [f"{name}.cpp"] for name in ("hop", "delay", "stream")}
HARNESSES = {
    "tutti": ["with_tutti.cpp", f"-I{ROOT}/include", "-ltutti"],
    "ompi": ["with_mpi.cpp", f"-I{CACHE}/ompi/include", *linking("ompi", "-lmpi")],
    "mpich": ["with_mpi.cpp", f"-I{CACHE}/mpich/include", *linking("mpich", "-lmpi")],
    "impi": ["with_mpi.cpp", *INTEL_MPI],
    "ccl": [
        "with_oneccl.cpp",
        f"-I{CACHE}/ccl/include",
        *linking("ccl", "-l:libccl.so.1"),
        f"-Wl,-rpath-link,{CACHE}/ccl/lib",
        *INTEL_MPI,
    ],
    "gloo": ["with_gloo.cpp", "-lgloo", "-pthread"],
    "floor": ["with_floor.cpp"],
}
DTYPES = ["float32", "bfloat16"]


def compile_program(binary: Path, march: str, arguments: list[str]) -> None:
    binary.parent.mkdir(parents=True, exist_ok=True)
    command = ["g++", "-std=c++20", "-O3", f"-march={march}", "-o", str(binary.absolute())]
    subprocess.run([*command, str(HERE / arguments[0]), *arguments[1:]], check=True)


def build(name: str, arguments: list[str]) -> str:
    binary = CACHE / name
    if not PACKED:
        inputs = [HERE / arguments[0], Path(__file__), *HERE.glob("*.hpp")]
        if not binary.exists() or binary.stat().st_mtime < max(f.stat().st_mtime for f in inputs):
            compile_program(binary, "native", arguments)
    return str(binary)


def helper(name: str) -> str:
    return build(name, HELPERS[name])


def harness_recipe(library: str, dtype: str) -> tuple[str, list[str]]:
    return f"run-{library}-{dtype}", [*HARNESSES[library], f"-DYARDSTICK_{dtype.upper()}"]


def harness(library: str, dtype: str, *flags: str) -> str:
    name, arguments = harness_recipe(library, dtype)
    return build(name, [*arguments, *flags])


def tutti_harness(prefix: Path, dtype: str) -> tuple[str, dict[str, str]]:
    """The program, and the variable that makes it load the tutti in `prefix`."""
    return harness("tutti", dtype, f"-L{prefix}/lib"), library_path(prefix / "lib")


def library_path(*folders: Path) -> dict[str, str]:
    paths = [*(str(folder.resolve()) for folder in folders), os.environ.get("LD_LIBRARY_PATH")]
    return {"LD_LIBRARY_PATH": ":".join(filter(None, paths))}
