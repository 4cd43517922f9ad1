"""tutti for PyTorch: the torch.distributed backend "tutti", and differentiable collectives."""

from typing import TYPE_CHECKING, Any

from tutti.torch._backend import active_ranks, admit, init, register
from tutti.torch._ddp import SurvivingDDP
from tutti.torch._default import make_default
from tutti.torch._options import Options

if TYPE_CHECKING:
    from tutti.torch._functions import allgather, allreduce, reduce_scatter, replicated
    from tutti.torch._matmul import matmul_reduce_scatter

__all__ = [
    "Options",
    "SurvivingDDP",
    "active_ranks",
    "admit",
    "allgather",
    "allreduce",
    "init",
    "make_default",
    "matmul_reduce_scatter",
    "reduce_scatter",
    "replicated",
]

register()


def __getattr__(name: str) -> Any:
    # The differentiable collectives import PyTorch's compiler, which takes seconds.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tutti.torch import _functions, _matmul

    module = _matmul if name == "matmul_reduce_scatter" else _functions
    function = globals()[name] = getattr(module, name)
    return function
