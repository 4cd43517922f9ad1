"""The kind of DLPack arrays on a CUDA device, such as CuPy's. They are used only where they lie."""

from typing import Any

from tutti import _core
from tutti._arrays import Kind, Shape, Span, dlpack_code
from tutti._errors import InvalidArgument

_DEFAULT_STREAM = 1  # for DLPack and CUDA alike


class GpuDLPack:
    """Arrays with the library, the device and the type of `model`."""

    is_torch = False
    on_gpu = True

    def __init__(self, library: Any, model: Any) -> None:
        self._library = library
        self._model = model

    def of(self, x: Any) -> Kind:
        return self

    def read(self, x: Any, writable: bool = False) -> tuple[Span, int, Shape]:
        # DLPack has no way to ask a library for its stream, but this older protocol may tell.
        stream = getattr(x, "__cuda_array_interface__", {}).get("stream") or _DEFAULT_STREAM
        try:
            capsule = x.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:
            capsule = x.__dlpack__(stream=stream)
        (address, size, holder), dlpack_type, shape = _core.open_capsule(capsule, writable)
        # Nor can it tell the library to wait, before it uses or frees the array, so the call does.
        owner = _core.OnGpu(holder, stream, blocks=True)
        return (address, size, owner), dlpack_code(dlpack_type, x), tuple(shape)

    def write(self, x: Any) -> tuple[Span, int, Shape, Any]:
        if getattr(self._library, "__name__", "") == "jax.numpy":
            raise InvalidArgument("the output is a JAX array, which is immutable")
        return *self.read(x, writable=True), None

    def store(self, x: Any, stand_in: Any) -> None:
        """There is never a stand-in."""

    def fill(self, x: Any, stand_in: Any) -> _core.Copy | None:
        return None

    def new(self, shape: Shape, dtype: int) -> tuple[Span, Any]:
        if not hasattr(self._library, "empty"):
            raise InvalidArgument(
                f"pass `out`, since the library of {type(self._model).__name__} has no `empty`"
            )
        try:
            array = self._library.empty(shape, dtype=self._model.dtype, device=self._model.device)
        except TypeError:  # CuPy takes its current device
            array = self._library.empty(shape, dtype=self._model.dtype)
        return self.read(array, writable=True)[0], array

    def export(self, holder: Any, dtype: int) -> Any:
        return holder
