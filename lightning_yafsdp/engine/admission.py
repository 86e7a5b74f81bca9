"""Refuse what cannot be sharded, before any weight is touched, and what cannot be done once it is."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest

import torch
from torch import nn

from lightning_yafsdp.comm.network import Network
from lightning_yafsdp.comm.votes import Kind, Request, Tally
from lightning_yafsdp.engine.private import ignored_by_ddp
from lightning_yafsdp.tensor import Sharded
from lightning_yafsdp.tensor.private import storage_id

_LONGEST = 1 << 14
_OWN_BEHAVIOUR = ("__torch_function__", "__torch_dispatch__", "to", "cuda")
_LEAVE_WHOLE = (
    "If it is frozen, you can leave it whole on every rank, by naming it in the LightningModule's "
    "`_ddp_params_and_buffers_to_ignore`."
)

Claims = dict[int, list[tuple[str, torch.Tensor]]]  # the parameters on each storage, with their names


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
    claims: Claims = defaultdict(list)
    for name, param in module.named_parameters():
        if name in ignored or isinstance(param, Sharded):
            continue
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{name} is not initialised yet. Run one forward pass before the Trainer takes the model.")
        if not _is_plain(param):
            raise ValueError(
                f"{name} is a {type(param).__name__} ({param.dtype}, {param.layout}), which cannot be cut into flat "
                f"ranges. Use ordinary dense parameters. {_LEAVE_WHOLE}"
            )
        _check_apart(name, param, claims)
        claims[storage_id(param)].append((name, param))
    for prefix, inner in module.named_modules():
        for key, value in _attributes(inner):
            if type(value) is torch.Tensor and _is_plain(value):
                _check_apart(f"{prefix}.{key}".lstrip("."), value, claims)
        if isinstance(inner, torch.jit.ScriptModule):
            _check_scripted([name for name, _ in inner.named_parameters(prefix) if name not in ignored])


def check_not_traced(name: str) -> None:
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise RuntimeError(
            f"{name} is sharded during the run, so it cannot be traced or exported, as ONNX and a logger's `log_graph` "
            "do. Do that after the run, or to a `copy.deepcopy` of the module, which is whole."
        )


def _attributes(module: nn.Module) -> Iterator[tuple[str, object]]:
    """With the items of short lists and dictionaries."""
    for key, value in [*vars(module).items(), *module.named_buffers(recurse=False)]:
        if not hasattr(module, f"{key}_orig"):  # Else a hook renews it before each call, as `spectral_norm`'s does.
            yield key, value
        if isinstance(value, list | tuple | dict) and not key.startswith("_") and len(value) <= _LONGEST:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{key}[{place!r}]", item) for place, item in items)


def _check_scripted(names: list[str]) -> None:
    if names:
        raise ValueError(
            f"{names[0]} belongs to a TorchScript module, which keeps its parameters where they cannot be sharded. Use "
            f"the module that it was made from, with `torch.compile` if you like. {_LEAVE_WHOLE}"
        )


def _check_apart(name: str, tensor: torch.Tensor, claims: Claims) -> None:
    for twin, param in claims.get(storage_id(tensor), ()):
        if _overlap(tensor, param):
            raise ValueError(
                f"{name} shares memory with the parameter {twin}, and would stop following it once that is sharded. To "
                "tie weights, use the same Parameter in both places, and take views such as `.t()` in `forward`. If it "
                "is meant as a copy, `.clone()` it."
            )


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Of two tensors on one storage. Loaders often cut many parameters from one, side by side or interleaved."""
    a, b = _extent(one), _extent(other)
    if max(a.start, b.start) >= min(a.stop, b.stop):
        return False
    if a.start == b.start or (one.is_contiguous() and other.is_contiguous()) or one.dtype != other.dtype:
        return True
    start, size = min(a.start, b.start), one.element_size()
    marks = torch.zeros((max(a.stop, b.stop) - start) // size, dtype=torch.bool, device="cpu")
    marks.as_strided(one.shape, one.stride(), (a.start - start) // size).fill_(True)
    return bool(marks.as_strided(other.shape, other.stride(), (b.start - start) // size).any())


def _is_plain(tensor: torch.Tensor) -> bool:
    """A subclass that only marks a parameter is fine. One that computes or moves in its own way is not."""
    subclasses = [cls for cls in type(tensor).__mro__ if cls not in nn.Parameter.__mro__]
    special = any(method in vars(cls) for cls in subclasses for method in _OWN_BEHAVIOUR)
    return not special and tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def _extent(tensor: torch.Tensor) -> range:
    """From its first byte in the storage to its last."""
    first = int(tensor.storage_offset())
    count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(first * tensor.element_size(), (first + count) * tensor.element_size()) if tensor.numel() else range(0)
