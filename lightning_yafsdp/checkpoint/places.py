"""Where a checkpoint goes: a mounted file system, or whatever fsspec reaches by URL."""

import contextlib
import os
import secrets
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.utils import get_protocol

from lightning_yafsdp.checkpoint import disk

_ATOMIC_UPLOADS = {"s3", "s3a", "gs", "gcs"}  # An object appears only when its upload is committed.
_SMALLEST_PART = 16 << 20
_MOST_PARTS = 9000  # S3 allows 10,000 to an object.


def locate(path: str | os.PathLike[str]) -> Path | str:
    """An absolute Path for a mounted file system, and the unchanged URL for any other."""
    text = os.fspath(path)
    if get_protocol(text) not in ("file", "local"):
        return text
    return Path(url_to_fs(text)[1])


def inside(folder: Path | str, name: str) -> Path | str:
    """A file in a folder; the empty name stands for the place itself."""
    if isinstance(folder, Path):
        return folder / name
    return f"{folder.rstrip('/')}/{name}" if name else folder


def reach(place: Path | str) -> tuple[AbstractFileSystem, str]:
    """The file system and the path in it, with no memory of listings that other ranks may have outdated."""
    fs, path = url_to_fs(str(place))
    fs.invalidate_cache()
    return fs, path


def exists(place: Path | str) -> bool:
    fs, path = reach(place)
    return bool(fs.exists(path))


def check_no_folder_at(url: str) -> None:
    """At a URL, a file cannot take a folder's place."""
    if exists(inside(url, disk.METADATA)):
        raise IsADirectoryError("a checkpoint folder is there. Remove it, or save under another name.")


def create(place: Path | str, size: int) -> contextlib.AbstractContextManager[BinaryIO]:
    """A file that is durable by the end of the block. At a URL it appears only then, and only if all went well."""
    if isinstance(place, Path):
        return disk.synced(place)
    return _upload(place, size) if get_protocol(place) in _ATOMIC_UPLOADS else _upload_and_rename(place)


def remove(place: Path | str) -> None:
    if isinstance(place, Path):
        disk.remove(place)
        return
    fs, path = reach(place)
    if fs.isdir(path):
        fs.rm(path, recursive=True)
    elif fs.exists(path):
        fs.rm_file(path)


def remove_data_files(url: str, keep: Callable[[str], bool]) -> None:
    _remove_files(*reach(url), lambda name: name.endswith(disk.DATA_SUFFIX) and not keep(name))


@contextlib.contextmanager
def _upload(url: str, size: int) -> Iterator[BinaryIO]:
    fs, path = reach(url)
    file = fs.open(path, "wb", autocommit=False, block_size=max(_SMALLEST_PART, size // _MOST_PARTS))
    try:
        yield file
        file.close()
        file.commit()
    except BaseException:
        with contextlib.suppress(Exception):
            file.discard()
        file.closed = True  # Or it would try to upload the rest when it is collected.
        raise
    finally:
        fs.invalidate_cache()


@contextlib.contextmanager
def _upload_and_rename(url: str) -> Iterator[BinaryIO]:
    fs, path = reach(url)
    folder, _, name = path.rpartition("/")
    stem = f".yafsdp-{zlib.crc32(name.encode()):08x}-"
    draft = f"{folder}/{stem}{secrets.token_hex(6)}.partial"
    fs.makedirs(folder, exist_ok=True)
    _remove_files(fs, folder, lambda other: other.startswith(stem))  # left by a killed save
    try:
        with fs.open(draft, "wb") as file:
            yield file
        fs.mv(draft, path)
    except BaseException:
        with contextlib.suppress(Exception):
            fs.rm_file(draft)
        raise


def _remove_files(fs: AbstractFileSystem, folder: str, chosen: Callable[[str], bool]) -> None:
    for file in fs.ls(folder, detail=False) if fs.isdir(folder) else []:
        if chosen(file.rpartition("/")[2]):
            fs.rm_file(file)
