"""Read the bytes of a saved checkpoint, and verify their checksums."""

import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32, crc32_combine

from lightning_yafsdp.checkpoint import filesystem
from lightning_yafsdp.checkpoint.index import Extent, Index, corruption_error
from lightning_yafsdp.checkpoint.metadata_unpickler import storage_name
from lightning_yafsdp.checkpoint.utils import BLOCK

_REQUEST_BYTES = 8 * BLOCK  # the number of bytes requested from a URL at a time


class Reader:
    """Reads ranges of a checkpoint's storages, from any thread.

    Files stay open until `close`, so that a save that replaces the checkpoint cannot mix its bytes into a load.
    """

    def __init__(self, path: Path | str, index: Index) -> None:
        self._path, self._index = path, index
        self._files: dict[str, BinaryIO] = {}
        self._lock = threading.Lock()
        self._step = BLOCK // 4 if isinstance(path, Path) else _REQUEST_BYTES

    def read(self, key: str, start: int, into: memoryview) -> None:
        """Fill `into` from a storage, beginning at its byte `start`."""
        for extent in self._index.storages[key]:
            size = min(extent.size - start, len(into))
            if size > 0:
                self._read(extent.file, extent.start + start, into[:size])
                into = into[size:]
            start = max(start - extent.size, 0)
        if into:
            raise corruption_error(f"{storage_name(self._index.pickle, key)} is larger than its record")

    def finds_same_checkpoint(self) -> bool:
        """Whether this process sees the checkpoint that the index describes, and not another one of the same name."""
        try:
            return self.checksums([self._index.fingerprint]) == [self._index.fingerprint.crc]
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
                self._files[name] = _open(filesystem.join(self._path, name))
            file = self._files[name]
            file.seek(position)
            while into:
                count = file.readinto(into[:_REQUEST_BYTES])  # type: ignore[attr-defined]
                if not count:
                    raise corruption_error(f"{name or 'the file'} is truncated")
                into = into[count:]


def extents_to_verify(index: Index, reader: int, readers: int) -> list[Extent]:
    """Return the bytes that one of several readers verifies. All get an equal share, which may end at any byte."""
    return [share for _, _, shares in _shares(index, readers) for owner, share in shares if owner == reader]


def compare_checksums(index: Index, by_reader: list[list[int]]) -> None:
    """Combine the checksums that the readers have computed, and raise unless they match the saved ones."""
    remaining = [iter(crcs) for crcs in by_reader]
    for key, extent, shares in _shares(index, len(by_reader)):
        crc = 0
        for owner, share in shares:
            crc = crc32_combine(crc, next(remaining[owner]), share.size)
        if crc != extent.crc:
            where = f" in {extent.file}" if extent.file else ""
            raise corruption_error(f"the checksum of {storage_name(index.pickle, key)}{where} is wrong")


def _shares(index: Index, readers: int) -> Iterator[tuple[str, Extent, list[tuple[int, Extent]]]]:
    """Yield each extent that has a checksum, as its storage key, the extent, and its ranges with their readers."""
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


def _open(path: Path | str) -> BinaryIO:
    if isinstance(path, Path):
        return path.open("rb", buffering=0)
    fs, fs_path = filesystem.get_filesystem(path)
    file: BinaryIO = fs.open(fs_path, "rb", cache_type="none")
    return file
