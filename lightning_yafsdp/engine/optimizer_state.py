"""An optimizer's state as sharded tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.plan.layout import BLOCK
from lightning_yafsdp.plan.span import Span
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.local_shard import LocalShard
from lightning_yafsdp.tensor.subclasses import is_wrapper, map_inner

# The state of torch's optimizers that is one number per parameter, even where the parameter is one number too.
_SCALAR_STATE = ("step", "mu_product", "eta", "mu")
# The state that has one scale for each block: that of bitsandbytes, and an inner tensor of torchao's.
_SCALES = ("absmax1", "absmax2", "exp_avg.scale", "exp_avg_sq.scale", "max_exp_avg_sq.scale")
# The table of the 256 values that their codes stand for. It is never sharded, even where a parameter has its shape.
_TABLES = ("qmap1", "qmap2", "exp_avg.qmap", "exp_avg_sq.qmap", "max_exp_avg_sq.qmap")


def shard_state(optimizer: Optimizer) -> None:
    """Shard each state tensor that has its parameter's shape. Such state was loaded, or made before the sharding."""
    for param, entries in optimizer.state.items():
        if isinstance(param, ShardedTensor) and isinstance(entries, dict):
            for key, value in entries.items():
                entries[key] = sharded_state(param, key, _without_old_owner(param, value))


def sharded_state(param: ShardedTensor, key: str, value: Any) -> Any:
    """Return an entry of the parameter's state in the form that it has between updates."""
    if is_wrapper(value):
        return map_inner(value, lambda name, inner: sharded_state(param, f"{key}.{name}", inner))
    if key in _TABLES:
        return value.to(param.device)
    if (span := span_of_scales(param, key, value)) is None:
        value = sharded_like(param, key, value)
    elif not isinstance(value, ShardedTensor) or value.local_shard.context is not param.local_shard.context:
        held = span.of(param.local_shard.context.shard_rank)
        full = value.unsharded() if isinstance(value, ShardedTensor) else value
        value = state_tensor(param, full[held.start : held.stop].to(param.device, copy=True), span, value.shape)
    return _placed(value) if isinstance(value, ShardedTensor) else value


def state_tensor(param: ShardedTensor, local: torch.Tensor, span: Span, shape: torch.Size) -> ShardedTensor:
    like = param.local_shard
    return _placed(ShardedTensor(LocalShard(local, span, like.context, like.origin), shape))


def _placed(tensor: ShardedTensor) -> ShardedTensor:
    shard = tensor.local_shard
    if shard.context.place_state is not None and not shard.is_parameter:
        shard.context.place_state(shard)
    return tensor


def span_of_state(param: ShardedTensor, key: str, value: torch.Tensor) -> Span | None:
    """How a tensor of a saved state is going to be sharded, if at all."""
    if key in _TABLES or not param.ndim:
        return None
    return span_of_scales(param, key, value) or (param.local_shard.span if value.shape == param.shape else None)


def span_of_scales(param: ShardedTensor, key: str, value: Any) -> Span | None:
    """Return None for any other state. See Note [8-bit state]."""
    span = param.local_shard.span
    if key not in _SCALES or getattr(value, "shape", None) != (blocks := -(-span.numel // BLOCK),):
        return None
    if span.offset % BLOCK or span.chunk % BLOCK:
        raise ValueError(
            f"{param.local_shard.origin} has 8-bit state, but it is too small to be sharded in whole blocks. Leave the "
            "optimizer's min_8bit_size at 4096 or more. Under expert_parallel, a rank's experts must have a multiple "
            f"of {BLOCK} elements in it, so use a smaller `shard_size`. {SEE_COMPATIBILITY}"
        )
    return Span(numel=blocks, offset=span.offset // BLOCK, chunk=span.chunk // BLOCK)


def map_state(value: Any, function: Callable[[ShardedTensor], torch.Tensor], shape: Any = None) -> Any:
    """Apply the function to an entry that is sharded, or to its sharded inner tensors. Their wrapper gets `shape`."""
    if is_wrapper(value):
        return map_inner(value, lambda _, inner: map_state(inner, function), shape=shape)
    return function(value) if isinstance(value, ShardedTensor) else value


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
            return ShardedTensor.like(param, old.load().to(param.device))
        value = value.unsharded()
    return split_like(param, value)
