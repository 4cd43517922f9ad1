"""Reads the collectives of a compiled program from its text in HLO, XLA's language."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax._src.lib import hlo  # type: ignore[attr-defined]

import tutti

_COLLECTIVE = re.compile(
    r" = (?P<result>.*?) "
    r"(?P<kind>all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)"
    r"(?:-start)?\((?P<operands>[^)]*)\)(?P<attributes>.*)"
)
_ARRAY = re.compile(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]")
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
_MAX_COUNT = 2**31 - 1


def groups_in(executable: Any, devices: int) -> Iterator[list[int]]:
    """The groups of each collective, as positions in the program's list of devices."""
    options = hlo.HloPrintOptions.short_parsable()
    options.print_large_constants = False
    options.print_operand_shape = True
    for module in executable.hlo_modules():
        for line in module.to_string(options).splitlines():
            if ("replica_groups=" in line or "source_target_pairs=" in line) and (
                match := _COLLECTIVE.search(line)
            ):
                _check_counts(match)
                yield from parse_groups(
                    match["attributes"].partition("replica_groups=")[2], devices
                )


def parse_groups(text: str, devices: int) -> list[list[int]]:
    """HLO has three notations for groups. With none of them, all devices form one group."""
    if match := re.match(r"\{\{.*?\}\}", text):
        return list(json.loads(match[0].replace("{", "[").replace("}", "]")))
    if match := re.match(rf"\[\d+,(\d+)\]<={_IOTA}", text):
        return list(_iota(match[2], match[3]).reshape(-1, int(match[1])).tolist())
    if match := re.match(r"mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", text):
        return _groups_of_mesh(*match.groups())
    return [list(range(devices))]


def _groups_of_mesh(axes: str, order: str | None, chosen: str) -> list[list[int]]:
    """A group varies along the chosen axes. 'x':(a)b is the b steps of x that follow a factor a."""
    sizes = {name: int(size) for name, size in re.findall(r"'(.*?)'=(\d+)", axes)}
    ids = np.arange(math.prod(sizes.values()))
    if order and (match := re.fullmatch(_IOTA, order)):
        ids = _iota(*match.groups())
    elif order:
        ids = np.array(_numbers(order))

    # With the mesh as one axis, each chosen part lies between two products of leading factors.
    starts = dict(zip(sizes, np.cumprod([1, *sizes.values()]).tolist(), strict=False))
    parts = []
    for name, before, size in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", chosen):
        start = starts[name] * int(before or 1)
        parts.append((start, start * int(size or sizes[name])))
    cuts = sorted({1, ids.size, *(cut for part in parts for cut in part)})
    varying = [cuts.index(start) for start, end in parts if start < end]
    ids = ids.reshape([end // start for start, end in zip(cuts, cuts[1:], strict=False)])
    ids = np.moveaxis(ids, varying, range(-len(varying), 0))
    return list(ids.reshape(-1, math.prod(end // start for start, end in parts)).tolist())


def _iota(shape: str, transposition: str | None) -> np.ndarray[Any, Any]:
    ids = np.arange(math.prod(_numbers(shape))).reshape(_numbers(shape))
    return (ids.transpose(_numbers(transposition)) if transposition else ids).ravel()


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _check_counts(collective: re.Match[str]) -> None:
    """XLA cuts a count to 32 bits for MPI, which would leave most of a larger array unsent."""
    kind = collective["kind"]
    in_bytes = kind in ("all-to-all", "collective-permute")
    for bits, shape in _ARRAY.findall(
        collective["result" if kind == "reduce-scatter" else "operands"]
    ):
        count = math.prod(_numbers(shape)) * (max(int(bits or 8) // 8, 1) if in_bytes else 1)
        if count > _MAX_COUNT:
            unit = "bytes" if in_bytes else "elements"
            raise tutti.Unsupported(
                f"XLA passes at most {_MAX_COUNT} {unit} to {kind}, not {count}"
            )
