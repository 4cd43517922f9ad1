"""Turns the arguments of a group's methods into those of the library."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from tutti import _core
from tutti._arrays import NAMES, Kind, Shape, Span
from tutti._dispatch import kind_of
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
    """The shape joins the label, so the library checks it.

    The count says all about a flat array, which can therefore meet a rank that is written in C.
    """
    parts = [label] if label else []
    if len(shape) > 1:
        parts.append(f"shape ({', '.join(map(str, shape))})")
    return _core.Options(timeout, ", ".join(parts))


def whole_number(value: int, name: str, least: int, most: int) -> int:
    """Refuses here what a C integer could not carry to the library's own checks."""
    if not least <= (number := operator.index(value)) <= most:
        raise InvalidArgument(f"{name} is {value}, but must be from {least} to {most}")
    return number


def destination(kind: Kind, shape: Shape, dtype: int, out: Any) -> tuple[Span, Callable[[], Any]]:
    """The memory for a result, and the function that gives the result once it is filled."""
    if out is None:
        span, holder = kind.new(shape, dtype)
        return span, lambda: kind.export(holder, dtype)
    if check_out := getattr(kind, "check_out", None):
        check_out()
    kind = kind_of(out)
    span, out_dtype, out_shape, stand_in = kind.write(out)
    if out_dtype != dtype or out_shape != shape:
        raise InvalidArgument(
            f"out is {NAMES[out_dtype]} of shape {tuple(out_shape)}, "
            f"but the result is {NAMES[dtype]} of shape {tuple(shape)}"
        )
    return span, (lambda: out) if stand_in is None else Store(kind, out, stand_in)


class Store:
    """Gives an output that the library cannot write where it lies, once it has been filled."""

    def __init__(self, kind: Kind, out: Any, stand_in: Any) -> None:
        self._kind = kind
        self._out = out
        self._stand_in = stand_in

    def leave_to(self, handle: _core.Work) -> None:
        """Has the output filled as the work ends, so that no `wait` is needed for that."""
        if fill := self._kind.fill(self._out, self._stand_in):
            handle.on_success(fill)
            self._stand_in = None

    def __call__(self) -> Any:
        if self._stand_in is not None:
            self._kind.store(self._out, self._stand_in)
        return self._out


def nothing() -> None:
    """The result of a rank that gets none."""


def blocks(n: int, size: int) -> list[tuple[int, int]]:
    """Cuts range(n) into `size` ranges (lo, hi). Lengths differ by at most one, larger first."""
    n = whole_number(n, "n", 0, 2**63 - 1)
    size = whole_number(size, "size", 1, 2**31 - 1)
    return [_core.partition(n, size, index) for index in range(size)]


def checked_rows(rows: Sequence[int], size: int, name: str) -> list[int]:
    counts = [operator.index(count) for count in rows]
    if len(counts) != size or min(counts) < 0:
        raise InvalidArgument(f"{name} is {counts}, but must be {size} counts, one for each rank")
    return counts


def share_rows(shape: Shape, size: int, rows: Sequence[int] | None, name: str) -> list[int]:
    """How many of an array's rows go to each rank: as given, or else by `blocks`."""
    if not shape:
        raise InvalidArgument("an array of shape () has no rows to share out")
    if rows is None:
        return [hi - lo for lo, hi in blocks(shape[0], size)]
    counts = checked_rows(rows, size, name)
    if sum(counts) != shape[0]:
        raise InvalidArgument(f"{name} adds up to {sum(counts)}, but the array has {shape[0]} rows")
    return counts


def cut(span: Span, rows: list[int]) -> list[Span]:
    address, size, owner = span
    row = size // max(sum(rows), 1)
    starts = itertools.accumulate(rows, initial=0)
    return [
        (address + start * row, count * row, owner)
        for start, count in zip(starts, rows, strict=False)
    ]
