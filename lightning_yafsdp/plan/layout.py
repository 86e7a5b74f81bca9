"""Sort parameters into units and flat parameters, and give each its offset."""

import functools
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import nn

from lightning_yafsdp._torch_compat import conv_forward_of, ignored_by_ddp
from lightning_yafsdp.plan.layers import MIN_UNIT_NUMEL, Layer
from lightning_yafsdp.plan.span import Span

# In elements. Every view and every rank's chunk then starts on 16 bytes or more, in any dtype, as GPU kernels want.
ALIGNMENT = 16
# A tensor of at least MIN_BLOCKED_NUMEL elements is cut between ranks only at multiples of BLOCK: Note [8-bit state].
BLOCK, MIN_BLOCKED_NUMEL = 256, 4096
ROOT = "the root unit"
# Small layers share a unit of up to this many elements, because a collective's latency and host time do not shrink with
# its size. A stack keeps at least this many units, so that most of its collectives still overlap with computation.
MAX_SHARED_NUMEL, MIN_UNITS = 1 << 20, 8
AUTOCAST_MODULES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}  # by the Trainer's `precision`
# The dtypes that `param_dtype` casts. An 8-bit weight is quantized, and its module casts it.
CAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_Member = tuple[str, torch.Tensor, torch.dtype]  # a parameter with its name, and the dtype in which it is gathered
# The parts of each quantized weight, by their keys within it. The key "" is the weight's own: Note [Quantized weights].
Parts = dict[Any, dict[str, Any]]


@dataclass(frozen=True, kw_only=True, slots=True)
class DTypes:
    """The dtypes that a run asks for: autocast's, and those of the options `param_dtype` and `reduce_dtype`."""

    autocast: torch.dtype | None = None
    param: torch.dtype | None = None
    reduce: torch.dtype | None = None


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
    gather_dtype: torch.dtype  # It differs from `dtype` under `param_dtype`, and for weights that only autocast reads.
    grad_dtype: torch.dtype  # of its gradient buffer; see Note [16-bit gradient buffers]
    sum_dtype: torch.dtype  # in which gradients are summed over ranks and batches
    trainable: bool
    chunk: int  # elements per rank
    numel: int  # elements of all ranks, padding included
    may_skip_rounding: bool = False  # A product of 16-bit matrices may go to its fp32 gradient buffer unrounded.


@dataclass(frozen=True, kw_only=True, slots=True)
class UnitPlan:
    """The flat parameters that are unsharded together: those of one layer, or of a few small ones."""

    name: str
    flats: tuple[FlatPlan, ...]  # trainable ones first
    buffer: int | None  # which of the two alternating buffers it uses; the root unit has memory of its own
    is_stacked: bool = False
    is_lookup: bool = False  # It is an embedding, whose backward does not read the weight.
    borrows: bool = False  # It is all-gathered into the gradient buffers: Note [Embeddings and heads].
    # Only for experts that stay on their ranks: the index of the last unit that the model defines before them.
    follows: int | None = None

    @property
    def weight_bytes(self) -> int:
        return sum(flat.numel * flat.gather_dtype.itemsize for flat in self.flats)

    @property
    def gradient_bytes(self) -> int:
        return sum(flat.numel * flat.grad_dtype.itemsize for flat in self.flats if flat.trainable)

    @property
    def borrowed_bytes(self) -> int:
        """A head's backward reads the weight while it writes the gradient. An embedding's does not."""
        sizes = self.weight_bytes, self.gradient_bytes
        return max(sizes) if self.is_lookup else sum(sizes)


@dataclass(frozen=True, kw_only=True, slots=True)
class Plan:
    """The layout of a model over one shard group."""

    units: tuple[UnitPlan, ...]  # the root unit, then the others in the model's order
    shard_size: int
    dtypes: DTypes
    all_to_all: bool  # Whether 16-bit gradients travel as they are. See Note [Summing 16-bit buffers in fp32].
    experts: tuple[UnitPlan, ...] = ()  # These are never unsharded. See Note [Expert parallelism].

    def flats(self) -> Iterator[FlatPlan]:
        return (flat for unit in (*self.units, *self.experts) for flat in unit.flats)


def make_plan(
    root: nn.Module,
    layers: Sequence[Layer],
    shard_size: int,
    dtypes: DTypes | None = None,
    *,
    reshards: bool = True,
    all_to_all: bool = True,
    parts: Parts | None = None,
    shares_units: bool = True,
    experts: Mapping[str, nn.Module] | None = None,
) -> Plan:
    """A layer's unit is the parameters with two or more dimensions that only it holds. All others are in the root.

    `reshards` is False if every unit is going to have a weight buffer of its own. For `all_to_all`, see `Plan`.
    Without `shares_units`, even the smallest layer has a unit of its own, which keeps the buffers small.
    `experts` has the modules for expert parallelism, by name.
    """
    dtypes, parts, experts = dtypes or DTypes(), parts or {}, experts or {}
    ignored = ignored_by_ddp(root)
    names = {param: name for name, param in root.named_parameters() if name not in ignored}
    holders: dict[nn.Parameter, list[nn.Module]] = {param: [] for param in names}
    for module in root.modules():
        for param in module.parameters(recurse=False):
            holders.get(param, []).append(module)

    layers_with = Counter(module for layer in layers for module in layer.own_modules())
    cast = {
        param: dtypes.param
        for param, modules in holders.items()
        if dtypes.param and param.dtype in CAST_DTYPES and all(layers_with[m] and _may_cast(m) for m in modules)
    }
    members_of: dict[Layer, list[_Member]] = {}
    unassigned = dict(names)
    stacked: dict[str, list[_Member]] = {
        name: [(unassigned.pop(param), param, cast.get(param, param.dtype)) for param in module.parameters()]
        for name, module in experts.items()
    }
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
        if dtypes.autocast and not dtypes.param:
            cast |= {param: dtypes.autocast for param in matrices if _only_autocast_reads(param, holders[param], total)}
        members_of[layer] = [(unassigned.pop(param), param, cast.get(param, param.dtype)) for param in matrices]
    units = []
    for first, *others in _small_layers_together(members_of) if shares_units else zip(members_of, strict=True):
        name = f"{first.name} to {others[-1].name}" if others else first.name
        members = [member for layer in (first, *others) for member in members_of[layer]]
        flats = _flats(_in_parts(members, parts), shard_size, dtypes.reduce, is_root=False)
        is_lookup = all(isinstance(layer.module, nn.Embedding) for layer in (first, *others))
        units.append(UnitPlan(name=name, flats=flats, buffer=0, is_stacked=first.stacked, is_lookup=is_lookup))
    members = _in_parts([(name, param, cast.get(param, param.dtype)) for param, name in unassigned.items()], parts)
    rest = UnitPlan(name=ROOT, flats=_flats(members, shard_size, dtypes.reduce, is_root=True), buffer=None)
    if not all_to_all and dtypes.reduce is None:
        units = _with_fp32_gradients(units, may_skip_rounding=dtypes.param is not None)
    return Plan(
        units=(rest, *_assign_buffers(units, reshards)),
        shard_size=shard_size,
        dtypes=dtypes,
        all_to_all=all_to_all,
        experts=tuple(_expert_units(stacked, units, list(names.values()), shard_size, dtypes.reduce)),
    )


def named_parts(name: str, param: torch.Tensor, parts: Parts) -> dict[str, torch.Tensor]:
    """The tensors that are sharded for one parameter, by the names of their slots."""
    return {f"{name}.{key}" if key else name: part for key, part in parts.get(param, {"": param}).items()}


def _in_parts(members: list[_Member], parts: Parts) -> list[_Member]:
    return [
        (slot, part, part.dtype if param in parts else gather_dtype)
        for name, param, gather_dtype in members
        for slot, part in named_parts(name, param, parts).items()
    ]


def _expert_units(
    stacked: dict[str, list[_Member]],
    units: list[UnitPlan],
    names: list[str],
    shard_size: int,
    reduce: torch.dtype | None,
) -> Iterator[UnitPlan]:
    """Each parameter is a flat parameter without padding, so that its equal chunks are whole experts."""
    position = {name: index for index, name in enumerate(names)}
    starts = [min(position.get(slot.name, len(names)) for flat in unit.flats for slot in flat.slots) for unit in units]
    for unit_name, members in stacked.items():
        flats = []
        for name, param, gather_dtype in members:
            span = Span(numel=param.numel(), offset=0, chunk=param.numel() // shard_size)
            flat = FlatPlan(
                slots=(Slot(name=name, shape=param.shape, span=span),),
                dtype=param.dtype,
                gather_dtype=gather_dtype,
                grad_dtype=reduce or _at_least_fp32(param.dtype),
                sum_dtype=_at_least_fp32(param.dtype),
                trainable=param.requires_grad,
                chunk=span.chunk,
                numel=span.numel,
            )
            flats.append(flat)
        follows = sum(start < position[members[0][0]] for start in starts)
        yield UnitPlan(name=unit_name, flats=tuple(flats), buffer=0, follows=follows)


def _small_layers_together(members_of: dict[Layer, list[_Member]]) -> Iterator[list[Layer]]:
    """Yield the layers of each unit. Only neighbours in one stack share a unit."""
    for parent, run in groupby(members_of, key=lambda layer: layer.name.rpartition(".")[0] if layer.stacked else None):
        layers = list(run)
        largest = max(sum(param.numel() for _, param, _ in members_of[layer]) for layer in layers)
        count = 1 if parent is None else max(1, min(MAX_SHARED_NUMEL // largest, len(layers) // MIN_UNITS))
        yield from (layers[start : start + count] for start in range(0, len(layers), count))


def _large_ends(units: list[UnitPlan]) -> set[str]:
    """The embeddings, and the last unit, if they are larger than every layer. See Note [Embeddings and heads]."""
    layer_bytes = max((unit.weight_bytes for unit in units if unit.is_stacked), default=math.inf)
    return {unit.name for unit in units if unit.weight_bytes > layer_bytes and (unit.is_lookup or unit is units[-1])}


def _assign_buffers(units: list[UnitPlan], reshards: bool) -> Iterator[UnitPlan]:
    """The last unit gets buffer 1."""
    borrowers = _large_ends(units) if reshards else set()
    for index, unit in enumerate(units):
        yield replace(unit, buffer=(len(units) - index) % 2, borrows=unit.name in borrowers)


def _with_fp32_gradients(units: list[UnitPlan], *, may_skip_rounding: bool) -> list[UnitPlan]:
    """See Note [16-bit gradient buffers]. A large unit keeps its 16 bits if it would outgrow the layers' buffers."""
    widen = functools.partial(replace, may_skip_rounding=may_skip_rounding)
    wide = [replace(unit, flats=tuple(widen(flat, grad_dtype=flat.sum_dtype) for flat in unit.flats)) for unit in units]
    room, large = 2 * max((unit.gradient_bytes for unit in wide if unit.is_stacked), default=0), _large_ends(units)
    return [
        old if old.name in large and new.borrowed_bytes > room else new for old, new in zip(units, wide, strict=True)
    ]


def runs_stock_forward(module: nn.Module) -> bool:
    """Whether the code is torch's own. Libraries replace it on instances, in subclasses and on torch's classes."""
    convolve = conv_forward_of(module)
    is_stock_conv = convolve is None or (inspect.ismethod(convolve) and is_stock(convolve.__func__))
    return "forward" not in vars(module) and is_stock(type(module).forward) and is_stock_conv


@functools.cache
def is_stock(function: Callable[..., object]) -> bool:
    """Whether torch.nn defines the function. Its `__module__` does not tell, because a wrapper copies that."""
    return inspect.isfunction(function) and function.__globals__.get("__name__", "").startswith("torch.nn.")


def _may_cast(module: nn.Module) -> bool:
    """The kernels of batch normalization need weights in the dtype of the running statistics."""
    return getattr(module, "running_mean", None) is None


def _only_autocast_reads(param: nn.Parameter, holders: list[nn.Module], layer_numel: int) -> bool:
    # A tiny weight saves nothing. It is often a router, whose use in fp32 would switch its whole flat parameter.
    if param.dtype != torch.float32 or param.numel() * 256 < layer_numel:
        return False
    stock = all(isinstance(m, AUTOCAST_MODULES) and runs_stock_forward(m) for m in holders)
    is_weight = all(dict(m.named_parameters(recurse=False)).get("weight") is param for m in holders)
    return stock and is_weight


def _grad_dtype(
    dtype: torch.dtype, gather_dtype: torch.dtype, reduce_dtype: torch.dtype | None, is_root: bool
) -> torch.dtype:
    if reduce_dtype is not None and dtype in CAST_DTYPES:
        return reduce_dtype
    # Several layers add to the gradients of the root unit.
    return gather_dtype if gather_dtype.itemsize == 2 and not is_root else _at_least_fp32(dtype)


def _at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _flats(
    members: list[_Member], shard_size: int, reduce: torch.dtype | None, *, is_root: bool
) -> tuple[FlatPlan, ...]:
    kinds: dict[tuple[bool, torch.dtype, torch.dtype], list[tuple[str, torch.Size]]] = {}
    for name, param, gather_dtype in members:
        kinds.setdefault((param.requires_grad, param.dtype, gather_dtype), []).append((name, param.shape))
    flats = []
    for (trainable, dtype, gather_dtype), shapes in kinds.items():
        alignments = [BLOCK if shape.numel() >= MIN_BLOCKED_NUMEL else ALIGNMENT for _, shape in shapes]
        offsets, end = [], 0
        for (_, shape), alignment in zip(shapes, alignments, strict=True):
            offsets.append(_round_up(end, alignment))
            end = offsets[-1] + shape.numel()
        numel = _round_up(max(end, 1), max(alignments) * shard_size)
        chunk = numel // shard_size
        slots = tuple(
            Slot(name=name, shape=shape, span=Span(numel=shape.numel(), offset=offset, chunk=chunk))
            for (name, shape), offset in zip(shapes, offsets, strict=True)
        )
        flats.append(
            FlatPlan(
                slots=slots,
                dtype=dtype,
                gather_dtype=gather_dtype,
                grad_dtype=_grad_dtype(dtype, gather_dtype, reduce, is_root),
                sum_dtype=_at_least_fp32(dtype),
                trainable=trainable,
                chunk=chunk,
                numel=numel,
            )
        )
    return tuple(sorted(flats, key=lambda flat: not flat.trainable))


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
