"""A save from start to end: what is taken from the live checkpoint, and which writer gets it."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from lightning_yafsdp.checkpoint.agree import Task, begin
from lightning_yafsdp.checkpoint.contents import Contents, Entry, Pickled
from lightning_yafsdp.checkpoint.memory import window
from lightning_yafsdp.checkpoint.sources import Sources, in_order_of
from lightning_yafsdp.checkpoint.write_file import write_file
from lightning_yafsdp.checkpoint.write_folder import Value, flatten, write_folder
from lightning_yafsdp.comm.team import Team
from lightning_yafsdp.tensor import Sharded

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
    sources = _agree_on_sources(task, taken)
    root, values = task.on_first(lambda: (taken.root, taken.values))
    assert root is not None
    if values is None:
        write_file(task, sources, sources.archive(root), place)
    else:
        write_folder(task, sources, root, values, place)


def make_whole(task: Task, contents: Contents | Exception) -> dict[str, Any]:
    """Give rank 0 its checkpoint with a plain, whole CPU tensor for each sharded one. Other ranks get nothing."""
    if isinstance(contents, Exception):
        taken = Snapshot(error=contents)
    else:
        taken = Snapshot(entries=contents.entries, pieces=contents.locals)
    sources = _agree_on_sources(task, taken)
    assert isinstance(contents, Contents)
    # Allocate first: a rank 0 that ran out of memory half way would leave the senders waiting.
    shapes = sources.entries if task.team.rank == 0 else []
    wholes = task.privately(lambda: [torch.empty(entry.shape, dtype=entry.dtype, device="cpu") for entry in shapes])
    task.everywhere(lambda: _gather(sources, wholes))
    return task.privately(lambda: _substitute(contents, wholes) if task.team.rank == 0 else {})


def _agree_on_sources(task: Task, taken: Snapshot) -> Sources:
    def describe() -> tuple[list[Entry], list[int]] | None:
        if taken.error is not None:
            raise taken.error
        return None if task.team.rank else (taken.entries, [len(storage) for storage in taken.plain])

    described = task.everywhere(describe)[0]
    assert described is not None
    entries, plain_sizes = described
    pieces = task.privately(lambda: in_order_of(entries, taken.entries, taken.pieces))
    return Sources(task.team, entries, plain_sizes, [*pieces, *taken.plain])


def _gather(sources: Sources, wholes: list[torch.Tensor]) -> None:
    for source in range(len(sources.entries)):
        position = 0
        for part in sources.parts(source):
            if sources.team.rank == 0:
                for block in sources.collect(part):
                    window(wholes[source])[position : position + len(block)] = block
                    position += len(block)
            elif sources.team.rank == part.rank:
                sources.send(part, 0)


def _substitute(contents: Contents, wholes: list[torch.Tensor]) -> dict[str, Any]:
    def plain(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, Sharded):
            return tensor
        whole = contents.gathered[id(tensor)] if tensor.is_view else wholes[contents.source_of(tensor)]
        whole = whole.reshape(tensor.shape)
        return torch.nn.Parameter(whole, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else whole

    return copy.deepcopy(contents.checkpoint, {id(tensor): plain(tensor) for tensor in contents.tensors})
