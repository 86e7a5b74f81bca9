"""What a plan costs one rank in memory and traffic."""

from dataclasses import dataclass

import torch

from lightning_yafsdp.plan.layout import FlatPlan, Plan, UnitPlan


@dataclass(frozen=True, kw_only=True, slots=True)
class Memory:
    """Bytes per rank, without optimizer state and activations."""

    weights: int
    gradients: int
    buffers: int  # two for weights and two for gradients, the root unit's, those of kept units, and staging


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
        if not unit.borrows:
            shared[unit.buffer] = max(shared.get(unit.buffer, 0), unit.weight_bytes)
        totals.append(own + sum(shared.values()))
    return totals[::-1]


def gradient_buffers(plan: Plan) -> int:
    """The bytes of the two shared buffers and the root unit's, and of NCCL's staging memory for 16-bit gradients."""
    staged = (4 * flat.numel for flat in _reduce_scattered(plan) if flat.grad_dtype != _summed_in(flat, plan))
    staging = min(max(staged, default=0), staging_limit(plan))
    return shared_gradient_bytes(plan) + plan.units[0].gradient_bytes + staging


def shared_gradient_bytes(plan: Plan) -> int:
    """The size of the memory that holds the two gradient buffers. See Note [Embeddings and heads]."""
    layers = [unit for unit in plan.units if not unit.borrows]
    both = sum(max((unit.gradient_bytes for unit in layers if unit.buffer == key), default=0) for key in (0, 1))
    return max([both, *(unit.borrowed_bytes for unit in plan.units if unit.borrows)])


def staging_limit(plan: Plan) -> int:
    """The most staging memory that a reduce-scatter may take: as much as a layer's 16-bit gradients."""
    sizes = (2 * flat.numel for unit in plan.units[1:] if not unit.borrows for flat in unit.flats)
    return max(sizes, default=0)


@dataclass(frozen=True, kw_only=True, slots=True)
class Traffic:
    """Bytes that one rank sends in a steady step of one batch."""

    all_gather: int
    reduce_scatter: int
    all_reduce: int

    @property
    def total(self) -> int:
        return self.all_gather + self.reduce_scatter + self.all_reduce


def traffic(plan: Plan, kept: int = 0, *, replicas: int = 1) -> Traffic:
    """This assumes that each unit is called once, in order. It leaves out the tokens that are sent to experts."""
    gathered = [flat for unit in plan.units[: kept + 1] for flat in unit.flats if flat.trainable]
    resharded = plan.units[kept + 1 :]
    owners: dict[object, UnitPlan] = {}
    # The first round only brings the buffers to the state in which a steady step finds them.
    for steady in (False, True):
        forward = [(unit, True) for unit in resharded]
        backward = [(unit, False) for unit in reversed(resharded) if not unit.is_lookup]
        for unit, updated in forward + backward:
            buffer = "borrowed" if unit.borrows else unit.buffer
            if steady:
                gathered += [f for f in unit.flats if owners.get(buffer) is not unit or (updated and f.trainable)]
            owners[buffer] = unit
        owners.pop("borrowed", None)  # Gradients have overwritten it.
    peers = plan.shard_size - 1
    summed = {flat: flat.chunk * _summed_in(flat, plan).itemsize for flat in plan.flats() if flat.trainable}
    scattered = (f.chunk * f.grad_dtype.itemsize if plan.all_to_all else summed[f] for f in _reduce_scattered(plan))
    return Traffic(
        all_gather=peers * sum(flat.chunk * flat.gather_dtype.itemsize for flat in gathered),
        reduce_scatter=peers * sum(scattered),
        all_reduce=2 * (replicas - 1) * sum(summed.values()) // replicas,
    )


def _reduce_scattered(plan: Plan) -> list[FlatPlan]:
    return [flat for unit in plan.units for flat in unit.flats if flat.trainable]


def _summed_in(flat: FlatPlan, plan: Plan) -> torch.dtype:
    return flat.grad_dtype if flat.grad_dtype == plan.dtypes.reduce else flat.sum_dtype
