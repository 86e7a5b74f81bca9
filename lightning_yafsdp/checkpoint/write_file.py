"""The file format: one ordinary torch.save file."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from lightning_yafsdp.checkpoint import disk, places
from lightning_yafsdp.checkpoint.agree import Task
from lightning_yafsdp.checkpoint.crc import crc32, crc32_combine
from lightning_yafsdp.checkpoint.memory import window
from lightning_yafsdp.checkpoint.sources import Archive, Part, Sources
from lightning_yafsdp.checkpoint.stream import stream

_SEAM = 4096  # bytes read back at each end of a part


def write_file(task: Task, sources: Sources, archive: Archive, target: Path | str) -> None:
    if not isinstance(target, Path):
        task.everywhere(lambda: stream(sources, [archive], 0, partial(_create_at_url, target)))
        return
    with drafting(task, target) as draft:
        task.on_first(lambda: draft.touch(exist_ok=False))
        if all(task.everywhere(lambda: disk.takes_parallel_writes(draft))):
            _write_in_parallel(task, sources, archive, draft)
        else:
            task.on_first(draft.unlink)
            task.everywhere(lambda: stream(sources, [archive], 0, partial(places.create, draft)))


@contextlib.contextmanager
def drafting(task: Task, target: Path) -> Iterator[Path]:
    """A name to write under, which becomes the target if the block succeeds and is removed if not."""
    draft = task.on_first(lambda: disk.prepare(target))
    try:
        yield draft
        task.on_first(lambda: disk.publish(draft, target))
    except BaseException:
        if task.team.rank == 0:
            with contextlib.suppress(OSError):
                disk.discard(draft)
        raise


def _create_at_url(url: str, size: int) -> contextlib.AbstractContextManager[BinaryIO]:
    places.check_no_folder_at(url)
    return places.create(url, size)


def _write_in_parallel(task: Task, sources: Sources, archive: Archive, draft: Path) -> None:
    mine = [(position, part) for position, part in _placed_parts(archive) if part.rank == task.team.rank]
    task.on_first(lambda: os.truncate(draft, archive.frame.size))
    by_rank = task.everywhere(lambda: _write_parts(draft, sources, mine))
    task.on_first(lambda: _write_frame(draft, archive, _record_crcs(archive, by_rank)))
    task.everywhere(lambda: _check_seams(draft, sources, mine))


def _placed_parts(archive: Archive) -> Iterator[tuple[int, Part]]:
    for position, record in zip(archive.frame.starts, archive.records, strict=True):
        for part in () if isinstance(record, bytes) else record:
            yield position, part
            position += part.size


def _write_parts(draft: Path, sources: Sources, parts: list[tuple[int, Part]]) -> list[int]:
    crcs = []
    with _editing(draft) as descriptor:
        for position, part in parts:
            crc = 0
            for block in sources.blocks(part):
                crc = crc32(block, crc)
                _write_at(descriptor, position, block)
                position += len(block)
            crcs.append(crc)
    return crcs


def _record_crcs(archive: Archive, by_rank: list[list[int]]) -> list[int]:
    remaining = [iter(crcs) for crcs in by_rank]
    crcs = []
    for record in archive.records:
        crc = crc32(record) if isinstance(record, bytes) else 0
        for part in () if isinstance(record, bytes) else record:
            crc = crc32_combine(crc, next(remaining[part.rank]), part.size)
        crcs.append(crc)
    return crcs


def _write_frame(draft: Path, archive: Archive, crcs: list[int]) -> None:
    frame = archive.frame
    with _editing(draft) as descriptor:
        for number, record in enumerate(archive.records):
            _write_at(descriptor, frame.header_starts[number], frame.header(number))
            if isinstance(record, bytes):
                _write_at(descriptor, frame.starts[number], record)
            _write_at(descriptor, frame.starts[number] + frame.sizes[number], frame.trailer(number, crcs[number]))
        _write_at(descriptor, frame.directory_start, frame.directory(crcs))


def _check_seams(draft: Path, sources: Sources, parts: list[tuple[int, Part]]) -> None:
    """A file system that writes whole pages back would lose bytes here, where two ranks share a page."""
    with draft.open("rb", buffering=0) as file:
        for position, part in parts:
            size = min(_SEAM, part.size)
            for start in {0, part.size - size}:
                if os.pread(file.fileno(), size, position + start) != window(sources.slice(part, start, start + size)):
                    raise OSError(
                        "the file system lost bytes that ranks wrote side by side. "
                        'Use checkpoint_format="distributed", which gives each rank its own file.'
                    )


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[int]:
    with path.open("r+b", buffering=0) as file:
        yield file.fileno()
        os.fsync(file.fileno())


def _write_at(descriptor: int, position: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, position)
        rest, position = rest[written:], position + written
