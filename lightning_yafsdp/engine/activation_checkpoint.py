"""Activation checkpointing: run a layer without saving its activations, and run it again in backward."""

import copy
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_yafsdp._torch_compat import buffer_table, tree_leaves, version
from lightning_yafsdp.comm.context import CommContext

_DEPTH = 6  # How deep the containers and objects among a layer's arguments are searched for a cache.
_SHARED = (torch.Tensor, type, types.FunctionType, types.MethodType, types.ModuleType, Exception)

Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]
Observer = Callable[[torch.Tensor], None]
Entry = tuple[dict[str, Any], str, Any]  # a table of a module, a key, and a value for it


class RecomputePolicy(NamedTuple):
    """Decides which calls of one layer are recomputed."""

    applies: Callable[[Any], bool]  # It is given the call's arguments.
    observer: Callable[[], Observer | None]  # It returns the function to tell of each activation that the call saves.


ALWAYS_RECOMPUTE = RecomputePolicy(lambda _: True, lambda: None)


def call_with_recompute(call: Call, holders: list[nn.Module], comm: CommContext, args: Any, kwargs: Any) -> Any:
    """The second run gets the arguments, module buffers and modes as the first found them, and its changes to them are
    dropped. So a key-value cache is filled once, and running statistics move once. torch restores RNG and autocast."""
    arguments = _snapshot((args, kwargs), {}, _DEPTH)
    inputs = _Inputs(tree_leaves((args, kwargs)), type(holders[0]).__name__)
    state: list[Entry] = [(table, "training", table["training"]) for table in map(vars, holders) if "training" in table]
    for table in map(buffer_table, holders):
        state += [(table, key, buffer.clone()) for key, buffer in table.items() if buffer is not None]
    first, stream = [(args, kwargs)], comm.streams.current()

    def run(_: torch.Tensor) -> Any:
        if first:
            return call(*first.pop())
        # Backward may ask from a stream that the layer has forked. The layer's own waits assume that it starts here.
        with _restored(state), comm.streams.computing_on(stream):
            return call(*_snapshot(arguments, inputs.replacements(), _DEPTH))

    # The tensor tells torch whose RNG to restore.
    result = checkpoint(run, torch.empty(0, device=comm.device), use_reentrant=False)
    inputs.drop_needless_copies()
    return result


class _Inputs:
    """A layer may change its input in place, as `ReLU(inplace=True)` does. That shows only afterwards, so activations
    are copied before each call."""

    def __init__(self, leaves: list[Any], layer: str) -> None:
        self._layer = layer
        self._versions = {t: version(t) for t in leaves if isinstance(t, torch.Tensor) and not t.is_inference()}
        self._copies = {t: t.detach().clone() for t in self._versions if not t.is_leaf}

    def drop_needless_copies(self) -> None:
        self._copies = {t: old for t, old in self._copies.items() if version(t) != self._versions[t]}

    def replacements(self) -> dict[int, Any]:
        """Copies of the changed inputs, by their id. They are not leaves, which autograd would not let it change."""
        for tensor, seen in self._versions.items():
            if version(tensor) != seen and tensor not in self._copies:
                raise RuntimeError(
                    f"An input of {self._layer}, of shape {tuple(tensor.shape)}, was changed in place, so "
                    "activation_checkpointing cannot run that layer again. Write `x = x + layer(x)` rather than "
                    "`x += layer(x)`, or pass the layer a `.clone()`."
                )
        return {id(tensor): old.detach().requires_grad_().clone() for tensor, old in self._copies.items()}


@contextmanager
def _restored(state: list[Entry]) -> Iterator[None]:
    """Put the recorded values back into the modules for the duration of the block."""
    current = [table[key] for table, key, _ in state]
    for table, key, old in state:
        table[key] = old.clone() if isinstance(old, torch.Tensor) else old
    try:
        yield
    finally:
        for (table, key, _), value in zip(state, current, strict=True):
            table[key] = value


def _snapshot(value: Any, memo: dict[int, Any], depth: int) -> Any:
    """A copy of the containers and plain objects that shares their tensors."""
    if id(value) in memo:
        return memo[id(value)]
    if depth == 0 or _is_shared(value):
        return value
    if isinstance(value, tuple):
        items = [_snapshot(item, memo, depth - 1) for item in value]
        if all(item is old for item, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not isinstance(value, list | dict | set) and not hasattr(value, "__dict__") and not _slots(type(value)):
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
        for name in _slots(type(value)):
            if hasattr(value, name):
                object.__setattr__(result, name, _snapshot(getattr(value, name), memo, depth - 1))
    return result


def _is_shared(value: Any) -> bool:
    if isinstance(value, nn.Module):  # One without parameters may be a cache.
        return next(value.parameters(), None) is not None
    return isinstance(value, _SHARED) or hasattr(value, "__del__")


def _slots(cls: type) -> list[str]:
    members = [member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
    return [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]
