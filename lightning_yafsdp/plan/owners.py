"""Give each matrix of a matrix optimizer to one rank of the shard group."""

import math
from collections.abc import Sequence

from lightning_yafsdp.plan.layout import Slot


def update_cost(shape: Sequence[int]) -> int:
    """In proportion to the FLOPs of a product of the matrix with its transpose."""
    numel = math.prod(shape)
    return numel * min(shape[0], numel // shape[0]) if numel and len(shape) > 1 else numel


def assign_owners(slots: Sequence[Slot], ranks: int) -> list[int]:
    """Take the costliest matrices first. Each goes to a rank that holds all of it, if that rank stays within an equal
    share of the work, because it then need not move. Each of the others goes to the rank with the least work."""
    costs = [update_cost(slot.shape) for slot in slots]
    share, loads, owners = sum(costs) / ranks, [0] * ranks, {}
    by_cost = sorted(range(len(slots)), key=lambda index: -costs[index])
    for index in by_cost:
        holders = slots[index].span.owners()
        if len(holders) == 1 and loads[holders[0]] + costs[index] <= share:
            owners[index] = holders[0]
            loads[holders[0]] += costs[index]
    for index in by_cost:
        if index not in owners:
            owners[index] = loads.index(min(loads))
            loads[owners[index]] += costs[index]
    return [owners[index] for index in range(len(slots))]
