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

# On these file systems, processes that write to the same page keep each other's bytes. NFS, SMB and FUSE may not.
_PARALLEL_FILE_SYSTEMS = {"btrfs", "ceph", "ext3", "ext4", "f2fs", "gpfs", "lustre", "overlay", "tmpfs", "xfs", "zfs"}
# Lightning resumes from last*.ckpt and from any name that contains hpc_ckpt_. A temporary name must match neither, so
# it contains only a hash of the target's name.
_TEMP_NAME = re.compile(r"\.yafsdp-(?P<target>[0-9a-f]{8})-(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]+\.partial")
_ABANDONED_AFTER = 3600  # seconds without a write


def supports_parallel_writes(path: Path) -> bool:
    """Whether this process sees the file, on a file system that is known to be safe for several writers."""
    try:
        device, mounts = path.stat().st_dev, Path("/proc/self/mountinfo").read_text(errors="replace")
    except OSError:
        return False
    return file_system_type(path.resolve(), device, mounts) in _PARALLEL_FILE_SYSTEMS


def file_system_type(path: Path, device: int, mounts: str) -> str | None:
    """Return the type of the file system that holds `path`, given the text of /proc/self/mountinfo."""
    found = []
    for order, line in enumerate(mounts.splitlines()):
        fields = line.split()
        point = Path(re.sub(r"\\(\d{3})", lambda escape: chr(int(escape[1], 8)), fields[4]))
        if path.is_relative_to(point):
            # The device number tells which of several mounts is on top. It is not required to match, because btrfs
            # subvolumes have numbers of their own.
            is_device = fields[2] == f"{os.major(device)}:{os.minor(device)}"
            found.append((is_device, len(point.parts), order, fields[fields.index("-") + 1]))
    return max(found)[-1] if found else None


def temp_path_for(target: Path) -> Path:
    """Return a new temporary path next to the target. The checkpoint stays there until it is complete."""
    return target.with_name(f".yafsdp-{_hash(target.name)}-{_host()}-{os.getpid()}-{secrets.token_hex(6)}.partial")


def prepare(target: Path) -> Path:
    """Create the target's parent folder, remove abandoned temporary files from it, and return a temporary path."""
    if _is_folder(target) and not (target / METADATA).exists() and any(target.iterdir()):
        raise IsADirectoryError(errno.EISDIR, "it is a folder that is not a checkpoint. Give a path inside it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    for path in target.parent.glob(".yafsdp-*.partial"):
        with contextlib.suppress(OSError):
            if _is_abandoned(path, target):
                discard(path)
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
def replacing_on_all_ranks(task: Task, target: Path) -> Iterator[Path]:
    """Give all ranks one temporary path. It replaces the target if the block succeeds, and is removed otherwise."""
    temp = task.on_rank_zero(lambda: prepare(target))
    try:
        yield temp
        task.on_rank_zero(lambda: commit(temp, target))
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
        temp.replace(target)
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
    """Replace one checkpoint folder by another.

    No two saves use the same name for a data file, so both sets of files can be in the folder at once. Replacing the
    metadata file switches from the old checkpoint to the new one.
    """
    new = {path.name for path in temp.glob(f"*{DATA_SUFFIX}")}
    for name in new:
        (temp / name).rename(target / name)
    _sync_folder(target)
    (temp / METADATA).replace(target / METADATA)
    _sync_folder(target)
    for path in target.glob(f"*{DATA_SUFFIX}"):
        if path.name not in new:
            path.unlink()
    discard(temp)


def _is_abandoned(temp: Path, target: Path) -> bool:
    """Whether a temporary file was left by a killed run. Those of other jobs that save into this folder must stay."""
    name = _TEMP_NAME.fullmatch(temp.name)
    if name is None:
        return False
    if name["host"] == _host():
        try:
            os.kill(int(name["pid"]), 0)  # Signal 0 only asks whether the process exists.
        except ProcessLookupError:
            return True
    elif name["target"] == _hash(target.name):  # This job wrote it, before it was moved to another machine.
        return True
    written = max(path.stat().st_mtime for path in (temp, *temp.glob("*")))
    return time.time() - written > _ABANDONED_AFTER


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
