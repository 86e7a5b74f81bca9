"""Files on a mounted file system: drafts, publishing them, and clearing up after killed runs."""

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
from typing import BinaryIO

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"

# File systems on which writers that share a page keep each other's bytes. NFS, SMB and FUSE mounts may not.
_COHERENT = {"btrfs", "ceph", "ext3", "ext4", "f2fs", "gpfs", "lustre", "overlay", "tmpfs", "xfs", "zfs"}
# Lightning resumes from last*.ckpt and from any name with hpc_ckpt_ in it, so a draft's name holds only a hash.
_DRAFT = re.compile(r"\.yafsdp-(?P<target>[0-9a-f]{8})-(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]+\.partial")
_ABANDONED_AFTER = 3600  # seconds without a write


def takes_parallel_writes(path: Path) -> bool:
    """Whether the file is visible here, on a file system known to be safe for several writers."""
    try:
        device, mounts = path.stat().st_dev, Path("/proc/self/mountinfo").read_text(errors="replace")
    except OSError:
        return False
    return file_system_type(path.resolve(), device, mounts) in _COHERENT


def file_system_type(path: Path, device: int, mounts: str) -> str | None:
    found = []
    for order, line in enumerate(mounts.splitlines()):
        fields = line.split()
        point = Path(re.sub(r"\\(\d{3})", lambda escape: chr(int(escape[1], 8)), fields[4]))
        if path.is_relative_to(point):
            # Device numbers settle which of several mounts is on top, but btrfs subvolumes have numbers of their own.
            is_device = fields[2] == f"{os.major(device)}:{os.minor(device)}"
            found.append((is_device, len(point.parts), order, fields[fields.index("-") + 1]))
    return max(found)[-1] if found else None


def draft_for(target: Path) -> Path:
    """A fresh name beside the target, under which a checkpoint is written until it is whole."""
    return target.with_name(f".yafsdp-{_hash(target.name)}-{_host()}-{os.getpid()}-{secrets.token_hex(6)}.partial")


def prepare(target: Path) -> Path:
    """Make room for a new checkpoint, and name its draft."""
    if _is_folder(target) and not (target / METADATA).exists() and any(target.iterdir()):
        raise IsADirectoryError(errno.EISDIR, "it is a folder that is not a checkpoint. Give a path inside it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    for path in target.parent.glob(".yafsdp-*.partial"):
        with contextlib.suppress(OSError):
            if _is_abandoned(path, target):
                discard(path)
    return draft_for(target)


@contextlib.contextmanager
def synced(path: Path) -> Iterator[BinaryIO]:
    """A new file that is on the disk by the end of the block."""
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A file that one process writes, and that takes the target's place if the block succeeds."""
    draft = prepare(target)
    try:
        with synced(draft) as file:
            yield file
        publish(draft, target)
    finally:
        discard(draft)


def publish(draft: Path, target: Path) -> None:
    """Put a finished draft in the target's place."""
    if draft.is_dir():
        _sync_folder(draft)
    if draft.is_dir() and _is_folder(target):
        _merge(draft, target)
    elif os.path.lexists(target) and draft.is_dir() != _is_folder(target):
        # No call swaps a file for a folder. The old one waits under a name that no sweep removes.
        aside = target.with_name(f"{target.name}.previous")
        target.rename(aside)
        draft.rename(target)
        _sync_folder(target.parent)
        discard(aside)
    else:
        draft.replace(target)
    _sync_folder(target.parent)


def remove(target: Path) -> None:
    if _is_folder(target):  # Hide it first, so that a kill leaves no half of it under its name.
        target = target.rename(draft_for(target))
    discard(target)


def discard(path: Path) -> None:
    if _is_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _merge(draft: Path, target: Path) -> None:
    """Replace one checkpoint folder by another. No two saves name a data file alike, so the metadata decides."""
    new = {path.name for path in draft.glob(f"*{DATA_SUFFIX}")}
    for name in new:
        (draft / name).rename(target / name)
    _sync_folder(target)
    (draft / METADATA).replace(target / METADATA)
    _sync_folder(target)
    for path in target.glob(f"*{DATA_SUFFIX}"):
        if path.name not in new:
            path.unlink()
    discard(draft)


def _is_abandoned(draft: Path, target: Path) -> bool:
    """Other jobs may be saving into the same folder, and their drafts must stay."""
    name = _DRAFT.fullmatch(draft.name)
    if name is None:
        return False
    if name["host"] == _host():
        try:
            os.kill(int(name["pid"]), 0)  # Signal 0 only asks whether the process exists.
        except ProcessLookupError:
            return True
    elif name["target"] == _hash(target.name):  # This job, before it was moved to another machine.
        return True
    written = max(path.stat().st_mtime for path in (draft, *draft.glob("*")))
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
    """Names the set of processes whose ids mean the same as ours."""
    namespace = Path("/proc/self/ns/pid")
    return _hash(f"{socket.gethostname()} {namespace.stat().st_ino if namespace.exists() else ''}")


def _hash(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"
