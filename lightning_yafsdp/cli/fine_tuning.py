"""Changes the model of `yafsdp plan` as fine-tuning does: LoRA adapters, a quantized base and a reference model."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from lightning_yafsdp.cli import hugging_face

# The bits of each format for one weight. A block of 64 has an fp32 scale, or an 8-bit one with double quantization.
BITS = {"nf4": 4 + 32 / 64, "nf4-dq": 4 + 8 / 64 + 32 / 64 / 256}

Loss = Callable[[Any, torch.Tensor], torch.Tensor]


@dataclass(frozen=True, kw_only=True, slots=True)
class FineTuning:
    """The changes that the command's flags ask for."""

    lora_rank: int | None = None
    quantize: str | None = None
    reference: bool = False

    def apply(self, module: nn.Module, loss: Loss) -> tuple[nn.Module, Loss]:
        models = [module, *([copy.deepcopy(module).requires_grad_(False)] if self.reference else [])]
        if self.lora_rank:
            _add_adapters(module, self.lora_rank)
        if self.quantize and not sum(_quantize(model, BITS[self.quantize]) for model in models):
            raise ValueError("--quantize is for frozen linear layers, and the model has none. Add --lora-rank.")
        if not self.reference:
            return module, loss

        def with_reference(both: Any, tokens: torch.Tensor) -> torch.Tensor:
            with torch.no_grad():
                baseline = loss(both["reference"], tokens)
            return loss(both["policy"], tokens) - baseline

        return nn.ModuleDict(dict(zip(("policy", "reference"), models, strict=True))), with_reference


def count_parameters(module: nn.Module) -> int:
    quantized = (inner for inner in module.modules() if isinstance(inner, _QuantizedLinear))
    saved = sum(math.prod(linear.shape) - linear.weight.numel() for linear in quantized)
    return sum(param.numel() for param in module.parameters()) + saved


def _add_adapters(module: nn.Module, rank: int) -> None:
    try:
        import peft
    except ImportError:
        raise ValueError("--lora-rank needs peft. Run: pip install peft") from None
    head = _head_of(module)
    excluded = [name for name, inner in module.named_modules() if inner is head]
    with torch.device("meta"):
        config = peft.LoraConfig(r=rank, target_modules="all-linear", exclude_modules=excluded or None)
        peft.inject_adapter_in_model(config, module)


def _head_of(model: Any) -> nn.Module | None:
    """transformers and peft neither adapt nor quantize it."""
    if hugging_face.is_model(model):
        return model.get_output_embeddings()
    return next((inner for inner in reversed(list(model.modules())) if isinstance(inner, nn.Linear)), None)


def _quantize(model: Any, bits: float) -> int:
    """Return how many layers it has replaced."""
    frozen = [(name, m) for name, m in model.named_modules() if type(m) is nn.Linear and not m.weight.requires_grad]
    head = _head_of(model)
    chosen = [(name, linear) for name, linear in frozen if linear is not head]
    for name, linear in chosen:
        model.set_submodule(name, _QuantizedLinear(linear, bits))
    return len(chosen)


class _QuantizedLinear(nn.Module):
    """Takes the memory that a 4-bit layer of bitsandbytes does, without that library."""

    def __init__(self, linear: nn.Linear, bits: float) -> None:
        super().__init__()
        self.shape, self.bias = linear.weight.shape, linear.bias
        size = math.ceil(linear.weight.numel() * bits / 8)
        self.weight = nn.Parameter(torch.empty(size, 1, dtype=torch.uint8, device="meta"), requires_grad=False)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
        return _DequantizedProduct.apply(input.to(dtype), self.weight, self.shape).to(input.dtype)


class _DequantizedProduct(torch.autograd.Function):
    """Forward and backward each make a full weight for one product."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, codes: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        ctx.save_for_backward(codes)
        ctx.shape = shape
        return F.linear(input, codes.new_zeros(shape, dtype=input.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:  # type: ignore[override]
        (codes,) = ctx.saved_tensors
        return gradient @ codes.new_zeros(ctx.shape, dtype=gradient.dtype), None, None
