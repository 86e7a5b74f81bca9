"""Read and verify the bytes of a saved checkpoint."""

import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from lightning_yafsdp.checkpoint import places
from lightning_yafsdp.checkpoint.crc import crc32, crc32_combine
from lightning_yafsdp.checkpoint.index import Extent, Index, damaged
from lightning_yafsdp.checkpoint.memory import BLOCK
from lightning_yafsdp.checkpoint.outline import label_of_storage

_REQUEST = 8 * BLOCK  # bytes asked of a URL at a time


class Reader:
    """Open files stay open, so a save that replaces the checkpoint can't mix into a load."""

    def __init__(self, place: Path | str, index: Index) -> None:
        self._place, self._index = place, index
        self._files: dict[str, BinaryIO] = {}
        self._lock = threading.Lock()
        self._step = BLOCK // 4 if isinstance(place, Path) else _REQUEST

    def read(self, key: str, start: int, into: memoryview) -> None:
        """Fill `into` from a storage, beginning at its byte `start`."""
        for extent in self._index.storages[key]:
            size = min(extent.size - start, len(into))
            if size > 0:
                self._read(extent.file, extent.start + start, into[:size])
                into = into[size:]
            start = max(start - extent.size, 0)
        if into:
            raise damaged(f"{label_of_storage(self._index.pickle, key)} is larger than its record")

    def sees_checkpoint(self) -> bool:
        """Whether this process finds the very checkpoint that the index describes, not none or a namesake."""
        try:
            return self.checksums([self._index.seal]) == [self._index.seal.crc]
        except (OSError, RuntimeError):
            return False

    def checksums(self, extents: Iterable[Extent]) -> list[int]:
        buffer, crcs = memoryview(bytearray(self._step)), []
        for extent in extents:
            crc = 0
            for start in range(0, extent.size, self._step):
                block = buffer[: extent.size - start]
                self._read(extent.file, extent.start + start, block)
                crc = crc32(block, crc)
            crcs.append(crc)
        return crcs

    def close(self) -> None:
        with self._lock:
            while self._files:
                self._files.popitem()[1].close()

    def _read(self, name: str, position: int, into: memoryview) -> None:
        with self._lock:
            if name not in self._files:
                self._files[name] = _open(places.inside(self._place, name))
            file = self._files[name]
            file.seek(position)
            while into:
                count = file.readinto(into[:_REQUEST])  # type: ignore[attr-defined]
                if not count:
                    raise damaged(f"{name or 'the file'} is truncated")
                into = into[count:]


def share_of(index: Index, reader: int, readers: int) -> list[Extent]:
    """The bytes that one of several readers verifies: an equal run of the whole, cut at any byte."""
    return [share for _, _, shares in _shares(index, readers) for owner, share in shares if owner == reader]


def compare_checksums(index: Index, by_reader: list[list[int]]) -> None:
    """Raise unless the checksums of all shares add up to those that were saved."""
    remaining = [iter(crcs) for crcs in by_reader]
    for key, extent, shares in _shares(index, len(by_reader)):
        crc = 0
        for owner, share in shares:
            crc = crc32_combine(crc, next(remaining[owner]), share.size)
        if crc != extent.crc:
            where = f" in {extent.file}" if extent.file else ""
            raise damaged(f"the checksum of {label_of_storage(index.pickle, key)}{where} is wrong")


def _shares(index: Index, readers: int) -> Iterator[tuple[str, Extent, list[tuple[int, Extent]]]]:
    extents = [(key, extent) for key, found in index.storages.items() for extent in found if extent.crc is not None]
    quota = sum(extent.size for _, extent in extents) // readers + 1
    position = 0
    for key, extent in extents:
        shares, done = [], 0
        while done < extent.size:
            size = min(extent.size - done, quota - position % quota)
            shares.append((position // quota, Extent(extent.file, extent.start + done, size, None)))
            done, position = done + size, position + size
        yield key, extent, shares


def _open(place: Path | str) -> BinaryIO:
    if isinstance(place, Path):
        return place.open("rb", buffering=0)
    fs, path = places.reach(place)
    file: BinaryIO = fs.open(path, "rb", cache_type="none")
    return file
