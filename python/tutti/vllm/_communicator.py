"""vLLM's device communicator for one of its groups, such as that of tensor parallelism."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore
from torch.compiler import is_dynamo_compiling
from vllm import envs
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.utils import get_distributed_timeout_or_none

from tutti import _shutdown
from tutti._errors import InvalidArgument
from tutti._group import Group
from tutti._work import Work
from tutti.torch import _joining
from tutti.vllm import _tensor_dicts
from tutti.vllm._binding import binding_settings

# By vLLM's name for each, which is the same in every run, as its cache of compiled graphs needs.
_groups: dict[str, Group] = {}


def _all_reduce(x: Tensor, name: str) -> None:
    _groups[name].allreduce(x, "sum", x)


# vLLM's own operator returns a new tensor, and takes longer to call than a small sum does to run.
_library = torch.library.Library("tutti", "FRAGMENT")
_library.define("vllm_all_reduce(Tensor(a!) x, str name) -> ()")
_library.impl("vllm_all_reduce", _all_reduce, "CPU")
torch.library.register_fake("tutti::vllm_all_reduce", lambda x, name: None, lib=_library)


class TuttiCommunicator(CpuCommunicator):
    """It calls a tutti.Group of its own, which costs less than a call through torch.distributed.

    The compiler cannot trace tutti, so it gets operators. Those of vLLM call the same method again
    at run time, and declare that its result is contiguous. Ranks are those within the group.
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
        _groups[unique_name] = self.group
        self._sends: dict[int, list[Work[None]]] = {}  # by peer, those of the last dictionary
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(cpu_group)

    def all_reduce(self, input_: Tensor) -> Tensor:
        """In place, as in CpuCommunicator."""
        if is_dynamo_compiling():
            torch.ops.tutti.vllm_all_reduce(input_, self.unique_name)
        else:
            self.group.allreduce(input_, "sum", input_)
        return input_

    def all_gather(self, input_: Tensor, dim: int = -1) -> Any:
        if is_dynamo_compiling():
            return torch.ops.vllm.all_gather(input_, dim, self.world_size, self.unique_name)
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
        if is_dynamo_compiling():
            return torch.ops.vllm.reduce_scatter(input_, dim, self.world_size, self.unique_name)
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
        _groups.pop(self.unique_name, None)
        _shutdown.close(self.group._comm, raise_remote=False)


def _join(parts: Tensor, dim: int) -> Tensor:
    """torch.cat(parts.unbind(), dim), with no copy if the parts already lie in that order."""
    dim = range(parts.dim() - 1)[dim]
    return parts.movedim(0, dim).flatten(dim, dim + 1).contiguous()
