"""What a mounted file system allows when several ranks write one file."""

import os
import re
import struct
from pathlib import Path

# On these file systems, processes that write to the same page keep each other's bytes. NFS, SMB and FUSE may not, and
# on Weka and BeeGFS it depends on how the client caches.
_PARALLEL = {"btrfs", "ceph", "ext3", "ext4", "f2fs", "gpfs", "lustre", "overlay", "tmpfs", "xfs", "zfs"}
# Lustre's `lov_user_md`, up to the stripe count. A composite layout, which widens as a file grows, has another magic.
_LUSTRE_LAYOUT = struct.Struct("<I24xH")
_LUSTRE_PLAIN_MAGICS = (0x0BD10BD0, 0x0BD30BD0)

NOT_SHARED = "the nodes do not share the folder. Use a shared folder or a URL"


def obstacle_to_parallel_writes(path: Path) -> str | None:
    """Return why this process must not write to a file that rank 0 has created, and what to change."""
    if not path.exists():
        return NOT_SHARED
    if (kind := type_of(path)) in _PARALLEL:
        return None
    return (
        f"{kind or 'its file system'} is not known to be safe for several writers of one file. "
        'With checkpoint_format="distributed", all ranks write'
    )


def may_have_one_stripe(path: Path) -> bool:
    """Whether the file is on Lustre, and is not known to be spread over several storage targets."""
    if type_of(path) != "lustre":
        return False
    try:
        magic, stripes = _LUSTRE_LAYOUT.unpack_from(os.getxattr(path, "lustre.lov"))
    except (OSError, struct.error):
        return True
    return magic in _LUSTRE_PLAIN_MAGICS and stripes == 1


def type_of(path: Path) -> str | None:
    try:
        device, mounts = path.stat().st_dev, Path("/proc/self/mountinfo").read_text(errors="replace")
    except OSError:
        return None
    return file_system_type(path.resolve(), device, mounts)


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
