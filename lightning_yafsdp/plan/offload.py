"""What `cpu_offload` moves to the host, and what that saves and costs.

An *offload level* counts flat parameters in the plan's order. With F of them, the levels up to F move the optimizer
state of the first ones. The levels above F also move the weight and gradient shards of the first ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal

from lightning_yafsdp.plan.budget import HEADROOM, MemoryPlan, MemoryProfile, choose
from lightning_yafsdp.plan.layout import Plan

OffloadOption = bool | Literal["optimizer", "auto"]

# The size of each of the two staging buffers. A copy of this size has long reached the link's full bandwidth.
_STAGING_BYTES = 128 << 20
_LEAST_STAGING_BYTES = 64 << 10  # It holds a block of any dtype with any stock optimizer's state.
# The share of a node's memory that may be pinned. The rest is for Python, the libraries, the data and checkpoints.
HOST_SHARE = 0.85
# What a GPU computes while it copies one byte from the host: 200 TFLOP/s and 25 GB/s on an A100, twice both on an H100.
_FLOPS_PER_BYTE = 8000


def level_of(option: OffloadOption, plan: Plan) -> int:
    """The highest level that the option allows."""
    return sum(1 for _ in plan.flats()) * {False: 0, "optimizer": 1, True: 2, "auto": 2}[option]


def staging_bytes(plan: Plan) -> int:
    """The size of one staging buffer. With small shards it is smaller, so that the two take no more than a layer's
    shard with its gradient and Adam's state."""
    return min(_STAGING_BYTES, max([_LEAST_STAGING_BYTES, *(8 * flat.chunk for flat in plan.flats())]))


def device_bytes(plan: Plan, option: OffloadOption) -> int:
    """What the option adds to the device: the staging buffers, and two sums of gradients on their way to the host."""
    sums = (flat.chunk * flat.sum_dtype.itemsize for flat in plan.flats() if flat.trainable)
    return 2 * staging_bytes(plan) + (2 * max(sums, default=0) if option in (True, "auto") else 0)


def host_limit(node_memory: int, node_size: int) -> int:
    """The bytes that one rank may offload."""
    return int(HOST_SHARE * node_memory / node_size)


def host_bytes(plan: Plan, state_bytes: Sequence[int], *, training: bool = True) -> list[int]:
    """The bytes on the host at each level. `state_bytes` has the size of each flat parameter's optimizer state."""
    shards = ((1 + (flat.trainable and training)) * flat.chunk * flat.dtype.itemsize for flat in plan.flats())
    return list(accumulate([*state_bytes, *shards], initial=0))


@dataclass(frozen=True, kw_only=True, slots=True)
class OffloadChoice:
    """What `cpu_offload="auto"` may choose from."""

    host_bytes: Sequence[int]  # by level, up to the one at which the profile was measured
    recompute_flops: Sequence[int]  # of each stacked layer, in all batches of one optimizer step

    def profile_at(self, measured: MemoryProfile, level: int) -> MemoryProfile:
        return replace(measured, persistent=measured.persistent + self.host_bytes[-1] - self.host_bytes[level])

    def choose(self, measured: MemoryProfile, budget: int, *, recomputed: int | None, keep_all: bool) -> MemoryPlan:
        """Choose the mix of offload and recomputation that fits and adds the least time to a step.

        The update waits for one copy of each offloaded byte, as copies in the two directions overlap.
        """
        least = choose(measured, budget, recomputed=recomputed, keep_all=keep_all).recomputed
        kept = len(measured.weight_buffers) - 1 if keep_all else 0
        candidates = []
        for count in range(least, len(measured.passes)) if recomputed is None else [recomputed]:
            room = budget / HEADROOM - measured.peak(count, kept)
            fitting = (level for level, size in enumerate(self.host_bytes) if self.host_bytes[-1] - size <= room)
            if (level := next(fitting, None)) is not None:
                cost = sum(self.recompute_flops[:count]) + _FLOPS_PER_BYTE * self.host_bytes[level]
                candidates.append((cost, count, level))
        _, count, level = min(candidates)
        return replace(
            choose(self.profile_at(measured, level), budget, recomputed=count, keep_all=keep_all), level=level
        )
