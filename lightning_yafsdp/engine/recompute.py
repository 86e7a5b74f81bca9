"""Run a layer without keeping its activations, and again in backward, as it ran the first time."""

import copy
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from lightning_yafsdp.tensor.private import buffer_table

_DEPTH = 6  # of the containers and objects among a layer's arguments in which a cache is looked for
_SHARED = (torch.Tensor, nn.Module, type, types.FunctionType, types.MethodType, types.ModuleType, Exception)

Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def recomputed(call: Call, holders: list[nn.Module], device: torch.device, args: Any, kwargs: Any) -> Any:
    """The second run gets the arguments and module buffers as the first found them, and its changes to them are
    dropped. So a key-value cache is filled once, and running statistics move once. torch restores RNG and autocast."""
    arguments = _snapshot((args, kwargs), {}, _DEPTH)
    buffers = [
        (table, key, b.clone()) for table in map(buffer_table, holders) for key, b in table.items() if b is not None
    ]
    first = [(args, kwargs)]

    def run(*_: torch.Tensor) -> Any:
        if first:
            return call(*first.pop())
        with _in_place_of_buffers(buffers):
            return call(*_snapshot(arguments, {}, _DEPTH))

    # These let torch check that the inputs stay unchanged, and tell it whose RNG to restore.
    inputs = [
        leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and not leaf.is_inference()
    ]
    return checkpoint(run, torch.empty(0, device=device), *inputs, use_reentrant=False)


@contextmanager
def _in_place_of_buffers(buffers: list[tuple[dict[str, Any], str, torch.Tensor]]) -> Iterator[None]:
    current = [table[key] for table, key, _ in buffers]
    for table, key, old in buffers:
        table[key] = old.clone()
    try:
        yield
    finally:
        for (table, key, _), buffer in zip(buffers, current, strict=True):
            table[key] = buffer


def _snapshot(value: Any, memo: dict[int, Any], depth: int) -> Any:
    """A copy of the containers and plain objects that shares their tensors."""
    if id(value) in memo:
        return memo[id(value)]
    if depth == 0 or isinstance(value, _SHARED) or hasattr(value, "__del__"):
        return value
    if isinstance(value, tuple):
        items = [_snapshot(item, memo, depth - 1) for item in value]
        if all(item is old for item, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not isinstance(value, list | dict | set) and not hasattr(value, "__dict__"):
        return value
    try:
        result = memo[id(value)] = copy.copy(value)
    except TypeError:  # It cannot be copied, as a process group can't.
        return value
    if result is not value:
        if isinstance(value, list | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                result[key] = _snapshot(item, memo, depth - 1)
        for name, item in getattr(value, "__dict__", {}).items():
            vars(result)[name] = _snapshot(item, memo, depth - 1)
    return result
