"""Makes tutti the backend of the default process group, whichever library comes to start it.

PyTorch's table of default backends is not enough. accelerate asks for "gloo" or "nccl" by name, and
PyTorch 2.11 looks up the accelerator that it was built for, even on a machine that has none.
"""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tutti._errors import InvalidArgument

# The names by which frameworks ask for each device's backend.
_DEVICE_OF = {"gloo": "cpu", "nccl": "cuda"}


def make_default(devices: str | Iterable[str] = "cpu") -> None:
    """Makes the default process group use tutti for `devices`: "cpu", "cuda" or a list of them.

    That applies if init_process_group gets no backend, or the device's usual one: "gloo" for the
    CPU and "nccl" for CUDA. Names with a device, such as "cpu:gloo", and the names that new_group
    gets keep their meaning. This call itself starts no group.
    """
    devices = [devices] if isinstance(devices, str) else list(devices)
    if not devices or any(device not in _DEVICE_OF.values() for device in devices):
        raise InvalidArgument(f'devices must be "cpu", "cuda" or both, not {devices}')
    if dist.is_initialized() and dist.get_backend() != "tutti":
        raise InvalidArgument(
            "make_default must come before the default process group is made, "
            f"and there is one already with the backend {dist.get_backend()}"
        )
    _intercept()
    dist.Backend.default_device_backend_map.update(dict.fromkeys(devices, "tutti"))


def _backend_for(requested: str) -> str:
    device = _DEVICE_OF.get(requested)
    if requested == dist.Backend.UNDEFINED:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        device = accelerator.type if accelerator else "cpu"
    if device and dist.Backend.default_device_backend_map.get(device) == "tutti":
        return "tutti"
    return requested


@functools.cache
def _intercept() -> None:
    """Wraps the helper of init_process_group, since `from` imports hold the function itself."""
    helper = distributed_c10d._new_process_group_helper
    signature = inspect.signature(helper)

    @functools.wraps(helper)
    def new_process_group(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        if not dist.is_initialized():  # Only the default group is made before there is one.
            call.arguments["backend"] = _backend_for(call.arguments["backend"])
        return helper(*call.args, **call.kwargs)

    distributed_c10d._new_process_group_helper = new_process_group
