"""The methods of Group that are collectives on Python objects.

A pickled object is a list of parts. The first, its *head*, is the pickle followed by the lengths of
the other parts. Those are its large buffers, which pickle leaves where they lie. A call has up to
three phases, and ends as soon as nothing is left to move:

1. Every rank gets a record from every rank, with the head if that fits. So all ranks learn together
   of a mismatch, of an object that cannot be pickled, and of the phases that follow.
2. The heads that did not fit.
3. The buffers, in a batch of one collective for each index.
"""

import io
import os
import pickle
import struct
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from tutti import _core
from tutti._arrays import CODES, NUMPY, Span
from tutti._calls import CallOptions, reserved_options
from tutti._errors import InvalidArgument, Mismatch, PickleError, SystemFailure, peer_lost
from tutti._group_base import GroupBase
from tutti._two_phase import after
from tutti._work import Work

_Bytes = NDArray[np.uint8]
_UINT8 = CODES["uint8"]
_EMPTY = np.empty(0, np.uint8)

_MIN_BUFFER_BYTES = 256 << 10  # A smaller buffer is cheaper to copy than to move by itself.
_MAX_BUFFERS = 1 << 16  # Further buffers are copied into the head.
_MAX_CAUSE_BYTES = 2000
_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def broadcast_object(
    self: GroupBase,
    obj: Any = None,
    root: int = 0,
    *,
    async_op: bool = False,
    **options: Unpack[CallOptions],
) -> Any:
    """A copy of the root's obj, on the root too. The other ranks' obj is not read."""
    root = self._rank(root, "root")
    call = _ObjectCall(self, "broadcast", root, options)
    return call.run([obj] if root == self.rank else [], async_op)


def gather_object(
    self: GroupBase,
    obj: Any,
    root: int = 0,
    *,
    async_op: bool = False,
    **options: Unpack[CallOptions],
) -> Any:
    """As allgather_object on the root, and None elsewhere."""
    return _ObjectCall(self, "gather", self._rank(root, "root"), options).run([obj], async_op)


def allgather_object(
    self: GroupBase, obj: Any, *, async_op: bool = False, **options: Unpack[CallOptions]
) -> Any:
    """A list with a copy of each rank's obj. The entry of a lost rank is None."""
    return _ObjectCall(self, "allgather", None, options).run([obj], async_op)


def scatter_object(
    self: GroupBase,
    objects: Iterable[Any] | None = None,
    root: int = 0,
    *,
    async_op: bool = False,
    **options: Unpack[CallOptions],
) -> Any:
    """A copy of objects[rank] of the root. The other ranks' objects are not read."""
    root = self._rank(root, "root")
    own = []
    if root == self.rank:
        if not isinstance(objects, Iterable):
            raise InvalidArgument(f"the root must pass a list, not {type(objects).__name__}")
        if len(own := list(objects)) != self.size:
            raise InvalidArgument(f"there are {len(own)} objects, but {self.size} ranks")
    return _ObjectCall(self, "scatter", root, options).run(own, async_op)


class _Record(NamedTuple):
    """What a rank says in the first phase. A lost rank's record is zeros."""

    cause_bytes: int = 0  # the length of the text that says why pickling has failed
    head_bytes: int = 0
    buffers: int = 0
    # In a scatter each rank gets another record, so these two cover all the sender's objects.
    longest_head: int = 0
    most_buffers: int = 0


_RECORD = struct.Struct(f"{len(_Record._fields)}Q")


class _ObjectCall:
    def __init__(self, group: GroupBase, kind: str, root: int | None, options: CallOptions) -> None:
        self._group = group
        self._comm = group._comm
        self._kind = kind
        self._root = root
        self._name = f"{kind}_object" if root is None else f"{kind}_object, root {root}"
        self._keywords = options
        self._options = reserved_options(self._name, **options)
        # The room for a head in a record, which shrinks so that all records stay a small message.
        self._room = min(max(32768 // group.size, 64), 1024) - _RECORD.size
        self._error: Exception | None = None
        self._outgoing: list[list[_Bytes]] = []  # the parts of each object that this rank sends
        self._incoming: dict[int, list[_Bytes]] = {}  # by sender, the parts that it receives
        self._records: list[_Record] = []

    def run(self, objects: list[Any], async_op: bool) -> Any:
        try:
            self._outgoing = [_pickled(obj) for obj in objects]
        except Exception as error:
            self._error = error
        work = self._exchange_records()
        return work if async_op else work.wait()

    # The phases. Each returns the work of the call's last phase.

    def _exchange_records(self) -> Work[Any]:
        size, scatters = self._group.size, self._kind == "scatter"
        own = np.zeros((size if scatters else 1, _RECORD.size + self._room), np.uint8)
        self._cause = _EMPTY if self._error is None else _cause_of(self._error)
        longest = max((len(parts[0]) for parts in self._outgoing), default=0)
        most = max((len(parts) - 1 for parts in self._outgoing), default=0)
        for row, (head, *buffers) in zip(own, self._outgoing or [[_EMPTY]] * len(own), strict=True):
            _RECORD.pack_into(row.data, 0, len(self._cause), len(head), len(buffers), longest, most)
            if len(head) <= self._room:
                row[_RECORD.size :][: len(head)] = head
        rows = np.empty((size, own.shape[1]), np.uint8)
        exchange = self._comm.alltoall if scatters else self._comm.allgather
        handle = exchange(_span(own), _span(rows), _UINT8, self._options, True)
        return after(self._comm, handle, lambda ended: self._move_heads(ended, rows))

    def _move_heads(self, handle: _core.Work, rows: _Bytes) -> Work[Any]:
        self._records = [self._read_record(rank, row) for rank, row in enumerate(rows)]
        if failed := [rank for rank, record in enumerate(self._records) if record.cause_bytes]:
            return self._share_cause(failed)
        lengths = {rank: self._records[rank].head_bytes for rank in self._senders()}
        _check_memory(lengths)
        long = {rank: np.empty(n, np.uint8) for rank, n in lengths.items() if n > self._room}
        for rank, length in lengths.items():
            self._incoming[rank] = [long.get(rank, rows[rank, _RECORD.size :][:length])]
        if all(record.longest_head <= self._room for record in self._records):
            return self._move_buffers(handle)
        heads = [head if len(head) > self._room else _EMPTY for head, *_ in self._outgoing]
        return after(self._comm, self._move(heads, long, self._options, True), self._move_buffers)

    def _move_buffers(self, handle: _core.Work) -> Work[Any]:
        most = max(record.most_buffers for record in self._records)
        if most == 0:
            return self._last(handle)
        lengths = {}
        for rank, (head,) in self._incoming.items():  # A lost rank's head is zeros.
            table = head[len(head) - 8 * self._records[rank].buffers :]
            lengths[rank] = np.frombuffer(table.data, np.uint64).tolist()
        _check_memory({rank: sum(table) for rank, table in lengths.items()})
        for rank, table in lengths.items():
            self._incoming[rank] += [np.empty(length, np.uint8) for length in table]
        batch = _core.Batch(self._comm)
        options = reserved_options(self._name, batch, **self._keywords)
        for index in range(1, most + 1):
            sources = [parts[index] if index < len(parts) else _EMPTY for parts in self._outgoing]
            targets = {r: parts[index] for r, parts in self._incoming.items() if index < len(parts)}
            self._move(sources, targets, options, False)
        return self._last(batch.start(True))

    def _share_cause(self, failed: list[int]) -> Work[Any]:
        """Takes the place of the later phases if any rank could not pickle its object."""
        first = failed[0]
        text = np.empty(self._records[first].cause_bytes, np.uint8)
        source = _span(self._cause) if first == self._group.rank else None
        handle = self._comm.broadcast(source, _span(text), _UINT8, first, self._options, True)
        assert handle

        def fail() -> None:
            others = f" (and {len(failed) - 1} more)" if failed[1:] else ""
            cause = text.tobytes().decode(errors="replace")
            message = f"rank {first}{others} cannot pickle its object for {self._kind}_object"
            raise _pickle_error(first, f"{message}: {cause}") from self._error

        return Work(self._group, handle, fail)

    def _last(self, handle: _core.Work | None) -> Work[Any]:
        assert handle
        return Work(self._group, handle, lambda: self._result(handle.active()))

    def _result(self, active: list[int]) -> Any:
        """A rank that took part in the last phase took part in all, so its object is whole."""
        if self._root is not None and not active[self._root]:
            raise peer_lost(self._root, f", and is the root of {self._kind}_object")
        objects = [self._unpickled(rank) if active[rank] else None for rank in self._incoming]
        return objects[0] if self._kind in ("broadcast", "scatter") else objects or None

    def _senders(self) -> Iterable[int]:
        """The ranks whose objects this rank receives."""
        if self._root is None or (self._kind == "gather" and self._root == self._group.rank):
            return range(self._group.size)
        return [] if self._kind == "gather" else [self._root]

    def _move(
        self, parts: list[_Bytes], incoming: dict[int, _Bytes], options: _core.Options, post: bool
    ) -> _core.Work | None:
        """Moves one part of each object."""
        comm, root = self._comm, self._root
        sources = [_span(part) for part in parts]
        if root is not None and self._kind != "gather":
            rest = _span(incoming.get(root, _EMPTY)), _UINT8, root, options, post
            if self._kind == "scatter":
                return comm.scatterv(sources or None, *rest)
            return comm.broadcast(sources[0] if sources else None, *rest)
        targets = [_span(incoming.get(rank, _EMPTY)) for rank in self._senders()]
        if root is None:
            return comm.allgatherv(sources[0], targets, _UINT8, options, post)
        return comm.gatherv(sources[0], targets or None, _UINT8, root, options, post)

    def _read_record(self, rank: int, row: _Bytes) -> _Record:
        record = _Record(*_RECORD.unpack_from(row.data))
        if not (
            record.cause_bytes <= _MAX_CAUSE_BYTES
            and 8 * record.buffers <= record.head_bytes <= record.longest_head
            and record.buffers <= record.most_buffers <= _MAX_BUFFERS
        ):
            raise Mismatch(f"rank {rank} has sent malformed lengths in {self._kind}_object")
        return record

    def _unpickled(self, rank: int) -> Any:
        head, *buffers = self._incoming[rank]
        try:
            return pickle.loads(head.data, buffers=buffers)
        except Exception as error:
            message = f"rank {self._group.rank} cannot unpickle the object of rank {rank}"
            cause = _cause_of(error).tobytes().decode(errors="replace")
            raise _pickle_error(rank, f"{message}: {cause}") from error


def _pickled(obj: Any) -> list[_Bytes]:
    buffers: list[_Bytes] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if memory.nbytes < _MIN_BUFFER_BYTES or len(buffers) == _MAX_BUFFERS:
            return True
        buffers.append(np.frombuffer(memory, np.uint8))
        return False

    head = io.BytesIO()
    pickle.dump(obj, head, protocol=5, buffer_callback=is_in_band)
    head.write(struct.pack(f"{len(buffers)}Q", *map(len, buffers)))
    return [np.frombuffer(head.getvalue(), np.uint8), *buffers]


def _check_memory(lengths: dict[int, int]) -> None:
    """Refuses the lengths that peers have given, before any is allocated, if they cannot fit."""
    if sum(lengths.values()) > _MEMORY_BYTES:
        rank = max(lengths, key=lengths.__getitem__)
        raise SystemFailure(
            f"the objects take {sum(lengths.values())} bytes, {lengths[rank]} of them from rank "
            f"{rank}, but this host has {_MEMORY_BYTES} bytes of memory"
        )


def _cause_of(error: Exception) -> _Bytes:
    text = "".join(traceback.format_exception_only(error)).strip()
    return np.frombuffer(text.encode(errors="replace")[:_MAX_CAUSE_BYTES], np.uint8)


def _pickle_error(rank: int, text: str) -> PickleError:
    error = PickleError(text)
    error.rank = rank
    return error


def _span(array: _Bytes) -> Span:
    return NUMPY.read(array)[0]
