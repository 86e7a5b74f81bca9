"""Which rank holds which bytes of a checkpoint, and how those bytes reach the rank that writes them.

See Note [Sources] in pickling.py.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from zlib_ng.zlib_ng import crc32

from lightning_yafsdp.checkpoint import filesystem
from lightning_yafsdp.checkpoint.pickling import Pickled, ShardedTensorInfo
from lightning_yafsdp.checkpoint.utils import BLOCK, bytes_of, dotted, memoryview_of
from lightning_yafsdp.checkpoint.zip_layout import ZipLayout
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.comm.host_group import HostGroup
from lightning_yafsdp.tensor.provenance import DIFFERENT_INPUTS


@dataclass(frozen=True, kw_only=True, slots=True)
class Part:
    """A range of bytes that one rank holds: `size` bytes, from `start` in that rank's shard of a source."""

    rank: int
    source: int
    start: int
    size: int


class Archive:
    """The contents of one torch.save file: the pickle, the byte order and the version, then one record per storage.

    Each storage is given as the parts that it consists of, in order.
    """

    def __init__(self, pickle: bytes, storages: Sequence[list[Part]]) -> None:
        self.leading_records, self.storages = [pickle, sys.byteorder.encode(), b"3\n"], storages
        names = ["data.pkl", "byteorder", "version", *(f"data/{key}" for key in range(len(storages)))]
        sizes = [*map(len, self.leading_records), *(sum(part.size for part in parts) for parts in storages)]
        self.layout = ZipLayout(names, sizes)
        self.storage_starts = self.layout.starts[len(self.leading_records) :]


@dataclass(frozen=True, eq=False, slots=True)
class Sources:
    """The tensor bytes of rank 0's checkpoint."""

    host_group: HostGroup
    sharded: list[ShardedTensorInfo]
    plain_sizes: list[int]  # the number of bytes in each plain storage
    local: list[torch.Tensor]  # what this rank holds of each source

    def parts(self, source: int) -> list[Part]:
        """Return the parts that make up a source, in order."""
        if source >= len(self.sharded):
            return [Part(rank=0, source=source, start=0, size=self.plain_sizes[source - len(self.sharded)])]
        info, host_group = self.sharded[source], self.host_group
        # All shard groups hold the same data, so the tensors are divided among them to spread the writing.
        first = host_group.mesh.shard_group(source % host_group.mesh.replicas).start
        return [
            Part(rank=first + owner, source=source, start=0, size=len(info.span.of(owner)) * info.dtype.itemsize)
            for owner in info.span.owners()
        ]

    def archive(self, pickled: Pickled) -> Archive:
        return Archive(pickled.data, [self.parts(source) for source in pickled.sources])

    def slice(self, part: Part, start: int, stop: int) -> torch.Tensor:
        """Return a range of the bytes of one of this rank's parts, on the CPU."""
        assert part.rank == self.host_group.rank
        return bytes_of(self.local[part.source])[part.start + start : part.start + stop].cpu()

    def send(self, parts: Iterable[Part], writer: int) -> None:
        """Send those of the parts that this rank holds. The writer must call `collect` with the same parts."""
        for part in parts:
            if part.rank == self.host_group.rank:
                for block in self._local_blocks(part):
                    self.host_group.send(block, writer)

    def collect(self, parts: Iterable[Part]) -> Iterator[memoryview]:
        """Yield the bytes of the parts in blocks, receiving those of other ranks. A block is valid until the next."""
        for part in parts:
            blocks = self._local_blocks(part) if part.rank == self.host_group.rank else self._receive(part)
            yield from map(memoryview_of, blocks)

    def _receive(self, part: Part) -> Iterator[torch.Tensor]:
        buffer = torch.empty(min(part.size, BLOCK), dtype=torch.uint8, device="cpu")
        for start in range(0, part.size, BLOCK):
            block = buffer[: part.size - start]
            self.host_group.recv(block, part.rank)
            yield block

    def _local_blocks(self, part: Part) -> Iterator[torch.Tensor]:
        return (self.slice(part, start, min(start + BLOCK, part.size)) for start in range(0, part.size, BLOCK))


def match_local_shards(
    wanted: list[ShardedTensorInfo], sharded: list[ShardedTensorInfo], local_shards: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Return this rank's shard of each of rank 0's sharded tensors, `wanted`, in rank 0's order."""
    by_key = {
        (name, info.dtype, info.span): (shard, info.provenance)
        for info, shard in zip(sharded, local_shards, strict=True)
        for name in info.names
    }
    ordered = []
    for info in wanted:
        found = [by_key[key] for name in info.names if (key := (name, info.dtype, info.span)) in by_key]
        if not found:
            raise RuntimeError(
                f"rank 0's checkpoint holds the sharded tensor {dotted(info.names[0])} of shape {info.shape}, and this "
                "rank's does not. Every rank holds a shard of it, so add it on all ranks, under the same key."
            )
        shard, provenance = found[0]
        if not provenance.agrees_with(info.provenance):
            raise RuntimeError(f"{DIFFERENT_INPUTS.format(dotted(info.names[0]))} {SEE_COMPATIBILITY}")
        ordered.append(shard)
    return ordered


def stream_archives(sources: Sources, archives: Sequence[Archive], writer: int, path: Path | str) -> list[list[int]]:
    """Write the archives one after another into a new file on rank `writer`, while other ranks send their parts.

    On the writer, return the checksums of each archive's records. On other ranks, return an empty list.
    """
    if sources.host_group.rank != writer:
        sources.send((part for archive in archives for parts in archive.storages for part in parts), writer)
        return []
    crcs: list[list[int]] = [[] for _ in archives]
    blocks = (block for archive, own in zip(archives, crcs, strict=True) for block in _encode(sources, archive, own))
    try:
        with filesystem.create(path, sum(archive.layout.size for archive in archives)) as file:
            for block in blocks:
                file.write(block)
    except Exception:
        # Receive the rest. The other ranks can learn of the failure only after they have sent it all.
        for _ in blocks:
            pass
        raise
    return crcs


def _encode(sources: Sources, archive: Archive, crcs: list[int]) -> Iterator[bytes | memoryview]:
    """Yield all bytes of an archive in order, and append the checksum of each record to `crcs`."""
    records: list[Iterable[bytes | memoryview]] = [[record] for record in archive.leading_records]
    for number, blocks in enumerate([*records, *map(sources.collect, archive.storages)]):
        yield archive.layout.header(number)
        crc = 0
        for block in blocks:
            crc = crc32(block, crc)
            yield block
        crcs.append(crc)
        yield archive.layout.trailer(number, crc)
    yield archive.layout.directory(crcs)
