"""The zip container of a torch.save file: its headers, trailers and central directory, but not its records' bytes.

The standard library can write a record only if it is given the bytes. Here every position is computed from the sizes
alone, so that several ranks can fill the records at the same time. Sizes and offsets always use the 64-bit form, so
that small files exercise the code that large ones need.
"""

import struct
from collections.abc import Sequence

ALIGNMENT = 64  # of each record, as torch.save has it; torch.load(mmap=True) relies on it
HEADER = struct.Struct("<4s5H3I2H")

_VERSION = 45  # the version of the zip format that introduced 64-bit sizes
_FLAGS = 0x0808  # The checksum and the sizes follow the record, and names are UTF-8.
_DATE = 0x21  # 1 January 1980, the earliest date that zip can store
_SEE_ZIP64 = 0xFFFFFFFF
_TRAILER = struct.Struct("<4sI2Q")
_ZIP64_SIZES = struct.pack("<2H2Q", 1, 16, 0, 0)


class ZipLayout:
    """The layout of an uncompressed archive with records of the given names and sizes.

    Record `n` has its header at `header_starts[n]`, its bytes at `starts[n]`, and its trailer directly after them.
    """

    def __init__(self, names: Sequence[str], sizes: Sequence[int]) -> None:
        self._names = [f"archive/{name}".encode() for name in names]
        self.sizes = sizes
        self.header_starts: list[int] = []
        self.starts: list[int] = []
        position = 0
        for name, size in zip(self._names, sizes, strict=True):
            self.header_starts.append(position)
            position += HEADER.size + len(name) + len(_ZIP64_SIZES) + 4
            position += -position % ALIGNMENT
            self.starts.append(position)
            position += size + _TRAILER.size
        self.directory_start = position
        self.size = position + len(self.directory([0] * len(sizes)))

    def header(self, record: int) -> bytes:
        name = self._names[record]
        extra = self.starts[record] - self.header_starts[record] - HEADER.size - len(name)
        padding = extra - len(_ZIP64_SIZES) - 4
        fixed = HEADER.pack(b"PK\3\4", _VERSION, _FLAGS, 0, 0, _DATE, 0, _SEE_ZIP64, _SEE_ZIP64, len(name), extra)
        return fixed + name + _ZIP64_SIZES + b"FB" + struct.pack("<H", padding) + bytes(padding)

    def trailer(self, record: int, crc: int) -> bytes:
        return _TRAILER.pack(b"PK\7\10", crc, self.sizes[record], self.sizes[record])

    def directory(self, crcs: Sequence[int]) -> bytes:
        entries = b"".join(self._entry(record, crc) for record, crc in enumerate(crcs))
        count, length, start = len(crcs), len(entries), self.directory_start
        end64 = struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, _VERSION, _VERSION, 0, 0, count, count, length, start)
        locator = struct.pack("<4sIQI", b"PK\6\7", 0, start + length, 1)
        end = struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64, 0)
        return entries + end64 + locator + end

    def _entry(self, record: int, crc: int) -> bytes:
        name, size = self._names[record], self.sizes[record]
        extra = struct.pack("<2H3Q", 1, 24, size, size, self.header_starts[record])
        fixed = struct.pack("<4s6H3I", b"PK\1\2", _VERSION, _VERSION, _FLAGS, 0, 0, _DATE, crc, _SEE_ZIP64, _SEE_ZIP64)
        return fixed + struct.pack("<5H2I", len(name), len(extra), 0, 0, 0, 0, _SEE_ZIP64) + name + extra


def header_length(header: bytes) -> int:
    """Return the distance from the start of a record's header to its bytes. This works for any zip file."""
    *_, name, extra = HEADER.unpack(header)
    return int(HEADER.size + name + extra)
