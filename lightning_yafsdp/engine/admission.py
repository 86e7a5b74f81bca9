"""Refuse what cannot be sharded, before any weight is touched."""

import hashlib
from itertools import zip_longest

import torch
from torch import nn

from lightning_yafsdp.comm.network import Network
from lightning_yafsdp.comm.votes import Kind, Request, Tally
from lightning_yafsdp.engine.private import ignored_by_ddp
from lightning_yafsdp.tensor import Sharded
from lightning_yafsdp.tensor.private import storage_id

_OWN_BEHAVIOUR = ("__torch_function__", "__torch_dispatch__", "to", "cuda")


def check_same_on_all_ranks(module: nn.Module, settings: str, network: Network) -> None:
    ignored = ignored_by_ddp(module)
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers()]
    first_names = {tensor: name for name, tensor in reversed(tensors)}
    lines = [settings] + [_describe(n, t, first_names[t]) for n, t in tensors if n not in ignored]
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    request = Request(Kind.MEETING, 0, f"comparing the models ({digest})", network.rank)
    tally = network.vote(Tally(request, request))
    if tally.unanimous:
        return
    ranks = sorted((tally.first.rank, tally.last.rank))
    sides = [network.team.broadcast(lines, rank) for rank in ranks]
    one, other = next(pair for pair in zip_longest(*sides, fillvalue="nothing more") if pair[0] != pair[1])
    raise ValueError(
        f"The model differs between ranks: rank {ranks[0]} has {one}, where rank {ranks[1]} has {other}. "
        "Build the same module, with the same options, on every rank."
    )


def _describe(name: str, tensor: torch.Tensor, first_name: str) -> str:
    if name != first_name:
        return f"{name} tied to {first_name}"
    if nn.parameter.is_lazy(tensor):
        return f"{name} uninitialised"
    traits = [str(tuple(tensor.shape)), str(tensor.dtype), "trainable" if tensor.requires_grad else "frozen"]
    return f"{name} ({', '.join([*traits, 'on the meta device'] if tensor.is_meta else traits)})"


def check_parameters(module: nn.Module) -> None:
    ignored = ignored_by_ddp(module)
    starts: dict[tuple[int, int], str] = {}
    for name, param in module.named_parameters():
        if name in ignored or isinstance(param, Sharded):
            continue
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{name} is not initialised yet. Run one forward pass before the Trainer takes the model.")
        if not _is_plain(param):
            raise ValueError(
                f"{name} is a {type(param).__name__} ({param.dtype}, {param.layout}), which cannot be cut into flat "
                "ranges. Use ordinary dense parameters. If it is frozen, you can leave it whole on every rank, by "
                "naming it in the LightningModule's `_ddp_params_and_buffers_to_ignore`."
            )
        if param.numel() and (twin := starts.setdefault(_start(param), name)) != name:
            raise _aliased(name, twin)
    for prefix, inner in module.named_modules():
        for key, value in [*vars(inner).items(), *inner.named_buffers(recurse=False)]:
            if type(value) is torch.Tensor and _is_plain(value) and value.numel() and _start(value) in starts:
                raise _aliased(f"{prefix}.{key}".lstrip("."), starts[_start(value)])


def _aliased(name: str, twin: str) -> ValueError:
    return ValueError(
        f"{name} shares memory with the parameter {twin}, and would stop following it once that is sharded. To tie "
        "weights, use the same Parameter in both places, and take views such as `.t()` in `forward`. If it is meant "
        "as a copy, `.clone()` it."
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    """A subclass that only marks a parameter is fine. One that computes or moves in its own way is not."""
    subclasses = [cls for cls in type(tensor).__mro__ if cls not in nn.Parameter.__mro__]
    special = any(method in vars(cls) for cls in subclasses for method in _OWN_BEHAVIOUR)
    return not special and tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def _start(tensor: torch.Tensor) -> tuple[int, int]:
    return storage_id(tensor), int(tensor.storage_offset()) * tensor.element_size()
