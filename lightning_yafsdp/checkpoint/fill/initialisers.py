"""Recipes for plain meta tensors, which keep no record of what the constructor did to them.

The module's initialisers run on deferred stand-ins, so nothing else is changed, and it shows what they wrote. One
trace of the constructor does remain: torch counts in-place writes, even on meta. A tensor that was written more often
than its initialisers explain would come out different, so it is refused.
"""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import nn

from lightning_yafsdp.checkpoint.fill.deferred import Deferred, dress
from lightning_yafsdp.checkpoint.fill.holdings import group_ties, map_tensors, named_tensors
from lightning_yafsdp.checkpoint.fill.recipe import Recipe, seeded
from lightning_yafsdp.checkpoint.fill.recording import empty_init
from lightning_yafsdp.tensor.private import version

_METHODS = ("reset_parameters", "_reset_parameters", "init_weights")


def count_writes(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else version(tensor)


@dataclass(slots=True)
class Initialised:
    """What the initialisers made of the tensors that were asked for. Those they left alone are in neither table."""

    values: dict[str, Recipe | torch.Tensor] = field(default_factory=dict)
    unexplained: list[str] = field(default_factory=list)


def run_initialisers(module: nn.Module, writes: dict[str, int], seed: int) -> Initialised:
    """Initialise the named tensors, each of which the constructor wrote to so many times."""
    names = [name for names, _ in group_ties(named_tensors(module)) if names[0] in writes for name in names]
    paths = {".".join(name.split(".")[:depth]) for name in names for depth in range(name.count(".") + 1)}
    found, trace = Initialised(), _Trace(paths)
    with _stand_ins(module) as before, seeded(seed), torch.no_grad(), torch.device("cpu"), empty_init():
        trace.initialise(module)
        after = named_tensors(module)
        for name, count in writes.items():
            tensor = after.get(name, before[name])
            recipe = _recipe(tensor)
            if tensor.is_meta or tensor.shape != before[name].shape or (recipe and recipe.is_blank()):
                continue
            if tensor is before[name] and not trace.explains(tensor, count):
                found.unexplained.append(name)
            else:
                found.values[name] = recipe or (tensor.settle() if isinstance(tensor, Deferred) else tensor.detach())
    return found


class _Trace:
    """Calls initialisers, and keeps track of what they write. Tensors go by their ids."""

    def __init__(self, paths: Collection[str]) -> None:
        self._paths = paths
        self._skipped_on_meta: Counter[int] = Counter()
        self._rivals: defaultdict[int, set[type]] = defaultdict(set)

    def initialise(self, module: nn.Module, path: str = "") -> None:
        """Children before their parents, as their constructors finished."""
        # Look on the class: wrappers such as peft's pass unknown attributes on to the model inside them.
        from_transformers = all(hasattr(type(module), name) for name in ("initialize_weights", "_init_weights"))
        with _untied(module) if from_transformers else nullcontext():
            for name, child in module.named_children():
                if (child_path := f"{path}.{name}" if path else name) in self._paths:
                    self.initialise(child, child_path)
            for name in ("initialize_weights",) if from_transformers else _METHODS:
                if hasattr(type(module), name) and _takes_no_arguments(method := getattr(module, name)):
                    self._call(module, method, skipped_on_meta=from_transformers)

    def _call(self, module: nn.Module, method: Callable[[], object], *, skipped_on_meta: bool) -> None:
        own = {id(tensor) for tensor in module.parameters(recurse=False)}
        states = [(t, _recipe(t), count_writes(t)) for t in (*module.parameters(), *module.buffers())]
        method()
        for tensor, recipe, count in states:
            if skipped_on_meta:
                self._skipped_on_meta[id(tensor)] += count_writes(tensor) - count
            if _recipe(tensor) != recipe:
                # Of two layers that share a weight, either may have given it to the other. A parent settles that.
                rivals = self._rivals[id(tensor)] if id(tensor) in own else set()
                self._rivals[id(tensor)] = rivals | {type(module)}

    def explains(self, tensor: torch.Tensor, writes: int) -> bool:
        repeated = count_writes(tensor) - self._skipped_on_meta[id(tensor)] or count_writes(tensor)
        return writes <= repeated and len(self._rivals[id(tensor)]) <= 1


def _recipe(tensor: torch.Tensor) -> Recipe | None:
    return tensor.recipe() if isinstance(tensor, Deferred) else None


@contextmanager
def _untied(model: nn.Module) -> Iterator[None]:
    """transformers initialises first and ties afterwards, so only a weight's first owner may write to it."""
    first: dict[int, nn.Module] = {}
    later = [
        (owner, name, parameter)
        for owner in model.modules()
        for name, parameter in owner.named_parameters(recurse=False)
        if first.setdefault(id(parameter), owner) is not owner
    ]
    for owner, name, parameter in later:
        setattr(owner, name, _stand_in(parameter))
    yield
    for owner, name, parameter in later:
        setattr(owner, name, parameter)


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    return dress(Deferred.blank(tensor), like=tensor)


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
    stand_ins = {id(tensor): _stand_in(tensor) for tensor in originals.values()}
    map_tensors(module, lambda _, tensor: stand_ins.get(id(tensor), tensor))
    by_stand_in = {id(stand_ins[id(tensor)]): tensor for tensor in originals.values()}
    try:
        yield named_tensors(module)
    finally:
        map_tensors(module, lambda name, tensor: originals.get(name, by_stand_in.get(id(tensor), tensor)))
