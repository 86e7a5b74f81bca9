"""Frozen weights that consist of several tensors, such as codes and scales.

Note [Quantized weights]
The engine shards the *parts* of such a weight as frozen parameters of their own, in the unit of the weight's layer.
They are never cast. Outside its layer's call the module holds the user's own object, with ShardedTensors inside. During
the call it holds a new object of the same class, around views of the weight buffer. So the library's own kernels run on
it, and autograd saves a placeholder for each part.

There are two kinds: the tensor subclasses of tensor/subclasses.py, and the 4-bit weights of four_bit.py.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.engine import four_bit
from lightning_yafsdp.plan.layout import Parts
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.subclasses import inner_tensors, is_wrapper, map_inner


def is_quantized(param: torch.Tensor) -> bool:
    """torch's own subclasses are left out, because the inner tensor of a DTensor differs between ranks."""
    is_subclass = is_wrapper(param) and not type(param).__module__.startswith("torch.")
    return not param.requires_grad and (is_subclass or four_bit.is_four_bit(param))


def find_parts(module: nn.Module) -> Parts:
    """Return the tensors to shard for each quantized weight. The module is not changed."""
    parts, ignored = {}, compat.ignored_by_ddp(module)
    for name, param in module.named_parameters():
        if is_quantized(param) and name not in ignored:
            weight: Any = param
            inner = inner_tensors(weight) if is_wrapper(weight) else four_bit.scales_of(weight.quant_state).items()
            parts[param] = ({} if is_wrapper(weight) else {"": weight}) | {key: part.detach() for key, part in inner}
    return parts


def install(parts: Parts, *, only_for_sharded: bool) -> None:
    """Put the parts into their weights, after they have been sharded or made whole again."""

    def replace(weight: Any, key: str, old: torch.Tensor) -> torch.Tensor:
        is_users = only_for_sharded and not isinstance(old, ShardedTensor)
        return old if is_users else parts[weight][key].data

    for weight in parts:
        if is_wrapper(weight):
            new = map_inner(weight, partial(replace, weight))
            compat.swap_contents(weight, new, vars(weight) | vars(new))
        else:
            four_bit.set_scales(weight.quant_state, partial(replace, weight)).to(weight.device)


class QuantizedWeights:
    """The quantized weights of one layer. `ParamBinding` binds their parts in `table`, as it does in a module."""

    def __init__(self, modules: Sequence[nn.Module], parts: Parts) -> None:
        tables = map(compat.parameter_table, modules)
        self._places = [(table, key, weight) for table in tables for key, weight in table.items() if weight in parts]
        own = (part for _, _, weight in self._places for part in parts[weight].values())
        self.table: dict[str, Any] = {part.local_shard.origin: part for part in own}

    @contextmanager
    def bound(self, views: Collection[int], *, hooks: bool) -> Iterator[None]:
        """Enclose the module's call. `views` has the storages of the bound parts."""
        places = [(table, key, weight) for table, key, weight in self._places if table.get(key) is weight]
        try:
            for table, key, weight in places:
                table[key] = (map_inner if is_wrapper(weight) else four_bit.rebuilt)(weight, self._bound_part)
            if hooks and any(is_wrapper(weight) for _, _, weight in places):
                with torch.autograd.graph.saved_tensors_hooks(saved := _SavingParts(views), saved.unpack):
                    yield
            else:
                yield
        finally:
            for table, key, weight in places:
                table[key] = weight

    def _bound_part(self, key: str, part: torch.Tensor) -> torch.Tensor:
        """Go by what the weight holds now. `Module.to` puts in aliases, and the user may put in anything."""
        is_own = isinstance(part, ShardedTensor) and part.local_shard.is_parameter and not part.is_view
        return self.table.get(part.local_shard.origin, part) if is_own else part  # type: ignore[attr-defined]


@dataclass(frozen=True, slots=True)
class _SavedSubclass:
    """What autograd keeps of a tensor subclass that views the weight buffer."""

    cls: Any
    packed: dict[str, Any]
    arguments: tuple[Any, ...]  # the others of `__tensor_unflatten__`


class _SavingParts(compat.PassingPackHook):
    """Passes the inner tensors of such a subclass to the layer's own hooks, one by one."""

    def __init__(self, views: Collection[int]) -> None:
        super().__init__()
        self._views = views

    def __call__(self, tensor: Any) -> Any:
        if not is_wrapper(tensor) or not any(compat.storage_id(t) in self._views for _, t in inner_tensors(tensor)):
            return self.enclosing[0](tensor)
        names, metadata = tensor.__tensor_flatten__()
        packed = {name: self(getattr(tensor, name)) for name in names}
        return _SavedSubclass(type(tensor), packed, (metadata, tensor.shape, tensor.stride()))

    def unpack(self, saved: Any) -> torch.Tensor:
        if type(saved) is not _SavedSubclass:
            return self.enclosing[1](saved)
        inner = {name: self.unpack(packed) for name, packed in saved.packed.items()}
        return saved.cls.__tensor_unflatten__(inner, *saved.arguments)
