"""Write the "file" format: one ordinary torch.save file.

If all ranks see the file on a file system that is safe for several writers, each rank writes its shards directly to
their positions. Otherwise rank 0 writes the file, and the other ranks send it their shards.
"""

import os
from pathlib import Path
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32, crc32_combine

from lightning_yafsdp.checkpoint import disk, filesystem, mounts
from lightning_yafsdp.checkpoint.sources import Archive, Part, Sources, stream_archives, warn_of_one_writer, warn_once
from lightning_yafsdp.checkpoint.task import Task
from lightning_yafsdp.checkpoint.utils import memoryview_of

_BOUNDARY_BYTES = 4096  # This much is read back at each end of a part.
_ONE_UPLOAD = 'a file at a URL has one writer. With checkpoint_format="distributed", all ranks write'


def write_file(task: Task, sources: Sources, archive: Archive, target: Path | str) -> None:
    """Write the archive to `target`. This is a collective."""
    if not isinstance(target, Path):
        task.keep_on_rank_zero(lambda: filesystem.check_no_folder_at(target))
        warn_of_one_writer(task.host_group, target, _ONE_UPLOAD)
        task.run_locally(lambda: stream_archives(sources, [archive], 0, target))
        return
    with disk.replacing_on_all_ranks(task, target) as temp:
        task.keep_on_rank_zero(lambda: temp.touch(exist_ok=False))
        if obstacles := list(filter(None, task.distinct(lambda: mounts.obstacle_to_parallel_writes(temp)))):
            warn_of_one_writer(task.host_group, target, obstacles[-1])
            task.keep_on_rank_zero(temp.unlink)
            task.run_locally(lambda: stream_archives(sources, [archive], 0, temp))
        else:
            _write_in_parallel(task, sources, archive, temp)


def _write_in_parallel(task: Task, sources: Sources, archive: Archive, temp: Path) -> None:
    own = range(task.host_group.rank, task.host_group.rank + 1)
    placed = zip(archive.storage_starts, archive.storages, strict=True)
    local = [(start + part.offset, part) for start, piece in placed for part in sources.parts(piece, own)]
    task.keep_on_rank_zero(lambda: _allocate(temp, archive.layout.size))
    by_rank = task.gather(lambda: _write_parts(temp, sources, local))
    task.keep_on_rank_zero(lambda: _write_container(temp, archive, _record_crcs(sources, archive, by_rank)))
    task.run_locally(lambda: _check_boundaries(temp, sources, local))


def _allocate(temp: Path, size: int) -> None:
    os.truncate(temp, size)
    if mounts.may_have_one_stripe(temp):
        warn_once(
            f"Lustre may put each checkpoint in {temp.parent} on one stripe, so that one storage target takes the "
            f'writes of all ranks. Run `lfs setstripe -c -1 {temp.parent}`, or use checkpoint_format="distributed".'
        )


def _write_parts(temp: Path, sources: Sources, parts: list[tuple[int, Part]]) -> list[int]:
    """Write this rank's parts to their positions, and return their checksums."""
    crcs = []
    with disk.synced(temp, "r+b") as file:
        for position, part in parts:
            crc = 0
            for block in sources.blocks(part):
                crc = crc32(block, crc)
                _write_at(file, position, block)
                position += len(block)
            crcs.append(crc)
    return crcs


def _record_crcs(sources: Sources, archive: Archive, by_rank: list[list[int]]) -> list[int]:
    """Return the checksum of each record, given the checksums of the parts that each rank has written."""
    remaining = [iter(crcs) for crcs in by_rank]
    crcs = [crc32(record) for record in archive.leading_records]
    for piece in archive.storages:
        crc = 0
        for part in sources.parts(piece, range(len(by_rank))):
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
