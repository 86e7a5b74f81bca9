"""Choose what to recompute and what to keep gathered, given the memory there is."""

import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

# This covers what a count of tensors misses: the allocator's rounding and the kernels' workspaces.
HEADROOM = 1.04

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?)b?|b|bytes)?")


def parse_size(size: object, option: str) -> int:
    """Return the bytes in a number, or in text such as "70GiB", "70GB", "70Gi" or "70G"."""
    match = None if isinstance(size, bool) else _SIZE.fullmatch(str(size).strip().lower())
    if match:
        number, prefix, binary = match.groups()
        count = float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix or " "))
        if 1 <= count < math.inf:
            return int(count)
    raise ValueError(f'{option}={size!r} is not a size. Give bytes, or a number with a unit, as in "70GiB" or "70GB".')


def format_size(count: float) -> str:
    """Write the size with four digits, in a form that `parse_size` reads."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.4g}{unit}"
    return f"{count:.0f}B"


@dataclass(frozen=True, kw_only=True, slots=True)
class MemoryProfile:
    """What one rank needs for a step, in bytes."""

    persistent: int  # shards of weights, gradients and optimizer state, and the gradient buffers
    weight_buffers: Sequence[int]  # by the count of kept units, from none to all
    passes: Sequence[int]  # the peak of forward and backward on top of those, by the count of recomputed layers
    update: int  # the peak of the optimizer's step on top of those

    def peak(self, recomputed: int, kept: int) -> int:
        """The peak if the first `recomputed` layers are recomputed, and the first `kept` units stay gathered."""
        return self.persistent + self.weight_buffers[kept] + max(self.passes[recomputed], self.update)


@dataclass(frozen=True, kw_only=True, slots=True)
class MemoryPlan:
    """How many layers are recomputed, and how many units are not resharded after forward. Both count from the first.

    Recomputing the first layers costs the least memory. Keeping the first units saves the most all-gathers, because
    backward finds the last ones still in the two buffers.
    """

    recomputed: int
    kept: int
    level: int | None = None  # of `cpu_offload="auto"`. See plan/offload.py.


def choose(profile: MemoryProfile, budget: int, *, recomputed: int | None = None, keep_all: bool = False) -> MemoryPlan:
    """Choose the fewest recomputed layers that fit, then the most kept units. The keywords fix either choice."""
    layers, kept = len(profile.passes) - 1, len(profile.weight_buffers) - 1 if keep_all else 0
    counts = range(layers + 1) if recomputed is None else [recomputed]
    for count in counts:
        if profile.peak(count, kept) <= budget / HEADROOM:
            most = most_kept(profile, budget, max(profile.passes[count], profile.update))
            return MemoryPlan(recomputed=count, kept=max(kept, most))
    fixed = ["activation_checkpointing"] * (counts[-1] < layers) + ["zero_stage"] * keep_all
    raise ValueError(
        f"memory_budget={format_size(budget)} is too small. The least that fits, with {counts[-1]} of {layers} layers "
        f"recomputed, is {format_size(least_budget(profile.peak(counts[-1], kept)))}. Raise it, or use smaller batches "
        "or more ranks" + (f", or leave {' and '.join(fixed)} unset." if fixed else ".")
    )


def most_kept(profile: MemoryProfile, budget: int, temporaries: int) -> int:
    """How many units can stay gathered beside so many bytes of activations. It is -1 if not even the buffers fit."""
    return bisect_right(profile.weight_buffers, budget / HEADROOM - profile.persistent - temporaries) - 1


def least_budget(peak: int) -> int:
    """Return a budget that the peak fits, even once `format_size` has rounded it."""
    return int(peak * HEADROOM * 1.001) + 1
