"""Imported by the server from which ranks are forked, so that they need not each load all this."""

import atexit
import gc

import pytest  # noqa: F401
import torch
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.tensor.parallel

import tutti.torch._functions  # noqa: F401

x = torch.ones(2)  # no gradients: autograd cannot be used across a fork
torch.compile(lambda x: x.sin(), backend="aot_eager")(x)
torch.optim.SGD([x]).step()
torch.testing.assert_close(x, x)
torch.compiler.reset()
gc.freeze()
atexit.register(gc.unfreeze)
