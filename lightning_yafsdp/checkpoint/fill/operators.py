"""What recording needs to know about torch's operators."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload as Operator

COPIES = ("aten.clone.default", "aten._to_copy.default")
_OVERWRITING = {"bernoulli_", "copy_", "exponential_", "fill_", "normal_", "random_", "uniform_", "zero_"}
_EMPTY = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


def leaves(value: Any) -> Iterator[Any]:
    """The items in an operator's arguments or results."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def written(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The operands that this call changes."""
    return tensors_in(
        [
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(operator._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
    )


def _name(operator: Operator) -> str:
    return operator.overloadpacket.__name__


def overwrites(operator: Operator) -> bool:
    """Whether the old value of the first operand plays no part in the new one."""
    return _name(operator) in _OVERWRITING


def leaves_empty(operator: Operator) -> bool:
    return _name(operator) in _EMPTY


def reads_only_shapes(operator: Operator) -> bool:
    return _name(operator).startswith("new_") or _name(operator).endswith("_like")


def hides_writes(operator: Operator) -> bool:
    """Batch norms update their running statistics, though their schemas don't all say so."""
    return "batch_norm" in _name(operator)


def is_random(operator: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def reshapes_in_place(operator: Operator) -> bool:
    return torch.Tag.inplace_view in operator.tags
