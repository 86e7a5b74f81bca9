"""Gather in autocast's dtype the weights that only autocast reads.

Note [Lowered weights]
The plan lowers the weights of stock Linear and Conv modules. During a call such a module keeps its fp32 parameter at
rest, and only its own forward, under autocast, is handed the low-precision values. Any other use finds the parameter at
rest, so it is exact, and tells us to gather that flat in fp32 from the next step on. Compiled code needs plain tensors,
so there the first layer of each kind runs eagerly for one step, and what it shows decides for its siblings.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_yafsdp.comm.votes import Kind
from lightning_yafsdp.engine.buffers import WeightBuffers
from lightning_yafsdp.engine.schedule import Schedule
from lightning_yafsdp.engine.state import Flat, Shards, Weight
from lightning_yafsdp.tensor import Sharded


class Lowering:
    def __init__(self, shards: Shards, buffers: WeightBuffers, schedule: Schedule, device: torch.device) -> None:
        self._shards, self._buffers, self._schedule, self._device_type = shards, buffers, schedule, device.type
        schedule.services["stop lowering"] = self._stop
        self.read_exactly: set[Flat] = set()
        self._trusted: dict[Hashable, bool] = {}  # whether a kind of layer may have plain, lowered weights
        self._on_trial: set[Hashable] = set()  # the compiled layers that run eagerly in this step

    def applies(self, flat: Flat) -> bool:
        """Whether autocast would now cast to the flat's lowered dtype."""
        device = self._device_type
        return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == flat.gather_dtype

    def begin_step(self) -> None:
        """Not sooner: a recomputation must save the same tensors as its forward did."""
        self._on_trial.clear()
        if self.read_exactly:
            flats = sorted(flat.index for flat in self.read_exactly)
            self._schedule.ask(Kind.ERRAND, f"switching the flats {flats} to fp32", ("stop lowering", flats))

    def trusts(self, kind: Hashable, layer: Hashable) -> bool:
        """Whether a compiled layer may have plain, lowered weights. A no holds for the rest of the step."""
        if not self._trusted.get(kind):
            self._on_trial.add((kind, layer))
        return (kind, layer) not in self._on_trial

    @contextmanager
    def trial(self, kind: Hashable, weights: list[Weight]) -> Iterator[None]:
        """Around the eager call of a compiled layer. Code that asks for a weight's dtype relies on it too."""
        wanted = self.read_exactly

        class Watched(Sharded):
            @property
            def dtype(self) -> Any:  # type: ignore[override]
                wanted.update(weight.flat for weight in weights if weight.param is self)
                return super().dtype

        watched = [weight.param for weight in weights if type(weight.param) is Sharded]
        for param in watched:
            param.__class__ = Watched
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            for param in watched:
                param.__class__ = Sharded
        flats = {weight.flat for weight in weights}
        if all(flat.called_under_autocast for flat in flats):
            if kind not in self._trusted:
                self._trusted[kind] = wanted.isdisjoint(flats)
            if not self._trusted[kind]:  # so that it can be compiled from the next step on
                wanted.update(flats)

    def _stop(self, indices: list[int]) -> None:
        for flat in (self._shards.flats[index] for index in indices):
            self._buffers.stop_lowering(flat)
            self.read_exactly.discard(flat)
