"""A process group from init_process_group(enable_reconfigure=True), whose ranks can change.

A handle holds a ticket, so the ranks need no common store. The first rank's ticket is used up, and
that rank then has a new handle.
"""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from tutti._errors import InvalidArgument
from tutti._group import Group
from tutti.torch import _joining
from tutti.torch._base_backend import BaseBackend, set_backend
from tutti.torch._c10d import Backend
from tutti.torch._interpreter import never_compiled
from tutti.torch._options import Options
from tutti.torch._work import BaseWork

_PREFIX = "tutti:"


def _no_group() -> Group:
    """Stands for the communicator while there is none, and fails every call."""
    group = _joining.through_ticket("", 0, 1, {"log": "off", "survive": False, "trace": ""})
    group.abort("the process group has no ranks until a reconfigure has succeeded")
    return group


@never_compiled
class _Backend(Backend):
    supports_reconfigure = True

    def __init__(self, request: Any, options: Options) -> None:
        self._place = request.group_rank, request.group_size
        self._first_rank = request.group_rank
        self._uuids: set[int] = set()
        c10d.Backend.__init__(self, *self._place)
        BaseBackend.__init__(self, _no_group(), None, request.timeout, options._for_subgroup())
        self._given_options = options._with(rejoin=False)
        self._handle: str | None = None

    def rank(self) -> int:
        return int(self._place[0])

    def size(self) -> int:
        return int(self._place[1])

    def get_reconfigure_handle(self) -> str:
        if self._handle is None:
            # A set of handles is sorted, and so puts the ranks in their first order.
            ticket = _joining.new_ticket(self._settings(0, self._timeout))
            self._handle = f"{_PREFIX}{self._first_rank:010}:{ticket}"
        return self._handle

    def reconfigure(self, opts: Any) -> BaseWork:
        handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)
        self._check(opts.uuid, handles)
        self._uuids.add(opts.uuid)
        rank = handles.index(self._handle)
        if rank == 0:
            self._handle = None
        # The old ranks are not aborted, since a slower one may still be finishing a call.
        self._leave()
        timeout = self._timeout
        BaseBackend.__init__(self, _no_group(), None, timeout, self.options)
        settings = self._settings(opts.uuid, opts.timeout or timeout)
        group = _joining.through_ticket(handles[0].split(":", 2)[2], rank, len(handles), settings)
        BaseBackend.__init__(self, group, None, timeout, self._given_options)
        if opts.timeout:  # That one was for the init alone.
            self.set_timeout(timeout)
        self._place = rank, len(handles)
        self._watch_for_failure()
        return BaseWork([])

    def shutdown(self) -> None:
        if self._handle is not None:  # An init of one rank closes the ticket's port.
            ticket, self._handle = self._handle.split(":", 2)[2], None
            _joining.through_ticket(ticket, 0, 1, {}).close()
        super().shutdown()

    def _settings(self, uuid: int, timeout: timedelta) -> dict[str, object]:
        return _joining.settings_of(self._given_options, f"of reconfigure {uuid}", timeout)

    def _check(self, uuid: int, handles: list[str]) -> None:
        if uuid in self._uuids:
            raise InvalidArgument(f"the uuid {uuid} has been used; reconfigure needs a new one")
        if not all(handle.startswith(_PREFIX) and handle.count(":") > 1 for handle in handles):
            raise InvalidArgument("a handle is not from tutti's get_reconfigure_handle")
        if len(set(handles)) != len(handles):
            raise InvalidArgument("a handle is there twice")
        if self._handle not in handles:
            raise InvalidArgument(
                "this rank's handle is not among the handles; get them anew for each reconfigure"
            )


class ReconfigurableGroup(dist.ProcessGroup):
    """PyTorch reads the rank and the size from fields that a Python backend cannot write."""

    def __init__(self, request: Any, options: Options) -> None:
        super().__init__(request.store, request.group_rank, request.group_size)
        self._backend = _Backend(request, options)
        self.bound_device_id = request.process_group.bound_device_id
        set_backend(self, self._backend)

    def getRank(self) -> int:
        return self._backend.rank()

    def getSize(self) -> int:
        return self._backend.size()
