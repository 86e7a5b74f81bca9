"""Refuse the modules, optimizers and options that cannot be sharded, before any weight is changed."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import Literal

import torch
from torch import nn, optim
from torch.optim import Optimizer

from lightning_yafsdp._torch_compat import ignored_by_ddp, storage_id
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.comm.negotiation import NegotiationState, Request, RequestKind
from lightning_yafsdp.engine import quantized
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.subclasses import is_wrapper

_LONGEST = 1 << 14  # Longer lists and dictionaries are not searched for views of parameters.
# These optimizers hand the memory of full tensors to kernels of their own, or shard the state themselves.
_REFUSED_PACKAGES = ("bitsandbytes", "apex", "deepspeed", "transformer_engine", "torchao", "torch.distributed.optim")
_OWN_BEHAVIOUR = ("__torch_function__", "__torch_dispatch__", "to", "cuda")
_LEAVE_UNSHARDED = (
    "If it is frozen, you can leave it unsharded on every rank, by naming it in the LightningModule's "
    f"`_ddp_params_and_buffers_to_ignore`. "
    f"{SEE_COMPATIBILITY}"
)

ParamsByStorage = dict[int, list[tuple[str, torch.Tensor]]]  # Each parameter comes with its name.


def check_same_on_all_ranks(module: nn.Module, settings: str, comm: CommContext) -> None:
    ignored = ignored_by_ddp(module)
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers()]
    first_names = {tensor: name for name, tensor in reversed(tensors)}
    lines = [settings] + [_describe(n, t, first_names[t]) for n, t in tensors if n not in ignored]
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    request = Request(RequestKind.BARRIER, 0, f"comparing the models ({digest})", comm.rank)
    agreed = comm.negotiate(NegotiationState(request, request))
    if agreed.unanimous:
        return
    ranks = sorted((agreed.winner.rank, agreed.least_urgent.rank))
    sides = comm.host_group.all_reduce([lines] if comm.rank in ranks else [], list.__add__)
    one, other = next(pair for pair in zip_longest(*sides, fillvalue="nothing more") if pair[0] != pair[1])
    raise ValueError(
        f"The model differs between ranks: rank {ranks[0]} has {one}, where rank {ranks[1]} has {other}. "
        f"Build the same module, with the same options, on every rank. "
        f"{SEE_COMPATIBILITY}"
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
    by_storage: ParamsByStorage = defaultdict(list)
    for name, param in module.named_parameters():
        if isinstance(param, ShardedTensor) and param.local_shard.context.communicator.in_run:
            raise ValueError(
                f"{name} is sharded by the run of another Trainer, which has not ended. Give this Trainer a "
                f"`copy.deepcopy` of the module, or start it after that run. {SEE_COMPATIBILITY}"
            )
        if name in ignored or isinstance(param, ShardedTensor):
            continue
        if nn.parameter.is_lazy(param):
            raise ValueError(
                f"{name} is not initialised yet. Run one forward pass before the Trainer takes the model. "
                f"{SEE_COMPATIBILITY}"
            )
        if quantized.is_quantized(param):
            if is_wrapper(param) and param.is_meta:
                raise ValueError(
                    f"{name} was quantized on the meta device, so it has no values. Load the weights before you "
                    f"quantize them. {SEE_COMPATIBILITY}"
                )
            continue
        if not _is_plain(param):
            raise ValueError(
                f"{name} is a {type(param).__name__} ({param.dtype}, {param.layout}), which cannot be cut into flat "
                f"ranges. Use ordinary dense parameters, or frozen ones that torchao has quantized, or bitsandbytes "
                f"to 4 bits. {_LEAVE_UNSHARDED}"
            )
        _check_no_shared_memory(name, param, by_storage)
        by_storage[storage_id(param)].append((name, param))
    for prefix, inner in module.named_modules():
        for key, value in _attributes(inner):
            if type(value) is torch.Tensor and _is_plain(value):
                _check_no_shared_memory(f"{prefix}.{key}".lstrip("."), value, by_storage)
        if isinstance(inner, torch.jit.ScriptModule):
            _check_scripted([name for name, _ in inner.named_parameters(prefix) if name not in ignored])


def traced_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} is sharded during the run, so it cannot be traced, scripted or exported, as ONNX and a logger's "
        f"`log_graph` do. Do that after the run, or to a `copy.deepcopy` of the module, which has full parameters. "
        f"{SEE_COMPATIBILITY}"
    )


def wrong_thread_error(name: str, *, is_forked: bool) -> str:
    """Return the text of the error. The training thread raises it too, since an error in a thread may go unseen."""
    user = "A forked process, such as a DataLoader's worker," if is_forked else "Another thread"
    return (
        f"{user} uses {name or 'the module'}, which is sharded, and only the training thread can communicate with the "
        "other ranks. Do that work in a step or a hook, or on a `copy.deepcopy`, which is a full copy. To save in the "
        "background, use async_checkpoint=True."
    )


def check_optimizer(optimizer: Optimizer) -> None:
    if not any(isinstance(param, ShardedTensor) for group in optimizer.param_groups for param in group["params"]):
        return
    name = type(optimizer).__name__
    if isinstance(optimizer, optim.SparseAdam):
        raise ValueError(
            f"{name} needs sparse gradients, and sharded ones are dense. Use torch.optim.Adam. {SEE_COMPATIBILITY}"
        )
    if any(
        f"{cls.__module__}.".startswith(f"{package}.")
        for cls in type(optimizer).__mro__
        for package in _REFUSED_PACKAGES
    ):
        raise ValueError(
            f"The optimizer {name} works on the raw memory of full tensors, or shards its own state, so it cannot "
            f"step on sharded parameters. Use torch.optim.AdamW(fused=True), or the AdamW8bit of bitsandbytes or "
            f"torchao with its default blocks: their state is 1/N per rank here. {SEE_COMPATIBILITY}"
        )


def check_listed_once(optimizer: Optimizer) -> None:
    """torch only warns of a parameter that a group lists twice."""
    for group in optimizer.param_groups:
        if len(set(group["params"])) < len(group["params"]):
            raise ValueError(
                f"A group of {type(optimizer).__name__} lists a parameter twice, which cpu_offload and 8-bit "
                f"optimizers do not allow. List tied weights once. {SEE_COMPATIBILITY}"
            )


def offload_error(optimizer: Optimizer) -> ValueError:
    return ValueError(
        f"cpu_offload steps on a few pieces of the parameters at a time, and {type(optimizer).__name__} is not known "
        "to allow that. Use an elementwise optimizer of torch, such as AdamW, or an 8-bit one, or leave cpu_offload "
        f"unset. {SEE_COMPATIBILITY}"
    )


def count_recomputed(asked: int | Literal["all"], layers: int) -> int:
    if asked != "all" and asked > layers:
        raise ValueError(
            f"activation_checkpointing={asked}, but the model has {layers} layers. "
            'Give a smaller number or "all", or name the layers with the `layers` option.'
        )
    return layers if asked == "all" else asked


def _attributes(module: nn.Module) -> Iterator[tuple[str, object]]:
    """Yield the module's attributes and buffers, and the items of those that are short lists or dictionaries."""
    for key, value in [*vars(module).items(), *module.named_buffers(recurse=False)]:
        if not hasattr(module, f"{key}_orig"):  # Else a hook renews it before each call, as `spectral_norm`'s does.
            yield key, value
        if isinstance(value, list | tuple | dict) and not key.startswith("_") and len(value) <= _LONGEST:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{key}[{index!r}]", item) for index, item in items)


def _check_scripted(names: list[str]) -> None:
    if names:
        raise ValueError(
            f"{names[0]} belongs to a TorchScript module, which keeps its parameters where they cannot be sharded. Use "
            f"the module that it was made from, with `torch.compile` if you like. {_LEAVE_UNSHARDED}"
        )


def _check_no_shared_memory(name: str, tensor: torch.Tensor, by_storage: ParamsByStorage) -> None:
    for other_name, param in by_storage.get(storage_id(tensor), ()):
        if _overlap(tensor, param):
            raise ValueError(
                f"{name} shares memory with the parameter {other_name}, and would stop following it once that is "
                "sharded. To tie weights, use the same Parameter in both places, and take views such as `.t()` in "
                f"`forward`. If it is meant as a copy, `.clone()` it. "
                f"{SEE_COMPATIBILITY}"
            )


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two tensors on one storage share an element. Loaders often put many there, even interleaved."""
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
    """The bytes of the storage from the tensor's first element to its last."""
    first = int(tensor.storage_offset())
    count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(first * tensor.element_size(), (first + count) * tensor.element_size()) if tensor.numel() else range(0)
