"""Find where the bytes of a saved checkpoint are, in either format. Reading an index runs no code from the checkpoint.

The index of a file comes from its zip directory. A folder's `.metadata` is torch's pickle followed by this package's
index, which unpickling never reaches, so one rename commits both. The index has what torch's metadata lacks: checksums,
and the checkpoint's own structure rather than a flattened one.
"""

import json
import re
import struct
import sys
import zipfile
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from lightning_yafsdp.checkpoint import disk, filesystem, zip_layout
from lightning_yafsdp.checkpoint.open_files import OpenFiles, corruption_error
from lightning_yafsdp.checkpoint.utils import other_kind_of_file

MAGIC = b"yafsdp-index-1"
# After torch's pickle, `.metadata` holds the checkpoint's pickle, a JSON table of extents, and these two structures.
_LENGTHS = struct.Struct("<2Q")  # the lengths of that pickle and of the table
_FOOTER = struct.Struct(f"<I{len(MAGIC)}s")  # the checksum of everything before it, and `MAGIC`
_TABLE_ENTRY = re.compile(rb'"(\d+)":(\[\]|\[\[.*?\]\])')  # a storage's key, and the list of its extents


class Extent(NamedTuple):
    """A range of bytes in a file, with its checksum. `file` is empty if the checkpoint is a single file."""

    file: str
    start: int
    size: int
    crc: int | None
    offset: int = 0  # of those bytes in their storage


@dataclass(frozen=True, kw_only=True, slots=True)
class Index:
    """The pickle of a checkpoint dictionary, and the extents that make up each of its storages, by storage key.

    A folder has extents for every rank that saved it, so only rank 0 holds all. Other ranks read `lists` on demand.
    """

    pickle: bytes
    sizes: dict[str, int]
    extents: dict[str, list[Extent]]
    lists: dict[str, Extent] = field(default_factory=dict)  # where `.metadata` lists all extents of a storage
    # These bytes depend on all other checksums, so they distinguish this checkpoint from another one of the same name.
    fingerprint: Extent

    def files(self) -> set[str]:
        return {extent.file for extents in self.extents.values() for extent in extents}


def read_index(files: OpenFiles) -> Index:
    fs, fs_path = filesystem.get_filesystem(files.path)
    if fs.isdir(fs_path):
        return _read_folder_index(files)
    if not fs.exists(fs_path):
        raise FileNotFoundError("there is no such file or folder.")
    try:
        return _read_file_index(files)
    except (zipfile.BadZipFile, struct.error, ValueError, OverflowError, NotImplementedError, KeyError) as error:
        raise corruption_error(f"it is truncated, or its table of contents is corrupt ({error})") from error


def read_extent(files: OpenFiles, extent: Extent) -> bytes:
    data = files.read(extent.file, extent.start, extent.size)
    if extent.crc not in (None, crc32(data)):
        raise corruption_error(f"the checksum of the {extent.size} bytes at {extent.start} is wrong")
    return bytes(data)


def parse_extents(text: bytes) -> list[Extent]:
    rows = json.loads(text)
    offsets = accumulate((size for _, _, size, _ in rows), initial=0)
    return [Extent(sys.intern(file), start, size, crc, next(offsets)) for file, start, size, crc in rows]


def append_index(metadata: bytes, pickle: bytes, storages: dict[str, list[Extent]]) -> bytes:
    """Return the contents of a folder's `.metadata`, given torch's pickled metadata."""
    rows = {key: [extent[:4] for extent in extents] for key, extents in storages.items()}
    table = json.dumps(rows, separators=(",", ":")).encode()
    body = metadata + pickle + table + _LENGTHS.pack(len(pickle), len(table))
    return body + _FOOTER.pack(crc32(body), MAGIC)


def has_index(files: OpenFiles) -> bool:
    """Whether this package wrote the folder's `.metadata`."""
    size = files.size(disk.METADATA)
    return size >= _FOOTER.size and files.read(disk.METADATA, size - len(MAGIC), len(MAGIC)) == MAGIC


def _read_folder_index(files: OpenFiles) -> Index:
    if not filesystem.exists(filesystem.join(files.path, disk.METADATA)):
        raise FileNotFoundError(f"it has no {disk.METADATA}, so it is not a checkpoint or its save did not finish.")
    if not has_index(files):
        raise RuntimeError(
            f"its {disk.METADATA} is truncated, or was written by another strategy or a later release. Convert another "
            "strategy's folder to a file, with `python -m lightning.pytorch.utilities.consolidate_checkpoint FOLDER`."
        )
    data = files.read_all(disk.METADATA)
    footer_start = len(data) - _FOOTER.size
    if crc32(memoryview(data)[:footer_start]) != _FOOTER.unpack_from(data, footer_start)[0]:
        raise corruption_error(f"the checksum of {disk.METADATA} is wrong")
    table_end = footer_start - _LENGTHS.size
    pickle_size, table_size = _LENGTHS.unpack_from(data, table_end)
    table_start = table_end - table_size
    entries = {entry[1].decode(): entry for entry in _TABLE_ENTRY.finditer(data, table_start, table_end)}
    extents = {key: parse_extents(entry[2]) for key, entry in entries.items()}
    return Index(
        pickle=bytes(data[table_start - pickle_size : table_start]),
        sizes={key: sum(extent.size for extent in found) for key, found in extents.items()},
        extents=extents,
        lists={key: Extent(disk.METADATA, e.start(2), len(e[2]), crc32(e[2])) for key, e in entries.items()},
        fingerprint=Extent(disk.METADATA, table_end, len(data) - table_end, crc32(data[table_end:])),
    )


def _read_file_index(files: OpenFiles) -> Index:
    file = files.open("")
    if kind := other_kind_of_file(head := file.read(64)):
        raise RuntimeError(kind)
    if head.startswith(b"\x80"):  # A pickle starts with this byte.
        raise RuntimeError(
            "it is a bare pickle, as torch wrote before 1.6. Convert it with torch.save(torch.load(old), new)."
        )
    size = files.size("")
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
    records = _locate_records(files, members, size)
    if "byteorder" in records and read_extent(files, records["byteorder"]).decode() != sys.byteorder:
        raise RuntimeError("it has the other byte order. Convert it with torch.save(torch.load(old), new).")
    # The zip's central directory follows the last record.
    end = max(extent.start + extent.size for extent in records.values())
    directory = Extent("", end, size - end, None)
    storages = {name[5:]: extent for name, extent in records.items() if name.startswith("data/")}
    return Index(
        pickle=read_extent(files, records["data.pkl"]),
        sizes={key: extent.size for key, extent in storages.items()},
        extents={key: [extent] for key, extent in storages.items()},
        fingerprint=directory._replace(crc=crc32(read_extent(files, directory))),
    )


def _locate_records(files: OpenFiles, members: list[zipfile.ZipInfo], size: int) -> dict[str, Extent]:
    """Return the extent of each record of a zip file, by its name without the archive's top folder."""
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("records are marked as compressed, which torch.save never does")
    if any(not 0 <= member.header_offset <= size - member.file_size for member in members):
        raise ValueError("a record lies outside the file")
    starts = [member.header_offset for member in members]
    if isinstance(files.path, Path):
        headers = [bytes(files.read("", start, zip_layout.HEADER.size)) for start in starts]
    else:  # These requests run at the same time.
        fs, fs_path = filesystem.get_filesystem(files.path)
        stops = [start + zip_layout.HEADER.size for start in starts]
        headers = fs.cat_ranges([fs_path] * len(members), starts, stops, on_error="raise")
    has_crcs = any(member.CRC for member in members)  # torch.serialization.set_crc32_options can leave them out.
    return {
        member.filename.partition("/")[2]: Extent(
            "", start + zip_layout.header_length(header), member.file_size, member.CRC if has_crcs else None
        )
        for member, start, header in zip(members, starts, headers, strict=True)
    }
