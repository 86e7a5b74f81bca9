"""Find the layers: the modules whose weights are all-gathered for the duration of their call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn

# A module outside the stacks with this many matrix elements is worth collectives of its own.
MIN_UNIT_NUMEL = 1 << 18

LayerChoice = Sequence[type[nn.Module] | str]


@dataclass(frozen=True, kw_only=True, slots=True)
class Layer:
    """A module that has full parameters while it is called."""

    name: str
    module: nn.Module
    stacked: bool  # It is in a ModuleList or Sequential, or named by `layers`. Embeddings and heads usually are not.
    contains_layers: bool = False  # Other layers lie inside it, so only its direct parameters are its own.

    def own_modules(self) -> list[nn.Module]:
        """The modules whose parameters belong to this layer."""
        return [self.module] if self.contains_layers else list(self.module.modules())


class Models(nn.ModuleDict):
    """Several models that share a run. A pattern of the option `layers` matches the names within each."""


def find_layers(root: nn.Module, choice: LayerChoice | None = None) -> list[Layer]:
    """Return the stacked layers, which never nest, and the modules that hold other parameters, in the model's order."""
    stacked = set(_stack_members(root) if choice is None else _chosen(root, choice))
    layers: dict[nn.Module, Layer] = {}

    def visit(name: str, module: nn.Module) -> None:
        if module in layers:
            return
        if module in stacked:
            layers[module] = Layer(name=name, module=module, stacked=True)
            return
        if module is not root and _is_callable(module) and _holds_weights(module):
            contains_layers = any(inner in stacked for inner in module.modules()) or _has_big_child(module)
            layers[module] = Layer(name=name, module=module, stacked=False, contains_layers=contains_layers)
            if not contains_layers:
                return
        for key, child in module.named_children():
            visit(f"{name}.{key}" if name else key, child)

    visit("", root)
    return list(layers.values())


def name_pattern(name: str) -> str:
    """Replace the numbers in a module's name with `*`."""
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


def _holds_weights(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None or nn.utils.parametrize.is_parametrized(module)


def _has_big_child(module: nn.Module) -> bool:
    """Whether the module is a network with a few parameters of its own, such as a position table."""
    own = sum(p.numel() for p in module.parameters(recurse=False))
    return not nn.utils.parametrize.is_parametrized(module) and _size(module) - own > max(own, MIN_UNIT_NUMEL)


def _is_callable(module: nn.Module) -> bool:
    """Whether the module's call runs in Python, where it can be wrapped. A scripted module's never leaves C++."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _is_stack(module: nn.Module) -> bool:
    is_parametrization = isinstance(module, nn.utils.parametrize.ParametrizationList)
    return isinstance(module, nn.ModuleList | nn.Sequential) and not is_parametrization


def _size(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())


def _stack_members(module: nn.Module) -> Iterator[nn.Module]:
    sizes = {child: _size(child) for child in module.children()}
    total = sum(sizes.values())
    for child, size in sizes.items():
        if size and _is_stack(module) and _is_callable(child) and not _is_nested_stack(child, size, total):
            yield child
        elif size:
            yield from _stack_members(child)


def _is_nested_stack(member: nn.Module, size: int, total: int) -> bool:
    """Whether a member holds most of its stack and has layers of its own, as in `Sequential(embed, blocks, head)`."""
    return 2 * size > total and any(_is_stack(inner) and len(list(inner.children())) > 1 for inner in member.modules())


def _chosen(root: nn.Module, choice: LayerChoice) -> Iterator[nn.Module]:
    candidates = [(name, module) for name, module in root.named_modules() if name and _size(module)]
    if isinstance(root, Models):
        candidates = [(name.partition(".")[2], module) for name, module in candidates if "." in name]
    for wanted in choice:
        matches = [module for name, module in candidates if _matches(wanted, name, module) and _is_callable(module)]
        if not matches:
            classes = sorted({type(module).__name__ for _, module in candidates if _is_callable(module)})
            names = dict.fromkeys(name_pattern(name) for name, module in candidates if _is_callable(module))
            raise ValueError(
                f"layers: {wanted!r} matches no module that has parameters and a forward method. "
                f"The model has the classes {classes} and the names {list(names)[:40]}."
            )
        yield from matches


def _matches(wanted: type[nn.Module] | str, name: str, module: nn.Module) -> bool:
    if isinstance(wanted, type):
        return isinstance(module, wanted)
    classes = type(module).__mro__
    return fnmatchcase(name, wanted) or any(wanted in (c.__name__, f"{c.__module__}.{c.__name__}") for c in classes)
