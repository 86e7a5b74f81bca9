"""Messages between the hosts of all ranks, for work outside the schedule, such as checkpoints."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_yafsdp.plan.mesh import Mesh

T = TypeVar("T")

FOREVER = timedelta(days=365)  # for a wait to which the group's timeout must not apply


@dataclass(frozen=True, kw_only=True, slots=True)
class HostGroup:
    """All ranks, on a gloo group that nothing else uses. One thread at a time may use it, with tensors on the CPU."""

    group: dist.ProcessGroup
    rank: int
    mesh: Mesh
    is_temporary: bool = False  # Outside a run, the group is destroyed at the end of the block that made it.

    @property
    def size(self) -> int:
        return self.mesh.world_size

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, value: T, src: int = 0) -> T:
        box = [value]
        dist.broadcast_object_list(box, src, group=self.group)
        return box[0]

    def send(self, tensor: torch.Tensor, dst: int, tag: int = 0) -> None:
        dist.send(tensor, dst, group=self.group, tag=tag)

    def recv(self, tensor: torch.Tensor, src: int, tag: int = 0) -> None:
        dist.recv(tensor, src, group=self.group, tag=tag)
