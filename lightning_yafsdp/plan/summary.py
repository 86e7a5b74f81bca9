"""A plan in a few lines, for the start of a fit."""

from collections import Counter
from collections.abc import Sequence

from lightning_yafsdp.plan import costs
from lightning_yafsdp.plan.budget import format_size
from lightning_yafsdp.plan.groups import ShardGroups
from lightning_yafsdp.plan.layers import Layer
from lightning_yafsdp.plan.layout import Plan

SMALL_MODEL = 64 << 20  # bytes of weights, below which nobody needs advice on memory


def describe(plan: Plan, layers: Sequence[Layer], groups: ShardGroups, *, kept: int, recomputed: str) -> str:
    kinds = Counter(type(layer.module).__name__ for layer in layers if layer.stacked)
    found = ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "no stack of layers"
    stacked = {layer.name for layer in layers if layer.stacked}
    alone = [unit.name for unit in plan.units[1:] if unit.name not in stacked]
    memory = costs.memory(plan, kept)
    traffic = costs.traffic(plan, kept, replicas=groups.replicas, unread=costs.unread_in_backward(layers))
    across = f" + {format_size(traffic.across_groups)} across groups" if groups.replicas > 1 else ""
    return "\n".join(
        [
            f"YaFSDP: {groups.replicas} x {groups.shard_size} ranks, ZeRO-{2 if kept else 3}",
            f"  layers: {found}"
            + (f"; sharded alone: {', '.join(alone[:4])}{', ...' * (len(alone) > 4)}" * bool(alone)),
            f"  memory per rank: {format_size(memory.weights)} weights + {format_size(memory.gradients)} gradients + "
            f"{format_size(memory.buffers)} buffers, and {format_size(memory.gradients)} per moment of the optimizer",
            f"  sent per rank and step: {format_size(traffic.gathers)} gathers + {format_size(traffic.reduces)} reduces"
            + across,
            f"  recomputed: {recomputed}",
        ]
    )


def advice(plan: Plan, kept: int) -> str | None:
    """What would help, if sharding saves little."""
    whole = sum(flat.numel * flat.dtype.itemsize for flat in plan.flats())
    if whole < SMALL_MODEL:
        return None
    if plan.shard_size == 1:
        return "Each shard group has one rank, so nothing is sharded. Use more devices, or a larger `shard_size`."
    if kept and 4 * sum(flat.numel * flat.dtype.itemsize for flat in plan.flats() if flat.trainable) < whole:
        return "Sharding saves little here: most weights are frozen, and they all stay gathered. Use `zero_stage=3`."
    largest = max(plan.units, key=lambda unit: unit.weight_bytes)
    if 2 * largest.weight_bytes < sum(unit.weight_bytes for unit in plan.units):
        return None
    return (
        f"Sharding saves little here: most weights are in {largest.name}, and are all gathered at once. Name smaller "
        "modules with the `layers` option. Weights that are tied across layers, or that the LightningModule holds "
        "directly, stay gathered."
    )
