"""The types of the arguments with which PyTorch calls each operation of a backend.

A program may call the same methods in other forms, such as `allreduce(tensor)`, or with NumPy's
integers. Those calls go to PyTorch's own method, which knows every form.
"""

from torch import Tensor
from torch._C import _distributed_c10d as c10d

LIST = list, tuple
Form = tuple[type | tuple[type, ...], ...]

FORMS: dict[str, Form] = {
    "all_gather_single": (Tensor, Tensor, c10d.AllgatherOptions),
    "all_gather_single_coalesced": (LIST, LIST, c10d.AllgatherOptions),
    "all_to_all_single": (Tensor, Tensor, list, list, c10d.AllToAllOptions),
    "allgather": (LIST, LIST, c10d.AllgatherOptions),
    "allgather_coalesced": (LIST, LIST, c10d.AllgatherOptions),
    "allreduce": (LIST, c10d.AllreduceOptions),
    "allreduce_coalesced": (LIST, c10d.AllreduceCoalescedOptions),
    "alltoall": (LIST, LIST, c10d.AllToAllOptions),
    "barrier": (c10d.BarrierOptions,),
    "broadcast": (LIST, c10d.BroadcastOptions),
    "gather": (LIST, LIST, c10d.GatherOptions),
    "gather_single": (Tensor, Tensor, c10d.GatherOptions),
    "recv": (LIST, int, int),
    "recv_anysource": (LIST, int),
    "reduce": (LIST, c10d.ReduceOptions),
    "reduce_scatter": (LIST, LIST, c10d.ReduceScatterOptions),
    "reduce_scatter_single": (Tensor, Tensor, c10d.ReduceScatterOptions),
    "reduce_scatter_single_coalesced": (LIST, LIST, c10d.ReduceScatterOptions),
    "scatter": (LIST, LIST, c10d.ScatterOptions),
    "send": (LIST, int, int),
}

# A release may know such an operation by its old name, its new one, or both.
OLD_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
    "gather_single": "gather_into_tensor",
    "recv_anysource": "recvAnysource",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}
