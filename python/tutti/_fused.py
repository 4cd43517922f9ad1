"""Turns the arguments of Group.matmul_reduce_scatter into those of libtutti_fused."""

import sys
from typing import Any

from tutti import _core
from tutti._arrays import CODES, NAMES, NUMPY, Adapter, Shape, Span
from tutti._calls import CallOptions, checked_int, destination
from tutti._dispatch import adapter_for, adapter_for_dtype
from tutti._errors import InvalidArgument, Unsupported

# In the order of tutti_fused_mode and tutti_bias_place.
MODES = ("auto", "host", "direct")
BIAS_PLACES = ("after_sum", "before_scaling")

_FLOATS = ("float32", "float16", "bfloat16")


class Weights:
    """A copy of the matrix b, converted and packed once, for any number of calls on any group."""

    def __init__(self, b: Any) -> None:
        span, self._dtype, shape, transposed = _read_b(b)
        self.shape = k, n = shape
        self._packed = _core.Weights(k, n, self._dtype, span, transposed)


def matmul_reduce_scatter(
    comm: _core.Communicator,
    a: Any,
    b: Any,
    bias: Any,
    row_scale: Any,
    column_scale: Any,
    out_dtype: Any,
    mode: str,
    bias_place: str,
    tiles: int | None,
    out: Any,
    options: CallOptions,
) -> Any:
    adapter = adapter_for(a)
    a_span, dtype, shape = adapter.read(a)
    m, k = _matrix_shape(shape, "a")
    _check_type(dtype, "a", (*_FLOATS, "int8"))
    if isinstance(b, Weights):
        weights, b_span, b_dtype, b_shape, transposed = b._packed, None, b._dtype, b.shape, False
    else:
        weights, (b_span, b_dtype, b_shape, transposed) = None, _read_b(b)
    n = b_shape[1]
    if b_dtype != dtype or b_shape[0] != k:
        raise InvalidArgument(
            f"a is {NAMES[dtype]} of shape {(m, k)}, so b cannot be "
            f"{NAMES[b_dtype]} of shape {b_shape}"
        )
    bias_span, bias_dtype = _read_vector(bias, "bias", (1, n), n, (*_FLOATS, "int32"))
    rows_span, _ = _read_vector(row_scale, "row_scale", (m, 1), m, ("float32",))
    columns_span, _ = _read_vector(column_scale, "column_scale", (1, n), n, ("float32",))

    result_dtype = _result_type(adapter, dtype, out_dtype, out)
    lo, hi = _core.partition(m, comm.size, comm.rank)
    target, finish = destination(adapter, (hi - lo, n), result_dtype, out)
    comm.matmul_reduce_scatter(
        (m, k, n),
        [a_span, b_span, target, bias_span, rows_span, columns_span],
        (dtype, result_dtype, bias_dtype),
        weights,
        transposed,
        _choice(bias_place, "bias_place", BIAS_PLACES),
        _choice(mode, "mode", MODES),
        0 if tiles is None else checked_int(tiles, "tiles", 1, 2**63 - 1),
        **options,
    )
    return finish()


def _choice(word: str, name: str, words: tuple[str, ...]) -> int:
    if (plain := str(word).strip().lower()) not in words:
        raise InvalidArgument(f"{name} is {word!r}, but must be one of {', '.join(words)}")
    return words.index(plain)


def _check_type(dtype: int, name: str, allowed: tuple[str, ...]) -> None:
    if NAMES[dtype] not in allowed:
        raise Unsupported(f"{name} is {NAMES[dtype]}, but must be {' or '.join(allowed)}")


def _matrix_shape(shape: Shape, name: str) -> tuple[int, int]:
    if len(shape) != 2:
        raise InvalidArgument(f"{name} has the shape {tuple(shape)}, but must be a matrix")
    return shape[0], shape[1]


def _read_b(b: Any) -> tuple[Span, int, tuple[int, int], bool]:
    """b's span, dtype and shape, and whether it is transposed, as weight.T is, to save a copy."""
    adapter = adapter_for(b)
    if adapter.is_torch:
        transposed = b.dim() == 2 and not b.is_contiguous() and b.T.is_contiguous()
    else:
        transposed = hasattr(b, "flags") and b.ndim == 2 and b.flags.fnc
    span, dtype, shape = adapter.read(b.T if transposed else b)
    k, n = _matrix_shape(shape[::-1] if transposed else shape, "b")
    return span, dtype, (k, n), transposed


def _read_vector(
    x: Any, name: str, as_matrix: Shape, length: int, allowed: tuple[str, ...]
) -> tuple[Span | None, int]:
    if x is None:
        return None, 0
    span, dtype, shape = adapter_for(x).read(x)
    _check_type(dtype, name, allowed)
    if shape not in ((length,), as_matrix):
        raise InvalidArgument(
            f"{name} has the shape {tuple(shape)}, but must have {(length,)} or {as_matrix}"
        )
    return span, dtype


def _result_type(adapter: Adapter, dtype: int, out_dtype: Any, out: Any) -> int:
    if out_dtype is None and out is not None:
        result = adapter_for(out).read(out)[1]
    elif out_dtype is None:
        result = CODES["float32"] if dtype == CODES["int8"] else dtype
    elif isinstance(out_dtype, str) and out_dtype in CODES:
        result = CODES[out_dtype]
    else:
        result = adapter_for_dtype(out_dtype)[1]
    _check_type(result, "out_dtype", _FLOATS)
    if out is None and adapter.on_gpu and not adapter.is_torch and result != dtype:
        raise InvalidArgument(f"pass `out`, since DLPack cannot make an array of {NAMES[result]}")
    is_numpy = out is None and adapter is NUMPY
    if is_numpy and result == CODES["bfloat16"] and "ml_dtypes" not in sys.modules:
        raise Unsupported("NumPy has bfloat16 only once ml_dtypes has been imported")
    return result
