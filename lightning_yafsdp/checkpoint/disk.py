"""Replace and remove checkpoints on a mounted file system, so that a killed process never leaves half of one.

A checkpoint is written under a temporary name next to its target, synced to disk, and then renamed. A later save into
the same folder removes the temporary files of killed runs.
"""

import contextlib
import errno
import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal

from lightning_yafsdp.checkpoint.task import Task

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"
FOREIGN_REST = "meta.pt"  # In a folder of Lightning's own strategies, this holds all but weights and optimizers.

# Lightning resumes from last*.ckpt and from any name that contains hpc_ckpt_. A temporary name must match neither, so
# it contains only a hash of the target's name.
_TEMP_NAME = re.compile(r"\.yafsdp-(?P<target>[0-9a-f]{8})-(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]+\.partial")
# Seconds without a write. A job that saves to the same name is most likely this one, before it moved to another host.
_ABANDONED_AFTER, _ABANDONED_AFTER_IF_SAME_NAME = 3600, 600
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV)


def data_file_name(rank: int | None, save_id: str) -> str:
    """The name of a rank's data file in a checkpoint folder, or of the common one."""
    return f"__{'common' if rank is None else rank}_{save_id}{DATA_SUFFIX}"


def rank_of_data_file(name: str) -> int | None:
    match = re.match(r"__(\d+)_", name)
    return int(match[1]) if match else None


def save_id_of(name: str) -> str:
    """The part of a data file's or a temporary file's name that tells one save from all others."""
    return re.split("[-_]", name.rpartition(".")[0])[-1]


def temp_path_for(target: Path) -> Path:
    """Return a new temporary path next to the target. The checkpoint stays there until it is complete."""
    return target.with_name(f".yafsdp-{_hash(target.name)}-{_host()}-{os.getpid()}-{secrets.token_hex(6)}.partial")


def is_temp(name: str) -> bool:
    return _TEMP_NAME.fullmatch(name) is not None


def writer_has_ended(temp_name: str) -> bool:
    """Whether the process that chose this name is known to have ended. That takes a process on the same machine."""
    if (name := _TEMP_NAME.fullmatch(temp_name)) is not None and name["host"] == _host():
        with contextlib.suppress(PermissionError):
            try:
                os.kill(int(name["pid"]), 0)  # Signal 0 only asks whether the process exists.
            except ProcessLookupError:
                return True
    return False


def prepare(target: Path, *, is_folder: bool = False) -> Path:
    """Create the target's parent folder, remove abandoned temporary files from it, and return a temporary path."""
    if _is_folder(target) and not (target / METADATA).exists() and any(target.iterdir()):
        raise IsADirectoryError(errno.EISDIR, "it is a folder that is not a checkpoint. Give a path inside it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    for path in target.parent.glob(".yafsdp-*.partial"):
        with contextlib.suppress(OSError):
            if _is_abandoned(path, target):
                remove(path)
    _check_rename(target, is_folder)
    return temp_path_for(target)


@contextlib.contextmanager
def synced(path: Path, mode: Literal["xb", "r+b"] = "xb") -> Iterator[BinaryIO]:
    """Open a file, by default a new one, and sync it to disk at the end of the block."""
    with path.open(mode) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """Open a temporary file for one process to write. It replaces the target if the block succeeds."""
    temp = prepare(target)
    try:
        with synced(temp) as file:
            yield file
        commit(temp, target)
    finally:
        discard(temp)


@contextlib.contextmanager
def replacing_on_all_ranks(task: Task, target: Path, *, is_folder: bool = False) -> Iterator[Path]:
    """Give all ranks one temporary path. It replaces the target if the block succeeds, and is removed otherwise."""
    temp = task.on_rank_zero(lambda: prepare(target, is_folder=is_folder))
    try:
        yield temp
        task.keep_on_rank_zero(lambda: commit(temp, target))
    except BaseException:
        if task.host_group.rank == 0:
            with contextlib.suppress(OSError):
                discard(temp)
        raise


def commit(temp: Path, target: Path) -> None:
    """Replace the target by a complete temporary file or folder."""
    if temp.is_dir():
        _sync_folder(temp)
    if temp.is_dir() and _is_folder(target):
        _merge(temp, target)
    elif os.path.lexists(target) and temp.is_dir() != _is_folder(target):
        # No system call replaces a file by a folder or the reverse. So the old checkpoint is first renamed, to a name
        # that `prepare` never removes.
        previous = target.with_name(f"{target.name}.previous")
        target.rename(previous)
        temp.rename(target)
        _sync_folder(target.parent)
        discard(previous)
    else:
        try:
            temp.replace(target)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            _merge(temp, target)  # Another job has just put its folder there.
    _sync_folder(target.parent)


def remove(target: Path) -> None:
    # Rename it first, so that a killed process does not leave half a checkpoint under its name.
    if _is_folder(target):
        target = target.rename(temp_path_for(target))
    discard(target)


def discard(path: Path) -> None:
    if _is_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _merge(temp: Path, target: Path) -> None:
    """Move the new data files next to the old ones, and then replace the metadata. See Note [Replacing a folder]."""
    for path in list(temp.glob(f"*{DATA_SUFFIX}")):
        path.rename(target / path.name)
    _sync_folder(target)
    (temp / METADATA).replace(target / METADATA)
    _sync_folder(target)
    discard(temp)


def _check_rename(target: Path, is_folder: bool) -> None:
    """Find out before anything is written, and not after."""
    probe = temp_path_for(target)
    probe.mkdir() if is_folder else probe.touch()
    try:
        probe = probe.replace(temp_path_for(target))
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        raise OSError(
            error.errno,
            "its file system cannot rename, so a killed save could destroy the previous checkpoint. If it is a mounted "
            "bucket, as with Mountpoint for S3, save to the bucket's URL, such as s3://bucket/run, instead.",
        ) from error
    finally:
        with contextlib.suppress(OSError):
            discard(probe)


def _is_abandoned(temp: Path, target: Path) -> bool:
    """Whether a temporary file was left by a killed run. Those of other jobs that save into this folder must stay."""
    if (name := _TEMP_NAME.fullmatch(temp.name)) is None:
        return False
    has_moved = name["host"] != _host() and name["target"] == _hash(target.name)
    idle = time.time() - max(path.stat().st_mtime for path in (temp, *temp.glob("*")))
    return writer_has_ended(temp.name) or idle > (_ABANDONED_AFTER_IF_SAME_NAME if has_moved else _ABANDONED_AFTER)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # Some mounts can't sync a folder.
            raise
    finally:
        os.close(descriptor)


def _host() -> str:
    """Identify this machine and PID namespace. A process id can be checked only if it comes from the same ones."""
    namespace = Path("/proc/self/ns/pid")
    return _hash(f"{socket.gethostname()} {namespace.stat().st_ino if namespace.exists() else ''}")


def _hash(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"
