"""What a backend does beside its operations: it splits, shrinks, admits, fails and ends."""

import contextlib
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from tutti import _core, _shutdown
from tutti._errors import Error, InvalidArgument, peer_lost
from tutti._group import Group
from tutti.torch import _joining
from tutti.torch._callers import locals_of_caller
from tutti.torch._interpreter import never_compiled
from tutti.torch._operations import Operations
from tutti.torch._options import Options

DEVICES = ["cpu", "cuda"]

# The store is None in a job that has none.
BackendArguments = tuple[Group, c10d.Store | None, timedelta, Options]


@never_compiled
class BaseBackend(Operations):
    def __init__(
        self, group: Group, store: c10d.Store | None, timeout: timedelta, options: Options
    ) -> None:
        super().__init__(group, timeout, options._active(group.size))
        self._store = store
        self._is_new_replacement = options._is_on("rejoin")
        self._options = options._for_subgroup()
        self._options._timeout = timeout

    @property
    def options(self) -> Options:
        return self._options

    @property
    def supports_splitting(self) -> bool:
        """Before 2.16, new_group would hand this backend to NCCL as the one to split."""
        return sys._getframe(1).f_code.co_name != "_get_split_source"

    def getBackendName(self) -> str:
        return "tutti"

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        """Nothing to do: ranks map each other's GPU memory at their first collective on it."""

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def _set_sequence_number_for_group(self) -> None:
        """Nothing to do: every rank counts from 0."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._changed_timeout = timeout.total_seconds()

    def admit(self) -> list[int]:
        admitted = self.group.admit()
        self._is_new_replacement = False
        self._update_active()
        return admitted

    def abort(self) -> None:
        self.group.abort("the process group was aborted")
        self._comm.force_close(_core.GRACE_SECONDS)

    def shutdown(self) -> None:
        for work in self._any_source.values():
            work.await_match(None if _shutdown.may_block() else _core.GRACE_SECONDS)
        try:
            _shutdown.close(self._comm, raise_remote=False)
        except Error:
            _finish_destroying()
            raise

    def _split(
        self,
        store: c10d.Store | None,
        ranks: Sequence[int],
        name: str,
        timeout: timedelta,
        options: Options,
    ) -> BackendArguments:
        """A group of some of this one's ranks. It survives if this one does, unless told not to."""
        if self._is_new_replacement:
            raise InvalidArgument(
                "a replacement cannot make a subgroup alone, since the other ranks are past that "
                "point; have every rank make it after tutti.torch.admit()"
            )
        options = options._with(rejoin=False)
        if self._survives:
            options.settings.setdefault("survive", True)
        settings = _joining.settings_of(options, name, timeout)
        if self._survives or self._store is None or store is None:
            group = _joining.through_parent(self.group, list(ranks), settings)
        else:
            group = _joining.through_store(
                store, ranks.index(self.group.rank), len(ranks), settings
            )
        return group, self._store and store, timeout, options

    def _shrink(self, excluded: Sequence[int], options: Options) -> BackendArguments:
        """The group may have failed, so the ranks cannot meet through it, as in a split."""
        ranks = [rank for rank in range(self.group.size) if rank not in excluded]
        options = options._with(rejoin=False)
        name = f"without ranks {list(excluded)}"
        settings = _joining.settings_of(options, name, self._timeout)
        if self._store is None:
            group = self.group.shrink(**settings)
            self._check_present(ranks, group.allgather(np.array(self.group.rank)).tolist())
            return group, None, self._timeout, options
        if self._survives:
            self._check_present(ranks, np.flatnonzero(self.group.active).tolist())
        store = c10d.PrefixStore(f"{name}/", self._store)
        try:
            group = _joining.through_store(
                store, ranks.index(self.group.rank), len(ranks), settings
            )
        except dist.DistError as error:
            raise peer_lost(
                0,
                " with PyTorch's store, which shrink_group needs; start the job with "
                "tutti.torch.init, or with a store that is in no rank's process",
            ) from error
        return group, store, self._timeout, options

    @staticmethod
    def _check_present(wanted: list[int], present: list[Any]) -> None:
        if lost := set(wanted) - set(present):
            raise peer_lost(min(lost), ", so shrink_group must exclude it too")


def set_backend(group: dist.ProcessGroup, backend: c10d.Backend | None) -> None:
    """Gives the group tutti's devices, and the backend that serves them."""
    for device in DEVICES:
        group._register_backend(torch.device(device), group.BackendType.CUSTOM, backend)
    group._set_default_backend(group.BackendType.CUSTOM)


def _finish_destroying() -> None:
    """An error in `shutdown` would stop destroy_process_group with its other groups still open."""
    if destroying := locals_of_caller("destroy_process_group"):
        with contextlib.suppress(Error):  # The first failure is the one to raise.
            dist.destroy_process_group(destroying["group"])
