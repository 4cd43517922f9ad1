#!/usr/bin/env python3
"""Put the yardstick into one archive, for a machine with no network and no compiler.

`perf/measure --pack` calls this. The archive has the layout of a checkout after a build, and
runs from any folder.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import programs
from programs import CACHE, ROOT

# The files that each library runs or loads by name. The libraries that they link to follow.
FILES = {
    "ompi": "bin/mpiexec bin/prterun bin/prted etc/*.conf etc/ucx/* share/openmpi/* share/pmix/*"
    " share/prte/**/* lib/libmpi.so.40 lib/pmix/*.so lib/ucx/libuct_cma.so.0 lib/ucc/*.so",
    "mpich": "bin/mpiexec bin/hydra_pmi_proxy etc/ucx/* lib/libmpi.so.12 lib/ucx/libuct_cma.so.0",
    "impi": "bin/mpiexec bin/hydra_*_proxy opt/mpi/etc/*.dat opt/mpi/etc/*.conf lib/libmpi.so.12"
    " lib/libfabric.so.1 lib/libtcp-fi.so lib/librxm-fi.so lib/libshm-fi.so lib/libiomp5.so"
    " lib/libstdc++.so.6 lib/libmpi_shm_heap_proxy.so",
    "ccl": "lib/libccl.so.[12] lib/libccl_openmp.so",
}
TUTTI_FILES = "bin/tutti-run bin/tutti-info bin/tutti-tune lib/libtutti.so.0"
# Plug-ins for GPUs and NICs, which no scenario uses.
UNUSED = re.compile(r"cuda|nccl|_ib\.")
# These files are mostly debug information.
BULKY = re.compile(r"libstdc\+\+|libuc[cmpst]|libgcc_s|libtutti|tutti-")
# The other machine's own copies of these are used, so they must be no older than this machine's.
RUNTIME = re.compile(r"lib(c|m|dl|rt|util|resolv|pthread|stdc\+\+|gcc_s)\.so")


def needed_by(file: Path) -> list[Path]:
    listing = subprocess.run(["ldd", file], capture_output=True, text=True).stdout
    return [Path(os.path.normpath(path)) for path in re.findall(r"=> (/\S+)", listing)]


class Pack:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.by_content: dict[bytes, Path] = {}

    def copy(self, source: Path, target: Path) -> None:
        """Equal files become hard links, which the archive holds once."""
        if target.exists():
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        first = self.by_content.setdefault(hashlib.sha256(source.read_bytes()).digest(), target)
        if first == target:
            shutil.copy(source, target)
            if BULKY.match(target.name):
                subprocess.run(["strip", "--strip-debug", target], check=True)
        else:
            target.hardlink_to(first)

    def add_system_libraries(self, file: Path) -> None:
        for library in needed_by(file):
            if library.parts[1] in ("lib", "lib64", "usr") and not RUNTIME.match(library.name):
                self.copy(library, self.root / "lib" / library.name)

    def add_tree(self, source: Path, patterns: str, folder: str) -> None:
        source = source.resolve()
        for pattern in patterns.split():
            files = [file for file in source.glob(pattern) if file.is_file()]
            if not files:
                raise SystemExit(f"{source} has no {pattern}")
            for file in (file for file in files if not UNUSED.search(file.name)):
                for each in [file, *needed_by(file)]:
                    if each.is_relative_to(source):
                        self.copy(each, self.root / folder / each.relative_to(source))
                self.add_system_libraries(file)

    def add_programs(self, prefix: Path, march: str) -> None:
        cache = self.root / "cache"
        for name, arguments in programs.HELPERS.items():
            programs.compile_program(cache / name, march, arguments)
        for library in programs.HARNESSES:
            for dtype in programs.DTYPES:
                name, arguments = programs.harness_recipe(library, dtype)
                programs.compile_program(cache / name, march, [*arguments, f"-L{prefix}/lib"])
        self.add_system_libraries(cache / programs.harness_recipe("gloo", "float32")[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="the .tar.xz to write")
    parser.add_argument("--prefix", type=Path, required=True, help="where tutti is installed")
    parser.add_argument("--baseline", type=Path, help="where another tutti is, to pack beside it")
    parser.add_argument("--march", default="x86-64-v3", help="for the harness (%(default)s)")
    parser.add_argument("--origin", type=json.loads, required=True, help="JSON: what was built")
    args = parser.parse_args()

    programs.install_others()
    with tempfile.TemporaryDirectory() as folder:
        pack = Pack(Path(folder, "yardstick"))
        pack.add_tree(ROOT, "perf/measure perf/*.py perf/yardstick/*.py", ".")
        pack.add_tree(args.prefix, TUTTI_FILES, "build/measure/current")
        if args.baseline:
            pack.add_tree(
                args.baseline, "bin/tutti-run lib/libtutti.so.0", "build/measure/baseline"
            )
        for name, patterns in FILES.items():
            pack.add_tree(CACHE / name, patterns, f"cache/{name}")
        for tool in ("ip", "tc"):
            found = Path(shutil.which(tool) or f"/sbin/{tool}")
            pack.add_tree(found.parent, tool, "bin")
        pack.add_programs(args.prefix, args.march)
        manifest = {"origin": args.origin, "versions": programs.other_versions()}
        (pack.root / programs.MANIFEST.name).write_text(json.dumps(manifest, indent=1))
        tar = [
            "tar",
            "--sort=name",
            "-I",
            "xz -T0 --x86 --lzma2=preset=6,dict=32MiB",
            "-cf",
            args.archive,
        ]
        subprocess.run([*tar, "-C", folder, pack.root.name], check=True)
    print(f"{args.archive}: {args.archive.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
