"""A plan's parameters, flat tensors and units, with the memory that they have on this rank."""

from dataclasses import dataclass, field

import torch
from torch import nn

from lightning_yafsdp.comm.streams import Job
from lightning_yafsdp.plan.layout import FlatPlan, Slot, UnitPlan
from lightning_yafsdp.tensor import Sharded


@dataclass(eq=False, slots=True, kw_only=True)
class Weight:
    index: int
    slot: Slot
    flat: "Flat"
    param: Sharded
    original_class: type[nn.Parameter]
    original_strides: tuple[int, ...]
    calls: int = 0  # the calls under way that it is lent to
    replacements: int = 0  # of its `.data`, by those calls
    lent_memory: torch.Tensor | None = None  # where those calls read it, unless it is lowered

    @property
    def name(self) -> str:
        return self.slot.name

    def view_in(self, whole: torch.Tensor) -> torch.Tensor:
        span = self.slot.span
        return whole[span.offset : span.offset + span.numel].view(self.slot.shape)


@dataclass(eq=False, slots=True, kw_only=True)
class Flat:
    index: int
    plan: FlatPlan
    unit: "Unit"
    shard: torch.Tensor
    gather_dtype: torch.dtype  # the plan's, until the model turns out to read these weights in full precision
    weights: list[Weight] = field(default_factory=list)
    called_under_autocast: bool = False  # in its layer's latest call
    present: bool = False  # its current values are in its unit's buffer, or on their way there
    arrival: Job | None = None  # the gather that brought it

    @property
    def is_lowered(self) -> bool:
        return self.gather_dtype != self.plan.dtype


@dataclass(eq=False, slots=True, kw_only=True)
class Unit:
    index: int
    plan: UnitPlan
    flats: list[Flat] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def is_resident(self) -> bool:
        return self.plan.buffer is None

    @property
    def present(self) -> bool:
        return self.flats[0].present if len(self.flats) == 1 else all(flat.present for flat in self.flats)


class Shards:
    """Everything by its index, which is the same on all ranks."""

    def __init__(self, units: list[Unit]) -> None:
        self.units = units
        self.resident = units[0]
        self.flats = [flat for unit in units for flat in unit.flats]
        self.weights = [weight for flat in self.flats for weight in flat.weights]
        self.by_name = {weight.name: weight for weight in self.weights}
        self.by_param: dict[torch.Tensor, Weight] = {weight.param: weight for weight in self.weights}

    def release(self) -> None:
        """A parameter that stays sharded keeps its range alive by itself."""
        for flat in self.flats:
            flat.shard, flat.present = flat.shard.new_empty(0), False


def allocate(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Memory that outlives a step, and so must not be an inference tensor."""
    with torch.inference_mode(False):
        return torch.zeros(count, dtype=dtype, device=device)
