"""The open files of a checkpoint that is being read.

Note [Reading while another job saves]
A save replaces a checkpoint by a rename, and then removes the old data files. An open file keeps its bytes through
both. So a reader opens its files first, and reads the index and everything else through those. On NFS and at a URL an
open file does not outlive its removal. A read then fails, and `was_replaced` tells that from damage.
"""

import io
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import BinaryIO, TypeVar

from lightning_yafsdp.checkpoint import disk, filesystem
from lightning_yafsdp.checkpoint.utils import BLOCK
from lightning_yafsdp.comm.network import allow_open_files

T = TypeVar("T")

REQUEST_BYTES = 8 * BLOCK  # the number of bytes requested from a URL at a time
_ATTEMPTS = 10
_BATCH = 128  # The limit on open files is raised for this many at a time.


def corruption_error(cause: str) -> RuntimeError:
    return RuntimeError(f"it is damaged: {cause}. Restore it from a copy, or use an earlier checkpoint.")


def replaced_error() -> RuntimeError:
    return RuntimeError("another job replaced it while it was being read. Load it again, or load a copy of it.")


class OpenFiles:
    """Reads the files of a folder by name, or a single file under the empty name, from any thread."""

    def __init__(self, path: Path | str) -> None:
        self.path, self._version = path, _version(path)
        self._files: dict[str, BinaryIO] = {}
        self._lock, self._room = threading.RLock(), _BATCH

    def was_replaced(self) -> bool:
        versions = self._version, _version(self.path)
        return None not in versions and versions[0] != versions[1]

    def keep_open(self, names: Collection[str]) -> None:
        if isinstance(self.path, Path):
            for name in names:
                self.open(name)

    def open(self, name: str) -> BinaryIO:
        with self._lock:
            if name not in self._files:
                if len(self._files) >= self._room and allow_open_files(_BATCH):
                    self._room += _BATCH
                elif len(self._files) >= self._room:
                    self._files.popitem()[1].close()
                self._files[name] = _open(filesystem.join(self.path, name))
            return self._files[name]

    def read_into(self, name: str, position: int, into: memoryview) -> None:
        with self._lock:
            file = self.open(name)
            file.seek(position)
            while into:
                count = file.readinto(into[:REQUEST_BYTES])  # type: ignore[attr-defined]
                if not count:
                    raise corruption_error(f"{name or 'the file'} is truncated")
                into = into[count:]
        if not name and filesystem.may_change_while_open(self.path) and self.was_replaced():
            raise replaced_error()

    def read(self, name: str, position: int, size: int) -> bytearray:
        self.read_into(name, position, memoryview(data := bytearray(size)))
        return data

    def size(self, name: str) -> int:
        with self._lock:
            return self.open(name).seek(0, io.SEEK_END)

    def read_all(self, name: str) -> bytearray:
        return self.read(name, 0, self.size(name))

    def close(self) -> None:
        with self._lock:
            while self._files:
                self._files.popitem()[1].close()


def read_one_version(
    path: Path | str, read: Callable[[OpenFiles], T], agree: Callable[[Callable[[], bool]], bool] = lambda ask: ask()
) -> T:
    """Return what `read` returns, and leave the files open. Start again if it fails because of another job's save.

    If several ranks read together, `agree` must give them all rank 0's answer to a question.
    """
    for _ in range(_ATTEMPTS):
        files = OpenFiles(path)
        try:
            return read(files)
        except BaseException as error:
            files.close()
            if not (isinstance(error, Exception) and agree(files.was_replaced)):
                raise
    raise replaced_error()


def _version(path: Path | str) -> object:
    """A value that every save changes, or None if the file system does not answer."""
    try:
        fs, fs_path = filesystem.get_filesystem(path)
        if fs.isdir(fs_path):
            fs, fs_path = filesystem.get_filesystem(filesystem.join(path, disk.METADATA))
        return {key: value for key, value in fs.info(fs_path).items() if key not in ("time", "atime")}
    except FileNotFoundError:
        return {}
    except Exception:  # The read that follows raises the same error on all ranks.
        return None


def _open(path: Path | str) -> BinaryIO:
    if isinstance(path, Path):
        return path.open("rb", buffering=0)
    fs, fs_path = filesystem.get_filesystem(path)
    file: BinaryIO = fs.open(fs_path, "rb", cache_type="none")
    return file
