"""The one place where collectives are agreed on and issued. See Note [Passes] and Note [Votes]."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from lightning_yafsdp.comm.errors import SEE_DOCS, RanksDisagreeError
from lightning_yafsdp.comm.network import Network
from lightning_yafsdp.comm.votes import Kind, Request, Tally
from lightning_yafsdp.engine.buffers import WeightBuffers
from lightning_yafsdp.engine.gradient_buffers import GradientBuffers
from lightning_yafsdp.engine.modes import unrecorded
from lightning_yafsdp.engine.state import Flat, Shards, Unit
from lightning_yafsdp.plan.passes import Need, Routes, Step, reduce_of, write_script


class Phase(Enum):
    FORWARD = auto()
    BACKWARD = auto()
    PARTIAL_BACKWARD = auto()  # `autograd.grad`, which reduces nothing


class Outcome(NamedTuple):
    tally: Tally
    result: Any  # of an errand


class Schedule:
    def __init__(self, shards: Shards, weights: WeightBuffers, gradients: GradientBuffers, network: Network) -> None:
        self._shards, self._weights, self._gradients, self._network = shards, weights, gradients, network
        # How every rank carries out an errand, by the first item of its payload, and a settling.
        self.services: dict[str, Callable[..., Any]] = {}
        self.across_groups = True  # whether this rank's next backward pass is the last before an optimizer step
        self.votes = 0
        self.has_served_one_rank = False  # with an errand that not all ranks asked for
        self.own_signals = self.agreed_signals = 0
        self._routes = Routes()
        self._steps: list[Step] = []
        self._places: dict[Need, int] = {}
        self._cursor = 0
        self._steps_cross_groups = True
        self._first_use: Need | None = None  # of the last training step
        self._awaits_first_use = False

    def use(self, unit: Unit, phase: Phase) -> None:
        """Make the unit present: the one entry for forward, backward and recomputation."""
        if not (unit.present and (self._routes.has_seen(phase, unit.index) or unit.is_resident)):
            self._bring(unit, phase)
        self._weights.wait(unit)

    def reduce(self, flat: Flat) -> None:
        """Start the reduce of a flat whose gradients this rank has written."""
        self._reach(reduce_of(flat.index), Phase.BACKWARD, lambda: not self._gradients.is_written(flat))

    @unrecorded
    def ask(
        self, kind: Kind, label: str, payload: Any = None, *, peaks: Callable[[], tuple[int, ...]] = tuple
    ) -> Outcome:
        """Serve the other ranks until this request is granted. `peaks` are asked for anew after each service."""
        self.end_pass()
        request = Request(kind, 0, label, self._network.rank, payload)
        while True:
            outcome = self._vote(request, peaks())
            first = outcome.tally.first
            if first.kind == kind and (kind != Kind.ERRAND or first.matches(request)):
                return outcome
            self._finish_script()

    def begin_training_step(self) -> None:
        self._awaits_first_use = True

    def end_training_batch(self, *, more_to_come: bool) -> None:
        """Meet, and start the next step's first gathers, which then overlap with loading its batch."""
        self.end_pass()
        opening = self._opening() if more_to_come else ()
        for flat in self.ask(Kind.MEETING, "ending a training batch", opening).tally.first.payload:
            self._weights.gather(self._shards.flats[flat])

    def end_pass(self) -> None:
        self._finish_script()
        self._routes.end_pass()

    def release(self) -> None:
        """Let go of all memory at the end of the run, whoever still refers to the engine."""
        for part in (self._weights, self._gradients, self._shards):
            part.release()
        self.services.clear()

    @unrecorded
    def _bring(self, unit: Unit, phase: Phase) -> None:
        if unit.is_resident:
            while not unit.present:
                self.end_pass()
                self._propose(unit.index, [(unit.index, self._opening())], phase)
                self._finish_script()
            return
        if self._awaits_first_use:
            self._first_use, self._awaits_first_use = unit.index, False
        self._reach(unit.index, phase, lambda: unit.present)

    def _opening(self) -> tuple[int, ...]:
        """What is missing of the resident unit, and of the units that a training step starts with."""
        missing = self._weights.standing(self._shards.resident.index).missing
        if self._first_use is None or self._routes.trail:
            return missing
        route = self._routes.known(Phase.FORWARD, self._first_use)
        return missing + write_script(route[:3], self._weights.standing)[0][1]

    def _reach(self, need: Need, phase: Phase, is_met: Callable[[], bool]) -> None:
        if not self._routes.continues(phase, need):
            self.end_pass()
        self._routes.record(phase, need)
        missed = not self._advance_to(need) and self._cursor < len(self._steps)
        if is_met() and (missed or need in self._places):
            return
        self._finish_script()
        needs = [
            n for n in self._routes.guess(need, self._usual_order(need, phase), missed=missed) if self._may_arise(n)
        ]
        while True:
            steps = write_script(needs, self._weights.standing)
            if any(later < 0 or gathers for later, gathers in steps):
                self._propose(need, steps, phase)
            else:
                self._adopt(steps)  # Nothing to send, so nothing to agree on.
            if self._advance_to(need) and is_met():
                return
            self._finish_script()
            if is_met():
                return

    def _may_arise(self, need: Need) -> bool:
        if need >= 0:
            return True
        flat = self._shards.flats[~need]
        return self._gradients.is_written(flat) or any(weight.param.requires_grad for weight in flat.weights)

    def _usual_order(self, need: Need, phase: Phase) -> Iterator[Need]:
        start = self._unit_of(need).index
        if phase is Phase.FORWARD:
            yield from range(start + 1, len(self._shards.units))
            return
        for index in range(start, 0, -1):
            if index != start:
                yield index
            if phase is Phase.BACKWARD:
                yield from (reduce_of(flat.index) for flat in self._shards.units[index].flats)

    def _unit_of(self, need: Need) -> Unit:
        return self._shards.units[need] if need >= 0 else self._shards.flats[~need].unit

    def _propose(self, need: Need, steps: list[Step], phase: Phase) -> None:
        """The rank that is furthest behind wins, so that the others can join its pass on the way."""
        unit = self._unit_of(need)
        label = f"{'gathering' if need >= 0 else 'reducing'} {unit.name}"
        kind, order = (Kind.FORWARD, unit.index) if phase is Phase.FORWARD else (Kind.BACKWARD, -unit.index)
        self._vote(Request(kind, order, label, self._network.rank, (steps, self.across_groups)))

    def _vote(self, request: Request, peaks: tuple[int, ...] = ()) -> Outcome:
        """One vote. Every rank then does what the winner asked for."""
        assert self._cursor == len(self._steps)
        tally = self._network.vote(Tally(request, request, self._gradients.used, peaks, self.own_signals))
        self.votes += 1
        self.agreed_signals = tally.signals
        first, last, result = tally.first, tally.last, None
        if first.kind in (Kind.FORWARD, Kind.BACKWARD):
            steps, self._steps_cross_groups = first.payload
            self._adopt(steps)
        elif first.kind == Kind.ERRAND:
            self.has_served_one_rank |= not tally.unanimous
            result = self.services[first.payload[0]](*first.payload[1:])
        elif first.kind == Kind.SETTLE:
            self.services["settle"](tally.bits, first.payload)
        elif first.kind == Kind.MEETING and not tally.unanimous:
            raise RanksDisagreeError(f"rank {first.rank} is {first.label}", f"rank {last.rank} is {last.label}")
        elif first.kind == Kind.BROKEN and not tally.unanimous:
            raise RuntimeError(
                f"An exception was caught in the middle of rank {first.rank}'s backward pass, while rank {last.rank} "
                f"is {last.label}. Some of that pass's gradients are already reduced, so training cannot go on. "
                f"Resume from the last checkpoint. {SEE_DOCS}"
            )
        return Outcome(tally, result)

    def _adopt(self, steps: list[Step]) -> None:
        self._steps, self._cursor = steps, 0
        self._places = {need: place for place, (need, _) in enumerate(steps)}

    def _advance_to(self, need: Need) -> bool:
        place = self._places.get(need, -1)
        if place < self._cursor:
            return False
        self._run_until(place + 1)
        return True

    def _finish_script(self) -> None:
        if self._steps:
            self._run_until(len(self._steps))
            self._adopt([])

    def _run_until(self, end: int) -> None:
        flats = self._shards.flats
        for need, gathers in self._steps[self._cursor : end]:
            with self._network.indivisible():
                self._cursor += 1
                for flat in gathers:
                    self._weights.gather(flats[flat])
                if need < 0:
                    self._gradients.reduce(flats[~need], across_groups=self._steps_cross_groups)
