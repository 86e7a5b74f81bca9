"""Activation checkpointing: run a layer without saving its activations, and run it again in backward."""

import copy
import random
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_yafsdp._torch_compat import (
    buffer_table,
    tree_leaves,
    version,
    without_dispatch_modes,
    without_early_stop,
)
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY

_DEPTH = 6  # How deep the containers and objects among a layer's arguments are searched for a cache.
_SHARED = (torch.Tensor, type, types.FunctionType, types.MethodType, types.ModuleType, Exception)

_SIMPLE = (bool, int, float, type(None))  # Attributes of these types are flags, counters and empty caches.
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]
Observer = Callable[[torch.Tensor], None]
Entry = tuple[dict[str, Any], str, Any]  # a table of a module, a key, and a value for it


class RecomputePolicy(NamedTuple):
    """Decides which calls of one layer are recomputed."""

    applies: Callable[[Any], bool]  # It is given the call's arguments.
    observer: Callable[[], Observer | None]  # It returns the function to tell of each activation that the call saves.


ALWAYS_RECOMPUTE = RecomputePolicy(lambda _: True, lambda: None)


def call_with_recompute(call: Call, holders: list[nn.Module], comm: CommContext, args: Any, kwargs: Any) -> Any:
    """The second run gets the arguments, module buffers, simple attributes and random generators as the first found
    them, and its changes to them are dropped. So a key-value cache is filled once, and running statistics move once.
    torch restores its default generators and autocast."""
    arguments = _snapshot((args, kwargs), {}, _DEPTH)
    leaves = tree_leaves((args, kwargs))
    inputs = _Inputs(leaves, type(holders[0]).__name__)
    attributes = [(table, key, value) for table in map(vars, holders) for key, value in table.items()]
    state: list[Entry] = [entry for entry in attributes if type(entry[2]) in _SIMPLE]
    generators = _generator_states([*leaves, *(value for _, _, value in attributes)])
    for table in map(buffer_table, holders):
        state += [(table, key, buffer.clone()) for key, buffer in table.items() if buffer is not None]
    first, stream = [(args, kwargs)], comm.streams.current()
    to_the_end: Callable[[], Any] = without_early_stop

    def run(_: torch.Tensor) -> Any:
        if first:
            return call(*first.pop())
        # Backward may ask from a stream that the layer has forked. The layer's own waits assume that it starts here.
        with _restored(state), _rewound(generators), comm.streams.computing_on(stream), to_the_end():
            return call(*_snapshot(arguments, inputs.replacements(), _DEPTH))

    rng_before = default_rng_state(comm.device)
    # The tensor tells torch whose RNG to restore.
    result = checkpoint(run, torch.empty(0, device=comm.device), use_reentrant=False)
    # torch stops a recomputation at the last tensor that is saved, but RReLU draws its noise after that was saved.
    with without_dispatch_modes():
        if torch.equal(default_rng_state(comm.device), rng_before):
            to_the_end = nullcontext
    inputs.drop_needless_copies()
    return result


def default_rng_state(device: torch.device) -> torch.Tensor:
    """The result is on the host."""
    with without_dispatch_modes():
        return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _generator_states(candidates: list[Any]) -> list[tuple[Any, Any]]:
    """Return Python's and NumPy's global generators, and those among the candidates, each with its state."""
    own = [value for value in candidates if isinstance(value, _GENERATORS) and type(value) is not random.SystemRandom]
    return [(generator, _get_state(generator)) for generator in (random, np.random, *own)]


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.setstate(state) if hasattr(generator, "setstate") else generator.set_state(state)


@contextmanager
def _rewound(states: list[tuple[Any, Any]]) -> Iterator[None]:
    current = [(generator, _get_state(generator)) for generator, _ in states]
    for generator, state in states:
        _set_state(generator, state)
    try:
        yield
    finally:
        for generator, state in current:
            _set_state(generator, state)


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
                    f"`x += layer(x)`, or pass the layer a `.clone()`. {SEE_COMPATIBILITY}"
                )
        return {id(tensor): old.detach().requires_grad_().clone() for tensor, old in self._copies.items()}


@contextmanager
def _restored(state: list[Entry]) -> Iterator[None]:
    """Put the recorded values back into the modules for the duration of the block."""
    current = [table.get(key, old) for table, key, old in state]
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
