"""`nn.Linear`, with the gradient of its weight computed straight into the gradient buffer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from lightning_yafsdp.engine import saved
from lightning_yafsdp.engine.backward import Backward
from lightning_yafsdp.engine.state import Weight
from lightning_yafsdp.tensor import private

# In elements. Below this, a Python function costs more than the allocation and the copy that it saves.
DIRECT_FROM = 1 << 16


def suits(weight: Weight) -> bool:
    return weight.slot.span.numel >= DIRECT_FROM and weight.flat.plan.dtype in (torch.float32, torch.float64)


def forward(module: torch.nn.Linear, weight: Weight, backward: Backward, input: torch.Tensor) -> torch.Tensor:
    lent = module.weight
    if F.linear is private.stock_linear and may_go_direct(lent, weight, input):
        return _DirectLinear.apply(input, lent, module.bias, weight, backward)
    return F.linear(input, lent, module.bias)


def may_write(backward: Backward, weight: Weight) -> bool:
    """In backward: whether the gradient may go to the buffer, unseen by autograd."""
    return not torch.is_grad_enabled() and backward.takes(weight) and weight.param.requires_grad


def may_go_direct(lent: torch.Tensor, weight: Weight, x: torch.Tensor) -> bool:
    return (
        # The layer may have put in a tensor of its own, as `torch.func.functional_call` does.
        getattr(lent, "at_rest", None) is weight.param
        and lent.requires_grad
        and type(x) is torch.Tensor
        and not torch.overrides.has_torch_function_unary(x)  # A mode may give the function another meaning.
        and x.layout == torch.strided
        and not x.is_nested
        and not torch.is_autocast_enabled(x.device.type)
        and not private.in_function_transform()
        and forward_ad.unpack_dual(x).tangent is None
        # A checkpoint inside the layer runs the module again after the call, and the stock forward saves other tensors.
        and saved.hooks_are_ours()
    )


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
        if not may_write(ctx.engine, ctx.weight):
            return grad_x, rows.t().mm(x), grad_bias, None, None
        target, add = ctx.engine.target(ctx.weight)
        target.addmm_(rows.t(), x) if add else torch.mm(rows.t(), x, out=target)
        return grad_x, None, grad_bias, None, None
