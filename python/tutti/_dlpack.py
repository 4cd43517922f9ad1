"""Arrays of any library that speaks DLPack, in host memory or on a CUDA device."""

from typing import Any

import numpy as np

from tutti import _core
from tutti._arrays import CODES, DLPACK_TYPES, NUMPY, Adapter, Shape, Span, unsupported_type
from tutti._errors import InvalidArgument, Unsupported

_DEFAULT_STREAM = 1  # for DLPack and CUDA alike


def _type_code(dlpack_type: tuple[int, int], x: Any) -> int:
    if dlpack_type not in DLPACK_TYPES:
        raise unsupported_type(x.dtype)
    return DLPACK_TYPES.index(dlpack_type)


class DLPack:
    """DLPack arrays in host memory, viewed as NumPy arrays of integers of the same width."""

    is_torch = on_gpu = False

    def __init__(self, library: Any) -> None:
        self._library = library
        self._from_dlpack = getattr(library, "from_dlpack", np.from_dlpack)

    def for_array(self, x: Any) -> Adapter:
        device = x.__dlpack_device__()[0]
        if device in (1, 3):  # kDLCPU, kDLCUDAHost
            return self
        if device in (2, 13):  # kDLCUDA, kDLCUDAManaged
            return GpuDLPack(self._library, x)
        raise Unsupported(f"the array is on DLPack device {device}, not in host or CUDA memory")

    def _view(self, x: Any) -> tuple[Any, int]:
        dtype = _type_code(_core.dlpack_type(x), x)
        return np.from_dlpack(_core.reinterpret(x, DLPACK_TYPES[_same_width_uint(dtype)][0])), dtype

    def read(self, x: Any) -> tuple[Span, int, Shape]:
        view, dtype = self._view(x)
        return NUMPY.read(view)[0], dtype, view.shape

    def write(self, x: Any) -> tuple[Span, int, Shape, Any]:
        # The older form of DLPack cannot say that an array is read-only.
        if hasattr(x, "__getitem__") and not hasattr(x, "__setitem__"):
            raise InvalidArgument(f"the output is a {type(x).__name__}, which is immutable")
        view, dtype = self._view(x)
        span, _, shape, staging = NUMPY.write(view)
        return span, dtype, shape, staging

    def copy_back(self, x: Any, staging: Any) -> None:
        NUMPY.copy_back(self._view(x)[0], staging)

    def deferred_copy_back(self, x: Any, staging: Any) -> _core.StridedCopy | None:
        return NUMPY.deferred_copy_back(self._view(x)[0], staging)

    def new(self, shape: Shape, dtype: int) -> tuple[Span, Any]:
        return NUMPY.new(shape, _same_width_uint(dtype))

    def export(self, holder: Any, dtype: int) -> Any:
        return self._from_dlpack(_core.reinterpret(holder, DLPACK_TYPES[dtype][0]))


def _same_width_uint(dtype: int) -> int:
    """NumPy has no bfloat16 or float8, but can carry their bits. complex128 stays as it is."""
    return CODES.get(f"uint{DLPACK_TYPES[dtype][1]}", dtype)


class GpuDLPack:
    """DLPack arrays on a CUDA device, such as CuPy's. They are never staged.

    A new array gets the device and the dtype of `template`.
    """

    is_torch = False
    on_gpu = True

    def __init__(self, library: Any, template: Any) -> None:
        self._library = library
        self._template = template

    def for_array(self, x: Any) -> Adapter:
        return self

    def read(self, x: Any, writable: bool = False) -> tuple[Span, int, Shape]:
        # DLPack has no way to ask a library for its stream, but this older protocol may tell.
        stream = getattr(x, "__cuda_array_interface__", {}).get("stream") or _DEFAULT_STREAM
        try:
            capsule = x.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:
            capsule = x.__dlpack__(stream=stream)
        (address, size, holder), dlpack_type, shape = _core.open_capsule(capsule, writable)
        # DLPack cannot make the array's library wait for our stream, so the call itself blocks.
        owner = _core.GpuOwner(holder, stream, blocking=True)
        return (address, size, owner), _type_code(dlpack_type, x), tuple(shape)

    def write(self, x: Any) -> tuple[Span, int, Shape, Any]:
        if getattr(self._library, "__name__", "") == "jax.numpy":
            raise InvalidArgument("the output is a JAX array, which is immutable")
        return *self.read(x, writable=True), None

    def copy_back(self, x: Any, staging: Any) -> None:
        """`write` never returns a staging array."""

    def deferred_copy_back(self, x: Any, staging: Any) -> _core.StridedCopy | None:
        return None

    def new(self, shape: Shape, dtype: int) -> tuple[Span, Any]:
        if not hasattr(self._library, "empty"):
            raise InvalidArgument(
                f"pass `out`, since the library of {type(self._template).__name__} has no `empty`"
            )
        try:
            array = self._library.empty(
                shape, dtype=self._template.dtype, device=self._template.device
            )
        except TypeError:  # CuPy takes its current device
            array = self._library.empty(shape, dtype=self._template.dtype)
        return self.read(array, writable=True)[0], array

    def export(self, holder: Any, dtype: int) -> Any:
        return holder
