"""The 4-bit weights of bitsandbytes. See Note [Quantized weights].

Such a parameter holds the packed codes. Its attribute `quant_state` holds one scale for each block, `absmax`. With
double quantization the scales are 8-bit codes too, with an offset and scales of their own in `quant_state.state2`.
bitsandbytes is imported only if a module has such a weight.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.comm.host_group import HostGroup
from lightning_yafsdp.patches import Patch, Patches


def is_four_bit(param: torch.Tensor) -> bool:
    """The class does not tell, because `load_pretrained` keeps only the attributes of a weight without memory."""
    return "bnb_quantized" in vars(param)


def scales_of(state: Any) -> dict[str, Any]:
    """The keys are those of a `state_dict`."""
    return {"absmax": state.absmax} | ({"nested_absmax": state.state2.absmax} if state.nested else {})


def set_scales(state: Any, replace: Callable[[str, Any], Any]) -> Any:
    """Put `replace(key, scales)` in the place of each of `scales_of(state)`, and return the state."""
    state.absmax = replace("absmax", state.absmax)
    if state.nested:
        state.state2 = copy.copy(state.state2)
        state.state2.absmax = replace("nested_absmax", state.state2.absmax)
    return state


def rebuilt(param: Any, replace: Callable[[str, Any], Any]) -> torch.Tensor:
    """Return a weight of bitsandbytes' own class around the replacements of the codes and the scales."""
    weight = compat.detached_as(param.original_class, replace("", param))
    weight.__dict__ = vars(param) | {"quant_state": set_scales(copy.copy(param.quant_state), replace)}
    return weight


def quantize(module: nn.Module, device: torch.device) -> None:
    """Quantize the weights that a move to the device would, with one at a time on the device.

    A weight on the meta device gets only its final shapes. `write` quantizes it once it is sharded.
    """
    for param in _weights_of(module):
        if param.bnb_quantized:
            continue
        from bitsandbytes.nn import Params4bit

        if param.is_meta:
            codes, state = _without_values(param, device)
        else:
            codes, state = _quantized(param, param.data.to(device))
            codes = codes.to(param.device)
            state.to(param.device)
        attributes = vars(param) | {"quant_state": state, "bnb_quantized": True}
        compat.swap_contents(param, compat.detached_as(Params4bit, codes), attributes)
        if param.module is not None:
            param.module.quant_state = state


def write(param: Any, read: Callable[[], torch.Tensor]) -> None:
    """Quantize the values of a sharded weight, and keep this rank's part. A rank without one reads nothing."""
    state = param.quant_state
    shards = [tensor.local_shard for tensor in (param, *scales_of(state).values())]
    if any(shard.held for shard in shards):
        codes, new = _quantized(param, read().to(param.device, state.dtype))
        for shard, full in zip(shards, (codes, *scales_of(new).values()), strict=True):
            shard.tensor.copy_(shard.slice_of(full))
        state.offset = new.offset


def share_offsets(module: nn.Module, host_group: HostGroup) -> None:
    """Give each weight the offset of the first rank that knows it. All ranks must call this."""
    states = [weight.quant_state for weight in _weights_of(module) if weight.quant_state.nested]
    if states:
        own = torch.stack([state.offset for state in states]).tolist()
        known = host_group.all_reduce(own, lambda a, b: [y if math.isnan(x) else x for x, y in zip(a, b, strict=True)])
        for state, offset in zip(states, known, strict=True):
            state.offset = torch.full_like(state.offset, offset)


def save_weights_for_backward(patches: Patches) -> None:
    """bitsandbytes keeps the weight in attributes of its autograd context, where saved-tensor hooks do not see it."""
    function = compat.bitsandbytes_matmul()
    patches.wrap(Patch.MATMUL_4BIT_FORWARD, function, _forward)
    patches.wrap(Patch.MATMUL_4BIT_BACKWARD, function, _backward)


def _forward(forward: Callable[..., torch.Tensor], ctx: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    output = forward(ctx, *args, **kwargs)
    if hasattr(ctx, "tensors"):  # It has none for an empty input.
        ctx.save_for_backward(ctx.tensors[1], *scales_of(ctx.state).values())
        ctx.bare_state = set_scales(copy.copy(ctx.state), lambda *_: None)
        del ctx.tensors, ctx.state
    return output


def _backward(backward: Callable[..., Any], ctx: Any, gradient: torch.Tensor) -> Any:
    if not hasattr(ctx, "bare_state"):
        return backward(ctx, gradient)
    codes, *scales = ctx.saved_tensors
    ctx.tensors, ctx.state = (None, codes), set_scales(copy.copy(ctx.bare_state), lambda *_: scales.pop(0))
    try:
        return backward(ctx, gradient)
    finally:
        del ctx.tensors, ctx.state


def _weights_of(module: nn.Module) -> list[Any]:
    ignored = compat.ignored_by_ddp(module)
    return [param for name, param in module.named_parameters() if is_four_bit(param) and name not in ignored]


def _quantized(param: Any, values: torch.Tensor) -> tuple[torch.Tensor, Any]:
    from bitsandbytes.functional import quantize_4bit

    settings = "blocksize", "compress_statistics", "quant_type", "quant_storage"
    return quantize_4bit(values.contiguous(), **{name: getattr(param, name) for name in settings})


def _without_values(param: Any, device: torch.device) -> tuple[torch.Tensor, Any]:
    """Quantizing one block gives the tables and the dtypes."""
    codes, state = _quantized(param, torch.ones(param.blocksize, dtype=param.dtype, device=device))
    state.shape, blocks = param.shape, math.ceil(param.numel() / state.blocksize)
    sizes = {"absmax": blocks}
    if state.nested:
        sizes["nested_absmax"], state.offset = math.ceil(blocks / state.state2.blocksize), state.offset * math.nan
    set_scales(state, lambda key, scales: scales.new_empty(sizes[key], device="meta"))
    return codes.new_empty((param.numel() + 1) // (2 * codes.itemsize), 1, device="meta"), state
