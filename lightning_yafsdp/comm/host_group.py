"""Messages between the hosts of all ranks, for work outside the schedule, such as checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch.distributed as dist

from lightning_yafsdp.comm.links import Link, Links, connect, master_of
from lightning_yafsdp.plan.mesh import Mesh

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, slots=True)
class HostGroup:
    """All ranks, linked in a binomial tree with rank 0 at its root. One thread at a time may use it.

    The ranks below a rank follow it directly, so its subtree is a range. Without links, a rank acts alone.
    """

    rank: int
    mesh: Mesh
    links: Links = field(default_factory=lambda: Links(0))
    parent: Link | None = None
    children: Sequence[Link] = ()  # Child k is 2**k ranks after this one.
    master: str = "127.0.0.1"
    is_temporary: bool = False  # Outside a run, the group is closed at the end of the block that made it.

    @classmethod
    def connect(
        cls, store: dist.Store, rank: int, mesh: Mesh, timeout: float, *, is_temporary: bool = False
    ) -> "HostGroup":
        links, below = Links(timeout), len(_subtree(rank, mesh.world_size)) - 1
        peers = [rank + (1 << power) for power in range(below.bit_length())] + ([rank & (rank - 1)] if rank else [])
        down = connect(store, rank, peers, peers, links, "host group")
        parent, master = down.pop() if rank else None, master_of(store)
        return cls(
            rank=rank, mesh=mesh, links=links, parent=parent, children=down, master=master, is_temporary=is_temporary
        )

    @property
    def size(self) -> int:
        return self.mesh.world_size

    @property
    def subtree(self) -> range:
        """This rank, and those whose messages to rank 0 pass through it."""
        return _subtree(self.rank, self.size)

    def link_toward(self, rank: int) -> Link:
        """The link to the child whose subtree holds this rank."""
        return self.children[(rank - self.rank).bit_length() - 1]

    def reduce(self, value: T, merge: Callable[[T, T], T]) -> T:
        """On rank 0, return the values of all ranks, merged in the order of the ranks."""
        for child in self.children:
            value = merge(value, child.receive())
        if self.parent is not None:
            self.parent.send(value)
        return value

    def all_reduce(self, value: T, merge: Callable[[T, T], T]) -> T:
        return self.broadcast(self.reduce(value, merge))

    def barrier(self) -> None:
        self.all_reduce(None, lambda *_: None)

    def distinct(self, value: T) -> list[T]:
        """The different values that the ranks have. Rank 0's is the first."""
        return self.all_reduce([value], lambda seen, others: seen + [other for other in others if other not in seen])

    def gather(self, value: T) -> list[T]:
        """Return the values of all ranks on rank 0, and an empty list on the others."""
        values = self.reduce([value], list.__add__)
        return [] if self.rank else values

    def broadcast(self, value: T) -> T:
        """Return rank 0's value."""
        if self.parent is not None:
            value = self.parent.receive()
        for child in reversed(self.children):
            child.send(value)
        return value

    def scatter(self, values: list[T]) -> T:
        """Return this rank's element of rank 0's list."""
        if self.parent is not None:
            values = self.parent.receive()
        for power, child in reversed(list(enumerate(self.children))):
            child.send(values[1 << power : 2 << power])
        return values[0]


def _subtree(rank: int, size: int) -> range:
    return range(rank, min(rank + (rank & -rank), size) if rank else size)
