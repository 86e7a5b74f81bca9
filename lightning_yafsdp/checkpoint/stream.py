"""Write archives front to back on one rank, while the others send it their parts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO

from lightning_yafsdp.checkpoint.crc import crc32
from lightning_yafsdp.checkpoint.sources import Archive, Sources

Opener = Callable[[int], AbstractContextManager[BinaryIO]]


def stream(sources: Sources, archives: Sequence[Archive], writer: int, open_file: Opener) -> list[list[int]]:
    """Write the archives end to end into `open_file(size)`. The writer gets each one's checksums, other ranks none."""
    if sources.team.rank != writer:
        records = (record for archive in archives for record in archive.records if not isinstance(record, bytes))
        for part in (part for record in records for part in record if part.rank == sources.team.rank):
            sources.send(part, writer)
        return []
    crcs: list[list[int]] = [[] for _ in archives]
    blocks = (block for archive, own in zip(archives, crcs, strict=True) for block in _blocks(sources, archive, own))
    try:
        with open_file(sum(archive.frame.size for archive in archives)) as file:
            for block in blocks:
                file.write(block)
    except Exception:
        for _ in blocks:  # The senders can't hear of the failure until they are through.
            pass
        raise
    return crcs


def _blocks(sources: Sources, archive: Archive, crcs: list[int]) -> Iterator[bytes | memoryview]:
    for number, record in enumerate(archive.records):
        yield archive.frame.header(number)
        crc = 0
        for block in [record] if isinstance(record, bytes) else (b for part in record for b in sources.collect(part)):
            crc = crc32(block, crc)
            yield block
        crcs.append(crc)
        yield archive.frame.trailer(number, crc)
    yield archive.frame.directory(crcs)
