"""Which rank holds which bytes of a checkpoint, and how those bytes reach the rank that writes them.

See Note [Sources] in pickling.py.
"""

import functools
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from zlib_ng.zlib_ng import crc32

from lightning_yafsdp.checkpoint import filesystem
from lightning_yafsdp.checkpoint.pickling import Pickled, ShardedTensorInfo
from lightning_yafsdp.checkpoint.utils import BLOCK, bytes_of, dotted, memoryview_of
from lightning_yafsdp.checkpoint.zip_layout import ZipLayout
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.comm.host_group import HostGroup
from lightning_yafsdp.plan.span import Span
from lightning_yafsdp.tensor.provenance import DIFFERENT_INPUTS

log = logging.getLogger(__name__)

T = TypeVar("T")


class Piece(NamedTuple):
    """A range of the bytes of a source, which is saved as one storage."""

    source: int
    start: int
    size: int


class Part(NamedTuple):
    """The bytes of a piece that one rank holds: `size` bytes, from `start` in that rank's shard of the source."""

    rank: int
    source: int
    start: int
    size: int
    offset: int  # in the piece


class Archive:
    """The contents of one torch.save file: the pickle, the byte order and the version, then one record per storage."""

    def __init__(self, pickle: bytes, storages: Sequence[Piece]) -> None:
        self.leading_records, self.storages = [pickle, sys.byteorder.encode(), b"3\n"], storages
        sizes = (*map(len, self.leading_records), *(piece.size for piece in storages))
        self.layout = (_item_layout if len(storages) == 1 else _layout)(sizes)
        self.storage_starts = self.layout.starts[len(self.leading_records) :]


def _layout(sizes: tuple[int, ...]) -> ZipLayout:
    return ZipLayout(["data.pkl", "byteorder", "version", *(f"data/{key}" for key in range(len(sizes) - 3))], sizes)


_item_layout = functools.lru_cache(maxsize=256)(_layout)  # The items of a folder have few different sizes.


@dataclass(frozen=True, eq=False, slots=True)
class Sources:
    """The tensor bytes of rank 0's checkpoint."""

    host_group: HostGroup
    sharded: list[ShardedTensorInfo]
    plain_sizes: list[int]  # the number of bytes in each plain storage
    local: list[torch.Tensor]  # what this rank holds of each source

    def whole(self, source: int) -> Piece:
        if source >= len(self.sharded):
            return Piece(source, 0, self.plain_sizes[source - len(self.sharded)])
        return Piece(source, 0, self.sharded[source].span.numel * self.sharded[source].dtype.itemsize)

    def archive(self, pickled: Pickled) -> Archive:
        return Archive(pickled.data, [self.whole(source) for source in pickled.sources])

    def parts(self, piece: Piece, ranks: range) -> Iterator[Part]:
        """Yield the parts of the piece that these ranks hold, in order."""
        source, start, size = piece
        if source >= len(self.sharded):
            yield from [Part(0, source, start, size, 0)] if 0 in ranks else []
            return
        span, width, mesh = self.sharded[source].span, self.sharded[source].dtype.itemsize, self.host_group.mesh
        # All shard groups hold the same data, so the tensors are divided among them to spread the writing.
        first = mesh.shard_group(source % mesh.replicas).start
        owners = Span(numel=size // width, offset=span.offset + start // width, chunk=span.chunk).owners()
        for owner in range(max(owners.start, ranks.start - first), min(owners.stop, ranks.stop - first)):
            held = span.of(owner)
            begin, end = max(held.start * width, start), min(held.stop * width, start + size)
            yield Part(first + owner, source, begin - held.start * width, end - begin, begin - start)

    def slice(self, part: Part, start: int, stop: int) -> torch.Tensor:
        """Return a range of the bytes of one of this rank's parts, on the CPU."""
        assert part.rank == self.host_group.rank
        return bytes_of(self.local[part.source])[part.start + start : part.start + stop].cpu()

    def send(self, pieces: Iterable[Piece]) -> None:
        """Send what this rank and those below it hold toward rank 0, which must `collect` the same pieces."""
        assert self.host_group.parent is not None
        for block in _aborting_on_error(self, (block for piece in pieces for block in self.collect(piece))):
            self.host_group.parent.write(block)

    def collect(self, piece: Piece) -> Iterator[memoryview]:
        """Yield the bytes of the piece that this rank and those below it hold."""
        for part in self.parts(piece, self.host_group.subtree):
            yield from self.blocks(part)

    def blocks(self, part: Part) -> Iterator[memoryview]:
        """Yield the bytes of a part, and receive them if they are another rank's. A block is valid until the next."""
        ranges = ((start, min(start + BLOCK, part.size)) for start in range(0, part.size, BLOCK))
        if part.rank == self.host_group.rank:
            return (memoryview_of(self.slice(part, start, stop)) for start, stop in ranges)
        link, buffer = self.host_group.link_toward(part.rank), memoryview(bytearray(min(part.size, BLOCK)))
        return (link.read_into(buffer[: stop - start]) for start, stop in ranges)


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


def warn_of_one_writer(host_group: HostGroup, path: Path | str, reason: str) -> None:
    if host_group.rank == 0 and host_group.size > 1:
        folder = str(path).rstrip("/").rpartition("/")[0]
        warn_once(f"Rank 0 writes the checkpoints in {folder} for all {host_group.size} ranks, because {reason}.")


@functools.cache
def warn_once(message: str) -> None:
    log.warning("YaFSDP: %s", message)


def stream_archives(sources: Sources, archives: Sequence[Archive], writer: int, path: Path | str) -> list[list[int]]:
    """Write the archives one after another into a new file on rank `writer`. That is rank 0, to which the other ranks
    send their parts, or the rank that holds all of them.

    On the writer, return the checksums of each archive's records. On other ranks, return an empty list.
    """
    if sources.host_group.rank != writer:
        sources.send(piece for archive in archives for piece in archive.storages)
        return []
    crcs: list[list[int]] = [[] for _ in archives]
    blocks = _aborting_on_error(
        sources,
        (block for archive, own in zip(archives, crcs, strict=True) for block in _encode(sources, archive, own)),
    )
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


def _aborting_on_error(sources: Sources, blocks: Iterator[T]) -> Iterator[T]:
    """If a stream ends half-way, the ranks could no longer tell its bytes from their next messages."""
    try:
        yield from blocks
    except Exception:
        sources.host_group.links.abort()
        raise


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
