"""The steps of a save: `find_tensors`, `snapshot` and `write`.

For a user's own CheckpointIO, `gather_full_checkpoint` replaces the last two.
"""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

from lightning_yafsdp.checkpoint.dcp_format import FlatValue, flatten, write_folder
from lightning_yafsdp.checkpoint.pickling import CheckpointContents, Pickled, ShardedTensorInfo
from lightning_yafsdp.checkpoint.sources import Sources, match_local_shards
from lightning_yafsdp.checkpoint.task import Task, begin
from lightning_yafsdp.checkpoint.utils import memoryview_of
from lightning_yafsdp.checkpoint.zip_format import write_file
from lightning_yafsdp.comm.host_group import HostGroup
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.subclasses import is_wrapper, map_inner

Format = Literal["file", "distributed"]


@dataclass(frozen=True, kw_only=True, slots=True)
class Snapshot:
    """What one rank contributes to a checkpoint. It refers to none of the user's objects, except for tensor memory.

    Only rank 0's snapshot has pickles and plain storages.
    """

    sharded: list[ShardedTensorInfo] = field(default_factory=list)
    local_shards: list[torch.Tensor] = field(default_factory=list)
    plain_storages: list[torch.Tensor] = field(default_factory=list)
    root: Pickled | None = None  # the pickle of the checkpoint dictionary
    values: list[FlatValue] | None = None  # the flattened dictionary, only in the "distributed" format
    error: Exception | None = None  # It is raised later, in a collective, so that it reaches all ranks.


def find_tensors(checkpoint: dict[str, Any]) -> CheckpointContents | Exception:
    """Find the tensors of a checkpoint. All ranks call this together, from the main thread.

    An error in the search is returned, so that a later step can raise it on all ranks.
    """
    try:
        contents = CheckpointContents(checkpoint)
    except Exception as error:
        return error
    contents.gather_views()
    return contents


def snapshot(contents: CheckpointContents | Exception, format: Format, rank: int) -> Snapshot:
    """Pickle the checkpoint, without copying its tensors. As under DDP, it is rank 0's dictionary that is saved."""
    if rank or isinstance(contents, Exception):
        return _shards_only(contents)
    try:
        root = contents.pickle(contents.checkpoint)
        values = list(flatten(contents, contents.checkpoint)) if format == "distributed" else None
    except Exception as error:
        return Snapshot(error=error)
    return replace(_shards_only(contents), plain_storages=contents.plain_storages, root=root, values=values)


def write(host_group: HostGroup, local: Snapshot, path: Path | str) -> None:
    """Write the snapshots of all ranks to the path that rank 0 gives. This is a collective, on any thread."""
    task, path = begin(host_group, "save", path)
    sources = _agree_on_sources(task, local)
    root, values = task.on_rank_zero(lambda: (local.root, local.values))
    assert root is not None
    if values is None:
        write_file(task, sources, sources.archive(root), path)
    else:
        write_folder(task, sources, root, values, path)


def gather_full_checkpoint(task: Task, contents: CheckpointContents | Exception) -> dict[str, Any]:
    """On rank 0, return the checkpoint with a full CPU tensor for each sharded one. Elsewhere, return `{}`."""
    sources = _agree_on_sources(task, _shards_only(contents))
    assert isinstance(contents, CheckpointContents)
    # Allocate first. If rank 0 ran out of memory during the transfer, the other ranks would be left waiting.
    infos = sources.sharded if task.host_group.rank == 0 else []
    full_tensors = task.run_locally(lambda: [torch.empty(info.shape, dtype=info.dtype, device="cpu") for info in infos])
    task.run_locally(lambda: _gather(sources, full_tensors))
    return task.run_locally(lambda: _substitute(contents, full_tensors) if task.host_group.rank == 0 else {})


def _shards_only(contents: CheckpointContents | Exception) -> Snapshot:
    if isinstance(contents, Exception):
        return Snapshot(error=contents)
    return Snapshot(sharded=contents.sharded, local_shards=contents.local_shards)


def _agree_on_sources(task: Task, local: Snapshot) -> Sources:
    """Raise the error of any rank's snapshot, and number this rank's shards as rank 0 does."""

    def check() -> None:
        if local.error is not None:
            raise local.error

    task.run_locally(check)
    sharded, plain_sizes = task.on_rank_zero(lambda: (local.sharded, [len(plain) for plain in local.plain_storages]))
    local_shards = task.run_locally(lambda: match_local_shards(sharded, local.sharded, local.local_shards))
    return Sources(task.host_group, sharded, plain_sizes, [*local_shards, *local.plain_storages])


def _gather(sources: Sources, full_tensors: list[torch.Tensor]) -> None:
    """Fill rank 0's full tensors from the shards of all ranks."""
    for source in range(len(sources.sharded)):
        if sources.host_group.rank != 0:
            sources.send([sources.whole(source)])
            continue
        position = 0
        for block in sources.collect(sources.whole(source)):
            memoryview_of(full_tensors[source])[position : position + len(block)] = block
            position += len(block)


def _substitute(contents: CheckpointContents, full_tensors: list[torch.Tensor]) -> dict[str, Any]:
    """Return a deep copy of the checkpoint with full tensors instead of sharded ones. Plain tensors are shared."""

    def to_plain(tensor: torch.Tensor) -> torch.Tensor:
        if is_wrapper(tensor):
            return map_inner(tensor, lambda _, inner: to_plain(inner))
        if not isinstance(tensor, ShardedTensor):
            return tensor
        full = contents.gathered[id(tensor)] if tensor.is_view else full_tensors[contents.source_of(tensor)]
        full = full.reshape(tensor.shape)
        return torch.nn.Parameter(full, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else full

    return copy.deepcopy(contents.checkpoint, {id(tensor): to_plain(tensor) for tensor in contents.tensors})
