"""An optimizer's state as sharded tensors, and the adapter that hands an optimizer their plain local shards.

Any optimizer can step on ShardedTensors, at the cost of a Python dispatch for each operator. An *adapter* gives an
optimizer of a known kind a faster way for the duration of one step.
"""

from collections import defaultdict
from typing import Any, Protocol

import torch
from torch import optim
from torch.optim import Optimizer

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.tensor import ShardedTensor


class OptimizerAdapter(Protocol):
    """Creating one changes the optimizer so that its update writes straight to the local shards."""

    @staticmethod
    def applies(optimizer: Optimizer) -> bool: ...

    def __init__(self, optimizer: Optimizer) -> None: ...

    def restore(self) -> None:
        """Give the optimizer back its parameters, and its state as ShardedTensors."""


class ElementwiseAdapter:
    """Hands an elementwise optimizer the plain, flat local shards of its parameters, gradients and state."""

    STOCK = (
        *(optim.Adam, optim.SGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),  # AdamW is an Adam.
        *(optim.Adamax, optim.NAdam, optim.RAdam, optim.Rprop, optim.ASGD),
    )

    @staticmethod
    def applies(optimizer: Optimizer) -> bool:
        is_stock = any(compat.steps_like(optimizer, stock) for stock in ElementwiseAdapter.STOCK)
        return is_stock and not optimizer.defaults.get("differentiable")

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._state = optimizer, optimizer.state
        self._params = [group["params"] for group in optimizer.param_groups]
        # Each sharded parameter, its local shard, the state that the optimizer sees, and a copy of that from before.
        self._replaced: list[tuple[ShardedTensor, torch.Tensor, dict[str, Any], dict[str, Any]]] = []
        self._local_state: dict[torch.Tensor, dict[str, Any]] = defaultdict(dict)
        groups = [[self._to_local(param) for param in params if param.grad is not None] for params in self._params]
        optimizer.state = self._local_state  # type: ignore[assignment]
        for group, params in zip(optimizer.param_groups, groups, strict=True):
            group["params"] = params

    def restore(self) -> None:
        self._optimizer.state = self._state
        for group, params in zip(self._optimizer.param_groups, self._params, strict=False):
            group["params"] = params
        for param, local, entries, before in self._replaced:
            local.grad = None
            for key, value in entries.items():
                if key not in before or value is not before[key]:
                    is_shard = isinstance(value, torch.Tensor) and value.shape == local.shape
                    self._state[param][key] = ShardedTensor.like(param, value) if is_shard else value

    def _to_local(self, param: torch.Tensor) -> torch.Tensor:
        if not isinstance(param, ShardedTensor):
            self._local_state[param] = self._state[param]
            return param
        local, span = param.local_shard.tensor, param.local_shard.span
        local_entries: dict[str, Any] = {}
        if self._local_state.setdefault(local, local_entries) is not local_entries:
            return local  # A group may list a parameter twice. torch only warns of that.
        local.grad = sharded_like(param, "grad", param.grad).local_shard.tensor
        for key, value in (entries := self._state.get(param, {})).items():
            if type(value) is ShardedTensor and value.local_shard.span is span and not value.is_view:
                value = value.local_shard.tensor
            elif key != "step":
                entries[key] = value = sharded_like(param, key, value)
                value = value.local_shard.tensor if isinstance(value, ShardedTensor) else value
            local_entries[key] = value
        self._replaced.append((param, local, local_entries, local_entries.copy()))
        return local


ADAPTERS: tuple[type[OptimizerAdapter], ...] = (ElementwiseAdapter,)


def adapter_for(optimizer: Optimizer) -> type[OptimizerAdapter] | None:
    return next((adapter for adapter in ADAPTERS if adapter.applies(optimizer)), None)


# The state of torch's optimizers that is one number per parameter, even where the parameter is one number too.
_SCALAR_STATE = ("step", "mu_product", "eta", "mu")


def shard_state(optimizer: Optimizer) -> None:
    """Shard each state tensor that has its parameter's shape. Such state was loaded, or made before the sharding."""
    for param, entries in optimizer.state.items():
        if isinstance(param, ShardedTensor) and isinstance(entries, dict):
            for key, value in entries.items():
                entries[key] = sharded_like(param, key, _without_old_owner(param, value))


def _without_old_owner(param: ShardedTensor, value: Any) -> Any:
    """An earlier run may have left state of another shape on its owner. See Note [Matrix optimizers]."""

    def renewed(tensor: ShardedTensor) -> torch.Tensor:
        is_old = tensor.local_shard.context is not param.local_shard.context
        return tensor.unsharded().to(param.device) if is_old else tensor

    if isinstance(value, ShardedTensor) and value.shape == param.shape:
        return value
    has_sharded = any(isinstance(leaf, ShardedTensor) for leaf in compat.tree_leaves(value))
    return compat.tree_map_only(ShardedTensor, renewed, value) if has_sharded else value


def split_like(param: ShardedTensor, full: torch.Tensor) -> ShardedTensor:
    """Return a copy of this rank's part of a plain tensor, on the parameter's device."""
    local = param.local_shard.slice_of(full.detach().to_dense())
    return ShardedTensor.like(param, local.to(param.device, copy=True))


def sharded_like(param: ShardedTensor, key: str, value: Any) -> Any:
    """Return the value sharded in the same way as the parameter, if it has the parameter's shape."""
    if isinstance(value, ShardedTensor) and value.local_shard.span is param.local_shard.span and not value.is_view:
        return value
    if not isinstance(value, torch.Tensor) or value.shape != param.shape or (not value.ndim and key in _SCALAR_STATE):
        return value
    if isinstance(value, ShardedTensor):
        old, new = value.local_shard, param.local_shard
        if not value.is_view and old.context.shard_size == new.context.shard_size and old.splits_like(new):
            return ShardedTensor.like(param, old.tensor.to(param.device))
        value = value.unsharded()
    return split_like(param, value)
