"""What a plan costs one rank in memory and traffic."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import nn

from lightning_yafsdp.plan.layers import Layer
from lightning_yafsdp.plan.layout import Plan, UnitPlan


@dataclass(frozen=True, kw_only=True, slots=True)
class Memory:
    """Bytes per rank, without optimizer state and activations."""

    weights: int
    gradients: int
    buffers: int  # two for weights and two for gradients, the root unit's, and those of kept units


def memory(plan: Plan, kept: int = 0) -> Memory:
    """The memory if the first `kept` units are not resharded after forward."""
    return Memory(
        weights=sum(flat.chunk * flat.dtype.itemsize for flat in plan.flats()),
        gradients=sum(flat.chunk * flat.dtype.itemsize for flat in plan.flats() if flat.trainable),
        buffers=weight_buffers(plan)[kept] + gradient_buffers(plan),
    )


def weight_buffers(plan: Plan) -> list[int]:
    """The weight buffers' bytes for each count of kept units, from none to all. They never fall as the count grows."""
    own = sum(unit.weight_bytes for unit in plan.units)
    shared: dict[int | None, int] = {}
    totals = [own]
    for unit in reversed(plan.units[1:]):
        own -= unit.weight_bytes
        shared[unit.buffer] = max(shared.get(unit.buffer, 0), unit.weight_bytes)
        totals.append(own + sum(shared.values()))
    return totals[::-1]


def gradient_buffers(plan: Plan) -> int:
    return sum(max((u.gradient_bytes for u in plan.units if u.buffer == key), default=0) for key in (0, 1, None))


@dataclass(frozen=True, kw_only=True, slots=True)
class Traffic:
    """Bytes that one rank sends in a steady step of one batch."""

    all_gather: int
    reduce_scatter: int
    all_reduce: int

    @property
    def total(self) -> int:
        return self.all_gather + self.reduce_scatter + self.all_reduce


def traffic(plan: Plan, kept: int = 0, *, replicas: int = 1, unread: Collection[str] = ()) -> Traffic:
    """This assumes that each unit is called once, in order. Backward doesn't all-gather those in `unread`."""
    gathered = [flat for unit in plan.units[: kept + 1] for flat in unit.flats if flat.trainable]
    resharded = plan.units[kept + 1 :]
    owners: dict[int | None, UnitPlan] = {}
    # The first round only brings the buffers to the state in which a steady step finds them.
    for steady in (False, True):
        forward = [(unit, True) for unit in resharded]
        backward = [(unit, False) for unit in reversed(resharded) if unit.name not in unread]
        for unit, updated in forward + backward:
            if steady:
                gathered += [f for f in unit.flats if owners.get(unit.buffer) is not unit or (updated and f.trainable)]
            owners[unit.buffer] = unit
    trainable = [flat for flat in plan.flats() if flat.trainable]
    peers = plan.shard_size - 1
    gradient_shards = sum(flat.chunk * flat.reduce_dtype.itemsize for flat in trainable)
    return Traffic(
        all_gather=peers * sum(flat.chunk * flat.gather_dtype.itemsize for flat in gathered),
        reduce_scatter=peers * gradient_shards,
        all_reduce=2 * (replicas - 1) * gradient_shards // replicas,
    )


def unread_in_backward(layers: Iterable[Layer]) -> set[str]:
    """An embedding's backward does not need its weight."""
    return {layer.name for layer in layers if isinstance(layer.module, nn.Embedding)}
