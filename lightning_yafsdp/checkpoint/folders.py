"""Replace a checkpoint folder, on a disk or at a URL, so that a whole checkpoint is there at every moment.

Note [Replacing a folder]
Each save has an id, which is part of the names of its data files. So the files of several saves can lie in one folder,
and replacing `.metadata` switches from one to another. Other jobs may save to the same folder, and no lock works on all
file systems. A save is *under way* while it has a temporary name: a folder beside the target on a disk, and a marker
inside it at a URL. A data file is removed only if its save was not under way, and `.metadata`, read after that, does
not list it. Such a save has failed or has been replaced, so nothing will list its files again.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from lightning_yafsdp.checkpoint import disk, filesystem
from lightning_yafsdp.checkpoint.index import MAGIC
from lightning_yafsdp.checkpoint.task import Task


class Destination(NamedTuple):
    """Where one save writes."""

    folder: Path | str
    save_id: str
    check: Callable[[], None]  # Rank 0 must call this right before it writes `.metadata`.


@contextlib.contextmanager
def replacing_folder(task: Task, target: Path | str) -> Iterator[Destination]:
    """The new checkpoint replaces the old one only if the block succeeds. This is a collective."""
    if isinstance(target, Path):
        with disk.replacing_on_all_ranks(task, target, is_folder=True) as temp:
            task.keep_on_rank_zero(temp.mkdir)
            yield Destination(temp, disk.save_id_of(temp.name), lambda: None)
        task.keep_on_rank_zero(lambda: _remove_old_files(target))
        return
    # Object stores cannot rename, so the new data files are written next to the old ones.
    marker = task.on_rank_zero(lambda: _begin_upload(target))
    may_be_listed = False

    def check() -> None:
        nonlocal may_be_listed
        if not filesystem.exists(filesystem.join(target, marker)):
            raise RuntimeError("another job has removed the files of this save. Give each job a path of its own.")
        may_be_listed = True  # An upload of `.metadata` that times out may still arrive.

    try:
        yield Destination(target, disk.save_id_of(marker), check)
    except Exception:
        if task.host_group.rank == 0 and not may_be_listed:
            with contextlib.suppress(Exception):
                _end_upload(target, marker)
        raise
    task.keep_on_rank_zero(lambda: _end_upload(target, marker))


def _begin_upload(url: str) -> str:
    """Remove what killed saves have left, and return the name of a new marker."""
    fs, path = filesystem.get_filesystem(url)
    if fs.isfile(path):
        raise FileExistsError("a checkpoint file is there. Remove it, or save under another name.")
    for name in filter(disk.is_temp, filesystem.names_in(url)):
        started = filesystem.read_bytes(filesystem.join(url, name))
        if disk.writer_has_ended(name) or time.time() - float(started or "inf") > filesystem.LONGEST_UPLOAD:
            filesystem.remove_file(filesystem.join(url, name))
    _remove_old_files(url)
    marker, now = disk.temp_path_for(Path(path)).name, str(time.time()).encode()
    with filesystem.create(filesystem.join(url, marker), len(now)) as file:
        file.write(now)
    return marker


def _end_upload(url: str, marker: str) -> None:
    filesystem.remove_file(filesystem.join(url, marker))
    _remove_old_files(url)


def _remove_old_files(folder: Path | str) -> None:
    """The order of the three reads matters. See Note [Replacing a folder]."""
    names = filesystem.names_in(folder)
    temps = filter(disk.is_temp, filesystem.names_in(folder.parent if isinstance(folder, Path) else folder))
    under_way = set(map(disk.save_id_of, temps))
    metadata = filesystem.read_bytes(filesystem.join(folder, disk.METADATA)) or b""
    saves = {name: disk.save_id_of(name) for name in names if name.endswith(disk.DATA_SUFFIX)}
    old = {save for save in set(saves.values()) - under_way if f"_{save}{disk.DATA_SUFFIX}".encode() not in metadata}
    for name in names:
        if saves.get(name) in old or (name == disk.FOREIGN_REST and metadata.endswith(MAGIC)):
            filesystem.remove_file(filesystem.join(folder, name))
