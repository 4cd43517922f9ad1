"""Adapters for JAX's and MLX's arrays, which are values rather than memory.

Both libraries trace functions to differentiate, batch or compile them, and cannot see a collective.
"""

import sys
from typing import Any

import numpy as np

from tutti._arrays import Adapter, Shape, Span
from tutti._dlpack import DLPack
from tutti._errors import InvalidArgument, Unsupported


def _traced(transformations: str) -> Unsupported:
    return Unsupported(
        f"the array is being traced by {transformations}, which cannot see through a collective; "
        "call the group outside the transformed function, on its results"
    )


class Jax(DLPack):
    def __init__(self) -> None:
        super().__init__(sys.modules["jax"].numpy)

    def for_array(self, x: Any) -> Adapter:
        if isinstance(x, sys.modules["jax"].core.Tracer):
            raise _traced("jax.grad, jax.jit, jax.vmap or the like")
        return super().for_array(x)

    def write(self, x: Any) -> tuple[Span, int, Shape, Any]:
        raise InvalidArgument("the output is a JAX array, which is immutable; use the result")


class Mlx(DLPack):
    def __init__(self) -> None:
        super().__init__(sys.modules["mlx.core"])

    def for_array(self, x: Any) -> Adapter:
        # MLX cannot be asked whether an array is traced, but refuses to evaluate one that is.
        try:
            self._library.async_eval(self._library.stop_gradient(x))
        except ValueError as error:
            raise _traced("mx.grad, mx.compile, mx.vmap or the like") from error
        return super().for_array(x)

    def _view(self, x: Any) -> tuple[Any, int]:
        # An assignment to x replaces its buffer, which a second array keeps alive.
        return super()._view(self._library.stop_gradient(x))

    def write(self, x: Any) -> tuple[Span, int, Shape, Any]:
        # Copies of x, and results that are yet to be evaluated, share its buffer.
        view, dtype = self._view(x)
        x[...] = self.export(np.array(view, order="C"), dtype)
        return super().write(x)
