"""The sharded state of a module on one rank, and the conversion of its parameters into shards and back.

A *flat parameter* is several parameters laid end to end, which one collective moves. Each rank of a shard group holds
one equal chunk of it. A *unit* is the flat parameters that are unsharded together, usually the one of a layer. The
*root unit* holds what belongs to no layer, and all parameters with fewer than two dimensions, such as biases and norm
weights. It stays gathered until the optimizer changes it.
"""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_yafsdp._torch_compat import IS_PARAMETER, swap_contents
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.streams import Job
from lightning_yafsdp.engine.claims import Claims
from lightning_yafsdp.engine.differences import Differences
from lightning_yafsdp.plan.layout import FlatPlan, Plan, Slot, UnitPlan
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.local_shard import LocalShard, ShardContext
from lightning_yafsdp.tensor.provenance import UNSYNCHRONIZED
from lightning_yafsdp.tensor.sharded import user_attributes


@dataclass(eq=False, slots=True)
class ParamState:
    """What the engine knows of one parameter."""

    index: int
    slot: Slot
    flat: "FlatParam"
    sharded: ShardedTensor  # the user's own Parameter object
    original_class: type[nn.Parameter]
    original_strides: tuple[int, ...]
    active_calls: int = 0  # the running layer calls that it is bound for
    data_assignments: int = 0  # how often its `.data` has been assigned to, in such a call or outside
    bound_memory: torch.Tensor | None = None  # where those calls read it, unless it is gathered in low precision

    @property
    def name(self) -> str:
        return self.slot.name

    def view_in(self, full_flat: torch.Tensor) -> torch.Tensor:
        span = self.slot.span
        return full_flat[span.offset : span.offset + span.numel].view(self.slot.shape)


@dataclass(eq=False, slots=True, kw_only=True)
class FlatParam:
    """One flat parameter, with this rank's shard of it."""

    index: int
    plan: FlatPlan
    unit: "Unit"
    shard: torch.Tensor
    is_offloaded: bool = False  # Its weight and gradient shards are on the host. See Note [Offload].
    gather_dtype: torch.dtype  # It is the plan's, until the model turns out to read these weights in full precision.
    grad_dtype: torch.dtype  # It is the plan's, until a gradient arrives that this dtype cannot hold exactly.
    is_autocast_only: bool  # See Note [Low-precision all-gathers].
    params: list[ParamState] = field(default_factory=list)
    called_under_autocast: bool = False  # in its layer's latest call
    # Only WeightBuffers writes these three.
    changes: int = 0  # how often its shard has been changed
    is_gathered: bool = False  # Its current values are in its unit's buffer, or their all-gather has been issued.
    all_gather_job: Job | None = None  # A stream must wait for this before it reads those values.


@dataclass(eq=False, slots=True, kw_only=True)
class Unit:
    """The flat parameters that are unsharded together."""

    index: int  # Experts that stay on their ranks have the index of the unit that they follow.
    plan: UnitPlan
    is_root: bool
    flats: list[FlatParam] = field(default_factory=list)
    borrows: bool  # It is the plan's, unless this rank has needed the unit while the gradient buffers were in use.
    # The pass, phase and compute stream for which `Scheduler.unshard` has nothing left to do. WeightBuffers clears it.
    unsharded_for: tuple[int, Any, Any] | None = None

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def holds_experts(self) -> bool:
        return self.plan.follows is not None

    def current_plan(self) -> UnitPlan:
        flats = (replace(f.plan, gather_dtype=f.gather_dtype, grad_dtype=f.grad_dtype) for f in self.flats)
        return replace(self.plan, flats=tuple(flats), borrows=self.borrows)

    @property
    def is_gathered(self) -> bool:
        return self.flats[0].is_gathered if len(self.flats) == 1 else all(flat.is_gathered for flat in self.flats)


@dataclass(slots=True)
class Progress:
    """How far this rank's shards have been changed. Shards from several ranks fit together only if this is equal."""

    optimizer_steps: int = 0
    writes: int = 0  # to weights and optimizer state between steps, by the user's own code
    is_inconsistent: bool = False  # The shards do not fit together, as after an exception in the middle of an update.


class ShardedModelState:
    """All units, flat parameters, parameters and optimizers. Their indices are the same on all ranks."""

    def __init__(self, plan: Plan, units: list[Unit], context: ShardContext) -> None:
        self.plan, self.context = plan, context
        self.units, self.expert_units = units[: len(plan.units)], units[len(plan.units) :]
        self.root = units[0]
        self.flats = [flat for unit in units for flat in unit.flats]
        self.params = [param for flat in self.flats for param in flat.params]
        self.by_name = {param.name: param for param in self.params}
        self.by_tensor: dict[torch.Tensor, ParamState] = {param.sharded: param for param in self.params}
        self.optimizers: list[Optimizer] = []
        self.averages: list[dict[ParamState, ShardedTensor]] = []  # See averages.py.
        self.progress = progress = Progress()
        self.needs_full_precision: set[FlatParam] = set()  # See Note [Low-precision all-gathers].
        self.claims, self.differences = Claims(lambda: progress.optimizer_steps), Differences()
        self.has_unsynchronized_grads = False
        self.running_layers: list[Any] = []  # the `LayerRunner` of each call that is under way, the innermost last

    def current_plan(self) -> Plan:
        """The plan with the dtypes and buffers that are in use now."""
        return replace(self.plan, units=tuple(unit.current_plan() for unit in self.units))

    def mark_gradients(self, params: list[ParamState], *, synchronized: bool) -> None:
        """After a backward pass, note whether DDP would have averaged the gradients. That covers earlier passes too."""
        if synchronized and not self.has_unsynchronized_grads:
            return
        self.has_unsynchronized_grads = not synchronized
        for param in self.params if synchronized else params:
            if isinstance(grad := param.sharded.grad, ShardedTensor):
                grad.local_shard.provenance = None if synchronized else UNSYNCHRONIZED

    def release(self) -> None:
        """Drop the shards at the end of the run. A parameter that stays sharded keeps its memory alive by itself."""
        self.optimizers.clear()
        self.averages.clear()
        for flat in self.flats:
            flat.shard = flat.shard.new_empty(0)


def shard_module(
    tensors: dict[str, Any], plan: Plan, context: ShardContext, comm: CommContext, *, offloaded: int = 0
) -> ShardedModelState:
    """Give every rank its shards of rank 0's values, with one full flat parameter on the device at a time.

    The shards of parameters on the meta device are zeros. The first `offloaded` flat parameters are kept on the host.
    """
    units: list[Unit] = []
    flat_count = param_count = 0
    for unit_plan in (*plan.units, *plan.experts):
        index = len(units) if unit_plan.follows is None else unit_plan.follows
        unit = Unit(index=index, plan=unit_plan, is_root=not units, borrows=unit_plan.borrows)
        units.append(unit)
        for layout in unit_plan.flats:
            flat = FlatParam(
                index=flat_count,
                plan=layout,
                unit=unit,
                shard=_initial_shard(layout, tensors, comm, on_host=flat_count < offloaded),
                is_offloaded=flat_count < offloaded,
                gather_dtype=layout.gather_dtype,
                grad_dtype=layout.grad_dtype,
                is_autocast_only=layout.gather_dtype != layout.dtype and plan.dtypes.param is None,
            )
            flat.params = [
                _shard_param(tensors[slot.name], slot, flat, index, context, comm.device)
                for index, slot in enumerate(layout.slots, param_count)
            ]
            unit.flats.append(flat)
            flat_count, param_count = flat_count + 1, param_count + len(flat.params)
    return ShardedModelState(plan, units, context)


def unshard_module(module: nn.Module, state: ShardedModelState, comm: CommContext) -> None:
    """Make every parameter a full, plain one again, on the CPU, and without its gradient."""
    for param in state.params:
        param.sharded.grad = None
    for flat in state.flats:
        _unshard_flat(flat, comm)
    for tensor in module.parameters():
        if isinstance(tensor, ShardedTensor):  # It was made from another parameter during the run.
            full = nn.Parameter(tensor.unsharded().cpu(), tensor.requires_grad)
            swap_contents(tensor, full, user_attributes(tensor))


def _unshard_flat(flat: FlatParam, comm: CommContext) -> None:
    """A lone parameter, such as an embedding, keeps the memory that it is gathered into. The shard is freed after."""
    is_lone = len(flat.params) == 1
    with comm.collective(f"the last all-gather of {flat.unit.name}") as collectives:
        if is_lone:
            span = flat.params[0].slot.span
            full_flat = collectives.gather_tensor(flat.shard[span.in_chunk(comm.shard_rank)].to(comm.device), span)
        else:
            collectives.all_gather(full_flat := comm.allocate(flat.plan.numel, flat.plan.dtype), flat.shard)
    for param in flat.params:
        tensor = param.sharded
        values = param.view_in(full_flat).detach()
        if not (is_lone and values.is_cpu and values.stride() == param.original_strides):
            strided = torch.empty_strided(tensor.shape, param.original_strides, dtype=tensor.dtype, device="cpu")
            values = strided.copy_(values)
        full = nn.Parameter(values, tensor.requires_grad)
        full.__class__ = param.original_class
        swap_contents(tensor, full, user_attributes(tensor))
    flat.shard = flat.shard.new_empty(0)


@torch.no_grad()
def _initial_shard(plan: FlatPlan, tensors: dict[str, Any], comm: CommContext, *, on_host: bool) -> torch.Tensor:
    shard = comm.allocate_source(plan.chunk, plan.dtype)
    plain = [s for s in plan.slots if not tensors[s.name].is_meta and not isinstance(tensors[s.name], ShardedTensor)]
    if plain:
        full_flat = comm.allocate(plan.numel, plan.dtype)
        for slot in plain if comm.rank == 0 else ():
            full_flat.narrow(0, slot.span.offset, slot.span.numel).view(slot.shape).copy_(tensors[slot.name])
        comm.broadcast(full_flat, f"rank 0's values of {plain[0].name}")
        shard.copy_(full_flat.narrow(0, comm.shard_rank * plan.chunk, plan.chunk))
    for slot in plan.slots:
        if isinstance(tensor := tensors[slot.name], ShardedTensor):  # An earlier run left it sharded.
            old, held = tensor.local_shard, slot.span.of(comm.shard_rank)
            is_alike = old.span.splits_like(slot.span) and old.context.shard_size == comm.mesh.shard_size
            local = old.tensor if is_alike else tensor.unsharded().view(-1)[held.start : held.stop]
            shard[slot.span.in_chunk(comm.shard_rank)].copy_(local)
    return comm.host_memory.allocate(plan.chunk, plan.dtype).copy_(shard) if on_host else shard


def _shard_param(
    tensor: Any, slot: Slot, flat: FlatParam, index: int, context: ShardContext, device: torch.device
) -> ParamState:
    """Turn the Parameter object into a ShardedTensor that views the flat parameter's shard."""
    is_sharded = isinstance(tensor, ShardedTensor)
    original_class: Any = getattr(tensor, "original_class", nn.Parameter) if is_sharded else type(tensor)
    strides = torch.empty_like(tensor, device="meta").stride() if type(tensor) is original_class else None
    attributes = user_attributes(tensor)
    if not isinstance(tensor, nn.Parameter):  # It is a part of a quantized weight.
        original_class, attributes = nn.Parameter, {}
    local = flat.shard[slot.span.in_chunk(context.shard_rank)]
    shard = LocalShard(local, slot.span, context, slot.name, is_parameter=True)
    if flat.is_offloaded:
        shard.move_to(local, device)
    sharded = _sharded_class(original_class)(shard, slot.shape).requires_grad_(tensor.requires_grad)
    swap_contents(tensor, sharded, attributes | {"local_shard": shard, IS_PARAMETER: True})
    return ParamState(index, slot, flat, tensor, original_class, strides or tensor.stride())


@functools.cache
def _sharded_class(original: type[nn.Parameter]) -> type[ShardedTensor]:
    """Users tell parameters apart by subclasses of their own, so such a subclass stays among the bases."""
    if original is nn.Parameter:
        return ShardedTensor
    return type(original.__name__, (ShardedTensor, original), {"original_class": original})
