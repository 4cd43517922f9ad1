"""Element types, the interface through which tutti reads and writes arrays, and its NumPy form.

_tensors.py implements the interface for PyTorch, _dlpack.py for any DLPack library, and
_traced_arrays.py for JAX and MLX. _dispatch.py chooses among them.
"""

import operator
from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex

import numpy as np

from tutti import _core
from tutti._errors import InvalidArgument, Unsupported

Shape = tuple[int, ...]
ShapeLike = SupportsIndex | Sequence[SupportsIndex]
# Contiguous memory: its address, its size in bytes, and an owner that keeps it alive. The owner of
# GPU memory is a _core.GpuOwner, which also names the stream.
Span = tuple[int, int, object]

# In the order of tutti_dtype, so an index is a type's code. The names are those of NumPy,
# ml_dtypes and PyTorch alike, and the numbers are DLPack's type code and bits.
TYPES = {
    "bool": (6, 8),
    "int8": (0, 8),
    "int16": (0, 16),
    "int32": (0, 32),
    "int64": (0, 64),
    "uint8": (1, 8),
    "uint16": (1, 16),
    "uint32": (1, 32),
    "uint64": (1, 64),
    "float16": (2, 16),
    "float32": (2, 32),
    "float64": (2, 64),
    "bfloat16": (4, 16),
    "float8_e4m3fn": (10, 8),
    "float8_e5m2": (12, 8),
    "complex64": (5, 64),
    "complex128": (5, 128),
}
NAMES = list(TYPES)
DLPACK_TYPES = list(TYPES.values())
CODES = {name: code for code, name in enumerate(NAMES)}


def unsupported_type(dtype: object) -> Unsupported:
    return Unsupported(f"tutti has no type {dtype}; it has {', '.join(NAMES)}")


def is_expanded(shape: Shape, strides: Shape) -> bool:
    pairs = zip(shape, strides, strict=True)
    return 0 not in shape and any(length > 1 and stride == 0 for length, stride in pairs)


def check_not_expanded(shape: Shape, strides: Shape) -> None:
    if is_expanded(shape, strides):
        raise InvalidArgument("the output is an expanded view, whose elements share their memory")


class Adapter(Protocol):
    """Reads, writes and allocates the arrays of one library on one device.

    A dtype here is a code from CODES. The C library takes only contiguous memory, so any other
    array goes through a contiguous staging array.
    """

    is_torch: bool
    on_gpu: bool

    def for_array(self, x: Any, /) -> "Adapter":
        """The adapter of the same library for the device that x is on."""

    def read(self, x: Any, /) -> tuple[Span, int, Shape]:
        """The span, dtype and shape of an input. A staged input is copied when its call is made."""

    def write(self, x: Any, /) -> tuple[Span, int, Shape, Any]:
        """The span, dtype and shape of an output, and its staging array or None."""

    def copy_back(self, x: Any, staging: Any, /) -> None:
        """Copies the staging array from `write` into x."""

    def deferred_copy_back(self, x: Any, staging: Any, /) -> _core.StridedCopy | None:
        """`copy_back` in a form that needs no GIL, or None if x has no such form."""

    def new(self, shape: Shape, dtype: int, /) -> tuple[Span, Any]:
        """Allocates a result. Returns its span, and a holder to pass to `export`."""

    def export(self, holder: Any, dtype: int, /) -> Any:
        """Turns a filled holder from `new` into an array of this library."""


# Filled as dtypes are first used, because NumPy knows some only once ml_dtypes has been imported.
_numpy_codes: dict[np.dtype[Any], int] = {}
_core.register_numpy(_numpy_codes)


def _copy(x: Any, staging: Any, to_x: bool) -> _core.StridedCopy:
    return _core.StridedCopy(
        staging.ctypes.data, x.ctypes.data, x.itemsize, x.shape, x.strides, [], to_x
    )


class NumPy:
    is_torch = on_gpu = False

    def for_array(self, x: Any) -> Adapter:
        return self

    def code(self, dtype: np.dtype[Any]) -> int:
        code = _numpy_codes.get(dtype)
        if code is None:
            if dtype.name not in CODES or not dtype.isnative:
                raise unsupported_type(dtype)
            code = _numpy_codes[dtype] = CODES[dtype.name]
        return code

    def read(self, x: Any) -> tuple[Span, int, Shape]:
        code = self.code(x.dtype)
        if span := _core.locate(x, False):
            return span, code, x.shape
        span, staging = NUMPY.new(x.shape, code)
        return (*span[:2], _core.StagedInput((x, staging), _copy(x, staging, False))), code, x.shape

    def write(self, x: Any) -> tuple[Span, int, Shape, Any]:
        code = self.code(x.dtype)
        if span := _core.locate(x, True):
            return span, code, x.shape, None
        check_not_expanded(x.shape, x.strides)
        span, staging = NUMPY.new(x.shape, code)
        return (*span[:2], (staging, x)), code, x.shape, staging

    def copy_back(self, x: Any, staging: Any) -> None:
        np.copyto(x, staging)

    def deferred_copy_back(self, x: Any, staging: Any) -> _core.StridedCopy | None:
        return _copy(x, staging, True)

    def new(self, shape: Shape, dtype: int) -> tuple[Span, Any]:
        array = np.empty(shape, NAMES[dtype])
        return _core.locate(array, True), array  # type: ignore[return-value]

    def export(self, holder: Any, dtype: int) -> Any:
        return holder


class Scalars(NumPy):
    """Numbers, which count as NumPy arrays without dimensions."""

    def read(self, x: Any) -> tuple[Span, int, Shape]:
        return NUMPY.read(np.asarray(x))

    def write(self, x: Any) -> tuple[Span, int, Shape, Any]:
        raise InvalidArgument("the output is a number, which cannot be written")


NUMPY = NumPy()


def shape_of(shape: ShapeLike) -> Shape:
    lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    if any(length < 0 for length in lengths):
        raise InvalidArgument(f"the shape {lengths} has a negative length")
    return lengths
