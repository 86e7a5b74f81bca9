"""Find where the bytes of a saved checkpoint are, in either format. Reading an index runs no code from the checkpoint.

The index of a file comes from its zip directory. A folder's `.metadata` is torch's pickle followed by this package's
index, which unpickling never reaches, so one rename commits both. The index has what torch's metadata lacks: checksums,
and the checkpoint's own structure rather than a flattened one.
"""

import io
import json
import struct
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from lightning_yafsdp.checkpoint import disk, filesystem, zip_layout

_MAGIC = b"yafsdp-index-1"
# After torch's pickle, `.metadata` holds the checkpoint's pickle, a JSON table of extents, and these two structures.
_LENGTHS = struct.Struct("<2Q")  # the lengths of that pickle and of the table
_FOOTER = struct.Struct(f"<I{len(_MAGIC)}s")  # the checksum of everything before it, and `_MAGIC`


class Extent(NamedTuple):
    """A range of bytes in a file, with its checksum. `file` is empty if the checkpoint is a single file."""

    file: str
    start: int
    size: int
    crc: int | None


@dataclass(frozen=True, kw_only=True, slots=True)
class Index:
    """The pickle of a checkpoint dictionary, and the extents that make up each of its storages."""

    pickle: bytes
    storages: dict[str, list[Extent]]  # by storage key
    # These bytes contain all other checksums, so they distinguish this checkpoint from another one of the same name.
    fingerprint: Extent


def corruption_error(cause: str) -> RuntimeError:
    return RuntimeError(f"it is damaged: {cause}. Restore it from a copy, or use an earlier checkpoint.")


def read_index(path: Path | str) -> Index:
    fs, fs_path = filesystem.get_filesystem(path)
    if fs.isdir(fs_path):
        return _read_folder_index(path)
    if not fs.exists(fs_path):
        raise FileNotFoundError("there is no such file or folder.")
    try:
        return _read_file_index(path)
    except (zipfile.BadZipFile, struct.error, ValueError, OverflowError, NotImplementedError, KeyError) as error:
        raise corruption_error(f"it is truncated, or its table of contents is corrupt ({error})") from error


def append_index(metadata: bytes, pickle: bytes, storages: dict[str, list[Extent]]) -> bytes:
    """Return the contents of a folder's `.metadata`, given torch's pickled metadata."""
    table = json.dumps(storages, separators=(",", ":")).encode()
    body = metadata + pickle + table + _LENGTHS.pack(len(pickle), len(table))
    return body + _FOOTER.pack(crc32(body), _MAGIC)


def _read_folder_index(path: Path | str) -> Index:
    fs, fs_path = filesystem.get_filesystem(filesystem.join(path, disk.METADATA))
    if not fs.exists(fs_path):
        raise FileNotFoundError(f"it has no {disk.METADATA}, so it is not a checkpoint or its save did not finish.")
    data = fs.cat_file(fs_path)
    if len(data) < _FOOTER.size or not data.endswith(_MAGIC):
        raise RuntimeError(
            f"its {disk.METADATA} is truncated, or was written by another strategy or a later release. Convert another "
            "strategy's folder to a file, with `python -m lightning.pytorch.utilities.consolidate_checkpoint FOLDER`."
        )
    body = data[: -_FOOTER.size]
    crc, _ = _FOOTER.unpack(data[-_FOOTER.size :])
    if crc32(body) != crc:
        raise corruption_error(f"the checksum of {disk.METADATA} is wrong")
    pickle_size, table_size = _LENGTHS.unpack(body[-_LENGTHS.size :])
    table_start = len(body) - _LENGTHS.size - table_size
    table = json.loads(body[table_start : -_LENGTHS.size])
    return Index(
        pickle=body[table_start - pickle_size : table_start],
        storages={key: [Extent(*extent) for extent in extents] for key, extents in table.items()},
        fingerprint=Extent(disk.METADATA, 0, len(body), crc),
    )


def _read_file_index(path: Path | str) -> Index:
    fs, fs_path = filesystem.get_filesystem(path)
    with fs.open(fs_path, "rb", cache_type="none") as file:
        if file.read(1) == b"\x80":  # A pickle starts with this byte.
            raise RuntimeError(
                "it is a bare pickle, as torch wrote before 1.6. Convert it with torch.save(torch.load(old), new)."
            )
        size = file.seek(0, io.SEEK_END)
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
        records = _locate_records(path, members, size)

        def read(extent: Extent) -> bytes:
            file.seek(extent.start)
            data: bytes = file.read(extent.size)
            if extent.crc not in (None, crc32(data)):
                raise corruption_error(f"the checksum of the {extent.size} bytes at {extent.start} is wrong")
            return data

        if "byteorder" in records and read(records["byteorder"]).decode() != sys.byteorder:
            raise RuntimeError("it has the other byte order. Convert it with torch.save(torch.load(old), new).")
        # The zip's central directory follows the last record.
        end = max(extent.start + extent.size for extent in records.values())
        directory = Extent("", end, size - end, None)
        storages = {name[5:]: [extent] for name, extent in records.items() if name.startswith("data/")}
        pickle, fingerprint = read(records["data.pkl"]), directory._replace(crc=crc32(read(directory)))
        return Index(pickle=pickle, storages=storages, fingerprint=fingerprint)


def _locate_records(path: Path | str, members: list[zipfile.ZipInfo], size: int) -> dict[str, Extent]:
    """Return the extent of each record of a zip file, by its name without the archive's top folder."""
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("records are marked as compressed, which torch.save never does")
    if any(not 0 <= member.header_offset <= size - member.file_size for member in members):
        raise ValueError("a record lies outside the file")
    fs, fs_path = filesystem.get_filesystem(path)
    starts = [member.header_offset for member in members]
    stops = [start + zip_layout.HEADER.size for start in starts]
    headers = fs.cat_ranges([fs_path] * len(members), starts, stops, on_error="raise")
    has_crcs = any(member.CRC for member in members)  # torch.serialization.set_crc32_options can leave them out.
    return {
        member.filename.partition("/")[2]: Extent(
            "", start + zip_layout.header_length(header), member.file_size, member.CRC if has_crcs else None
        )
        for member, start, header in zip(members, starts, headers, strict=True)
    }
