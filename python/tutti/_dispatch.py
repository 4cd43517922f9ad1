"""Chooses the adapter for an array or a dtype.

_tensors.py imports PyTorch, so it is imported only once the program has passed a tensor.
"""

import math
import sys
from typing import Any

import numpy as np

from tutti import _core
from tutti._arrays import DLPACK_TYPES, NUMPY, Adapter, Scalars, ShapeLike, shape_of
from tutti._dlpack import DLPack
from tutti._errors import InvalidArgument, Unsupported
from tutti._traced_arrays import Jax, Mlx


def torch_adapter(on_gpu: bool = False) -> Adapter:
    from tutti._tensors import TORCH, Torch

    return Torch(sys.modules["torch"].device("cuda")) if on_gpu else TORCH


_adapters: dict[type, Adapter] = {}


def adapter_for(x: Any) -> Adapter:
    adapter = _adapters.get(type(x))
    if adapter is None:
        adapter = _adapters[type(x)] = _classify(x)
    return adapter.for_array(x)


def _classify(x: Any) -> Adapter:
    if isinstance(x, np.ndarray):
        if _overrides_ndarray(type(x)):
            raise Unsupported(
                f"a {type(x).__name__} is more than its elements, and the rest (a mask, say, or a "
                "unit) would be lost; pass plain arrays, such as numpy.asarray(x) or x.filled(0)"
            )
        return NUMPY
    if isinstance(x, np.generic | int | float | complex):
        return Scalars()
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        return torch_adapter()
    packages = {base.__module__.partition(".")[0] for base in type(x).__mro__}
    if packages & {"jax", "jaxlib", "mlx"}:
        return Mlx() if "mlx" in packages else Jax()
    if hasattr(x, "__dlpack__"):
        if hasattr(x, "__array_namespace__"):
            return DLPack(x.__array_namespace__())
        return DLPack(sys.modules.get(type(x).__module__.partition(".")[0]))
    raise InvalidArgument(f"expected a NumPy, PyTorch or DLPack array, not {type(x).__name__}")


def _overrides_ndarray(subclass: type) -> bool:
    """Whether a subclass of NumPy's array carries state, or has its own arithmetic."""
    hooks = "__array_finalize__", "__array_ufunc__", "__array_function__", "__array_wrap__"
    own = (base for base in subclass.__mro__ if base not in np.memmap.__mro__)
    return any(hook in vars(base) for base in own for hook in hooks)


def adapter_for_dtype(dtype: Any) -> tuple[Adapter, int]:
    """The adapter and the code for a torch.dtype, or for whatever numpy.dtype accepts."""
    if "torch" in sys.modules and isinstance(dtype, sys.modules["torch"].dtype):
        from tutti._tensors import TORCH

        return TORCH, TORCH.code(dtype)
    try:
        return NUMPY, NUMPY.code(np.dtype(dtype))
    except TypeError as error:
        raise InvalidArgument(f"{dtype!r} is not a type of NumPy or PyTorch") from error


def empty(shape: ShapeLike, dtype: Any) -> Any:
    """Allocates an array in shared memory, which ranks on this host read without a copy.

    That speeds up large calls. The array is a tensor if dtype is PyTorch's, and otherwise NumPy's.
    """
    adapter, code = adapter_for_dtype(dtype)
    shape = shape_of(shape)
    size = math.prod(shape) * DLPACK_TYPES[code][1] // 8
    if size == 0:
        return adapter.new(shape, code)[1]
    if size >= 2**63:
        raise InvalidArgument(f"an array of shape {shape} would need {size} bytes")
    memory = _core.allocate(size)
    if adapter.is_torch:
        memory = sys.modules["torch"].from_numpy(memory)
    return memory.view(dtype).reshape(shape)
