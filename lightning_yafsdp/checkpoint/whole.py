"""A checkpoint of whole, plain tensors on rank 0, for a user's own CheckpointIO."""

import copy
from typing import Any

import torch

from lightning_yafsdp.checkpoint.agree import Task
from lightning_yafsdp.checkpoint.contents import Contents
from lightning_yafsdp.checkpoint.memory import window
from lightning_yafsdp.checkpoint.save import Snapshot, agree_on_sources
from lightning_yafsdp.checkpoint.sources import Sources
from lightning_yafsdp.tensor import Sharded


def make_whole(task: Task, contents: Contents | Exception) -> dict[str, Any]:
    """Give rank 0 its checkpoint with a plain, whole CPU tensor for each sharded one. Other ranks get nothing."""
    if isinstance(contents, Exception):
        taken = Snapshot(error=contents)
    else:
        taken = Snapshot(entries=contents.entries, pieces=contents.locals)
    sources = agree_on_sources(task, taken)
    assert isinstance(contents, Contents)
    # Allocate first: a rank 0 that ran out of memory half way would leave the senders waiting.
    shapes = sources.entries if task.team.rank == 0 else []
    wholes = task.privately(lambda: [torch.empty(entry.shape, dtype=entry.dtype, device="cpu") for entry in shapes])
    task.everywhere(lambda: _gather(sources, wholes))
    return task.privately(lambda: _substitute(contents, wholes) if task.team.rank == 0 else {})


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
