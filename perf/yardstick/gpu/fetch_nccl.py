#!/usr/bin/env python3
"""Get NCCL from PyPI, as a header and a library that compresses well.

Device code that one kind of GPU never loads is overwritten with zeros. Nothing moves, so the host
code and the kernels for that GPU are NVIDIA's own, byte for byte.
"""

from __future__ import annotations

import argparse
import struct
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

VERSION = "2.32.3"
FATBIN_MAGIC = 0xBA55ED50


def sections_of(elf: bytearray) -> dict[str, range]:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    size, count, names_index = struct.unpack_from("<3H", elf, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", elf, table + index * size) for index in range(count)]
    names = headers[names_index][1]
    return {
        elf[names + name : elf.index(0, names + name)].decode(): range(start, start + length)
        for name, start, length in headers
    }


def payloads_in(elf: bytearray, section: range) -> Iterator[tuple[int, range]]:
    """The architecture and the bytes of each payload, in a section that is a row of fatbins."""
    at = section.start
    while at < section.stop:
        if not any(elf[at : at + 8]):  # padding
            at += 8
            continue
        magic, header, length = struct.unpack_from("<I2xHQ", elf, at)
        if magic != FATBIN_MAGIC:
            raise SystemExit(f"NCCL's library has no fatbin at offset {at}")
        at, end = at + header, at + header + length
        while at < end:
            header, length, architecture = struct.unpack_from("<4xIQ12xI", elf, at)
            yield architecture, range(at + header, at + header + length)
            at += header + length


def keep_only(elf: bytearray, architecture: int) -> None:
    sections = sections_of(elf)
    payloads = list(payloads_in(elf, sections[".nv_fatbin"]))
    if architecture not in (offered := sorted({its for its, _ in payloads})):
        raise SystemExit(f"NCCL has no code for sm_{architecture}, only for {offered}")
    unused = [span for its, span in payloads if its != architecture]
    # Only a link of device code reads the relocatable fatbins.
    for span in [*unused, sections["__nv_relfatbin"]]:
        elf[span.start : span.stop] = bytes(len(span))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets nccl.h and libnccl.so.2")
    parser.add_argument("--sm", type=int, required=True, help="the GPU's architecture, such as 90")
    parser.add_argument("--cuda", type=int, required=True, help="the toolkit's major version")
    args = parser.parse_args()

    wheel = f"nvidia-nccl-cu{args.cuda}=={VERSION}"
    stamp, wanted = args.folder / "origin", f"{wheel} sm_{args.sm}\n"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    args.folder.mkdir(parents=True, exist_ok=True)
    stamp.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
        subprocess.run([*download, wheel], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as files:
            (args.folder / "nccl.h").write_bytes(files.read("nvidia/nccl/include/nccl.h"))
            library = bytearray(files.read("nvidia/nccl/lib/libnccl.so.2"))
    keep_only(library, args.sm)
    (args.folder / "libnccl.so.2").write_bytes(library)
    stamp.write_text(wanted)


if __name__ == "__main__":
    main()
