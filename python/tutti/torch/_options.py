"""tutti's settings in the form in which PyTorch passes options to a backend."""

from collections.abc import Callable
from functools import partial

import torch
from torch._C import _distributed_c10d as c10d

from tutti import _core, _settings
from tutti.torch._active import ActiveRanks


class Options(c10d.Backend.Options):
    """The pg_options of init_process_group and new_group: tutti's settings, as keywords.

    `active_ranks`, an int32 tensor with an entry for each rank, turns `survive` on. It then shows 1
    for each rank that took part in the last call. On a GPU, it is written in stream order.
    """

    def __init__(self, *, active_ranks: torch.Tensor | None = None, **settings: object) -> None:
        super().__init__("tutti")
        if active_ranks is not None:
            settings = {"survive": True, **settings}
        _core.check_settings(_settings.encode(settings))
        self.active_ranks = active_ranks
        self.settings = settings

    def __reduce__(self) -> tuple[Callable[[], "Options"], tuple[()]]:
        return partial(Options, active_ranks=self.active_ranks, **self.settings), ()

    def __copy__(self) -> "Options":
        return Options(active_ranks=self.active_ranks, **self.settings)

    def _active(self, size: int) -> ActiveRanks | None:
        return None if self.active_ranks is None else ActiveRanks(self.active_ranks, size)

    def _is_on(self, flag: str) -> bool:
        """Whether these options, or else the environment, turn the setting on."""
        return _core.is_flag_on(_settings.encode(self.settings), flag)

    def _with(self, **settings: object) -> "Options":
        options = self.__copy__()
        options.settings |= settings
        return options

    def _for_subgroup(self) -> "Options":
        """What a split or a shrink inherits. The mask has the parent's size, and so is left out."""
        options = self._with(rejoin=False)
        options.active_ranks = None
        return options
