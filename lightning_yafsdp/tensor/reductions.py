"""Reduce full tensors to one number each: every rank reduces its local shards, and one all-reduce combines them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_yafsdp._torch_compat import foreach_norm
from lightning_yafsdp.tensor.local_shard import LocalShard, Reduction, ReductionKind

REDUCTIONS: dict[str, ReductionKind] = {
    "linalg_vector_norm": "norm",
    "_foreach_norm": "norm",
    "sum": "sum",
    "mean": "sum",
    "max": "max",
    "amax": "max",
    "any": "max",
    "min": "min",
    "amin": "min",
    "all": "min",
}


def recognize(name: str, arguments: dict[str, Any], tensors: Sequence[torch.Tensor]) -> Reduction | None:
    """Return the reduction if the call reduces each tensor to one number, and the local shards suffice for it."""
    if arguments.get("dim") not in (None, []) or arguments.get("keepdim") or set(arguments) & {"out", "other"}:
        return None
    if not all(t.numel() and _fits_float64(name, t.dtype) for t in tensors):
        return None
    if arguments.get("dtype") == torch.float64 and any(t.dtype != torch.float64 for t in tensors):
        return None  # Local shards are reduced in float32.
    if REDUCTIONS[name] != "norm":
        return Reduction(REDUCTIONS[name])
    order = float(arguments.get("ord", 2))
    return Reduction("norm", order) if order > 0 else None


def _fits_float64(name: str, dtype: torch.dtype) -> bool:
    if dtype == torch.bool:
        return name in ("any", "all", "sum")
    return dtype.is_floating_point and name not in ("any", "all")


def result_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if name == "sum" and dtype == torch.bool else dtype


def reduce(
    shards: Sequence[LocalShard], reduction: Reduction, all_reduce: Callable[..., None], device: torch.device
) -> torch.Tensor:
    """Return one float64 for each full tensor, given this rank's local shards of them."""
    kind, order = reduction
    locals_ = [_reduced(shard, reduction) if shard.is_offloaded and shard.held else shard.memory for shard in shards]
    is_extreme = kind in ("max", "min") or math.isinf(order)
    sign = -1 if kind == "min" else 1
    nonempty = [local for local in locals_ if local.numel()]
    if kind == "norm" and nonempty:
        has_float64 = any(local.dtype == torch.float64 for local in nonempty)
        values = list(foreach_norm(nonempty, order, dtype=torch.float64 if has_float64 else torch.float32))
    elif kind == "sum":
        values = [_sum(local) for local in nonempty]
    else:
        values = [local.min() if kind == "min" else local.max() for local in nonempty]
    identity = torch.full((), -sign * math.inf if is_extreme else 0.0, dtype=torch.float32, device=device)
    in_order = iter(values)
    partial = torch.stack([next(in_order).to(device) if local.numel() else identity for local in locals_]).double()
    if not is_extreme:
        partial.pow_(order)
        all_reduce(partial, maximum=False)
        return partial.pow_(1 / order)
    # Backends differ in how their maximum treats NaN, so a flag for NaN is all-reduced along with the values.
    both = torch.stack([partial.mul(sign).nan_to_num(-math.inf, math.inf, -math.inf), partial.isnan().double()])
    all_reduce(both, maximum=True)
    return both[0].mul(sign).masked_fill(both[1] > 0, math.nan)


def _reduced(shard: LocalShard, reduction: Reduction) -> torch.Tensor:
    """One element that gives the same result as an offloaded shard, so that only one is on the device at a time."""
    local = shard.load()
    if reduction.kind == "norm":
        return foreach_norm([local], reduction.order, dtype=torch.promote_types(local.dtype, torch.float32))[0]
    return _sum(local) if reduction.kind == "sum" else local.min() if reduction.kind == "min" else local.max()


def _sum(local: torch.Tensor) -> torch.Tensor:
    if local.dtype == torch.bool:
        return local.count_nonzero().double()
    return local.sum(dtype=torch.promote_types(local.dtype, torch.float32))
