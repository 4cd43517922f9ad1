"""Turns the arguments of a group's methods into those of the library."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from tutti import _core
from tutti._arrays import NAMES, Adapter, Shape, Span
from tutti._dispatch import adapter_for
from tutti._errors import InvalidArgument

# In the order of tutti_op.
OPERATORS = {
    name: code
    for code, name in enumerate(["sum", "prod", "min", "max", "avg", "band", "bor", "bxor"])
}


class CallOptions(TypedDict, total=False):
    timeout: float | None
    """Seconds, in place of the group's setting."""
    label: str
    """A name that must agree between the ranks, and that errors quote."""


def operator_code(op: str) -> int:
    code = OPERATORS.get(op)
    if code is None:
        code = OPERATORS.get(str(op).strip().lower())
    if code is None:
        raise InvalidArgument(f"op is {op!r}, but must be one of {', '.join(OPERATORS)}")
    return code


@functools.lru_cache(maxsize=1024)
def options_for(
    shape: tuple[int | str, ...], /, *, timeout: float | None = None, label: str = ""
) -> _core.Options:
    """Appends the shape to the label, so that the library compares the ranks' shapes.

    A flat array needs only its count, and adds no label. So its call can match a C program's.
    """
    parts = [label] if label else []
    if len(shape) > 1:
        parts.append(f"shape ({', '.join(map(str, shape))})")
    return _core.Options(timeout, ", ".join(parts))


def checked_int(value: int, name: str, least: int, most: int) -> int:
    """Checks the range in Python, since a value that overflows a C integer cannot be passed on."""
    if not least <= (number := operator.index(value)) <= most:
        raise InvalidArgument(f"{name} is {value}, but must be from {least} to {most}")
    return number


def destination(
    adapter: Adapter, shape: Shape, dtype: int, out: Any
) -> tuple[Span, Callable[[], Any]]:
    """The memory for a result, and the function that gives the result once it is filled."""
    if out is None:
        span, holder = adapter.new(shape, dtype)
        return span, lambda: adapter.export(holder, dtype)
    if check_out := getattr(adapter, "check_out", None):
        check_out()
    adapter = adapter_for(out)
    span, out_dtype, out_shape, staging = adapter.write(out)
    if out_dtype != dtype or out_shape != shape:
        raise InvalidArgument(
            f"out is {NAMES[out_dtype]} of shape {tuple(out_shape)}, "
            f"but the result is {NAMES[dtype]} of shape {tuple(shape)}"
        )
    return span, (lambda: out) if staging is None else CopyBack(adapter, out, staging)


class CopyBack:
    """Finishes a staged output: a call copies the staging array into `out`, and returns `out`."""

    def __init__(self, adapter: Adapter, out: Any, staging: Any) -> None:
        self._adapter = adapter
        self._out = out
        self._staging = staging

    def schedule_on(self, handle: _core.Work) -> None:
        """Has the copy run when the work ends, so that `out` is filled even without a `wait`."""
        if copy := self._adapter.deferred_copy_back(self._out, self._staging):
            handle.on_success(copy)
            self._staging = None

    def __call__(self) -> Any:
        if self._staging is not None:
            self._adapter.copy_back(self._out, self._staging)
        return self._out


def nothing() -> None:
    """The result of a rank that gets none."""


def blocks(n: int, size: int) -> list[tuple[int, int]]:
    """Splits range(n) into `size` ranges (lo, hi). Lengths differ by at most one, larger first."""
    n = checked_int(n, "n", 0, 2**63 - 1)
    size = checked_int(size, "size", 1, 2**31 - 1)
    return [_core.partition(n, size, index) for index in range(size)]


def checked_rows(rows: Sequence[int], size: int, name: str) -> list[int]:
    counts = [operator.index(count) for count in rows]
    if len(counts) != size or min(counts) < 0:
        raise InvalidArgument(f"{name} is {counts}, but must be {size} counts, one for each rank")
    return counts


def rows_per_rank(shape: Shape, size: int, rows: Sequence[int] | None, name: str) -> list[int]:
    """How many of an array's rows go to each rank: as given, or else by `blocks`."""
    if not shape:
        raise InvalidArgument("an array of shape () has no rows to share out")
    if rows is None:
        return [hi - lo for lo, hi in blocks(shape[0], size)]
    counts = checked_rows(rows, size, name)
    if sum(counts) != shape[0]:
        raise InvalidArgument(f"{name} adds up to {sum(counts)}, but the array has {shape[0]} rows")
    return counts


def split_span(span: Span, rows: list[int]) -> list[Span]:
    address, size, owner = span
    row = size // max(sum(rows), 1)
    starts = itertools.accumulate(rows, initial=0)
    return [
        (address + start * row, count * row, owner)
        for start, count in zip(starts, rows, strict=False)
    ]
