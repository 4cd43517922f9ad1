"""Turns the arguments of a group's methods into those of the library."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from tutti import _core
from tutti._arrays import NAMES, Adapter, Shape, Span
from tutti._dispatch import adapter_for
from tutti._errors import InvalidArgument, Unsupported

# In the order of tutti_op.
OPERATORS = {
    name: code
    for code, name in enumerate(["sum", "prod", "min", "max", "avg", "band", "bor", "bxor"])
}
# A shape, in which a name stands for a length that may differ between the ranks.
_Pattern = tuple[int | str, ...]
_RESERVED = "<tutti "  # begins the label of a call that this package builds from other calls
_MAX_LABEL_BYTES = 255  # TUTTI_LABEL_MAX


class CallOptions(TypedDict, total=False):
    timeout: float | None
    """Seconds, in place of the group's setting."""
    label: str
    """A name that must agree between the ranks, and that errors quote."""


class CollectiveOptions(CallOptions, total=False):
    active: Any
    """An int32 array on the GPU, in which the call writes 1 for each rank that took part."""


def operator_code(op: str) -> int:
    code = OPERATORS.get(op)
    if code is None:
        code = OPERATORS.get(str(op).strip().lower())
    if code is None:
        raise InvalidArgument(f"op is {op!r}, but must be one of {', '.join(OPERATORS)}")
    return code


def options_for(
    shape: _Pattern, /, *, timeout: float | None = None, label: str = "", active: Any = None
) -> _core.Options:
    if active is None:
        return _shared_options(shape, timeout, label)
    return _core.Options(timeout, _label_for(shape, label), active=_mask_span(active))


@functools.lru_cache(maxsize=1024)
def _shared_options(shape: _Pattern, timeout: float | None, label: str) -> _core.Options:
    return _core.Options(timeout, _label_for(shape, label))


def _label_for(shape: _Pattern, label: str) -> str:
    """Appends the shape to the label, so that the library compares the ranks' shapes.

    A flat array needs only its count, and adds no label. So its call can match a C program's.
    """
    parts = [label] if label else []
    if len(shape) > 1:
        parts.append(f"shape ({', '.join(map(str, shape))})")
    text = ", ".join(parts)
    if text.startswith(_RESERVED):
        raise InvalidArgument(f"a label that begins with {_RESERVED!r} is reserved")
    return _checked_label(text)


def reserved_options(
    call: str, batch: _core.Batch | None = None, /, *, timeout: float | None = None, label: str = ""
) -> _core.Options:
    """Options whose label describes `call`, and matches no label that a program can pass."""
    text = f"{_RESERVED}{call}>" + (f" {label}" if label else "")
    return _core.Options(timeout, _checked_label(text), batch=batch)


def _checked_label(text: str) -> str:
    """The library checks this too, but too late for a sendrecv whose send has started."""
    if len(text.encode(errors="replace")) > _MAX_LABEL_BYTES:
        raise InvalidArgument(f"label is longer than {_MAX_LABEL_BYTES} bytes")
    return text


def _mask_span(active: Any) -> Span:
    adapter = adapter_for(active)
    if not adapter.on_gpu:
        raise Unsupported("active must be on a GPU; on the host, use group.active or work.active")
    span, dtype, shape, staging = adapter.write(active)
    if NAMES[dtype] != "int32" or len(shape) != 1 or staging is not None:
        raise InvalidArgument("active must be a contiguous int32 array of one dimension")
    return span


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
        if self._adapter.on_gpu:  # The copy follows the call on its stream, in a replay too.
            self()
            self._staging = None
        elif copy := self._adapter.deferred_copy_back(self._out, self._staging):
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
