"""Read the bytes of a saved checkpoint, and verify their checksums."""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path

from zlib_ng.zlib_ng import crc32, crc32_combine

from lightning_yafsdp.checkpoint import disk
from lightning_yafsdp.checkpoint.index import Extent, Index, parse_extents, read_extent, read_index
from lightning_yafsdp.checkpoint.metadata_unpickler import storage_name
from lightning_yafsdp.checkpoint.open_files import REQUEST_BYTES, OpenFiles, corruption_error, replaced_error
from lightning_yafsdp.checkpoint.utils import BLOCK

Share = list[tuple[str, Extent]]  # the bytes that one rank verifies, each range with the key of its storage


class Reader:
    """Reads ranges of a checkpoint's storages, from any thread."""

    def __init__(self, files: OpenFiles, index: Index) -> None:
        self.files, self.index = files, index
        self._step = BLOCK // 4 if isinstance(files.path, Path) else REQUEST_BYTES

    @classmethod
    def of_all(cls, files: OpenFiles) -> "Reader":
        """Read the whole index, and open every file. See Note [Reading while another job saves]."""
        index = read_index(files)
        files.keep_open(index.files())
        return cls(files, index)

    def read(self, key: str, start: int, into: memoryview) -> None:
        """Fill `into` from a storage, beginning at its byte `start`."""
        if start + len(into) > self.index.sizes[key]:
            raise corruption_error(f"{storage_name(self.index.pickle, key)} is larger than its record")
        try:
            while into:
                extent = self._extent_at(key, start)
                size = min(extent.offset + extent.size - start, len(into))
                self.files.read_into(extent.file, extent.start + start - extent.offset, into[:size])
                start, into = start + size, into[size:]
        except (OSError, RuntimeError) as error:
            if self.files.was_replaced():
                raise replaced_error() from error
            raise

    def checksums(self, extents: Iterable[Extent]) -> list[int]:
        buffer, crcs = memoryview(bytearray(self._step)), []
        for extent in extents:
            crc = 0
            for start in range(0, extent.size, self._step):
                block = buffer[: extent.size - start]
                self.files.read_into(extent.file, extent.start + start, block)
                crc = crc32(block, crc)
            crcs.append(crc)
        return crcs

    def _extent_at(self, key: str, position: int) -> Extent:
        known = self.index.extents.get(key, [])
        count = bisect.bisect_right(known, position, key=attrgetter("offset"))
        if count and position < known[count - 1].offset + known[count - 1].size:
            return known[count - 1]
        self.index.extents[key] = parse_extents(read_extent(self.files, self.index.lists[key]))
        return self._extent_at(key, position)


class Verification:
    """Divides a checkpoint's bytes among several readers, and checks the checksums that they return.

    The files of the ranks that saved go to the readers in the same order. So a rank that resumes verifies about the
    bytes that it is going to load, which are then in its node's page cache. Any other file is divided among all.
    """

    def __init__(self, index: Index, readers: int) -> None:
        self._index = index
        self.shares: list[Share] = [[] for _ in range(readers)]
        # Each extent that has a checksum, with its storage key, and the readers and sizes of its ranges.
        self._divided: list[tuple[str, Extent, list[tuple[int, int]]]] = []
        by_file: dict[str, Share] = defaultdict(list)
        for key, extents in index.extents.items():
            for extent in extents:
                if extent.crc is not None:
                    by_file[extent.file].append((key, extent))
        of_ranks = sorted((rank, file) for file in by_file if (rank := disk.rank_of_data_file(file)) is not None)
        for number, (_, file) in enumerate(of_ranks):
            self._divide(by_file.pop(file), number, len(of_ranks))
        for found in by_file.values():
            self._divide(found, 0, 1)

    def compare(self, by_reader: list[list[int]]) -> None:
        """Combine the checksums of each reader's share, and raise unless they match the saved ones."""
        remaining = [iter(crcs) for crcs in by_reader]
        for key, extent, ranges in self._divided:
            crc = 0
            for reader, size in ranges:
                crc = crc32_combine(crc, next(remaining[reader]), size)
            if crc != extent.crc:
                where = f" in {extent.file}" if extent.file else ""
                raise corruption_error(f"the checksum of {storage_name(self._index.pickle, key)}{where} is wrong")

    def _divide(self, extents: Share, number: int, count: int) -> None:
        """Divide the extents of one of `count` files, as if all those files had the same size and lay end to end."""
        readers, size = len(self.shares), sum(extent.size for _, extent in extents)
        position = number * size
        for key, extent in sorted(extents, key=lambda found: found[1].start):
            ranges, done = [], 0
            while done < extent.size:
                reader = position * readers // (count * size)
                length = min(extent.size - done, -(-(reader + 1) * count * size // readers) - position)
                self.shares[reader].append(
                    (key, Extent(extent.file, extent.start + done, length, None, extent.offset + done))
                )
                ranges.append((reader, length))
                done, position = done + length, position + length
            self._divided.append((key, extent, ranges))
