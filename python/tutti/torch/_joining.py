"""How the ranks of a new process group find each other."""

import contextlib
import json
import math
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import numpy as np
from torch._C import _distributed_c10d as c10d

from tutti import _core, _settings
from tutti._errors import PeerLost, Unsupported, peer_lost
from tutti._group import Group
from tutti.torch._options import Options

_TAG = 2**63  # PyTorch's tags have 32 bits, so none is this one.
_INVITATION_BYTES = 2048


def settings_of(options: Options, name: str, timeout: timedelta) -> dict[str, object]:
    defaults: dict[str, object] = {"name": f"process group {name}", "timeout": timeout}
    if not options._is_on("survive") and not os.environ.get("TUTTI_SILENCE"):
        # As on Gloo, a rank that a debugger or a snapshot has paused has the whole timeout.
        defaults["silence"] = math.inf
    return defaults | {key: value for key, value in options.settings.items() if value is not None}


def through_store(store: c10d.Store, rank: int, size: int, settings: dict[str, object]) -> Group:
    return _init(settings, rank, size, "", store)


def through_ticket(ticket: str, rank: int, size: int, settings: dict[str, object]) -> Group:
    """The group takes no replacements, since they could not find it."""
    return _init(settings | {"rejoin": False, "contacts": ""}, rank, size, ticket, None)


def new_ticket(settings: dict[str, object]) -> str:
    return _core.create_ticket(_settings.encode(settings))


def through_parent(parent: Group, ranks: Sequence[int], settings: dict[str, object]) -> Group:
    """The first of the parent's `ranks` sends the others a ticket.

    That needs no store, which may have died with rank 0, and it finds a lost rank at once. The name
    goes with the ticket, because PyTorch's name counts groups, and a replacement has made fewer.
    """
    leader, *others = ranks
    nothing = np.empty(0, np.uint8)
    invitation: dict[str, Any] = {"lost": None}
    if parent.rank == leader:
        for rank in others:
            try:
                parent.recv_like(nothing, rank, _TAG)
            except PeerLost:
                invitation["lost"] = rank
        if invitation["lost"] is None:
            invitation |= {"ticket": new_ticket(settings), "name": settings["name"]}
        message = np.frombuffer(json.dumps(invitation).encode().ljust(_INVITATION_BYTES), np.uint8)
        for rank in others:
            with contextlib.suppress(PeerLost):
                parent.send(message, rank, _TAG)
    else:
        try:
            parent.send(nothing, leader, _TAG)
            invitation = json.loads(bytes(parent.recv(_INVITATION_BYTES, np.uint8, leader, _TAG)))
        except PeerLost:
            invitation["lost"] = leader
    if invitation["lost"] is not None:
        parent._comm.check()
        raise peer_lost(
            invitation["lost"],
            ", so no new group can have it; make a group of tutti.torch.active_ranks(), or wait "
            "until tutti.torch.admit() has taken in a replacement",
        )
    settings = settings | {"name": invitation["name"]}
    return through_ticket(invitation["ticket"], ranks.index(parent.rank), len(ranks), settings)


def _init(settings: dict[str, object], rank: int, size: int, ticket: str, store: object) -> Group:
    # Empty values override TUTTI_TICKET and TUTTI_ADDRESS, which a launcher sets for its whole job.
    place = {"rank": rank, "size": size, "ticket": ticket, "address": ""}
    return Group(_core.init(_settings.encode(settings | place), store))


class NoStore(c10d.Store):
    """The store of a job from tutti.torch.init. Whatever needs a real one fails at once."""

    def _refuse(self, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise Unsupported(
            "a job from tutti.torch.init has no store, which other backends and some of PyTorch's "
            'tools need; start it with init_process_group("tutti") instead'
        )

    set = get = add = check = wait = compare_set = delete_key = num_keys = _refuse

    def clone(self) -> "NoStore":
        return self


NO_STORE = NoStore()
