#!/usr/bin/env python3
"""Checks that every #include respects the layers, and prints each one that does not."""

import argparse
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

PUBLIC = "include/tutti"
# Lowest first. A layer may include itself and the layers before it.
LAYERS = [
    PUBLIC,
    "lib/os",
    "algorithms",
    "transports",
    "lib/reduce",
    "lib/topology",
    "lib/modules",
    "lib/settings",
    "lib/control",
    "lib/membership",
    "lib/bootstrap",
    "lib/engine",
    "lib/host",
    "lib/communicator",
    "lib/gpu",
    "lib/api",
    "tools",
]
# Any other folder, such as fused/, python/, perf/ or examples/, is built on the public headers.
# These header-only files are the exceptions, since they need nothing from libtutti.
EXCEPTIONS = {
    "compat": {"lib/os/shared_library.hpp"},
    "perf": {"compat/nccl/nccl.hpp"},
    "fused": {"lib/os/shared_library.hpp", "transports/cuda_ipc/capture.hpp"},
}

SUFFIXES = {".c", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)[>"]')


def layer_of(path: Path) -> str:
    return "/".join(path.parts[: 2 if path.parts[0] in ("include", "lib") else 1])


def transport_of(path: Path) -> str | None:
    """The transport's name, or None for a file that all transports share."""
    return path.parts[1] if len(path.parts) > 2 else None


def broken_rule(source: Path, header: Path) -> str | None:
    """Why `source` may not include `header`. Both paths start at the project's root."""
    own, other = layer_of(source), layer_of(header)
    if other == "tests":
        return "only tests may include tests/"
    if own == other == "transports" and transport_of(header) not in (None, transport_of(source)):
        return "a transport's folder is private to that transport"
    if own == "transports" and other == "algorithms":
        return "a transport may not include algorithms/"
    if other in (own, PUBLIC) or header.as_posix() in EXCEPTIONS.get(own, ()):
        return None
    if own not in LAYERS:
        return f"{own}/ may include only the public headers"
    if other not in LAYERS[: LAYERS.index(own)]:
        return f"{other}/ is not below {own}/"
    return None


def includes_of(root: Path, source: Path) -> Iterator[tuple[int, Path]]:
    """The line and the path of each project file that `source` includes."""
    file = root / source
    for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1):
        if not (match := INCLUDE.match(line)):
            continue
        folders = ([file.parent] if match[1] == '"' else []) + [root, root / "include"]
        candidates = ((folder / match[2]).resolve() for folder in folders)
        header = next((path for path in candidates if path.is_file()), None)
        if header is not None and header.is_relative_to(root):
            yield number, header.relative_to(root)


def find_errors(root: Path) -> list[str]:
    # Build trees and virtual environments have no CMakeLists.txt at their top.
    folders = {root / "include"} | {file.parent for file in root.glob("*/CMakeLists.txt")}
    files = [file for folder in folders - {root / "tests"} for file in folder.rglob("*")]
    sources = sorted(file.relative_to(root) for file in files if file.suffix in SUFFIXES)
    if not sources:
        return [f"{root} has no source files"]
    errors = []
    for source in sources:
        if source.parts[0] == "lib" and layer_of(source) not in LAYERS:
            errors.append(f"{source}: {layer_of(source)} is not a layer in tests/layers.py")
            continue
        for line, header in includes_of(root, source):
            if rule := broken_rule(source, header):
                errors.append(f"{source}:{line}: includes {header}, but {rule}")
    return errors


def self_test() -> list[str]:
    """Checks made-up trees of one include each, and returns the cases that were judged wrongly."""
    headers = [
        "algorithms/plan.hpp",
        "fused/problem.hpp",
        "include/tutti/tutti.h",
        "lib/api/api.hpp",
        "lib/os/clock.hpp",
        "lib/os/shared_library.hpp",
        "tests/support/job.hpp",
        "transports/credits.hpp",
        "transports/cuda_ipc/capture.hpp",
        "transports/cuda_ipc/kernel.hpp",
        "transports/shm/shm.hpp",
    ]
    # A file, what it includes, and a phrase of the error, or None if the include is allowed.
    cases = [
        ("lib/host/a.cpp", '"lib/os/clock.hpp"', None),
        ("lib/os/a.cpp", '"clock.hpp"', None),
        ("lib/os/a.cpp", "<vector>", None),
        ("lib/os/a.cpp", '"lib/api/api.hpp"', ":1: includes lib/api/api.hpp, but lib/api/ is not"),
        ("lib/os/a.cpp", "<lib/api/api.hpp>", "not below lib/os/"),
        ("lib/os/a.cpp", '"../api/api.hpp"', "not below lib/os/"),
        ("lib/bootstrap/stores/a.hpp", '"lib/api/api.hpp"', "not below lib/bootstrap/"),
        ("lib/api/a.cpp", '"fused/problem.hpp"', "not below lib/api/"),
        ("include/tutti/a.hpp", '"lib/os/clock.hpp"', "not below include/tutti/"),
        ("lib/new/a.cpp", "<vector>", "lib/new is not a layer"),
        ("tools/run/a.cpp", '"lib/api/api.hpp"', None),
        ("tools/run/a.cpp", '"tests/support/job.hpp"', "only tests"),
        ("tests/api/a.cpp", '"tests/support/job.hpp"', None),
        ("transports/shm/a.cpp", '"transports/shm/shm.hpp"', None),
        ("transports/tcp/a.cpp", '"transports/credits.hpp"', None),
        ("transports/tcp/a.cpp", '"transports/shm/shm.hpp"', "private"),
        ("transports/a.hpp", '"transports/shm/shm.hpp"', "private"),
        ("transports/tcp/a.cpp", '"algorithms/plan.hpp"', "may not include algorithms/"),
        ("fused/cuda/a.cu", '"lib/os/shared_library.hpp"', None),
        ("fused/cuda/a.cu", '"transports/cuda_ipc/capture.hpp"', None),
        ("fused/cuda/a.cu", '"transports/cuda_ipc/kernel.hpp"', "only the public headers"),
        ("python/core/a.cpp", '"lib/os/shared_library.hpp"', "only the public headers"),
        ("perf/a.cpp", '"fused/problem.hpp"', "only the public headers"),
        ("examples/a.c", "<tutti/tutti.h>", None),
        ("examples/a.c", '"lib/os/clock.hpp"', "only the public headers"),
    ]
    wrong = []
    for source, include, phrase in cases:
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder).resolve()
            for name in [*headers, source]:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_text(f"#include {include}\n" if name == source else "")
                (root / Path(name).parts[0] / "CMakeLists.txt").touch()
            errors = find_errors(root)
        as_expected = [error.startswith(source) and str(phrase) in error for error in errors]
        if as_expected != ([True] if phrase else []):
            wrong.append(f"{source} with {include}: expected {phrase!r}, got {errors}")
    return wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--self-test", action="store_true", help="show that the check can fail")
    root = Path(__file__).resolve().parent.parent
    errors = self_test() if parser.parse_args().self_test else find_errors(root)
    for error in errors:
        print(error)
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
