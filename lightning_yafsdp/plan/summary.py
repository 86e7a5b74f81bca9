"""Describe a plan in a few lines, for the log at the start of a fit."""

from collections import Counter
from collections.abc import Mapping, Sequence

from lightning_yafsdp.plan import costs
from lightning_yafsdp.plan.budget import format_size
from lightning_yafsdp.plan.layers import Layer
from lightning_yafsdp.plan.layout import Plan
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.plan.offload import OffloadOption

SMALL_MODEL = 64 << 20  # bytes of weights, below which nobody needs advice on memory


def describe(plan: Plan, layers: Sequence[Layer], mesh: Mesh, kept: int, recomputed: int | None) -> str:
    """`recomputed` is None if `memory_budget` is going to choose it."""
    kinds = Counter(type(layer.module).__name__ for layer in layers if layer.stacked)
    found = ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "no stack of layers"
    alone = [unit.name for unit in plan.units[1:] if not unit.is_stacked]
    memory = costs.memory(plan, kept)
    traffic = costs.traffic(plan, kept, replicas=mesh.replicas)
    across = f" + {format_size(traffic.all_reduce)} all-reduce" if mesh.replicas > 1 else ""
    ranks = f"{mesh.shard_size} ranks" if mesh.shard_size > 1 else "1 rank"
    replicas = f"{mesh.replicas} replicas" if mesh.replicas > 1 else "no replicas"
    chosen = "chosen after the first optimizer step, to fit memory_budget"
    others = f"; sharded alone: {', '.join(alone[:4])}{', ...' * (len(alone) > 4)}" if alone else ""
    return (
        f"YaFSDP: sharding over {ranks} ({replicas}), ZeRO-{2 if kept else 3}\n"
        f"  layers: {found}{others}\n"
        f"  memory per rank: {format_size(memory.weights)} weights + {format_size(memory.gradients)} gradients + "
        f"{format_size(memory.buffers)} buffers, and {format_size(memory.gradients)} per moment of the optimizer\n"
        f"  sent per rank and step: {format_size(traffic.all_gather)} all-gather + "
        f"{format_size(traffic.reduce_scatter)} reduce-scatter{across}\n"
        f"  recomputed: {chosen if recomputed is None else f'{recomputed} layers'}"
    )


def describe_experts(plan: Plan) -> str:
    counts = Counter(unit.flats[0].slots[0].shape[0] for unit in plan.experts)
    found = (f"{layers} layers with {count // plan.shard_size} of {count} per rank" for count, layers in counts.items())
    lines = [f"  experts: {', '.join(found)}. Their tokens are sent besides the bytes above."]
    if plan.dtypes.autocast and plan.experts[0].flats[0].gather_dtype.itemsize > 2:
        lines.append("  Autocast leaves transformers' experts and their tokens in fp32. `param_dtype` casts them.")
    return "\n".join(lines)


def gathered_experts(reasons: Mapping[str, str]) -> list[str]:
    """A warning for each reason why `expert_parallel` leaves out some modules, which `reasons` has by name."""
    warnings = []
    for reason, count in Counter(reasons.values()).items():
        first = next(name for name in reasons if reasons[name] == reason)
        which = f"{first}, and {count - 1} more like it," if count > 1 else first
        warnings.append(
            f"expert_parallel: the experts of {which} are all-gathered like other weights, because {reason}."
        )
    return warnings


def describe_offload(option: OffloadOption) -> str:
    what = {True: "weights, gradients and optimizer state", "optimizer": "optimizer state"}
    return f"  in host memory: {what.get(option, 'chosen after the first optimizer step, to fit memory_budget')}"


def advice(plan: Plan, kept: int) -> str | None:
    """If sharding saves little memory, return a warning that says what would help."""
    total = sum(flat.numel * flat.dtype.itemsize for flat in plan.flats())
    if total < SMALL_MODEL:
        return None
    if plan.shard_size == 1:
        return "Each shard group has one rank, so nothing is sharded. Use more devices, or a larger `shard_size`."
    if kept and 4 * sum(flat.numel * flat.dtype.itemsize for flat in plan.flats() if flat.trainable) < total:
        return "Sharding saves little here: most weights are frozen, and they all stay gathered. Use `zero_stage=3`."
    largest = max(plan.units, key=lambda unit: unit.weight_bytes)
    if 2 * largest.weight_bytes < sum(unit.weight_bytes for unit in (*plan.units, *plan.experts)):
        return None
    return (
        f"Sharding saves little here: most weights are in {largest.name}, and are all gathered at once. Name smaller "
        "modules with the `layers` option. Weights that are tied across layers, or that the LightningModule holds "
        "directly, stay gathered."
    )
