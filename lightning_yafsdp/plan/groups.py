"""How ranks split into shard groups."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, slots=True)
class ShardGroups:
    """Neighbouring ranks share out one copy of the model, so the frequent gathers stay on a node's fast links."""

    world_size: int
    shard_size: int

    def __post_init__(self) -> None:
        if self.shard_size < 1 or self.world_size % self.shard_size:
            sizes = [size for size in range(1, self.world_size + 1) if self.world_size % size == 0]
            raise ValueError(
                f"shard_size={self.shard_size} does not split {self.world_size} ranks into equal groups. "
                f"Use one of {sizes}, or leave it unset to shard across all ranks."
            )

    @property
    def replicas(self) -> int:
        return self.world_size // self.shard_size

    def sharing(self) -> list[range]:
        """The groups whose ranks hold one copy of the model between them."""
        return [range(first, first + self.shard_size) for first in range(0, self.world_size, self.shard_size)]

    def replicating(self) -> list[range]:
        """The groups whose ranks hold the same shard."""
        return [range(first, self.world_size, self.shard_size) for first in range(self.shard_size)]
