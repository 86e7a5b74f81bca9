"""Which elements of a tensor each rank holds."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, slots=True)
class Span:
    """A tensor's position in a flat parameter that is cut into equal chunks, one for each rank of a shard group.

    Elements count in row-major order, so every rank holds one contiguous range of the tensor, which may be empty.
    """

    numel: int
    offset: int  # of the tensor's first element in the flat parameter
    chunk: int  # elements of the flat parameter per rank

    def of(self, shard_rank: int) -> range:
        """The elements of the tensor that this rank holds."""
        start = shard_rank * self.chunk - self.offset
        return range(min(max(start, 0), self.numel), min(max(start + self.chunk, 0), self.numel))

    def in_chunk(self, shard_rank: int) -> slice:
        """Where those elements lie in the rank's chunk."""
        held = self.of(shard_rank)
        start = held.start + self.offset - shard_rank * self.chunk if held else 0
        return slice(start, start + len(held))

    def owners(self) -> range:
        """The ranks that hold at least one element."""
        if not self.numel:
            return range(0)
        return range(self.offset // self.chunk, (self.offset + self.numel - 1) // self.chunk + 1)

    def splits_like(self, other: "Span") -> bool:
        """Whether every rank holds the same elements of both tensors."""
        if self == other:
            return True
        owners = self.owners()
        if self.numel != other.numel or owners != other.owners():
            return False
        # The first two ranges fix the rest: from there on, each is one chunk long or ends the tensor.
        return all(self.of(rank) == other.of(rank) for rank in owners[:2])
