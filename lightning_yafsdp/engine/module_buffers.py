"""Module buffers, such as running statistics, are not sharded. Rank 0's are broadcast whenever DDP would do so.

Most buffers are constant, as the frequencies of a rotary embedding are. The broadcast is left out if no rank has
written to a buffer, or replaced one, since the last. A tensor's version misses writes through `.data`, and those of
batch normalization. On the CPU the values are compared. On a GPU that would make the host wait, so there each buffer's
storage is marked as copy-on-write, a mark that torch removes when anything asks for write access.
"""

import torch
from torch import nn

from lightning_yafsdp._torch_compat import (
    buffer_table,
    ignored_by_ddp,
    is_unwritten,
    watch_for_writes,
    without_dispatch_modes,
)
from lightning_yafsdp.comm.collectives import as_bytes
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.tensor import ShardedTensor

_ALIGNMENT = 16  # bytes


class ModuleBuffers:
    """Broadcasts all buffers of a module in one collective."""

    def __init__(self, root: nn.Module, comm: CommContext) -> None:
        self._comm = comm
        self._ignored = ignored_by_ddp(root)
        self._tables = [(f"{name}." if name else "", buffer_table(module)) for name, module in root.named_modules()]
        self._staging = comm.allocate(0, torch.uint8)
        # These describe the last broadcast: its parts of the staging memory, and the buffers that were marked after it.
        self._parts: list[torch.Tensor] = []
        self._marked: list[tuple[torch.Tensor, torch.UntypedStorage]] = []

    def current(self) -> list[torch.Tensor]:
        named = ((prefix + key, buffer) for prefix, table in self._tables if table for key, buffer in table.items())
        return list(dict.fromkeys(buffer for name, buffer in named if buffer is not None and name not in self._ignored))

    def status(self) -> tuple[str, bool]:
        """Return a description that must be the same on all ranks, and whether this rank needs a broadcast."""
        buffers = self._dense()
        if self._staging.is_cpu:
            is_constant = len(buffers) == len(self._parts) and all(map(_has_bytes, buffers, self._parts))
        else:
            is_constant = len(buffers) == len(self._marked) and all(
                buffer is old and buffer.untyped_storage() is storage and is_unwritten(buffer)
                for buffer, (old, storage) in zip(buffers, self._marked, strict=True)
            )
        return f"{len(buffers)} module buffers of {sum(_sizes(buffers))} bytes", not is_constant

    def broadcast(self) -> None:
        """All ranks must call this, right after a barrier at which they have compared their `status`."""
        buffers, before = self._dense(), [len(part) for part in self._parts]
        self._parts, self._marked = [], []
        if not buffers:
            return
        sizes = _sizes(buffers)
        if self._staging.numel() != sum(sizes):
            self._staging = self._comm.allocate(sum(sizes), torch.uint8)
        parts = [part[: buffer.nbytes] for part, buffer in zip(self._staging.split(sizes), buffers, strict=True)]
        staged = [part.view(buffer.dtype).view(buffer.shape) for part, buffer in zip(parts, buffers, strict=True)]
        # Inference mode can write to both kinds of tensor, and a write through `.data` invalidates no graph.
        with torch.inference_mode():
            for part, buffer in zip(staged, buffers, strict=True) if self._comm.rank == 0 else ():
                part.copy_(buffer)
            self._comm.broadcast(self._staging, "rank 0's module buffers")
            for part, buffer in zip(staged, buffers, strict=True) if self._comm.rank > 0 else ():
                buffer.data.copy_(part)
        self._parts = parts
        # In torch 2.13 a marked storage cannot grow. Quantization's observers start with the shape [1], and then do.
        may_grow = before != [len(part) for part in parts] or any(buffer.shape == (1,) for buffer in buffers)
        if not (self._staging.is_cpu or may_grow) and all(map(watch_for_writes, buffers)):
            self._marked = [(buffer, buffer.untyped_storage()) for buffer in buffers]

    def _dense(self) -> list[torch.Tensor]:
        dense = (buffer for buffer in self.current() if buffer.layout == torch.strided and buffer.numel())
        return [buffer for buffer in dense if not isinstance(buffer, ShardedTensor)]


def _has_bytes(buffer: torch.Tensor, expected: torch.Tensor) -> bool:
    if type(buffer) is not torch.Tensor or not buffer.is_cpu:
        return False
    with without_dispatch_modes():
        dense = buffer.detach().resolve_conj().contiguous()
        return torch.equal(as_bytes(dense.as_strided([dense.numel()], [1])), expected)


def _sizes(buffers: list[torch.Tensor]) -> list[int]:
    return [-(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT for buffer in buffers]


def track(root: nn.Module, comm: CommContext) -> ModuleBuffers | None:
    """Return None if the module has no buffers. As under DDP, buffers that appear later are then not broadcast."""
    buffers = ModuleBuffers(root, comm)
    return buffers if buffers.current() and comm.mesh.world_size > 1 else None


def unshard(root: nn.Module) -> None:
    """A buffer that was computed from a parameter during the run is sharded like that parameter."""
    for table in map(buffer_table, root.modules()):
        for key, buffer in table.items():
            if isinstance(buffer, ShardedTensor):
                table[key] = buffer.unsharded().cpu()
