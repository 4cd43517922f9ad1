"""Finds tutti's libnccl.so.2, and starts processes under it."""

import functools
import os
import shutil
from pathlib import Path
from unittest import mock

from ranks import PROGRAMS, in_processes, output_of

# scripts/gpu installs no wheel, and has the program on the PATH.
TUTTI_NCCL = shutil.which("tutti-nccl", path=f"{PROGRAMS}:{os.environ['PATH']}")
VERSION = 2, 27, 3


@functools.cache
def library():
    return str(Path(output_of(TUTTI_NCCL, "--path").strip()).resolve())


def loaded_nccls():
    """The files of this process that are any NCCL."""
    paths = {
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    }
    return {path for path in paths if Path(path).name.startswith("libnccl.so")}


def preloading():
    """Interpreters that start inside this context are under the preload. Forked ones are not."""
    return mock.patch.dict(os.environ, LD_PRELOAD=library())


def in_preloaded_processes(size, function):
    with preloading():
        return in_processes(size, function, fresh=True)
