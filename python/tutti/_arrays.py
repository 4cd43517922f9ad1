"""What tutti needs to know about each kind of array: NumPy's, PyTorch's, and any other DLPack one.

PyTorch's kind is in _tensors.py, which is imported only once a tensor has shown up. That of
other libraries' arrays on a GPU is in _gpu_arrays.py. JAX's and MLX's are in _traced_arrays.py.
"""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex

import numpy as np

from tutti import _core
from tutti._errors import InvalidArgument, Unsupported

Shape = tuple[int, ...]
ShapeLike = SupportsIndex | Sequence[SupportsIndex]
# Contiguous memory: its address, its size in bytes, and an object that keeps it alive. On a GPU
# that is a _core.OnGpu, which also names the stream.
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


def dlpack_code(dlpack_type: tuple[int, int], x: Any) -> int:
    if dlpack_type not in DLPACK_TYPES:
        raise unsupported_type(x.dtype)
    return DLPACK_TYPES.index(dlpack_type)


def refuse_repeats(shape: Shape, strides: Shape) -> None:
    if any(length > 1 and stride == 0 for length, stride in zip(shape, strides, strict=True)):
        raise InvalidArgument("the output is an expanded view, whose elements share their memory")


class Kind(Protocol):
    """The arrays of one library on one device. Types are codes."""

    is_torch: bool
    on_gpu: bool

    def of(self, x: Any, /) -> "Kind":
        """The kind of this library for the device on which x lies."""

    def read(self, x: Any, /) -> tuple[Span, int, Shape]:
        """The memory of x, or of a stand-in that the call fills, with its type and its shape."""

    def write(self, x: Any, /) -> tuple[Span, int, Shape, Any]:
        """Likewise, and None or a contiguous stand-in that `store` must copy to x afterwards."""

    def store(self, x: Any, stand_in: Any, /) -> None: ...

    def fill(self, x: Any, stand_in: Any, /) -> _core.Copy | None:
        """What `store` does, for the thread that ends the work. None if only `store` can do it."""

    def new(self, shape: Shape, dtype: int, /) -> tuple[Span, Any]:
        """Fresh memory and its holder, which `export` makes an array of this kind once filled."""

    def export(self, holder: Any, dtype: int, /) -> Any: ...


# Filled as types show up, because NumPy knows some names only once ml_dtypes has been imported.
_numpy_codes: dict[np.dtype[Any], int] = {}
_core.add_numpy(_numpy_codes)


def _copy(x: Any, stand_in: Any, to_x: bool) -> _core.Copy:
    return _core.Copy(stand_in.ctypes.data, x.ctypes.data, x.itemsize, x.shape, x.strides, [], to_x)


class NumPy:
    is_torch = on_gpu = False

    def of(self, x: Any) -> Kind:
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
        span, stand_in = NUMPY.new(x.shape, code)
        return (*span[:2], _core.Uncopied((x, stand_in), _copy(x, stand_in, False))), code, x.shape

    def write(self, x: Any) -> tuple[Span, int, Shape, Any]:
        code = self.code(x.dtype)
        if span := _core.locate(x, True):
            return span, code, x.shape, None
        refuse_repeats(x.shape, x.strides)
        span, stand_in = NUMPY.new(x.shape, code)
        return (*span[:2], (stand_in, x)), code, x.shape, stand_in

    def store(self, x: Any, stand_in: Any) -> None:
        np.copyto(x, stand_in)

    def fill(self, x: Any, stand_in: Any) -> _core.Copy | None:
        return _copy(x, stand_in, True)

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


class DLPack:
    """Arrays of any other library. NumPy holds them meanwhile, as bare bits."""

    is_torch = on_gpu = False

    def __init__(self, library: Any) -> None:
        self._library = library
        self._from_dlpack = getattr(library, "from_dlpack", np.from_dlpack)

    def of(self, x: Any) -> Kind:
        device = x.__dlpack_device__()[0]
        if device in (1, 3):  # kDLCPU, kDLCUDAHost
            return self
        if device in (2, 13):  # kDLCUDA, kDLCUDAManaged
            from tutti._gpu_arrays import GpuDLPack

            return GpuDLPack(self._library, x)
        raise Unsupported(f"the array is on DLPack device {device}, not in host or CUDA memory")

    def _view(self, x: Any) -> tuple[Any, int]:
        dtype = dlpack_code(_core.dlpack_type(x), x)
        return np.from_dlpack(_core.retyped(x, DLPACK_TYPES[_carrier(dtype)][0])), dtype

    def read(self, x: Any) -> tuple[Span, int, Shape]:
        view, dtype = self._view(x)
        return NUMPY.read(view)[0], dtype, view.shape

    def write(self, x: Any) -> tuple[Span, int, Shape, Any]:
        # The older form of DLPack cannot say that an array is read-only.
        if hasattr(x, "__getitem__") and not hasattr(x, "__setitem__"):
            raise InvalidArgument(f"the output is a {type(x).__name__}, which is immutable")
        view, dtype = self._view(x)
        span, _, shape, stand_in = NUMPY.write(view)
        return span, dtype, shape, stand_in

    def store(self, x: Any, stand_in: Any) -> None:
        NUMPY.store(self._view(x)[0], stand_in)

    def fill(self, x: Any, stand_in: Any) -> _core.Copy | None:
        return NUMPY.fill(self._view(x)[0], stand_in)

    def new(self, shape: Shape, dtype: int) -> tuple[Span, Any]:
        return NUMPY.new(shape, _carrier(dtype))

    def export(self, holder: Any, dtype: int) -> Any:
        return self._from_dlpack(_core.retyped(holder, DLPACK_TYPES[dtype][0]))


def _carrier(dtype: int) -> int:
    """A type of NumPy's own that is as wide."""
    return CODES.get(f"uint{DLPACK_TYPES[dtype][1]}", dtype)


def torch_kind(on_gpu: bool = False) -> Kind:
    from tutti._tensors import TORCH, Torch

    return Torch(sys.modules["torch"].device("cuda")) if on_gpu else TORCH


_kinds: dict[type, Kind] = {}


def kind_of(x: Any) -> Kind:
    kind = _kinds.get(type(x))
    if kind is None:
        kind = _kinds[type(x)] = _classify(x)
    return kind.of(x)


def _classify(x: Any) -> Kind:
    if isinstance(x, np.ndarray):
        if _has_own_meaning(type(x)):
            raise Unsupported(
                f"a {type(x).__name__} is more than its elements, and the rest (a mask, say, or a "
                "unit) would be lost; pass plain arrays, such as numpy.asarray(x) or x.filled(0)"
            )
        return NUMPY
    if isinstance(x, np.generic | int | float | complex):
        return Scalars()
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        return torch_kind()
    packages = {base.__module__.partition(".")[0] for base in type(x).__mro__}
    if packages & {"jax", "jaxlib", "mlx"}:
        from tutti._traced_arrays import Jax, Mlx

        return Mlx() if "mlx" in packages else Jax()
    if hasattr(x, "__dlpack__"):
        if hasattr(x, "__array_namespace__"):
            return DLPack(x.__array_namespace__())
        return DLPack(sys.modules.get(type(x).__module__.partition(".")[0]))
    raise InvalidArgument(f"expected a NumPy, PyTorch or DLPack array, not {type(x).__name__}")


def _has_own_meaning(subclass: type) -> bool:
    """Whether a subclass of NumPy's array carries state, or has its own arithmetic."""
    hooks = "__array_finalize__", "__array_ufunc__", "__array_function__", "__array_wrap__"
    own = (base for base in subclass.__mro__ if base not in np.memmap.__mro__)
    return any(hook in vars(base) for base in own for hook in hooks)


def kind_of_dtype(dtype: Any) -> tuple[Kind, int]:
    """PyTorch's kind for its types, and NumPy's for whatever numpy.dtype accepts."""
    if "torch" in sys.modules and isinstance(dtype, sys.modules["torch"].dtype):
        from tutti._tensors import TORCH

        return TORCH, TORCH.code(dtype)
    try:
        return NUMPY, NUMPY.code(np.dtype(dtype))
    except TypeError as error:
        raise InvalidArgument(f"{dtype!r} is not a type of NumPy or PyTorch") from error


def shape_of(shape: ShapeLike) -> Shape:
    lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    if any(length < 0 for length in lengths):
        raise InvalidArgument(f"the shape {lengths} has a negative length")
    return lengths


def empty(shape: ShapeLike, dtype: Any) -> Any:
    """An array in memory that ranks on this host read where it lies, to speed up large calls.

    It is a tensor if dtype is PyTorch's, and otherwise a NumPy array.
    """
    kind, code = kind_of_dtype(dtype)
    shape = shape_of(shape)
    size = math.prod(shape) * DLPACK_TYPES[code][1] // 8
    if size == 0:
        return kind.new(shape, code)[1]
    if size >= 2**63:
        raise InvalidArgument(f"an array of shape {shape} would need {size} bytes")
    memory = _core.allocate(size)
    if kind.is_torch:
        memory = sys.modules["torch"].from_numpy(memory)
    return memory.view(dtype).reshape(shape)
