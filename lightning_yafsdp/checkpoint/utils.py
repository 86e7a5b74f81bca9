"""Helpers that saving and loading share: the bytes of a tensor, and the values in a nested checkpoint dictionary."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_yafsdp.tensor.subclasses import inner_tensors, is_wrapper

# The number of bytes moved at a time. It is enough to hide the cost of a call, and fits in the CPU's cache.
BLOCK = 4 << 20

Keys = tuple[str | int, ...]  # the dictionary keys and list indices that lead to a value


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the memory of a contiguous tensor as a vector of bytes on the same device, without copying it."""
    if not tensor.numel():
        return torch.empty(0, dtype=torch.uint8, device=tensor.device)
    assert tensor.is_contiguous()
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def memoryview_of(tensor: torch.Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor, without copying it."""
    return bytes_of(tensor).numpy().data


def leaves(value: Any, keys: Keys = (), ancestors: tuple[int, ...] = ()) -> Iterator[tuple[Keys, Any]]:
    """Yield each value in nested dictionaries, lists and tuples that string and integer keys lead to, with its keys.

    Unlike torch's pytree functions, this enters every subclass of those containers, and tolerates cycles. After
    a tensor that consists of inner tensors, it yields those too.
    """
    if is_wrapper(value):
        yield keys, value
        yield from (((*keys, name), inner) for name, inner in inner_tensors(value))
    elif not isinstance(value, dict | list | tuple):
        yield keys, value
    elif id(value) not in ancestors:  # A container may contain itself.
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str | int):
                yield from leaves(child, (*keys, key), (*ancestors, id(value)))


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Enclose code that makes several objects for each tensor. Each collection would go through all of them again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))
