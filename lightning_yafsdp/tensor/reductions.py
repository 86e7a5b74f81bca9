"""Reductions over whole tensors: each rank reduces its ranges, and one collective combines all results."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_yafsdp.tensor.piece import Reduction

REDUCTIONS = {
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


def recognise(name: str, arguments: dict[str, Any], tensors: Sequence[torch.Tensor]) -> Reduction | None:
    """What to combine, if the call reduces each tensor to one number."""
    if arguments.get("dim") not in (None, []) or arguments.get("keepdim") or set(arguments) & {"out", "other"}:
        return None
    if not all(t.numel() and _fits_float64(name, t.dtype) for t in tensors):
        return None
    if arguments.get("dtype") == torch.float64 and any(t.dtype != torch.float64 for t in tensors):
        return None  # Ranges are reduced in float32.
    if REDUCTIONS[name] != "norm":
        return (REDUCTIONS[name],)
    order = float(arguments.get("ord", 2))
    return ("norm", order) if order > 0 else None


def _fits_float64(name: str, dtype: torch.dtype) -> bool:
    if dtype == torch.bool:
        return name in ("any", "all", "sum")
    return dtype.is_floating_point and name not in ("any", "all")


def result_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if name == "sum" and dtype == torch.bool else dtype


def reduce(
    locals_: Sequence[torch.Tensor], reduction: Reduction, combine: Callable[..., None], device: torch.device
) -> torch.Tensor:
    """One float64 for each tensor, of which `locals_` are this rank's ranges."""
    kind, order = reduction[0], float(reduction[-1]) if reduction[0] == "norm" else 1.0
    is_extreme = kind in ("max", "min") or math.isinf(order)
    sign = -1 if kind == "min" else 1
    held = [local for local in locals_ if local.numel()]
    if kind == "norm" and held:
        wide = any(local.dtype == torch.float64 for local in held)
        values = list(torch._foreach_norm(held, order, dtype=torch.float64 if wide else torch.float32))
    elif kind == "sum":
        values = [_sum(local) for local in held]
    else:
        values = [local.min() if kind == "min" else local.max() for local in held]
    nothing = torch.full((), -sign * math.inf if is_extreme else 0.0, dtype=torch.float32, device=device)
    in_order = iter(values)
    partial = torch.stack([next(in_order).to(device) if local.numel() else nothing for local in locals_]).double()
    if not is_extreme:
        partial.pow_(order)
        combine(partial, maximum=False)
        return partial.pow_(1 / order)
    # Backends differ in what their maximum makes of NaN, so that travels beside the values.
    both = torch.stack([partial.mul(sign).nan_to_num(-math.inf, math.inf, -math.inf), partial.isnan().double()])
    combine(both, maximum=True)
    return both[0].mul(sign).masked_fill(both[1] > 0, math.nan)


def _sum(local: torch.Tensor) -> torch.Tensor:
    if local.dtype == torch.bool:
        return local.count_nonzero().double()
    return local.sum(dtype=torch.promote_types(local.dtype, torch.float32))
