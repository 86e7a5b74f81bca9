"""Sort parameters into units and flat parameters, and give each its offset."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from lightning_yafsdp._torch_compat import conv_forward_of, ignored_by_ddp
from lightning_yafsdp.plan.layers import MIN_UNIT_NUMEL, Layer
from lightning_yafsdp.plan.span import Span

# In elements. Every view and every rank's chunk then starts on 16 bytes or more, in any dtype, as GPU kernels want.
ALIGNMENT = 16
ROOT = "the root unit"
AUTOCAST_MODULES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}  # by the Trainer's `precision`


@dataclass(frozen=True, kw_only=True, slots=True)
class Slot:
    """One parameter's position in a flat parameter."""

    name: str
    shape: torch.Size
    span: Span


@dataclass(frozen=True, kw_only=True, slots=True)
class FlatPlan:
    """The layout of one flat parameter: the parameters that one collective moves."""

    slots: tuple[Slot, ...]
    dtype: torch.dtype
    gather_dtype: torch.dtype  # lower than `dtype` for weights that only autocast reads
    trainable: bool
    chunk: int  # elements per rank
    numel: int  # elements of all ranks, padding included

    @property
    def reduce_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)


@dataclass(frozen=True, kw_only=True, slots=True)
class UnitPlan:
    """The flat parameters that are unsharded together. Most layers have one."""

    name: str
    flats: tuple[FlatPlan, ...]  # trainable ones first
    buffer: int | None  # which of the two alternating buffers it uses; the root unit has memory of its own

    @property
    def weight_bytes(self) -> int:
        return sum(flat.numel * flat.gather_dtype.itemsize for flat in self.flats)

    @property
    def gradient_bytes(self) -> int:
        return sum(flat.numel * flat.reduce_dtype.itemsize for flat in self.flats if flat.trainable)


@dataclass(frozen=True, kw_only=True, slots=True)
class Plan:
    """The layout of a model over one shard group."""

    units: tuple[UnitPlan, ...]  # the root unit, then the others in the model's order
    shard_size: int

    def flats(self) -> Iterator[FlatPlan]:
        return (flat for unit in self.units for flat in unit.flats)


def make_plan(
    root: nn.Module, layers: Sequence[Layer], shard_size: int, autocast_dtype: torch.dtype | None = None
) -> Plan:
    """A layer's unit is the parameters with two or more dimensions that only it holds. All others are in the root."""
    ignored = ignored_by_ddp(root)
    names = {param: name for name, param in root.named_parameters() if name not in ignored}
    holders: dict[nn.Parameter, list[nn.Module]] = {param: [] for param in names}
    for module in root.modules():
        for param in module.parameters(recurse=False):
            holders.get(param, []).append(module)

    layers_with = Counter(module for layer in layers for module in layer.own_modules())
    units: list[UnitPlan] = []
    unassigned = dict(names)
    for layer in layers:
        inside = {module for module in layer.own_modules() if layers_with[module] == 1}
        matrices = [
            param
            for param in layer.module.parameters()
            if param in unassigned and param.ndim >= 2 and param.numel() and inside.issuperset(holders[param])
        ]
        total = sum(param.numel() for param in matrices)
        if layer.contains_layers or not total or (total < MIN_UNIT_NUMEL and not layer.stacked):
            continue
        members = [
            (unassigned.pop(param), param, _gather_dtype(param, holders[param], total, autocast_dtype))
            for param in matrices
        ]
        units.append(UnitPlan(name=layer.name, flats=_flats(members, shard_size), buffer=len(units) % 2))
    rest = _flats([(name, param, param.dtype) for param, name in unassigned.items()], shard_size)
    return Plan(units=(UnitPlan(name=ROOT, flats=rest, buffer=None), *units), shard_size=shard_size)


def runs_stock_forward(module: nn.Module) -> bool:
    """Whether the code is torch's own. Libraries replace it on instances, in subclasses and on torch's classes."""
    convolve = conv_forward_of(module)
    is_stock_conv = convolve is None or (inspect.ismethod(convolve) and is_stock(convolve.__func__))
    return "forward" not in vars(module) and is_stock(type(module).forward) and is_stock_conv


@functools.cache
def is_stock(function: Callable[..., object]) -> bool:
    """Whether torch.nn defines the function. Its `__module__` does not tell, because a wrapper copies that."""
    return inspect.isfunction(function) and function.__globals__.get("__name__", "").startswith("torch.nn.")


def _gather_dtype(
    param: nn.Parameter, holders: list[nn.Module], layer_numel: int, autocast_dtype: torch.dtype | None
) -> torch.dtype:
    if autocast_dtype is None or param.dtype != torch.float32:
        return param.dtype
    # A tiny weight saves nothing. It is often a router, whose use in fp32 would switch its whole flat parameter.
    if param.numel() * 256 < layer_numel:
        return param.dtype
    stock = all(isinstance(m, AUTOCAST_MODULES) and runs_stock_forward(m) for m in holders)
    is_weight = all(dict(m.named_parameters(recurse=False)).get("weight") is param for m in holders)
    return autocast_dtype if stock and is_weight else param.dtype


def _flats(members: list[tuple[str, nn.Parameter, torch.dtype]], shard_size: int) -> tuple[FlatPlan, ...]:
    kinds: dict[tuple[bool, torch.dtype, torch.dtype], list[tuple[str, torch.Size]]] = {}
    for name, param, gather_dtype in members:
        kinds.setdefault((param.requires_grad, param.dtype, gather_dtype), []).append((name, param.shape))
    flats = []
    for (trainable, dtype, gather_dtype), shapes in kinds.items():
        offsets = [0]
        for _, shape in shapes:
            offsets.append(offsets[-1] + _round_up(shape.numel(), ALIGNMENT))
        numel = _round_up(max(offsets[-1], 1), ALIGNMENT * shard_size)
        chunk = numel // shard_size
        slots = tuple(
            Slot(name=name, shape=shape, span=Span(numel=shape.numel(), offset=offset, chunk=chunk))
            for (name, shape), offset in zip(shapes, offsets, strict=False)
        )
        flats.append(
            FlatPlan(slots=slots, dtype=dtype, gather_dtype=gather_dtype, trainable=trainable, chunk=chunk, numel=numel)
        )
    return tuple(sorted(flats, key=lambda flat: not flat.trainable))


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
