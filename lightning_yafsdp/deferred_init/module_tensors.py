"""Find and replace the tensors that a module holds: parameters, buffers, attributes, and items of its containers.

This does not use pytree, because it must update the user's containers in place, and skip large ones.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from lightning_yafsdp._torch_compat import buffer_table, parameter_table
from lightning_yafsdp.plan.layers import name_pattern

Visitor = Callable[[str, torch.Tensor], torch.Tensor]

# A deeper or longer container is data, such as a vocabulary, and searching it would slow down every run.
_MAX_DEPTH, _MAX_LENGTH = 3, 4096
_BASE_ATTRIBUTES = frozenset(vars(nn.Module()))  # These belong to nn.Module itself.


def map_tensors(module: nn.Module, visit: Visitor) -> None:
    """Put `visit(qualified name, tensor)` in each tensor's place. A tied tensor is visited under each of its names."""
    for path, owner in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for table in (parameter_table(owner), buffer_table(owner), vars(owner)):
            for name, value in list(table.items()):
                mapped = value if name in _BASE_ATTRIBUTES else _map(prefix + name, value, visit, _MAX_DEPTH)
                if mapped is not value:
                    table[name] = mapped


def _map(name: str, value: Any, visit: Visitor, depth: int) -> Any:
    if isinstance(value, torch.Tensor):
        return visit(name, value)
    if not isinstance(value, list | tuple | dict) or not depth or len(value) > _MAX_LENGTH:
        return value
    changes = {
        key: mapped
        for key, item in (value.items() if isinstance(value, dict) else enumerate(value))
        if (mapped := _map(f"{name}[{key!r}]", item, visit, depth - 1)) is not item
    }
    if not isinstance(value, tuple):
        for key, mapped in changes.items():
            value[key] = mapped
    elif changes:
        return getattr(value, "_make", type(value))(changes.get(index, item) for index, item in enumerate(value))
    return value


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    map_tensors(module, found.setdefault)
    return found


def group_ties(tensors: dict[str, torch.Tensor]) -> list[tuple[list[str], torch.Tensor]]:
    """Return each tensor once, with all of its names."""
    groups: dict[int, tuple[list[str], torch.Tensor]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(id(tensor), ([], tensor))[0].append(name)
    return list(groups.values())


def format_names(names: Iterable[str], limit: int = 200) -> str:
    """Join names for a message. Those that differ only in a layer's number are shown once."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(name_pattern(name), []).append(name)
    shown = [
        ", ".join(group) if len(group) <= 3 else f"{group[0]} and {len(group) - 1} more like {pattern}"
        for pattern, group in groups.items()
    ]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "")
