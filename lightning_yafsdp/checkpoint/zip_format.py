"""Write the "file" format: one ordinary torch.save file.

If all ranks see the file on a file system that is safe for several writers, each rank writes its shards directly to
their positions. Otherwise rank 0 writes the file, and the other ranks send it their shards.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32, crc32_combine

from lightning_yafsdp.checkpoint import disk, filesystem
from lightning_yafsdp.checkpoint.sources import Archive, Part, Sources, stream_archives
from lightning_yafsdp.checkpoint.task import Task
from lightning_yafsdp.checkpoint.utils import memoryview_of

_BOUNDARY_BYTES = 4096  # This much is read back at each end of a part.


def write_file(task: Task, sources: Sources, archive: Archive, target: Path | str) -> None:
    """Write the archive to `target`. This is a collective."""
    if not isinstance(target, Path):
        task.on_rank_zero(lambda: filesystem.check_no_folder_at(target))
        task.all_gather(lambda: stream_archives(sources, [archive], 0, target))
        return
    with disk.replacing_on_all_ranks(task, target) as temp:
        task.on_rank_zero(lambda: temp.touch(exist_ok=False))
        if all(task.all_gather(lambda: disk.supports_parallel_writes(temp))):
            _write_in_parallel(task, sources, archive, temp)
        else:
            task.on_rank_zero(temp.unlink)
            task.all_gather(lambda: stream_archives(sources, [archive], 0, temp))


def _write_in_parallel(task: Task, sources: Sources, archive: Archive, temp: Path) -> None:
    local = [(position, part) for position, part in _part_positions(archive) if part.rank == task.host_group.rank]
    task.on_rank_zero(lambda: os.truncate(temp, archive.layout.size))
    by_rank = task.all_gather(lambda: _write_parts(temp, sources, local))
    task.on_rank_zero(lambda: _write_container(temp, archive, _record_crcs(archive, by_rank)))
    task.all_gather(lambda: _check_boundaries(temp, sources, local))


def _part_positions(archive: Archive) -> Iterator[tuple[int, Part]]:
    """Yield each part of the archive with its position in the file."""
    for position, parts in zip(archive.storage_starts, archive.storages, strict=True):
        for part in parts:
            yield position, part
            position += part.size


def _write_parts(temp: Path, sources: Sources, parts: list[tuple[int, Part]]) -> list[int]:
    """Write this rank's parts to their positions, and return their checksums."""
    crcs = []
    with disk.synced(temp, "r+b") as file:
        for position, part in parts:
            crc = 0
            for block in sources.collect([part]):
                crc = crc32(block, crc)
                _write_at(file, position, block)
                position += len(block)
            crcs.append(crc)
    return crcs


def _record_crcs(archive: Archive, by_rank: list[list[int]]) -> list[int]:
    """Return the checksum of each record, given the checksums of the parts that each rank has written."""
    remaining = [iter(crcs) for crcs in by_rank]
    crcs = [crc32(record) for record in archive.leading_records]
    for parts in archive.storages:
        crc = 0
        for part in parts:
            crc = crc32_combine(crc, next(remaining[part.rank]), part.size)
        crcs.append(crc)
    return crcs


def _write_container(temp: Path, archive: Archive, crcs: list[int]) -> None:
    """Write everything but the storages: the leading records, all headers and trailers, and the directory."""
    layout = archive.layout
    with disk.synced(temp, "r+b") as file:
        for number, record in enumerate(archive.leading_records):
            _write_at(file, layout.starts[number], record)
        for number, crc in enumerate(crcs):
            _write_at(file, layout.header_starts[number], layout.header(number))
            _write_at(file, layout.starts[number] + layout.sizes[number], layout.trailer(number, crc))
        _write_at(file, layout.directory_start, layout.directory(crcs))


def _check_boundaries(temp: Path, sources: Sources, parts: list[tuple[int, Part]]) -> None:
    """Read back both ends of each part, where two ranks share a page.

    A file system that writes back entire pages would lose bytes there.
    """
    with temp.open("rb", buffering=0) as file:
        for position, part in parts:
            size = min(_BOUNDARY_BYTES, part.size)
            for start in {0, part.size - size}:
                if os.pread(file.fileno(), size, position + start) != memoryview_of(
                    sources.slice(part, start, start + size)
                ):
                    raise OSError(
                        "the file system lost bytes that several ranks wrote to one file. "
                        'Use checkpoint_format="distributed", which gives each rank its own file.'
                    )


def _write_at(file: BinaryIO, position: int, data: bytes | memoryview) -> None:
    """Write all of `data`, even if the system call writes only some of it at a time."""
    rest = memoryview(data)
    while rest:
        written = os.pwrite(file.fileno(), rest, position)
        rest, position = rest[written:], position + written
