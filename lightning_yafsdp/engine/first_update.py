"""Foresee the memory that an optimizer's first step will take."""

from collections import defaultdict
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_yafsdp.engine.meter import OperatorMeter
from lightning_yafsdp.tensor import Sharded


def rehearse_first_step(optimizer: Optimizer, device: torch.device) -> tuple[int, int]:
    """Bytes of state and of temporaries that an elementwise optimizer is about to allocate, found on meta tensors."""
    groups = [_stand_in(group, device) for group in optimizer.param_groups]
    probe = type(optimizer).__new__(type(optimizer))
    probe.__setstate__({"defaults": dict(optimizer.defaults), "state": defaultdict(dict), "param_groups": groups})
    with OperatorMeter() as meter:
        probe.step()
        meter.count(list(probe.state.values()))
    state, temporaries = meter.live, meter.peak - meter.live
    probe.state.clear()
    fused = all(group.get("fused") for group in optimizer.param_groups)
    return state, 0 if fused else temporaries


def _stand_in(group: dict[str, Any], device: torch.device) -> dict[str, Any]:
    ranges = [p.piece.local if isinstance(p, Sharded) else p for p in group["params"] if p.grad is not None]
    # With many ranks most ranges are empty, and operators are much faster on the CPU than on the meta device.
    params = [torch.empty_like(local, device="meta" if local.numel() else "cpu") for local in ranges]
    for param in params:
        param.grad = torch.empty_like(param)
    # torch picks its multi-tensor forms by the device, and has no fused ones for meta tensors.
    foreach = device.type == "cuda" if group.get("foreach") is None else group["foreach"]
    return group | {"params": params, "lr": float(group["lr"]), "foreach": foreach, "fused": False, "capturable": False}
