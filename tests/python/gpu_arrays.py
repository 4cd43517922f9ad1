"""A small library of DLPack arrays on CUDA's driver: the real one, or else the stand-in."""

import contextlib
import ctypes
import math
import threading
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

import numpy as np

STAND_IN = Path(__file__).parents[2] / "build/tests/stand_in/libcuda.so.1"
HAS_GPU = Path("/dev/nvidiactl").exists()
DEFAULT_STREAM = 1

_own = threading.local()
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def call(name, *arguments):
    assert getattr(_own.driver, name)(*arguments) == 0, name


def start(own_stream):
    """Gives this thread device 0 and a stream. tutti then finds the same driver by its name."""
    _own.driver = ctypes.CDLL("libcuda.so.1" if HAS_GPU else STAND_IN)
    device, context, _own.pool, _own.stream = c_int(), c_void_p(), c_void_p(), c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), 0)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", byref(_own.pool), c_size_t(16 << 20))
    if own_stream:
        call("cuStreamCreate", byref(_own.stream), 1)


def block_stream():
    """Blocks later work on the stream, until the returned function is called."""
    address = c_void_p()
    call("cuMemHostAlloc", byref(address), c_size_t(4), 2)
    word = c_int.from_address(address.value)
    word.value = 0
    call("cuStreamWaitValue32_v2", _own.stream, address, 1, 0)
    return lambda: setattr(word, "value", 1)


@contextlib.contextmanager
def capture(stream=None):
    """Captures in the strictest mode, and gives the function that launches a replay."""
    stream, graph, instance = stream or _own.stream, c_void_p(), c_void_p()
    call("cuStreamBeginCapture_v2", stream, 0)
    yield lambda on=stream: call("cuGraphLaunch", instance, on)
    call("cuStreamEndCapture", stream, byref(graph))
    call("cuGraphInstantiateWithFlags", byref(instance), graph, ctypes.c_ulonglong(0))


class Array:
    device = 0

    def __init__(self, view):
        """NumPy describes the memory, and never touches it."""
        self.view, self.shape, self.dtype = view, view.shape, view.dtype
        self.stream = _own.stream.value
        if self.stream:
            self.__cuda_array_interface__ = {**view.__array_interface__, "stream": self.stream}

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream, max_version=None):
        assert stream == (self.stream or DEFAULT_STREAM)
        capsule = self.view.__dlpack__(max_version=max_version)
        c_int.from_address(_pointer_in(capsule, b"dltensor_versioned") + 40).value = 2
        return capsule

    def get(self):
        values = np.empty(self.shape, self.dtype)
        call("cuStreamSynchronize", _own.stream)
        if values.size:
            call("cuMemcpyDtoHAsync_v2", *_between(values, self.view), _own.stream)
        return values

    def set(self, values):
        values = np.array(np.broadcast_to(values, self.shape), self.dtype, order="C")
        if values.size:
            call("cuMemcpyHtoDAsync_v2", *_between(self.view, values), _own.stream)


def _between(to, source):
    return c_void_p(to.ctypes.data), c_void_p(source.ctypes.data), c_size_t(to.nbytes)


def empty(shape, dtype, device=0):
    address, dtype = _own.pool.value, np.dtype(dtype)
    _own.pool.value += (math.prod(shape) * dtype.itemsize // 256 + 1) * 256
    interface = {"shape": shape, "typestr": dtype.str, "data": (address, False), "version": 3}
    return Array(np.asarray(SimpleNamespace(__array_interface__=interface)))


def array(values):
    values = np.asarray(values)
    made = empty(values.shape, values.dtype)
    made.set(values)
    return made
