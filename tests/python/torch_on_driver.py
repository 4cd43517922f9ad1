"""Puts torch.cuda's streams, events and graphs on the stand-in, where its runtime cannot run.

A "CUDA tensor" is a CPU tensor in pinned memory. tutti's kernels and its copies run in stream
order. PyTorch's own operators run at once, and its allocator and its futures' streams are absent.
"""

import contextlib
import ctypes
import math
from ctypes import byref, c_int, c_size_t, c_void_p
from unittest import mock

import gpu_arrays as gpu
import torch

_DEVICE = torch.device("cuda", 0)
_POOL_BYTES = 16 << 20


class Stream:
    device = _DEVICE

    def __init__(self, device=None, priority=0):
        self.handle = c_void_p()
        gpu.call("cuStreamCreate", byref(self.handle), 1)
        self.cuda_stream = self.handle.value

    def record_event(self):
        gpu.call("cuEventCreate", byref(event := c_void_p()), 2)
        gpu.call("cuEventRecord", event, self.handle)
        return event

    def wait_event(self, event):
        gpu.call("cuStreamWaitEvent", self.handle, event, 0)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        gpu.call("cuStreamSynchronize", self.handle)

    def is_capturing(self):
        gpu.call("cuStreamIsCapturing", self.handle, byref(status := c_int()))
        return status.value != 0


class Pinned(torch.Tensor):
    is_cpu, is_cuda, device = False, True, _DEVICE

    def record_stream(self, stream):
        pass


def install():
    gpu.start(own_stream=False)
    gpu.call("cuMemHostAlloc", byref(pool := c_void_p()), c_size_t(_POOL_BYTES), 2)
    current, host_empty, future = [Stream()], torch.empty, torch.futures.Future.__init__

    def empty(shape, *, dtype=None, device=None, **rest):
        if device is None or torch.device(device).type != "cuda":
            return host_empty(shape, dtype=dtype, device=device, **rest)
        shape = (shape,) if isinstance(shape, int) else shape
        count = math.prod(shape)
        memory = (ctypes.c_char * (count * dtype.itemsize // 256 * 256 + 256)).from_address(
            pool.value
        )
        pool.value += len(memory)
        return torch.frombuffer(memory, dtype=dtype)[:count].view(shape).as_subclass(Pinned)

    @contextlib.contextmanager
    def use(stream):
        current.append(stream)
        try:
            yield
        finally:
            current.pop()

    @contextlib.contextmanager
    def capture(graph):
        current[-1].synchronize()
        with use(stream := Stream()), gpu.capture(stream.handle) as launch:
            yield
        graph.replay = lambda: launch(current[-1].handle)

    def copy(to, source):
        assert to.is_contiguous() and source.is_contiguous()
        addresses = c_void_p(to.data_ptr()), c_void_p(source.data_ptr())
        gpu.call("cuMemcpyAsync", *addresses, c_size_t(to.nbytes), current[-1].handle)

    for name, replacement in {
        "torch.cuda.CUDAGraph": mock.Mock,
        "torch.cuda.Stream": Stream,
        "torch.cuda.current_stream": lambda device=None: current[-1],
        "torch.cuda.get_device_capability": lambda device: (9, 0),
        "torch.cuda.graph": capture,
        "torch.cuda.is_current_stream_capturing": lambda: current[-1].is_capturing(),
        "torch.cuda.is_initialized": lambda: True,
        "torch.cuda.stream": use,
        # Within a call that is sent to `__torch_function__`, a view would be a plain CPU tensor.
        "torch.distributed.distributed_c10d.has_torch_function": lambda _: False,
        "torch.empty": empty,
        "torch.futures.Future.__init__": lambda self, devices=None: future(self),
        "tutti._tensors.copy_back": copy,
    }.items():
        mock.patch(name, replacement, create=True).start()
