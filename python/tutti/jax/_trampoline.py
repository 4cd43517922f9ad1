"""Gives tutti's MPI library to a jaxlib that was imported before tutti.jax.

jaxlib reaches MPI through MPItrampoline, which loads the library only once, while jaxlib is being
imported. Its function for that is not exported, but is in the symbol table of the wheel's file.
"""

import ctypes
from pathlib import Path

import jaxlib
import numpy as np

import tutti
from tutti import _mpi

# The fields of 64-bit ELF that matter here.
_SECTION = np.dtype(
    [
        ("name", "u4"),
        ("type", "u4"),
        ("", "V16"),
        ("offset", "u8"),
        ("size", "u8"),
        ("link", "u4"),
        ("", "V20"),
    ]
)
_SYMBOL = np.dtype([("name", "u4"), ("", "V4"), ("value", "u8"), ("size", "u8")])
_SYMBOL_TABLE = 2


def bind() -> None:
    if _mpi.library.tutti_mpi_is_bound():
        return
    path = Path(jaxlib.__file__).with_name("libjax_common.so")
    flag, function = (
        _offset_of(name, path) for name in ("did_init_mpitrampoline", "mpitrampoline_init")
    )
    # A library's handle points to its link_map, which starts with the address of the library.
    base = ctypes.c_size_t.from_address(ctypes.CDLL(str(path))._handle).value
    ctypes.c_bool.from_address(base + flag).value = False
    with _mpi.offered_in("MPITRAMPOLINE_LIB"):
        ctypes.CFUNCTYPE(None)(base + function)()


def _offset_of(name: str, path: Path) -> int:
    if path.exists():
        file = np.memmap(path, mode="r")
        start, count = int(file[40:48].view("u8")[0]), int(file[60:62].view("u2")[0])
        sections = np.frombuffer(file, _SECTION, count, start)
        for table in sections[sections["type"] == _SYMBOL_TABLE]:
            symbols, names = (
                file[part["offset"] :][: part["size"]] for part in (table, sections[table["link"]])
            )
            position = names.tobytes().find(f"\0{name}\0".encode()) + 1
            entries = np.frombuffer(symbols, _SYMBOL)
            if position > 0 and len(found := entries[entries["name"] == position]) == 1:
                return int(found["value"][0])
    raise tutti.Unsupported("with this build of jaxlib, import tutti.jax before jax")
