"""Helpers that saving and loading share: the bytes of a tensor, and the values in a nested checkpoint dictionary."""

import gc
import json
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


def other_kind_of_file(head: bytes) -> str | None:
    """Say what a file is, and what to do, if its first 64 bytes show a kind that people mistake for weights."""
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, and not the file itself. Run `git lfs pull`."
    if head[4:10] == b'\0\0\0\0{"':
        return "it is a safetensors file, which has weights alone. Open it with load_pretrained or from_pretrained."
    if head.decode(json.detect_encoding(head), "ignore").lstrip().startswith(("{", "[")):
        return "it is a JSON file. Give the checkpoint's file or folder."
    return None


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))
