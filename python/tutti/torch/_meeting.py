"""How the ranks of a process group get rank 0's ticket through PyTorch's store.

PyTorch uses the same keys again after destroy_process_group, and torchrun keeps its store when it
restarts workers, so any fixed key may hold what a dead process left. A rank therefore believes
only what comes under a random name that it has just chosen:

    rank 0 sets "attempt" to its name     each other rank answers "<attempt>/<rank>" with its own
    rank 0 sets each such name to the ticket

In a group that survives, each rank then leaves its own ticket in "contact/<rank>" for replacements.
Those of dead processes do no harm, since they lead nowhere.
"""

import contextlib
import secrets
import time
from collections.abc import Iterator

from torch._C._distributed_c10d import PrefixStore, Store

from tutti import _core, _settings
from tutti._errors import InvalidArgument, Timeout


def join(
    store: Store, rank: int, size: int, timeout: float, settings: dict[str, object]
) -> _core.Communicator:
    given = _settings.encode({"timeout": timeout, **settings, "rank": rank, "size": size})
    _core.check_settings(given)
    store = PrefixStore("tutti", store)
    if _settings.is_on("rejoin", given):
        contacts = (_read(store, f"contact/{other}") for other in range(size) if other != rank)
        given.append(("ticket", " ".join(filter(None, contacts))))
    elif size > 1:
        if rank == 0:
            names = _gather_names(store, size, timeout)
            ticket = _core.create_ticket(given)
            for name in names:
                store.set(name, ticket)
        else:
            ticket = _await_ticket(store, rank, size, timeout)
        given.append(("ticket", ticket))
    comm = _core.init(given)
    with contextlib.suppress(InvalidArgument):  # it does not survive
        store.set(f"contact/{rank}", comm.ticket())
    return comm


def _gather_names(store: Store, size: int, timeout: float) -> list[str]:
    attempt = secrets.token_hex(8)
    store.set("attempt", attempt)
    names: list[str] = []
    for _ in _polls(timeout):
        while (name := _read(store, f"{attempt}/{len(names) + 1}")) is not None:
            names.append(name)
        if len(names) == size - 1:
            return names
    raise _late(store, attempt, size, timeout)


def _await_ticket(store: Store, rank: int, size: int, timeout: float) -> str:
    name = secrets.token_hex(8)
    answered = None
    for _ in _polls(timeout):
        if (ticket := _read(store, name)) is not None:
            return ticket
        if (attempt := _read(store, "attempt")) not in (None, answered):
            store.set(f"{attempt}/{rank}", name)
            answered = attempt
    raise _late(store, answered, size, timeout)


def _read(store: Store, key: str) -> str | None:
    """Never waits in the store, which would not answer Ctrl-C."""
    return store.get(key).decode() if store.check([key]) else None


def _polls(timeout: float) -> Iterator[None]:
    """Pauses for a tenth of the time so far, which spares the store at little cost in delay."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < timeout:
        time.sleep(min(0.0005 + waited / 10, 0.2))
        yield


def _late(store: Store, attempt: str | None, size: int, timeout: float) -> Timeout:
    missing = [rank for rank in range(1, size) if not store.check([f"{attempt}/{rank}"])]
    if attempt is None or not missing:
        missing = [0]
    names = ", ".join(f"rank {rank}" for rank in missing[:8])
    more = f" and {len(missing) - 8} more" if len(missing) > 8 else ""
    return Timeout(
        f"{names}{more} of {size} did not join the process group within {timeout:g} s; "
        "see that each has started, and makes the same groups in the same order"
    )
