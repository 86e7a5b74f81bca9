"""Tensors as raw bytes."""

import contextlib
import mmap

import torch

BLOCK = 4 << 20  # Bytes moved at a time: enough to hide a call's cost, few enough to stay in the processor's cache.


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a contiguous tensor, as a vector of bytes on the same device."""
    if not tensor.numel():
        return torch.empty(0, dtype=torch.uint8, device=tensor.device)
    assert tensor.is_contiguous()
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def window(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return bytes_of(tensor).numpy().data


def allocate(size: int) -> torch.Tensor:
    """Uninitialised bytes on the CPU. Large runs ask for huge pages, which are several times quicker to first touch."""
    if size < BLOCK or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)
