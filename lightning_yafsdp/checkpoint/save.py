"""A save from start to end: what is taken from the live checkpoint, and which writer gets it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from lightning_yafsdp.checkpoint.agree import Task, begin
from lightning_yafsdp.checkpoint.contents import Contents, Entry, Pickled
from lightning_yafsdp.checkpoint.sources import Sources, in_order_of
from lightning_yafsdp.checkpoint.write_file import write_file
from lightning_yafsdp.checkpoint.write_folder import Value, flatten, write_folder
from lightning_yafsdp.comm.team import Team

Format = Literal["file", "distributed"]


@dataclass(frozen=True, kw_only=True, slots=True)
class Snapshot:
    """One rank's share of a checkpoint, free of the user's objects. Only rank 0 has pickles and plain tensors."""

    entries: list[Entry] = field(default_factory=list)
    pieces: list[torch.Tensor] = field(default_factory=list)
    plain: list[torch.Tensor] = field(default_factory=list)
    root: Pickled | None = None
    values: list[Value] | None = None  # in the distributed format
    error: Exception | None = None  # raised once all ranks are there to hear it


def survey(checkpoint: dict[str, Any]) -> Contents | Exception:
    """Find the tensors of a checkpoint. All ranks call this together, from the main thread."""
    try:
        contents = Contents(checkpoint)
    except Exception as error:
        return error
    contents.gather_views()
    return contents


def snapshot(contents: Contents | Exception, format: Format, rank: int) -> Snapshot:
    """As under DDP, rank 0's checkpoint is the one that counts. Its tensors are not copied."""
    if isinstance(contents, Exception):
        return Snapshot(error=contents)
    if rank:
        return Snapshot(entries=contents.entries, pieces=contents.locals)
    try:
        root = contents.pickle(contents.checkpoint)
        values = list(flatten(contents, contents.checkpoint)) if format == "distributed" else None
    except Exception as error:
        return Snapshot(error=error)
    return Snapshot(entries=contents.entries, pieces=contents.locals, plain=contents.plain, root=root, values=values)


def write(team: Team, taken: Snapshot, place: Path | str) -> None:
    """Write the snapshots of all ranks to rank 0's place. This is a collective, on any thread."""
    task, place = begin(team, "save", place)
    sources = agree_on_sources(task, taken)
    root, values = task.on_first(lambda: (taken.root, taken.values))
    assert root is not None
    if values is None:
        write_file(task, sources, sources.archive(root), place)
    else:
        write_folder(task, sources, root, values, place)


def agree_on_sources(task: Task, taken: Snapshot) -> Sources:
    def describe() -> tuple[list[Entry], list[int]] | None:
        if taken.error is not None:
            raise taken.error
        return None if task.team.rank else (taken.entries, [len(storage) for storage in taken.plain])

    described = task.everywhere(describe)[0]
    assert described is not None
    entries, plain_sizes = described
    pieces = task.privately(lambda: in_order_of(entries, taken.entries, taken.pieces))
    return Sources(task.team, entries, plain_sizes, [*pieces, *taken.plain])
