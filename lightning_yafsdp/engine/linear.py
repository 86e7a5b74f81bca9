"""`nn.Linear`, with the gradient of its weight computed straight into the gradient buffer."""

from typing import Any

import torch
import torch.nn.functional as F

from lightning_yafsdp.engine import saved
from lightning_yafsdp.engine.backward import Backward
from lightning_yafsdp.engine.state import Weight

# In elements. Below this, a Python function costs more than the allocation and the copy that it saves.
DIRECT_FROM = 1 << 16


def suits(weight: Weight) -> bool:
    return weight.slot.span.numel >= DIRECT_FROM and weight.flat.plan.dtype in (torch.float32, torch.float64)


def forward(module: torch.nn.Linear, weight: Weight, backward: Backward, input: torch.Tensor) -> torch.Tensor:
    lent = module.weight
    plain = type(input) is torch.Tensor and input.layout == torch.strided and not input.is_nested
    # A checkpoint inside the layer runs this module again after the call, and the stock forward saves other tensors.
    if plain and lent.requires_grad and not torch.is_autocast_enabled(input.device.type) and saved.hooks_are_ours():
        return _DirectLinear.apply(input, lent, module.bias, weight, backward)
    return F.linear(input, lent, module.bias)


class _DirectLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, lent: torch.Tensor, bias: Any, weight: Weight, backward: Backward) -> Any:
        ctx.save_for_backward(x, lent if x.requires_grad else None)
        ctx.weight, ctx.engine = weight, backward
        # With a bias, linear returns a view, which autograd would not let the caller change in place.
        return F.linear(x, lent, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        x, lent = ctx.saved_tensors
        rows, x = grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1])
        grad_x = None if lent is None else rows.mm(lent).view(*grad.shape[:-1], x.shape[-1])
        grad_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        del lent
        if torch.is_grad_enabled() or not ctx.engine.takes(ctx.weight) or not ctx.weight.param.requires_grad:
            return grad_x, rows.t().mm(x), grad_bias, None, None
        target, add = ctx.engine.target(ctx.weight)
        target.addmm_(rows.t(), x) if add else torch.mm(rows.t(), x, out=target)
        return grad_x, None, grad_bias, None, None
