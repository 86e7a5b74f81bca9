"""An optimizer's state as sharded tensors."""

from typing import Any

import torch
from torch.optim import Optimizer

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.tensor import ShardedTensor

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
