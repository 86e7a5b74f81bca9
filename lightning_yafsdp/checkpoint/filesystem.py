"""File operations that work both on a mounted file system and at an fsspec URL.

Throughout this package, a checkpoint's path is a `Path` on a mounted file system, and a `str` if it is a URL.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.utils import get_protocol

from lightning_yafsdp.checkpoint import disk

# Here an object appears only when its upload is committed.
_ATOMIC_UPLOADS = {"s3", "s3a", "gs", "gcs"}
LONGEST_UPLOAD = 6 * 3600  # After this many seconds, another host's upload counts as that of a killed job.
_UPLOADING = ".upload"  # follows a temporary name
_MIN_PART_BYTES = 16 << 20
_MAX_PARTS = 9000  # S3 allows 10,000 parts per object.


def locate(path: str | os.PathLike[str]) -> Path | str:
    """Return an absolute Path for a mounted file system, and the unchanged URL for any other."""
    text = os.fspath(path)
    if get_protocol(text) not in ("file", "local"):
        return text
    return Path(url_to_fs(text)[1])


def join(folder: Path | str, name: str) -> Path | str:
    """Return the path of a file in a folder. An empty name gives `folder` itself."""
    if isinstance(folder, Path):
        return folder / name
    return f"{folder.rstrip('/')}/{name}" if name else folder


def get_filesystem(path: Path | str) -> tuple[AbstractFileSystem, str]:
    """Return the fsspec file system and the path in it. Drop cached listings, which other ranks may have outdated."""
    fs, fs_path = url_to_fs(str(path))
    fs.invalidate_cache()
    return fs, fs_path


def exists(path: Path | str) -> bool:
    fs, fs_path = get_filesystem(path)
    return bool(fs.exists(fs_path))


def check_no_folder_at(url: str) -> None:
    """Raise if a checkpoint folder is at the URL, where a file cannot replace a folder."""
    if exists(join(url, disk.METADATA)):
        raise IsADirectoryError("a checkpoint folder is there. Remove it, or save under another name.")


def create(path: Path | str, size: int) -> contextlib.AbstractContextManager[BinaryIO]:
    """Open a new file that is durable at the end of the block. At a URL it appears only if the block succeeds."""
    if isinstance(path, Path):
        return disk.synced(path)
    if get_protocol(path) in _ATOMIC_UPLOADS:
        return _upload(path, size)
    if not path.endswith(disk.DATA_SUFFIX):
        return _upload_and_rename(path)
    fs, fs_path = get_filesystem(path)  # No reader looks for a data file before it is complete.
    file: BinaryIO = fs.open(fs_path, "wb")
    return file


def remove(path: Path | str) -> None:
    if isinstance(path, Path):
        disk.remove(path)
        return
    fs, fs_path = get_filesystem(path)
    if fs.isdir(fs_path):
        fs.rm(fs_path, recursive=True)
    elif fs.exists(fs_path):
        fs.rm_file(fs_path)


def names_in(folder: Path | str) -> list[str]:
    fs, fs_path = get_filesystem(folder)
    return [path.rpartition("/")[2] for path in fs.ls(fs_path, detail=False)] if fs.isdir(fs_path) else []


def read_bytes(path: Path | str) -> bytes | None:
    """Return None if there is no such file."""
    fs, fs_path = get_filesystem(path)
    with contextlib.suppress(FileNotFoundError):
        return bytes(fs.cat_file(fs_path))
    return None


def remove_file(path: Path | str) -> None:
    """Another job may have removed it already."""
    fs, fs_path = get_filesystem(path)
    with contextlib.suppress(FileNotFoundError):
        fs.rm_file(fs_path)


def may_change_while_open(path: Path | str) -> bool:
    """Whether an open file could silently return the bytes of another that has replaced it. s3fs raises instead."""
    return isinstance(path, str) and get_protocol(path) not in ("s3", "s3a")


@contextlib.contextmanager
def _upload(url: str, size: int) -> Iterator[BinaryIO]:
    """Write to an object store, and commit the upload if the block succeeds."""
    fs, fs_path = get_filesystem(url)
    file = fs.open(fs_path, "wb", autocommit=False, block_size=max(_MIN_PART_BYTES, size // _MAX_PARTS))
    try:
        yield file
        file.close()
        file.commit()
    except BaseException:
        with contextlib.suppress(Exception):
            file.discard()
        file.closed = True  # Otherwise it would try to upload the rest when it is garbage-collected.
        raise
    finally:
        fs.invalidate_cache()


@contextlib.contextmanager
def _upload_and_rename(url: str) -> Iterator[BinaryIO]:
    """Write under a temporary name, on a file system where an unfinished upload would be visible."""
    fs, fs_path = get_filesystem(url)
    folder, _, name = fs_path.rpartition("/")
    temp = f"{folder}/{disk.temp_path_for(Path(name)).name}{_UPLOADING}"
    fs.makedirs(folder, exist_ok=True)
    for other in fs.ls(folder, detail=False):
        if other.endswith(_UPLOADING) and disk.is_temp(stem := other.rpartition("/")[2].removesuffix(_UPLOADING)):
            with contextlib.suppress(OSError, NotImplementedError):  # Remove it if a killed save has left it.
                if disk.writer_has_ended(stem) or time.time() - fs.modified(other).timestamp() > LONGEST_UPLOAD:
                    fs.rm_file(other)
    try:
        with fs.open(temp, "wb") as file:
            yield file
        fs.mv(temp, fs_path)
    except BaseException:
        with contextlib.suppress(Exception):
            fs.rm_file(temp)
        raise
