"""vLLM's device communicator for one of its groups, such as that of tensor parallelism."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore
from vllm import envs
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.utils import get_distributed_timeout_or_none

from tutti import _shutdown
from tutti._errors import InvalidArgument
from tutti._work import Work
from tutti.torch import _joining
from tutti.torch._interpreter import never_compiled
from tutti.vllm import _tensor_dicts
from tutti.vllm._binding import binding_settings


@never_compiled
class TuttiCommunicator(CpuCommunicator):
    """It calls a tutti.Group of its own, which costs less than a call through torch.distributed.

    Compiled code takes a result to be a new tensor with the strides that vLLM's operators declare:
    the input's for all_reduce, and contiguous ones for the rest. Ranks are those within the group.
    """

    supports_tensor_dict = True

    def __init__(
        self,
        cpu_group: dist.ProcessGroup,
        device: torch.device | None = None,
        device_group: dist.ProcessGroup | None = None,
        unique_name: str = "",
        use_all2all: bool = False,
    ) -> None:
        # CpuCommunicator's own __init__ would set up vLLM's shared memory.
        DeviceCommunicatorBase.__init__(
            self, cpu_group, device, device_group, unique_name, use_all2all=use_all2all
        )
        settings = {
            "name": f"vLLM {unique_name}",
            "timeout": get_distributed_timeout_or_none() or dist.default_pg_timeout,
            "reproducible": envs.VLLM_BATCH_INVARIANT or None,
            # A pipeline sends in the background, where spinning would take a core from the model.
            **binding_settings(spins=not unique_name.startswith("pp")),
        }
        store = PrefixStore("tutti", cpu_group.get_group_store())
        self.group = _joining.through_store(store, self.rank_in_group, self.world_size, settings)
        self._sends: dict[int, list[Work[None]]] = {}  # by peer, those of the last dictionary
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(cpu_group)

    def all_reduce(self, input_: Tensor) -> Any:
        out = None if input_.is_contiguous() else torch.empty_like(input_)
        return self.group.allreduce(input_, "sum", out)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        parts = self.group.allgather(input_[None], rows=[1] * self.world_size)
        return _join(parts, dim)

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
        parts = self.group.gather(input_[None], dst, rows=[1] * self.world_size)
        return None if parts is None else _join(parts, dim)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: Sequence[int] | None = None
    ) -> Any:
        if not isinstance(input_, Tensor):
            return [self.all_gatherv(x, dim, sizes) for x in input_]
        rows = [input_.shape[dim]] * self.world_size if sizes is None else sizes
        return self.group.allgather(input_.movedim(dim, 0), rows=rows).movedim(0, dim).contiguous()

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Any:
        return self.reduce_scatterv(input_, dim)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: Sequence[int] | None = None
    ) -> Any:
        if sizes is None and input_.shape[dim] % self.world_size:
            raise InvalidArgument(
                f"dimension {dim} of shape {tuple(input_.shape)} cannot be split evenly among "
                f"{self.world_size} ranks"
            )
        part = self.group.reduce_scatter(input_.movedim(dim, 0), rows=sizes)
        return part.movedim(0, dim).contiguous()

    def send(self, tensor: Tensor, dst: int | None = None) -> None:
        self.group.send(tensor, (self.rank_in_group + 1) % self.world_size if dst is None else dst)

    def recv(self, size: Sequence[int], dtype: torch.dtype, src: int | None = None) -> Any:
        src = (self.rank_in_group - 1) % self.world_size if src is None else src
        return self.group.recv(tuple(size), dtype, src, timeout=math.inf)

    def send_tensor_dict(self, tensor_dict: dict[str, Any], dst: int) -> None:
        """Waits for the last dictionary, so that a fast stage holds only one copy for each peer."""
        for work in self._sends.pop(dst, ()):
            work.wait()
        self._sends[dst] = _tensor_dicts.send(self.group, tensor_dict, dst)

    def recv_tensor_dict(self, src: int) -> dict[str, Any]:
        return _tensor_dicts.recv(self.group, src)

    def destroy(self) -> None:
        _shutdown.close(self.group._comm, raise_remote=False)


def _join(parts: Tensor, dim: int) -> Tensor:
    """torch.cat(parts.unbind(), dim), with no copy if the parts already lie in that order."""
    dim = range(parts.dim() - 1)[dim]
    return parts.movedim(0, dim).flatten(dim, dim + 1).contiguous()
