"""The part of a group that its operations need."""

from tutti import _core
from tutti._calls import checked_int


class GroupBase:
    """Modules define methods of Group as functions of a GroupBase, and so need not import Group."""

    def __init__(self, comm: _core.Communicator) -> None:
        self.rank = comm.rank
        self.size = comm.size
        self._comm = comm

    def _rank(self, rank: int, name: str) -> int:
        return checked_int(rank, f"the rank {name}", 0, self.size - 1)
