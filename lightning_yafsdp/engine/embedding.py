"""`nn.Embedding`, with the rows of its gradient added straight into the gradient buffer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from lightning_yafsdp.engine import linear
from lightning_yafsdp.engine.backward import Backward
from lightning_yafsdp.engine.state import Weight
from lightning_yafsdp.plan.layout import is_stock


def suits(module: nn.Module, weight: Weight) -> bool:
    if not isinstance(module, nn.Embedding):
        return False
    # On CUDA, `index_add_` sums in an order that changes from run to run, and the stock backward doesn't.
    plain = module.max_norm is None and not module.scale_grad_by_freq and not module.sparse
    return plain and weight.flat.shard.device.type == "cpu" and linear.suits(weight)


def forward(module: nn.Embedding, weight: Weight, backward: Backward, input: torch.Tensor) -> torch.Tensor:
    if is_stock(F.embedding) and linear.may_go_direct(module.weight, weight, input):
        return _DirectEmbedding.apply(input, module.weight, module.padding_idx, weight, backward)
    return nn.Embedding.forward(module, input)


class _DirectEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, lent: Any, padding: int | None, weight: Weight, backward: Backward) -> Any:
        ctx.save_for_backward(ids)
        ctx.padding, ctx.weight, ctx.engine = padding, weight, backward
        return F.embedding(ids, lent).detach()  # not a view, so that the caller may change it in place

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        ids, rows = ctx.saved_tensors[0].reshape(-1), grad.reshape(-1, grad.shape[-1])
        if ctx.padding is not None:
            rows = rows.masked_fill((ids == ctx.padding)[:, None], 0)
        if not linear.may_write(ctx.engine, ctx.weight):
            return None, rows.new_zeros(ctx.weight.slot.shape).index_add(0, ids, rows), None, None, None
        target, add = ctx.engine.target(ctx.weight)
        (target if add else target.zero_()).index_add_(0, ids, rows)
        return None, None, None, None, None
