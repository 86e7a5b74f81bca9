"""Tensors as raw bytes."""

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
