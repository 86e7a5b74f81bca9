"""Choose what to recompute and what to keep gathered, given the memory there is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

# For what no count of tensors sees: the allocator's rounding and the kernels' workspaces.
HEADROOM = 1.04

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgt])(i?)b|b|bytes)?")


def parse_size(size: object, option: str) -> int:
    """Bytes from a number, or from text such as "70GiB", "70GB" or "70 gib"."""
    match = None if isinstance(size, bool) else _SIZE.fullmatch(str(size).strip().lower())
    if match:
        number, prefix, binary = match.groups()
        count = int(float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix or " ")))
        if count > 0:
            return count
    raise ValueError(f'{option}={size!r} is not a size. Give bytes, or a number with a unit, as in "70GiB" or "70GB".')


def format_size(count: float) -> str:
    """The size to four digits, in a form that `parse_size` reads."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.4g}{unit}"
    return f"{count:.0f}B"


@dataclass(frozen=True, kw_only=True, slots=True)
class Demand:
    """What one rank needs for a step, in bytes."""

    lasting: int  # shards of weights, gradients and optimizer state, and all buffers
    passes: int  # the peak of forward and backward on top of that, with every layer recomputed
    update: int  # the peak of the optimizer's step on top of that
    activations: Sequence[int]  # what each layer adds when it is not recomputed, in the model's order
    weights: Sequence[int]  # what each unit adds when it is kept gathered, in the model's order

    def peak(self, recomputed: int, kept: int) -> int:
        """With the first `recomputed` layers recomputed, and the first `kept` units kept."""
        transient = max(self.passes + sum(self.activations[recomputed:]), self.update)
        return self.lasting + sum(self.weights[:kept]) + transient


@dataclass(frozen=True, kw_only=True, slots=True)
class Choice:
    """Recomputing the first layers costs least memory, and keeping the first units saves most gathers: backward
    finds the last ones still in the two buffers."""

    recomputed: int
    kept: int


def choose(demand: Demand, budget: int, *, recomputed: int | None = None, keep_all: bool = False) -> Choice:
    """The fewest recomputed layers that fit, then the most kept units. The keywords fix either choice."""
    layers, kept = len(demand.activations), len(demand.weights) if keep_all else 0
    counts = range(layers + 1) if recomputed is None else [recomputed]
    for count in counts:
        room = budget / HEADROOM - demand.peak(count, kept)
        if room >= 0:
            more = sum(total <= room for total in accumulate(demand.weights[kept:]))
            return Choice(recomputed=count, kept=kept + more)
    least = demand.peak(counts[-1], kept) * HEADROOM * 1.001  # so that the figure still fits once it is rounded
    raise ValueError(
        f"memory_budget={format_size(budget)} is too small. The least that fits, with {counts[-1]} of {layers} layers "
        f"recomputed, is {format_size(least)}. Raise it, or use smaller batches or more ranks."
    )
