"""Works out what `yafsdp plan` finds on the device and on the host, and whether it fits.

A dry run has only one kind of memory. So the effects of `cpu_offload`, of 8-bit state and of a weight average are
calculated from the plan, and applied to the profile that the dry run has measured.
"""

import math
from dataclasses import dataclass, replace

from lightning_yafsdp.cli.dry_run import EIGHT_BIT, DryRunConfig, DryRunResult
from lightning_yafsdp.plan import offload
from lightning_yafsdp.plan.budget import HEADROOM, MemoryPlan, MemoryProfile, choose, least_budget
from lightning_yafsdp.plan.layout import BLOCK, MIN_BLOCKED_NUMEL


@dataclass(frozen=True, kw_only=True, slots=True)
class Placement:
    """Sizes are bytes per rank. If the model does not fit, they are those with the lowest peak on the device."""

    fits: bool
    choice: MemoryPlan
    profile: MemoryProfile  # of the device
    on_device: dict[str, int]  # the shards, by their keys in the report
    on_host: int
    least_memory: int
    least_host_memory: int  # of a node


def state_bytes(result: DryRunResult, config: DryRunConfig) -> list[int]:
    """The size of each flat parameter's optimizer state on one rank."""
    plan = result.plan
    if config.optimizer == EIGHT_BIT:
        sizes = [[slot.span.numel for slot in flat.slots if flat.trainable] for flat in plan.flats()]
        moments = [sum(n * (1 + 4 / BLOCK if n >= MIN_BLOCKED_NUMEL else 4) for n in flat) for flat in sizes]
        return [int(2 * moment / plan.shard_size) for moment in moments]
    shards = [flat.trainable * flat.chunk * flat.dtype.itemsize for flat in plan.flats()]
    return [result.optimizer_bytes * shard // sum(shards) for shard in shards]


def place(result: DryRunResult, config: DryRunConfig, budget: int) -> Placement:
    plan, option, state = result.plan, config.cpu_offload, state_bytes(result, config)
    flats, layers, node_size = list(plan.flats()), len(result.layer_sizes), config.mesh.node_size or 1
    shards = [flat.chunk * flat.dtype.itemsize for flat in flats]
    average = {where: sum(shards) * (config.average == where) for where in ("gpu", "cpu")}
    limit = offload.host_limit(config.host_memory, node_size) if config.host_memory else math.inf

    sizes = offload.host_bytes(plan, state)[: offload.level_of(option, plan) + 1]
    if option == "auto":
        sizes = [size for size in sizes if size + average["cpu"] <= limit] or [0]
    added = sum(state) - result.optimizer_bytes + average["gpu"] - sizes[-1]
    profile = replace(result.profile, persistent=result.profile.persistent + added)
    if option:  # The optimizer's temporaries are those of one piece.
        update = min(profile.update, offload.staging_bytes(plan))
        profile = replace(profile, persistent=profile.persistent + offload.device_bytes(plan, option), update=update)

    least, level = profile.peak(layers, 0), len(sizes) - 1
    fits = least * HEADROOM <= budget and sizes[-1] + average["cpu"] <= limit
    choice = choose(profile, budget) if fits else MemoryPlan(recomputed=layers, kept=0)
    if fits and option == "auto":
        flops = [2 * size * math.prod(config.batch_shape) for size in result.layer_sizes]
        choices = offload.OffloadChoice(host_bytes=sizes, recompute_flops=flops)
        choice = choices.choose(profile, budget, recomputed=None, keep_all=False)
        profile = choices.profile_at(profile, level := choice.level or 0)

    first, on_host = max(0, level - len(flats)), sizes[level] + average["cpu"]
    on_device = {
        "weights": sum(shards[first:]),
        "gradients": sum(shard for shard, flat in zip(shards[first:], flats[first:], strict=True) if flat.trainable),
        "optimizer_state": sum(state[level:]),
        "average": average["gpu"],
    }
    return Placement(
        fits=fits,
        choice=choice,
        profile=profile,
        on_device=on_device,
        on_host=on_host,
        least_memory=least_budget(least),
        least_host_memory=least_budget(int(on_host * node_size / offload.HOST_SHARE)) if on_host else 0,
    )
