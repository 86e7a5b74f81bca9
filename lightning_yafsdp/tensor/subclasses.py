"""Tensor subclasses that consist of other tensors, such as torchao's quantized weights and optimizer state.

They follow the protocol that `torch.compile` uses: `__tensor_flatten__` names the *inner* tensors, and
`__tensor_unflatten__` builds the subclass around others. Only the inner tensors are ever sharded.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch


def is_wrapper(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(type(value), "__tensor_flatten__")


def inner_tensors(wrapper: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the innermost tensors with their dotted names."""
    for name in wrapper.__tensor_flatten__()[0]:
        if is_wrapper(inner := getattr(wrapper, name)):
            yield from inner_tensors(inner, f"{prefix}{name}.")
        elif isinstance(inner, torch.Tensor):
            yield prefix + name, inner


def map_inner(wrapper: Any, replace: Callable[[str, Any], Any], prefix: str = "", shape: Any = None) -> Any:
    """Return a wrapper like this one around `replace(name, tensor)` of each innermost tensor."""
    names, metadata = wrapper.__tensor_flatten__()
    inner = {name: getattr(wrapper, name) for name in names}
    for name, tensor in inner.items():
        if is_wrapper(tensor):
            inner[name] = map_inner(tensor, replace, f"{prefix}{name}.")
        elif isinstance(tensor, torch.Tensor):
            inner[name] = replace(prefix + name, tensor)
    geometry = (wrapper.shape, wrapper.stride()) if shape is None else (torch.Size(shape), (1,))
    return type(wrapper).__tensor_unflatten__(inner, metadata, *geometry)
