"""vLLM's CPU platform, with tutti in place of Gloo and of vLLM's shared memory."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store
from vllm.platforms import cpu_platform_plugin
from vllm.utils.import_utils import resolve_obj_by_qualname

from tutti.torch._backend import new_process_group

# The class that vLLM would have chosen. With zentorch, it is a subclass of CpuPlatform.
_CpuPlatform: Any = resolve_obj_by_qualname(cpu_platform_plugin())


class TuttiPlatform(_CpuPlatform):
    dist_backend = "tutti"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "tutti.vllm._communicator.TuttiCommunicator"

    @classmethod
    def stateless_init_device_torch_dist_pg(
        cls,
        backend: str,
        prefix_store: Store,
        group_rank: int,
        group_size: int,
        timeout: timedelta,
    ) -> dist.ProcessGroup:
        return new_process_group(prefix_store, group_rank, group_size, timeout)
