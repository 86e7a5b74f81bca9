"""The one place that maps ranks to shard groups and to replica groups."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True, slots=True)
class Mesh:
    """All ranks, as `replicas` shard groups of `shard_size` ranks. Each shard group holds one copy of the model.

    A shard group consists of consecutive ranks, so that its frequent all-gathers stay on a node's fast links.
    """

    world_size: int
    shard_size: int
    node_size: int | None = None  # The ranks of one node. By default there is only one node.
    replicas: int = field(init=False)

    def __post_init__(self) -> None:
        if self.shard_size < 1 or self.world_size % self.shard_size:
            sizes = [size for size in range(1, self.world_size + 1) if self.world_size % size == 0]
            raise ValueError(
                f"shard_size={self.shard_size} does not split {self.world_size} ranks into equal groups. "
                f"Use one of {sizes}, or leave it unset to shard across all ranks."
            )
        object.__setattr__(self, "replicas", self.world_size // self.shard_size)

    @property
    def shards_within_node(self) -> bool:
        """Whether each shard group lies on one node."""
        return (self.node_size or self.world_size) % self.shard_size == 0

    def shard_rank(self, rank: int) -> int:
        """The rank's position in its shard group, which says which chunk of each flat parameter it holds."""
        return rank % self.shard_size

    def shard_group(self, replica: int) -> range:
        return range(replica * self.shard_size, (replica + 1) * self.shard_size)

    def shard_groups(self) -> list[range]:
        return [self.shard_group(replica) for replica in range(self.replicas)]

    def replica_groups(self) -> list[range]:
        """The groups of ranks that hold the same shard."""
        return [range(first, self.world_size, self.shard_size) for first in range(self.shard_size)]
