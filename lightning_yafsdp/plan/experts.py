"""Find the modules that hold a layer's experts, and tell whether each rank can keep whole experts of them."""

import inspect
from collections import Counter
from collections.abc import Collection

import torch
from torch import nn

from lightning_yafsdp._torch_compat import ignored_by_ddp
from lightning_yafsdp.plan.layout import CAST_DTYPES

INTERFACE = (
    "an integer `num_experts`, only parameters that stack the experts along their first dimension, and a "
    "`forward(hidden_states, top_k_index, top_k_weights)`, as in transformers 5"
)


def find_experts(root: nn.Module) -> dict[str, nn.Module]:
    """The modules that stack their experts, and any others that are named `experts`."""

    def is_named_so(name: str, module: nn.Module) -> bool:
        has_weights = next(module.parameters(), None) is not None
        return name.endswith(".experts") and has_weights and not any(map(_stacks_experts, module.modules()))

    modules = root.named_modules()
    return {name: module for name, module in modules if _stacks_experts(module) or is_named_so(f".{name}", module)}


def unsupported_reasons(root: nn.Module, shard_size: int, quantized: Collection[torch.Tensor]) -> dict[str, str | None]:
    """For each module of `find_experts`, the reason why its experts must be all-gathered, if its structure has one."""
    holders = Counter(param for module in root.modules() for param in module.parameters(recurse=False))
    ignored = ignored_by_ddp(root)
    unusual = {
        param
        for name, param in root.named_parameters()
        if holders[param] > 1 or name in ignored or param in quantized or param.dtype not in CAST_DTYPES
    }
    return {name: _unsupported_reason(name, module, shard_size, unusual) for name, module in find_experts(root).items()}


def count_experts(module: nn.Module) -> int:
    count = getattr(module, "num_experts", None)
    return count if type(count) is int else 0


def _stacks_experts(module: nn.Module) -> bool:
    count = count_experts(module)
    return any(p.ndim == 3 and p.numel() and len(p) == count for p in module.parameters(recurse=False))


def _unsupported_reason(name: str, module: nn.Module, shard_size: int, unusual: set[nn.Parameter]) -> str | None:
    count, own = count_experts(module), list(module.parameters(recurse=False))
    is_stacked = all(param.shape[:1] == (count,) and param.numel() for param in own)
    if not (own and is_stacked and len(own) == len(list(module.parameters())) and _takes_three_arguments(module)):
        return f"it lacks the interface: {INTERFACE}"
    if name.endswith(".base_layer"):  # peft's name for the module that an adapter wraps
        return "an adapter changes its weights in each call"
    if unusual.intersection(own):
        return "a weight of it is tied, quantized or ignored by DDP"
    # A rank's experts are numbered from 0 during a call, and only the parameters follow that.
    others = [*module.buffers(), *module.children(), *vars(module).values()]
    tables = [other for other in others if isinstance(other, torch.Tensor | list | tuple | nn.ModuleList)]
    if any(count in table.shape if isinstance(table, torch.Tensor) else len(table) == count for table in tables):
        return "it has a buffer or a list with an entry for each expert"
    if count % shard_size:
        return f"{shard_size} ranks do not divide its {count} experts. Use a `shard_size` that does"
    return None


def _takes_three_arguments(module: nn.Module) -> bool:
    parameters = inspect.signature(module.forward).parameters.values()
    return sum(each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in parameters) == 3
