"""Module buffers, such as running statistics, are not sharded. Rank 0's are broadcast whenever DDP would do so."""

import torch
from torch import nn

from lightning_yafsdp._torch_compat import buffer_table, ignored_by_ddp
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.engine.scheduler import Scheduler
from lightning_yafsdp.tensor import ShardedTensor

_ALIGNMENT = 16  # bytes


class ModuleBuffers:
    """Broadcasts all buffers of a module in one collective."""

    def __init__(self, root: nn.Module, scheduler: Scheduler, comm: CommContext) -> None:
        self._scheduler, self._comm = scheduler, comm
        self._ignored = ignored_by_ddp(root)
        self._tables = [(f"{name}." if name else "", buffer_table(module)) for name, module in root.named_modules()]
        self._staging = comm.allocate(0, torch.uint8)

    def current(self) -> list[torch.Tensor]:
        named = ((prefix + key, buffer) for prefix, table in self._tables if table for key, buffer in table.items())
        return list(dict.fromkeys(buffer for name, buffer in named if buffer is not None and name not in self._ignored))

    def broadcast(self) -> None:
        dense = [buffer for buffer in self.current() if buffer.layout == torch.strided and buffer.numel()]
        buffers = [buffer for buffer in dense if not isinstance(buffer, ShardedTensor)]
        if not buffers or self._comm.mesh.world_size == 1:
            return
        sizes = [-(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT for buffer in buffers]
        self._scheduler.barrier(f"broadcasting {len(buffers)} module buffers of {sum(sizes)} bytes")
        if self._staging.numel() != sum(sizes):
            self._staging = self._comm.allocate(sum(sizes), torch.uint8)
        parts = zip(self._staging.split(sizes), buffers, strict=True)
        staged = [part[: buffer.nbytes].view(buffer.dtype).view(buffer.shape) for part, buffer in parts]
        # Inference mode can write to both kinds of tensor, and a write through `.data` invalidates no graph.
        with torch.inference_mode():
            for part, buffer in zip(staged, buffers, strict=True) if self._comm.rank == 0 else ():
                part.copy_(buffer)
            self._comm.broadcast(self._staging, "rank 0's module buffers")
            for part, buffer in zip(staged, buffers, strict=True) if self._comm.rank > 0 else ():
                buffer.data.copy_(part)


def track(root: nn.Module, scheduler: Scheduler, comm: CommContext) -> ModuleBuffers | None:
    """Return None if the module has no buffers. As under DDP, buffers that appear later are then not broadcast."""
    buffers = ModuleBuffers(root, scheduler, comm)
    return buffers if buffers.current() else None


def unshard(root: nn.Module) -> None:
    """A buffer that was computed from a parameter during the run is sharded like that parameter."""
    for table in map(buffer_table, root.modules()):
        for key, buffer in table.items():
            if isinstance(buffer, ShardedTensor):
                table[key] = buffer.unsharded().cpu()
