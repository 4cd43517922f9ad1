"""The arithmetic of a scan: prefixes of rows of bytes, by the rules of docs/reference/numbers.md.

The C ABI has no local reduction, so NumPy does the work. NumPy has no bfloat16 or float8, may fuse
the multiplications of a complex product, and does not order -0 and +0, so those are spelled out.
"""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tutti._arrays import NAMES
from tutti._errors import Unsupported

_Array = NDArray[Any]
_TILE_BYTES = 64 << 10  # A tile's partial results stay in the cache.


class Prefixes:
    """Reduces each prefix of the rows, which are the bytes of the ranks' inputs, in their order."""

    def __init__(self, dtype: int, op: str, exclusive: bool) -> None:
        self._operator = _operator(NAMES[dtype], op)
        self._exclusive = exclusive
        if exclusive and op == "avg":
            raise Unsupported("avg has no identity, and so no exclusive scan")

    def each(self, rows: _Array) -> _Array:
        """A result for each row."""
        results = np.empty_like(rows)
        self._fill(rows, dict(enumerate(results)))
        return results

    def last(self, rows: _Array) -> _Array:
        """The result for the last row."""
        result: _Array = np.empty_like(rows[-1])
        self._fill(rows, {len(rows) - 1: result})
        return result

    def _fill(self, rows: _Array, results: dict[int, _Array]) -> None:
        identity, decode, join, encode = self._operator
        # From here on, a result's key is the number of rows that it reduces.
        if not self._exclusive:
            results = {index + 1: result for index, result in results.items()}
        if 0 in results:
            results.pop(0).view(identity.dtype).reshape(-1, identity.size)[:] = identity
        if 1 in results:  # A reduction over one rank copies its input.
            results.pop(1)[:] = rows[0]
        if not results:
            return
        with _default_float_mode(), np.errstate(all="ignore"):
            for start in range(0, rows.shape[1], _TILE_BYTES):
                tile = slice(start, start + _TILE_BYTES)
                values = map(decode, rows[: max(results), tile].view(identity.dtype))
                for count, partial in enumerate(itertools.accumulate(values, join), 1):
                    if count in results:
                        results[count][tile].view(identity.dtype)[:] = encode(partial, count)


class _Operator(NamedTuple):
    identity: _Array  # `decode` takes arrays of this dtype, and `encode` gives them.
    decode: Callable[[_Array], _Array]
    join: Callable[[_Array, _Array], _Array]
    encode: Callable[[_Array, int], _Array]  # takes the number of values that were joined


_JOINS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "avg": np.add,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


@functools.cache
def _operator(name: str, op: str) -> _Operator:
    is_float = name in _FLOATS
    if (name, op) == ("bool", "avg") or (is_float and op in ("band", "bor", "bxor")):
        raise Unsupported(f"{op} has no meaning for {name}")
    if name == "bool":
        identity = np.array([op in ("prod", "min", "band")], np.uint8)
        return _Operator(identity, lambda x: x != 0, _JOINS[op], _unchanged)
    if not is_float:
        return _integer_mean(name) if op == "avg" else _integer_operator(name, op)
    parts = 2 if name.startswith("complex") else 1
    if op in ("min", "max"):
        return _float_choice(_FLOATS[name], parts, op)
    return _float_arithmetic(_FLOATS[name], parts, op)


def _unchanged(x: _Array, _count: int = 0) -> _Array:
    return x


def _integer_operator(name: str, op: str) -> _Operator:
    limits = np.iinfo(name)
    identities = {"prod": 1, "min": limits.max, "max": limits.min, "band": limits.min | limits.max}
    return _Operator(np.array([identities.get(op, 0)], name), _unchanged, _JOINS[op], _unchanged)


def _integer_mean(name: str) -> _Operator:
    """Sums the upper and the lower 32 bits apart, which cannot overflow, and then divides."""
    wide = np.dtype(np.uint64 if name.startswith("u") else np.int64).type

    def decode(x: _Array) -> _Array:
        return np.stack(np.divmod(x.astype(wide), wide(2**32)))

    def encode(sums: _Array, count: int) -> _Array:
        high, carry = np.divmod(sums[0], wide(count))
        low, remainder = np.divmod(carry * wide(2**32) + sums[1], wide(count))
        floor = high * wide(2**32) + low
        toward_zero: _Array = floor + ((floor < 0) & (remainder != 0))
        return toward_zero

    return _Operator(np.zeros(1, name), decode, np.add, encode)


class _Float(NamedTuple):
    """A float, or a part of a complex number, which is stored as a signed integer."""

    bits: type[np.signedinteger[Any]]
    greatest: int  # the bits of infinity, or else of the largest number; greater ones are NaN
    widen: Callable[[_Array], _Array]
    narrow: Callable[[_Array], _Array]


def _numpy_float(bits: type[np.signedinteger[Any]], real: Any, wide: Any) -> _Float:
    return _Float(
        bits,
        np.array(np.inf, real).view(bits).item(),
        lambda x: x.view(real).astype(wide, copy=False),
        lambda x: x.astype(real, copy=False).view(bits),
    )


def _widen_bfloat16(x: _Array) -> _Array:
    return (x.astype(np.int32) << 16).view(np.float32)


def _narrow_bfloat16(x: _Array) -> _Array:
    # The low half of any NaN that can arise is zero, so rounding leaves it a NaN.
    bits = x.view(np.int32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.int16)


def _float8(fraction_bits: int, greatest: int, largest_finite: int) -> _Float:
    @functools.cache
    def tables() -> tuple[_Array, _Array]:
        """The value of each code, and the code of each bfloat16."""
        exponent, fraction = np.divmod(np.arange(128), 1 << fraction_bits)
        bias = (64 >> fraction_bits) - 1
        significand = fraction / (1 << fraction_bits) + (exponent > 0)
        sizes = (significand * 2.0 ** (np.maximum(exponent, 1) - bias)).astype(np.float32)
        sizes[largest_finite + 1 :] = np.inf
        sizes[greatest + 1 :] = np.nan
        halfway = (sizes[:largest_finite] + sizes[1 : largest_finite + 1]) / 2
        inputs = _widen_bfloat16(np.arange(1 << 15))
        down, up = (
            np.searchsorted(halfway, inputs, "left"),
            np.searchsorted(halfway, inputs, "right"),
        )
        codes = np.where(np.isnan(inputs), 127, np.where(down & 1, up, down))  # Ties go to even.
        return np.append(sizes, -sizes), np.append(codes, codes - 128).astype(np.int8)

    def narrow(x: _Array) -> _Array:
        # The last bit of the index says whether any lower bit is set, so this rounds only once.
        bits = x.view(np.uint32)
        codes: _Array = tables()[1].take((bits >> 16) | ((bits & 0xFFFF) != 0))
        return codes

    return _Float(np.int8, greatest, lambda x: tables()[0].take(x.view(np.uint8)), narrow)


_FLOATS = {
    "float8_e4m3fn": _float8(3, 0x7E, 0x7E),
    "float8_e5m2": _float8(2, 0x7C, 0x7B),
    "bfloat16": _Float(np.int16, 0x7F80, _widen_bfloat16, _narrow_bfloat16),
    "float16": _numpy_float(np.int16, np.float16, np.float32),
    "float32": _numpy_float(np.int32, np.float32, np.float32),
    "float64": _numpy_float(np.int64, np.float64, np.float64),
    "complex64": _numpy_float(np.int32, np.float32, np.float32),
    "complex128": _numpy_float(np.int64, np.float64, np.float64),
}


def _float_arithmetic(kind: _Float, parts: int, op: str) -> _Operator:
    def encode(x: _Array, count: int) -> _Array:
        return kind.narrow(x / x.dtype.type(count) if op == "avg" else x)

    identity = kind.narrow(np.array([op == "prod", 0][:parts], np.float32))
    join = _complex_product if (parts, op) == (2, "prod") else _JOINS[op]
    return _Operator(identity, kind.widen, join, encode)


def _complex_product(a: _Array, b: _Array) -> _Array:
    p, q, r, s = a[::2], a[1::2], b[::2], b[1::2]
    return np.column_stack([p * r - q * s, p * s + q * r]).ravel()


def _float_choice(kind: _Float, parts: int, op: str) -> _Operator:
    """A minimum or a maximum, which compares floats as integers."""
    magnitude, sign = kind.bits(np.iinfo(kind.bits).max), kind.bits(np.iinfo(kind.bits).min)
    identity = np.full(
        parts, kind.greatest if op == "min" else kind.greatest | int(sign), kind.bits
    )

    def is_nan(x: _Array) -> Any:
        return (x & magnitude) > kind.greatest

    def ordinal(x: _Array, _count: int = 0) -> _Array:
        """Keeps the order of floats, with -0 below +0. It is its own inverse."""
        return x ^ ((x < 0) * magnitude)

    def decode(x: _Array) -> _Array:
        """A NaN becomes the integer that always wins, which in turn encodes as a NaN."""
        return np.where(is_nan(x), sign if op == "min" else magnitude, ordinal(x))

    def choose_complex(a: _Array, b: _Array) -> _Array:
        """Compares real parts, and then imaginary ones. The first NaN wins."""
        better = ordinal(b) < ordinal(a) if op == "min" else ordinal(b) > ordinal(a)
        wins = better[::2] | ((a[::2] == b[::2]) & better[1::2])
        nan_a, nan_b = (is_nan(x[::2]) | is_nan(x[1::2]) for x in (a, b))
        return np.where(((wins | nan_b) & ~nan_a).repeat(2), b, a)

    if parts == 2:
        return _Operator(identity, _unchanged, choose_complex, _unchanged)
    return _Operator(identity, decode, _JOINS[op], ordinal)


_libm = ctypes.PyDLL("libm.so.6")
_FE_DFL_ENV = ctypes.c_void_p(-1)
_Fenv = ctypes.c_uint64 * 16  # room for the fenv_t of any CPU


@contextlib.contextmanager
def _default_float_mode() -> Iterator[None]:
    """Rounds to nearest and keeps denormals, even after torch.set_flush_denormal."""
    _libm.fegetenv(saved := _Fenv())
    try:
        _libm.fesetenv(_FE_DFL_ENV)
        yield
    finally:
        _libm.fesetenv(saved)
