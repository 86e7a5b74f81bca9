"""The strategy's options, checked once, and the other settings of a run."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from difflib import get_close_matches
from typing import Any, Literal, TypeVar, cast

import torch
from torch import nn
from torch.distributed import Backend

from lightning_yafsdp.plan.budget import parse_size
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.plan.offload import OffloadOption

Init = TypeVar("Init", bound=Callable[..., None])

_CLOCK = re.compile(r"(\d+):(\d+):(\d+)")
_NUMBER = r"(\d+(?:\.\d+)?) ?"
# A number without a unit counts as seconds only if it stands alone.
_WITH_UNITS = re.compile(
    rf"(?:{_NUMBER}h(?:rs?|ours?)? ?)?(?:{_NUMBER}m(?:ins?|inutes?)? ?)?"
    rf"(?:(?:^|(?=.*s)){_NUMBER}(?:s|secs?|seconds?)?)?"
)


@dataclass(frozen=True, kw_only=True, slots=True)
class Options:
    """The options, each converted to one type. The docstring of `YaFSDPStrategy` explains them."""

    layers: tuple[type[nn.Module] | str, ...] | None = None
    zero_stage: Literal[2, 3] = 3
    activation_checkpointing: int | Literal["all"] = 0
    memory_budget: int | Literal["auto"] | None = None
    cpu_offload: OffloadOption = False
    expert_parallel: bool = False
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    broadcast_buffers: bool = True
    # The engine compares the `repr` between ranks, so it leaves out the options that the engine does not use.
    shard_size: int | Literal["node"] | None = field(default=None, repr=False)
    transport: Literal["auto", "collectives"] = field(default="auto", repr=False)
    checkpoint_format: Literal["file", "distributed"] = field(default="file", repr=False)
    async_checkpoint: bool = field(default=False, repr=False)
    timeout: timedelta = field(default=timedelta(minutes=30), repr=False)
    process_group_backend: str | None = field(default=None, repr=False)
    start_method: Literal["popen", "spawn", "fork", "forkserver"] = field(default="popen", repr=False)

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> "Options":
        """Take each option from a constructor's arguments, and raise if its value is not allowed."""
        given = {option.name: arguments[option.name] for option in fields(cls)}
        _one_of(given, "zero_stage", 2, 3)
        _one_of(given, "cpu_offload", False, "optimizer", True, "auto")
        _one_of(given, "expert_parallel", False, True)
        _one_of(given, "transport", "auto", "collectives")
        _one_of(given, "checkpoint_format", "file", "distributed")
        _one_of(given, "async_checkpoint", False, True)
        _one_of(given, "broadcast_buffers", False, True)
        _one_of(given, "start_method", "popen", "spawn", "fork", "forkserver")
        _count(given, "activation_checkpointing", 0, "all")
        _count(given, "shard_size", 1, "node", None)
        backend, budget = given["process_group_backend"], given["memory_budget"]
        if backend is not None and not (isinstance(backend, str) and _is_backend(backend)):
            raise ValueError(f'process_group_backend={backend!r} is unknown. Use "nccl" or "gloo", or leave it unset.')
        converted: dict[str, Any] = {
            "layers": _layers(given["layers"]),
            "memory_budget": budget if budget in (None, "auto") else parse_size(budget, "memory_budget"),
            "param_dtype": _dtype(given, "param_dtype", "bfloat16", "float16"),
            "reduce_dtype": _dtype(given, "reduce_dtype", "bfloat16"),
            "timeout": _timeout(given["timeout"]),
        }
        return cls(**given | converted)

    def mesh(self, world_size: int, node_size: int) -> Mesh:
        shard_size = node_size if self.shard_size == "node" else self.shard_size or world_size
        return Mesh(world_size=world_size, shard_size=shard_size, node_size=node_size)


@dataclass(frozen=True, kw_only=True, slots=True)
class RunSettings:
    """What the engine must know of a run, besides the user's options."""

    training: bool = True
    autocast_dtype: torch.dtype | None = None
    shares_units: bool = field(default=True, repr=False)  # False in a dry run of `cpu_offload`
    batches: int = field(default=1, repr=False)  # in one optimizer step
    announce: Callable[[str], None] = field(default=print, repr=False)  # It hears each choice of `memory_budget`.


# The arguments of DDPStrategy that mean nothing here, each with what to do instead.
_DDP_ONLY = {
    name: advice
    for names, advice in {
        ("bucket_cap_mb", "bucket_cap_mb_list"): "Each layer is one collective. To change their size, use `layers`.",
        ("gradient_as_bucket_view",): "Gradients are always views of their shard, so leave it out.",
        ("static_graph",): "The order of the layers is learned in the first step, and may change, so leave it out.",
        ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period"): (
            "Gradients are reduce-scattered without buckets or hooks. To send less between nodes, use `shard_size`."
        ),
        ("mixed_precision",): 'Use `Trainer(precision="bf16-mixed")`, or `param_dtype` and `reduce_dtype`.',
        ("process_group", "device_mesh"): "All ranks take part. To shard over fewer of them, use `shard_size`.",
        ("device_ids", "output_device"): "Use `Trainer(devices=...)`.",
        ("init_sync",): "Every rank starts from its shard of rank 0's weights, so leave it out.",
    }.items()
    for name in names
}


def refusing_unknown_options(init: Init) -> Init:
    """Raise a helpful error for an unknown keyword. With `**kwargs`, LightningCLI would offer DDPStrategy's options."""
    known = [option.name for option in fields(Options)]
    accepted = inspect.signature(init).parameters

    @functools.wraps(init)
    def checked(*args: Any, **given: Any) -> None:
        for name in given:
            if name in _DDP_ONLY:
                raise ValueError(f"YaFSDPStrategy has no option {name}, which is DDP's. {_DDP_ONLY[name]}")
            if name not in accepted:
                hint = "".join(f" Did you mean {match}?" for match in get_close_matches(name, known, n=1))
                raise ValueError(f"YaFSDPStrategy has no option {name}.{hint} Its options are {', '.join(known)}.")
        init(*args, **given)

    return cast(Init, checked)


def _is_backend(name: str) -> bool:
    return all(part.rpartition(":")[2] in Backend.backend_list for part in name.lower().split(","))


def _one_of(given: Mapping[str, Any], name: str, *choices: Any) -> None:
    if not any(type(given[name]) is type(choice) and given[name] == choice for choice in choices):
        raise ValueError(f"{name}={given[name]!r} is not allowed. Use one of {list(choices)}.")


def _count(given: Mapping[str, Any], name: str, least: int, word: str, *others: None) -> None:
    value = given[name]
    if not (type(value) is int and value >= least) and value not in (word, *others):
        raise ValueError(f'{name}={value!r} is not allowed. Use a whole number from {least} up, or "{word}".')


def _dtype(given: Mapping[str, Any], name: str, *choices: str) -> torch.dtype | None:
    """FSDP2's users also write float32, which asks for what happens by default."""
    value = given[name]
    text = str(value).removeprefix("torch.")
    if value is None or (name, text) == ("reduce_dtype", "float32"):
        return None
    if text not in choices:
        listed = " or ".join(f'"{choice}"' for choice in choices)
        raise ValueError(f"{name}={value!r} is not allowed. Use {listed}, or leave it unset for DDP's numbers.")
    return getattr(torch, text)


def _layers(value: Any) -> tuple[type[nn.Module] | str, ...] | None:
    if value is None:
        return None
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | Mapping | nn.Module)
    items = tuple(value) if is_collection else (value,)
    if not items or not all(isinstance(i, str) or (isinstance(i, type) and issubclass(i, nn.Module)) for i in items):
        raise ValueError(
            f"layers={value!r} is not allowed. Give module classes, class names or patterns of module names, as in "
            '["LlamaDecoderLayer"] or ["model.layers.*"], or leave it unset.'
        )
    # A set has no order of its own, and all ranks must see the same.
    return tuple(sorted(items, key=repr))


def _timeout(value: Any) -> timedelta:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, str) and (match := _CLOCK.fullmatch(value) or _WITH_UNITS.fullmatch(value.strip().lower())):
        seconds = sum(float(part or 0) * unit for part, unit in zip(match.groups(), (3600, 60, 1), strict=True))
    if type(seconds) not in (int, float) or not 0 < seconds < 1e9:
        raise ValueError(
            f'timeout={value!r} is not allowed. Give a positive number of seconds, a timedelta, "30m", "2h" or '
            '"h:mm:ss", up to 30 years.'
        )
    return timedelta(seconds=seconds)
