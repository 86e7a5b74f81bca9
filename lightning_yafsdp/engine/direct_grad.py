"""Forwards for `nn.Linear` and `nn.Embedding` whose backward computes the weight's gradient straight into the buffer.

That saves allocating the gradient and copying it, which for an embedding is as much memory as the buffer itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.function import FunctionCtx

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.engine.backward import BackwardHooks
from lightning_yafsdp.engine.state import ParamState
from lightning_yafsdp.plan.layout import CAST_DTYPES, is_stock

# For a weight with fewer elements, a Python autograd Function costs more than it saves.
MIN_NUMEL = 1 << 16

_Call = tuple[torch.Tensor, ParamState, BackwardHooks]  # In a tuple, the gathered weight gets no edge in the graph.


def pays_off(param: ParamState) -> bool:
    return param.slot.span.numel >= MIN_NUMEL and param.flat.plan.dtype in CAST_DTYPES


def forward_for(module: nn.Module, param: ParamState, backward: BackwardHooks) -> Callable[..., torch.Tensor] | None:
    """Return the forward for a module and its weight, if there is one."""
    if not pays_off(param):
        return None
    if isinstance(module, nn.Linear):
        return partial(_linear, module, param, backward)
    if isinstance(module, nn.Embedding):
        is_plain = module.max_norm is None and not module.scale_grad_by_freq and not module.sparse
        return partial(_embedding, module, param, backward) if is_plain else None
    return None


def _linear(module: nn.Linear, param: ParamState, backward: BackwardHooks, input: torch.Tensor) -> torch.Tensor:
    weight, bias, result = module.weight, module.bias, None
    if _is_bound(weight, param) and applies_to_linear(param, input):
        if not torch.is_autocast_enabled(device := input.device.type):
            result = _run_linear(input, weight, bias, param, backward)
        elif torch.get_autocast_dtype(device) == weight.dtype:
            result = autocast_linear(input, weight, bias, param, backward)
    return F.linear(input, weight, bias) if result is None else result


def applies_to_linear(param: ParamState, x: torch.Tensor) -> bool:
    return F.linear is compat.stock_linear and _applies(param, x)


def autocast_linear(x: torch.Tensor, weight: torch.Tensor, bias: Any, param: ParamState, hooks: BackwardHooks) -> Any:
    """`F.linear` under autocast to the dtype of `weight`, which views the buffer. Return None if `x` or `bias` has
    neither that dtype nor fp32."""
    dtypes = weight.dtype, torch.float32
    if x.dtype not in dtypes or (bias is not None and bias.dtype not in dtypes):
        return None
    # Autograd must see these casts, which autocast would make inside the Function.
    return _run_linear(x.to(dtypes[0]), weight, None if bias is None else bias.to(dtypes[0]), param, hooks)


def _run_linear(x: torch.Tensor, weight: torch.Tensor, bias: Any, param: ParamState, hooks: BackwardHooks) -> Any:
    call = weight, param, hooks
    if param.flat.unit.borrows:
        return _WeightGradientFirst.apply(_apply_direct_linear(x, None, bias, call), x, param.sharded, call)
    return _apply_direct_linear(x, param.sharded, bias, call)


def _embedding(module: nn.Embedding, param: ParamState, backward: BackwardHooks, input: torch.Tensor) -> torch.Tensor:
    if is_stock(F.embedding) and _is_bound(module.weight, param) and _applies(param, input):
        return _DirectEmbedding.apply(input, module.weight, module.padding_idx, param, backward)
    return nn.Embedding.forward(module, input)


def _is_bound(weight: torch.Tensor, param: ParamState) -> bool:
    """The layer may have put in a tensor of its own, as `torch.func.functional_call` does."""
    return getattr(weight, "sharded_param", None) is param.sharded and weight.requires_grad


def _applies(param: ParamState, x: torch.Tensor) -> bool:
    return (
        param.sharded.requires_grad
        and torch.is_grad_enabled()
        and not torch.is_inference_mode_enabled()
        and type(x) in (torch.Tensor, compat.fake_tensor.FakeTensor)
        and not torch.overrides.has_torch_function_unary(x)  # A mode may give the function another meaning.
        and x.layout == torch.strided
        and not x.is_nested
        and not (compat.in_function_transform() or compat.is_from_function_transform(x))
        and forward_ad.unpack_dual(x).tangent is None
        # A checkpoint inside the layer runs the module again after the call, and torch's forward saves other tensors.
        and compat.PassingPackHook.is_innermost()
    )


def _may_write_to_buffer(ctx: Any) -> bool:
    param = ctx.param
    return not torch.is_grad_enabled() and ctx.hooks.may_bypass_autograd(param) and param.sharded.requires_grad


def _has_fp32_products(destination: torch.Tensor) -> bool:
    """Whether the device multiplies 16-bit matrices into an fp32 result. A dry run's fake tensors stand for a GPU's."""
    if destination.dtype != torch.float32:
        return False
    if not destination.is_cuda:
        return isinstance(destination, compat.fake_tensor.FakeTensor)
    return torch.version.hip is None and torch.cuda.get_device_properties(destination.device).major >= 8


def _weight_gradient(ctx: Any, rows: torch.Tensor, x: torch.Tensor) -> torch.Tensor | None:
    """Write it to the buffer, or return it if autograd must see it."""
    x = x.reshape(-1, x.shape[-1])
    if not _may_write_to_buffer(ctx):
        return rows.t().mm(x)
    destination, add = ctx.hooks.acquire_grad_buffer(ctx.param, rows.dtype)
    if destination.dtype == rows.dtype:
        destination.addmm_(rows.t(), x) if add else torch.mm(rows.t(), x, out=destination)
    elif not add and ctx.param.flat.plan.may_skip_rounding and _has_fp32_products(destination):
        torch.mm(rows.t(), x, out_dtype=torch.float32, out=destination)
    else:
        destination.add_(rows.t().mm(x)) if add else destination.copy_(rows.t().mm(x))
    return None


class _DirectLinear(torch.autograd.Function):
    """`F.linear`. The weight's gradient goes to `sharded`, and is not computed if that is None."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, sharded: Any, bias: Any, call: _Call) -> Any:
        weight, ctx.param, ctx.hooks = call
        # `ctx.save_for_backward` is patched to keep the tensors' attributes, which are not needed here.
        FunctionCtx.save_for_backward(ctx, None if sharded is None else x, weight if x.requires_grad else None)  # type: ignore[arg-type]
        # With a bias, linear returns a view, which autograd would not let the caller change in place.
        return F.linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        x, weight = ctx.saved_tensors
        if weight is not None and torch.is_grad_enabled() and not weight.requires_grad:  # for a second derivative
            weight = weight.detach()
            ctx.hooks.connect({ctx.param: weight})
        rows = grad.reshape(-1, grad.shape[-1])
        grad_x = None if weight is None else rows.mm(weight).view(*grad.shape[:-1], weight.shape[1])
        grad_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        del weight  # An all-gather that starts below must find its buffer free.
        return grad_x, None if x is None else _weight_gradient(ctx, rows, x), grad_bias, None


_apply_direct_linear = compat.direct_apply(_DirectLinear)


class _WeightGradientFirst(torch.autograd.Function):
    """Follows a head's `_DirectLinear`, so that the head's reduce-scatter runs while its input's gradient is computed.
    It is the first of the pass, and the largest, and the last layer needs its buffer."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, x: torch.Tensor, sharded: Any, call: _Call) -> Any:
        _, ctx.param, ctx.hooks = call
        ctx.save_for_backward(x)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad, None, _weight_gradient(ctx, grad.reshape(-1, grad.shape[-1]), *ctx.saved_tensors), None


class _DirectEmbedding(torch.autograd.Function):
    """`F.embedding`."""

    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, weight: Any, padding: Any, param: ParamState, hooks: BackwardHooks) -> Any:
        ctx.save_for_backward(ids)
        ctx.padding, ctx.param, ctx.hooks = padding, param, hooks
        return F.embedding(ids, weight).detach()  # not a view, so that the caller may change it in place

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        ids, rows = ctx.saved_tensors[0].long().contiguous().view(-1), grad.reshape(-1, grad.shape[-1])
        if ctx.padding is not None:
            rows = rows.masked_fill((ids == ctx.padding)[:, None], 0)
        if not _may_write_to_buffer(ctx):
            return None, _sum_by_id(rows, ids, ctx.param.slot.shape[0]), None, None, None
        # On CUDA, `index_add_` sums in an order that changes from run to run, and in 16 bits it rounds after each term.
        # So torch's own backward sums the rows, into a table with one row per token. Equal ids then copy equal sums.
        first = torch.searchsorted(ids.sort().values, ids)
        sums = _sum_by_id(rows, first, len(ids)).index_select(0, first)
        destination, add = ctx.hooks.acquire_grad_buffer(ctx.param, grad.dtype)
        if add:
            sums = destination.index_select(0, ids) + sums
        else:
            destination.zero_()
        destination.index_copy_(0, ids, sums.to(destination.dtype))
        return None, None, None, None, None


def _sum_by_id(rows: torch.Tensor, ids: torch.Tensor, count: int) -> torch.Tensor:
    return torch.ops.aten.embedding_dense_backward(rows, ids, count, -1, False)
