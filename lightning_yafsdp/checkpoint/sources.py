"""Which rank holds which bytes of a checkpoint, and how they get to the rank that writes them."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lightning_yafsdp.checkpoint.contents import Entry, Pickled
from lightning_yafsdp.checkpoint.frame import Frame
from lightning_yafsdp.checkpoint.memory import BLOCK, bytes_of, window
from lightning_yafsdp.comm.team import Team


@dataclass(frozen=True, kw_only=True, slots=True)
class Part:
    """A run of bytes that one rank holds: `size` of them, from `start` in its share of a source."""

    rank: int
    source: int
    start: int
    size: int


Record = bytes | list[Part]


class Archive:
    """One torch.save file: a pickle, and for each of its storages the parts that make it up."""

    FIRST_STORAGE = 3

    def __init__(self, pickle: bytes, storages: Sequence[list[Part]]) -> None:
        self.records: list[Record] = [pickle, sys.byteorder.encode(), b"3\n", *storages]
        names = ["data.pkl", "byteorder", "version", *(f"data/{key}" for key in range(len(storages)))]
        sizes = [len(item) if isinstance(item, bytes) else sum(part.size for part in item) for item in self.records]
        self.frame = Frame(names, sizes)


class Sources:
    """The bytes behind rank 0's checkpoint, of which this rank holds `held`."""

    def __init__(self, team: Team, entries: list[Entry], plain_sizes: list[int], held: list[torch.Tensor]) -> None:
        self.team, self.entries, self._plain_sizes, self._held = team, entries, plain_sizes, held

    def parts(self, source: int) -> list[Part]:
        """All bytes of a source, in order."""
        if source >= len(self.entries):
            return [Part(rank=0, source=source, start=0, size=self._plain_sizes[source - len(self.entries)])]
        entry, team = self.entries[source], self.team
        # Shard groups hold equal copies, so they take turns.
        first = source % (team.size // team.shard_size) * team.shard_size
        return [
            Part(rank=first + owner, source=source, start=0, size=len(entry.span.of(owner)) * entry.dtype.itemsize)
            for owner in entry.span.owners()
        ]

    def archive(self, pickled: Pickled) -> Archive:
        return Archive(pickled.data, [self.parts(source) for source in pickled.sources])

    def blocks(self, part: Part) -> Iterator[memoryview]:
        """The bytes of one of this rank's parts, a block at a time."""
        return map(window, self._host_blocks(part))

    def slice(self, part: Part, start: int, stop: int) -> torch.Tensor:
        assert part.rank == self.team.rank
        return bytes_of(self._held[part.source])[part.start + start : part.start + stop].cpu()

    def send(self, part: Part, writer: int) -> None:
        for block in self._host_blocks(part):
            self.team.send(block, writer)

    def collect(self, part: Part) -> Iterator[memoryview]:
        """The bytes of a part of this rank's, or of one that its holder sends. Each block is valid until the next."""
        if part.rank == self.team.rank:
            yield from self.blocks(part)
            return
        buffer = torch.empty(min(part.size, BLOCK), dtype=torch.uint8, device="cpu")
        for start in range(0, part.size, BLOCK):
            block = buffer[: part.size - start]
            self.team.recv(block, part.rank)
            yield window(block)

    def _host_blocks(self, part: Part) -> Iterator[torch.Tensor]:
        return (self.slice(part, start, min(start + BLOCK, part.size)) for start in range(0, part.size, BLOCK))


def in_order_of(wanted: list[Entry], entries: list[Entry], pieces: list[torch.Tensor]) -> list[torch.Tensor]:
    """This rank's pieces of rank 0's tensors."""
    mine = {
        (name, entry.dtype, entry.span): piece
        for entry, piece in zip(entries, pieces, strict=True)
        for name in entry.names
    }
    ordered = []
    for entry in wanted:
        found = [mine[key] for name in entry.names if (key := (name, entry.dtype, entry.span)) in mine]
        if not found:
            raise RuntimeError(
                f"rank 0's checkpoint holds the sharded tensor {entry.label} of shape {entry.shape}, and this rank's "
                "does not. Every rank holds a part of it, so add it on all ranks, under the same key."
            )
        ordered.append(found[0])
    return ordered
