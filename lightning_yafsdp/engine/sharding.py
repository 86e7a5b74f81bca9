"""Turn a module's parameters into shards, and back, with one flat tensor on the device at a time."""

import functools
from typing import Any

import torch
from torch import nn

from lightning_yafsdp.comm.network import Network
from lightning_yafsdp.engine.state import Flat, Shards, Unit, Weight, allocate
from lightning_yafsdp.plan.layout import FlatPlan, Plan, Slot
from lightning_yafsdp.tensor import Sharded
from lightning_yafsdp.tensor.piece import Context, Piece
from lightning_yafsdp.tensor.private import IS_PARAMETER, become
from lightning_yafsdp.tensor.sharded import users_attributes


def shard(module: nn.Module, plan: Plan, context: Context, network: Network) -> Shards:
    """Every rank gets its ranges of rank 0's values. Those of parameters on the meta device are zeros."""
    params = dict(module.named_parameters())
    units: list[Unit] = []
    flat_count = weight_count = 0
    for unit_plan in plan.units:
        unit = Unit(index=len(units), plan=unit_plan)
        units.append(unit)
        for flat_plan in unit_plan.flats:
            memory = _own_chunk(flat_plan, params, network)
            flat = Flat(index=flat_count, plan=flat_plan, unit=unit, shard=memory, gather_dtype=flat_plan.gather_dtype)
            flat.weights = [
                _put_at_rest(params[slot.name], slot, flat, index, context)
                for index, slot in enumerate(flat_plan.slots, weight_count)
            ]
            unit.flats.append(flat)
            flat_count, weight_count = flat_count + 1, weight_count + len(flat.weights)
    return Shards(units)


def unshard(module: nn.Module, shards: Shards, network: Network) -> None:
    """Make every parameter whole again, on the CPU, and without its gradient."""
    for flat in shards.flats:
        _make_whole(flat, network)
    for param in module.parameters():
        if isinstance(param, Sharded):  # It was made during the run, from a weight.
            become(param, nn.Parameter(param.whole().cpu(), param.requires_grad), users_attributes(param))


def _make_whole(flat: Flat, network: Network) -> None:
    whole = allocate(flat.plan.numel, flat.plan.dtype, network.device)
    with network.collective(f"the last gather of {flat.unit.name}") as collectives:
        collectives.gather(whole, flat.shard)
    for weight in flat.weights:
        param = weight.param
        values = torch.empty_strided(param.shape, weight.original_strides, dtype=param.dtype, device="cpu")
        donor = nn.Parameter(values.copy_(weight.view_in(whole)), param.requires_grad)
        donor.__class__ = weight.original_class
        become(param, donor, users_attributes(param))


@torch.no_grad()
def _own_chunk(plan: FlatPlan, params: dict[str, Any], network: Network) -> torch.Tensor:
    chunk = allocate(plan.chunk, plan.dtype, network.device)
    plain = [
        slot for slot in plan.slots if not params[slot.name].is_meta and not isinstance(params[slot.name], Sharded)
    ]
    if plain:
        whole = allocate(plan.numel, plan.dtype, network.device)
        for slot in plain if network.rank == 0 else ():
            whole.narrow(0, slot.span.offset, slot.span.numel).view(slot.shape).copy_(params[slot.name])
        network.broadcast(whole, f"rank 0's values of {plain[0].name}")
        chunk.copy_(whole.narrow(0, network.shard_rank * plan.chunk, plan.chunk))
    for slot in plan.slots:
        if isinstance(param := params[slot.name], Sharded):  # An earlier run left it so.
            held = slot.span.of(network.shard_rank)
            local = param.piece.local
            if (
                not param.piece.span.splits_like(slot.span)
                or param.piece.context.shard_size != network.groups.shard_size
            ):
                local = param.whole().view(-1)[held.start : held.stop]
            chunk[slot.span.in_chunk(network.shard_rank)] = local
    return chunk


def _put_at_rest(param: Any, slot: Slot, flat: Flat, index: int, context: Context) -> Weight:
    original_class: Any = getattr(param, "original_class", nn.Parameter) if isinstance(param, Sharded) else type(param)
    strides = torch.empty_like(param, device="meta").stride() if type(param) is original_class else None
    piece = Piece(flat.shard[slot.span.in_chunk(context.shard_rank)], slot.span, context, slot.name, is_parameter=True)
    donor = _at_rest_class(original_class)(piece, slot.shape).requires_grad_(param.requires_grad)
    become(param, donor, users_attributes(param) | {"piece": piece, IS_PARAMETER: True})
    return Weight(
        index=index,
        slot=slot,
        flat=flat,
        param=param,
        original_class=original_class,
        original_strides=strides or param.stride(),
    )


@functools.cache
def _at_rest_class(original: type[nn.Parameter]) -> type[Sharded]:
    """Users tell parameters apart by subclasses of their own, so those stay among the bases."""
    if original is nn.Parameter:
        return Sharded
    return type(original.__name__, (Sharded, original), {"original_class": original})
