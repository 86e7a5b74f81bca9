"""Recipes for plain meta tensors, which keep no record of what the constructor did to them.

The module's initialisers run on deferred stand-ins, so nothing else is changed, and it shows what they wrote. One
trace of the constructor does remain: torch counts in-place writes, even on meta. A tensor that was written more often
than its initialisers explain would come out different, so it is refused.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn

from lightning_yafsdp.checkpoint.fill.deferred import Deferred, dress
from lightning_yafsdp.checkpoint.fill.holdings import map_tensors, named_tensors
from lightning_yafsdp.checkpoint.fill.recipe import Recipe, seeded
from lightning_yafsdp.checkpoint.fill.recording import empty_init

_METHODS = ("reset_parameters", "_reset_parameters", "init_weights")


def count_writes(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@dataclass(slots=True)
class Initialised:
    """What the initialisers made of the tensors that were asked for. Those they left alone are in neither table."""

    values: dict[str, Recipe | torch.Tensor] = field(default_factory=dict)
    unexplained: list[str] = field(default_factory=list)


def run_initialisers(module: nn.Module, writes: dict[str, int], seed: int) -> Initialised:
    """Initialise the named tensors, each of which the constructor wrote to so many times."""
    found = Initialised()
    with _stand_ins(module) as before, seeded(seed), torch.no_grad(), torch.device("cpu"), empty_init():
        skipped_on_meta: Counter[int] = Counter()
        for owner in _owners(module, "", {_parent(name, depth) for name in writes for depth in _depths(name)}):
            _initialise(owner, skipped_on_meta)
        after = named_tensors(module)
        for name, count in writes.items():
            tensor = after.get(name, before[name])
            recipe = tensor.recipe() if isinstance(tensor, Deferred) else None
            if tensor.is_meta or tensor.shape != before[name].shape or (recipe and recipe.is_blank()):
                continue
            explained = count_writes(tensor) - skipped_on_meta[id(tensor)] or count_writes(tensor)
            if count > explained and tensor is before[name]:
                found.unexplained.append(name)
            else:
                found.values[name] = recipe or (tensor.settle() if isinstance(tensor, Deferred) else tensor.detach())
    return found


def _depths(name: str) -> range:
    return range(name.count(".") + 1)


def _parent(name: str, depth: int) -> str:
    return ".".join(name.split(".")[:depth])


def _owners(module: nn.Module, path: str, wanted: Collection[str]) -> Iterator[nn.Module]:
    """The wanted modules, children before their parents, as their constructors finished."""
    for name, child in module.named_children():
        if (child_path := f"{path}.{name}" if path else name) in wanted:
            yield from _owners(child, child_path, wanted)
    yield module


def _initialise(owner: nn.Module, skipped_on_meta: Counter[int]) -> None:
    # Look on the class: wrappers such as peft's pass unknown attributes on to the model inside them.
    if hasattr(type(owner), "initialize_weights") and hasattr(type(owner), "_init_weights"):
        _initialise_transformers_model(owner, skipped_on_meta)
        return
    for name in _METHODS:
        if hasattr(type(owner), name) and _takes_no_arguments(method := getattr(owner, name)):
            method()


def _initialise_transformers_model(model: nn.Module, skipped_on_meta: Counter[int]) -> None:
    tensors = [*model.parameters(), *model.buffers()]
    skipped_on_meta.subtract({id(tensor): count_writes(tensor) for tensor in tensors})
    model.initialize_weights()  # type: ignore[operator]
    skipped_on_meta.update({id(tensor): count_writes(tensor) for tensor in tensors})


def _takes_no_arguments(method: Callable[..., object]) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    return True


@contextmanager
def _stand_ins(module: nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Put a blank deferred tensor in the place of every tensor for a while."""
    originals = named_tensors(module)
    stand_ins = {
        id(tensor): dress(Deferred.blank(tensor), isinstance(tensor, nn.Parameter), tensor.requires_grad, {})
        for tensor in originals.values()
    }
    map_tensors(module, lambda _, tensor: stand_ins.get(id(tensor), tensor))
    by_stand_in = {id(stand_ins[id(tensor)]): tensor for tensor in originals.values()}
    try:
        yield named_tensors(module)
    finally:
        map_tensors(module, lambda name, tensor: originals.get(name, by_stand_in.get(id(tensor), tensor)))
