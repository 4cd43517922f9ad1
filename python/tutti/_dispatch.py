"""Chooses the adapter for an array or a dtype.

_tensors.py imports PyTorch, so it is imported only once the program has passed a tensor.
"""

import math
import sys
from typing import Any

import numpy as np

from tutti import _core
from tutti._arrays import DLPACK_TYPES, NUMPY, Kind, Scalars, ShapeLike, shape_of
from tutti._dlpack import DLPack
from tutti._errors import InvalidArgument, Unsupported
from tutti._traced_arrays import Jax, Mlx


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
