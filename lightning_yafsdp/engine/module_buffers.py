"""Module buffers stay whole, and follow rank 0's when they would under DDP."""

import torch
from torch import nn

from lightning_yafsdp.comm.network import Network
from lightning_yafsdp.comm.votes import Kind
from lightning_yafsdp.engine.private import ignored_by_ddp
from lightning_yafsdp.engine.schedule import Schedule
from lightning_yafsdp.engine.state import allocate
from lightning_yafsdp.tensor import Sharded
from lightning_yafsdp.tensor.private import buffer_table

_ALIGNMENT = 16  # bytes


class ModuleBuffers:
    def __init__(self, root: nn.Module, schedule: Schedule, network: Network) -> None:
        self._root, self._schedule, self._network = root, schedule, network
        self._ignored = ignored_by_ddp(root)
        self._tables = [(f"{name}." if name else "", buffer_table(module)) for name, module in root.named_modules()]
        if not self._current():  # DDP takes up buffers that appear later only if there were some from the start.
            self._tables = []
        self._staging = allocate(0, torch.uint8, network.device)

    def make_whole(self) -> None:
        """A buffer that was computed from a weight during the run is sharded like it."""
        for table in map(buffer_table, self._root.modules()):
            for key, buffer in table.items():
                if isinstance(buffer, Sharded):
                    table[key] = buffer.whole().cpu()

    def follow_rank_zero(self) -> None:
        buffers = [b for b in self._current() if b.layout == torch.strided and b.numel() and not isinstance(b, Sharded)]
        if not buffers or self._network.groups.world_size == 1:
            return
        sizes = [-(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT for buffer in buffers]
        self._schedule.ask(Kind.MEETING, f"sharing {len(buffers)} module buffers of {sum(sizes)} bytes")
        if self._staging.numel() != sum(sizes):
            self._staging = allocate(sum(sizes), torch.uint8, self._network.device)
        parts = zip(self._staging.split(sizes), buffers, strict=True)
        staged = [part[: buffer.nbytes].view(buffer.dtype).view(buffer.shape) for part, buffer in parts]
        # Under inference mode both kinds of tensor can be written, and through `.data` no graph minds.
        with torch.inference_mode():
            for part, buffer in zip(staged, buffers, strict=True) if self._network.rank == 0 else ():
                part.copy_(buffer)
            self._network.broadcast(self._staging, "rank 0's module buffers")
            for part, buffer in zip(staged, buffers, strict=True) if self._network.rank > 0 else ():
                buffer.data.copy_(part)

    def _current(self) -> list[torch.Tensor]:
        named = ((prefix + key, buffer) for prefix, table in self._tables if table for key, buffer in table.items())
        return list(dict.fromkeys(buffer for name, buffer in named if buffer is not None and name not in self._ignored))
