"""Where the bytes of a saved checkpoint lie, in either format. Reading an index runs no code from the checkpoint.

A folder's `.metadata` is torch's pickle followed by an index of ours, which unpickling never reaches. One rename so
publishes both. Ours has what torch's lacks: checksums, and the checkpoint's own structure rather than a flattened one.
"""

import io
import json
import struct
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lightning_yafsdp.checkpoint import disk, frame, places
from lightning_yafsdp.checkpoint.crc import crc32

_MAGIC = b"yafsdp-index-1"
_LENGTHS = struct.Struct("<2Q")  # of the checkpoint's pickle and of the table of extents, which precede them
_FOOTER = struct.Struct(f"<I{len(_MAGIC)}s")  # the checksum of all that precedes it


class Extent(NamedTuple):
    """A run of bytes in a file. The file's name is empty if the checkpoint is that one file."""

    file: str
    start: int
    size: int
    crc: int | None


@dataclass(frozen=True, kw_only=True, slots=True)
class Index:
    pickle: bytes
    storages: dict[str, list[Extent]]
    seal: Extent  # holds every other checksum, so it tells this checkpoint from another of the same name


def damaged(cause: str) -> RuntimeError:
    return RuntimeError(f"it is damaged: {cause}. Restore it from a copy, or use an earlier checkpoint.")


def read_index(place: Path | str) -> Index:
    fs, path = places.reach(place)
    if fs.isdir(path):
        return _of_folder(place)
    if not fs.exists(path):
        raise FileNotFoundError("there is no such file or folder.")
    try:
        return _of_file(place)
    except (zipfile.BadZipFile, struct.error, ValueError, OverflowError, NotImplementedError, KeyError) as error:
        raise damaged(f"it is truncated, or its table of contents is corrupt ({error})") from error


def append_index(metadata: bytes, pickle: bytes, storages: dict[str, list[Extent]]) -> bytes:
    table = json.dumps(storages, separators=(",", ":")).encode()
    body = metadata + pickle + table + _LENGTHS.pack(len(pickle), len(table))
    return body + _FOOTER.pack(crc32(body), _MAGIC)


def _of_folder(place: Path | str) -> Index:
    fs, path = places.reach(places.inside(place, disk.METADATA))
    if not fs.exists(path):
        raise FileNotFoundError(f"this folder has no {disk.METADATA}: it is no checkpoint, or its save never finished.")
    data = fs.cat_file(path)
    if len(data) < _FOOTER.size or not data.endswith(_MAGIC):
        raise RuntimeError(
            f"its {disk.METADATA} is truncated, or was written by another strategy or a later release. Convert another "
            "strategy's folder to a file, with `python -m lightning.pytorch.utilities.consolidate_checkpoint FOLDER`."
        )
    body = data[: -_FOOTER.size]
    crc, _ = _FOOTER.unpack(data[-_FOOTER.size :])
    if crc32(body) != crc:
        raise damaged(f"the checksum of {disk.METADATA} is wrong")
    pickle_size, table_size = _LENGTHS.unpack(body[-_LENGTHS.size :])
    table_start = len(body) - _LENGTHS.size - table_size
    table = json.loads(body[table_start : -_LENGTHS.size])
    return Index(
        pickle=body[table_start - pickle_size : table_start],
        storages={key: [Extent(*extent) for extent in extents] for key, extents in table.items()},
        seal=Extent(disk.METADATA, 0, len(body), crc),
    )


def _of_file(place: Path | str) -> Index:
    fs, path = places.reach(place)
    with fs.open(path, "rb", cache_type="none") as file:
        if file.read(1) == b"\x80":
            raise RuntimeError(
                "it is a bare pickle, as torch wrote before 1.6. Convert it with torch.save(torch.load(old), new)."
            )
        size = file.seek(0, io.SEEK_END)
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
        records = _locate_records(place, members, size)

        def read(extent: Extent) -> bytes:
            file.seek(extent.start)
            data: bytes = file.read(extent.size)
            if extent.crc not in (None, crc32(data)):
                raise damaged(f"the checksum of the {extent.size} bytes at {extent.start} is wrong")
            return data

        if "byteorder" in records and read(records["byteorder"]).decode() != sys.byteorder:
            raise RuntimeError("it has the other byte order. Convert it with torch.save(torch.load(old), new).")
        end = max(extent.start + extent.size for extent in records.values())
        seal = Extent("", end, size - end, None)
        storages = {name[5:]: [extent] for name, extent in records.items() if name.startswith("data/")}
        return Index(pickle=read(records["data.pkl"]), storages=storages, seal=seal._replace(crc=crc32(read(seal))))


def _locate_records(place: Path | str, members: list[zipfile.ZipInfo], size: int) -> dict[str, Extent]:
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("records are marked as compressed, which torch.save never does")
    if any(not 0 <= member.header_offset <= size - member.file_size for member in members):
        raise ValueError("a record lies outside the file")
    fs, path = places.reach(place)
    starts = [member.header_offset for member in members]
    stops = [start + frame.HEADER.size for start in starts]
    headers = fs.cat_ranges([path] * len(members), starts, stops, on_error="raise")
    has_crcs = any(member.CRC for member in members)  # torch.serialization.set_crc32_options can leave them out.
    return {
        member.filename.partition("/")[2]: Extent(
            "", start + frame.header_length(header), member.file_size, member.CRC if has_crcs else None
        )
        for member, start, header in zip(members, starts, headers, strict=True)
    }
