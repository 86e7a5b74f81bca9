"""Fit a run into `memory_budget`: measure a real step in the leanest plan, then spend what is left.

Recomputing and keeping change no number, so a measured step is an ordinary one. It is repeated whenever a batch is
larger than those measured before it, or the model's needs have changed, as when weights thaw.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lightning_yafsdp.comm.cuda import CudaMeter
from lightning_yafsdp.comm.votes import Kind
from lightning_yafsdp.engine.calls import LayerCalls
from lightning_yafsdp.engine.first_update import rehearse_first_step
from lightning_yafsdp.engine.gradient_buffers import GradientBuffers
from lightning_yafsdp.engine.loan import Lender
from lightning_yafsdp.engine.meter import OperatorMeter, Timeline, storages
from lightning_yafsdp.engine.optimizers import is_elementwise
from lightning_yafsdp.engine.updates import Updates
from lightning_yafsdp.plan import costs
from lightning_yafsdp.plan.budget import Choice, Demand, format_size
from lightning_yafsdp.plan.layout import Plan
from lightning_yafsdp.tensor import Sharded
from lightning_yafsdp.tensor.private import tree_leaves


class Budget:
    def __init__(
        self,
        choose: Callable[[Demand], Choice],
        plan: Plan,
        stack: list[LayerCalls],
        lender: Lender,
        gradients: GradientBuffers,
        updates: Updates,
        module: torch.nn.Module,
        device: torch.device,
    ) -> None:
        self._choose, self._first_plan, self._stack, self._lender = choose, plan, stack, lender
        self._gradients, self._updates, self._module, self._device = gradients, updates, module, device
        self._lean = self.choice = Choice(recomputed=len(stack), kept=0)
        self.demand: Demand | None = None  # what the choice goes by
        self.on_choice: Callable[[str], None] = lambda _: None
        self._announced: Choice | None = None
        self._meter = CudaMeter(device) if device.type == "cuda" else OperatorMeter()
        # What the figures below hold for.
        self._sizes = _BatchSizes()
        self._largest_inputs = [0] * len(stack)
        self._needs: tuple[int, ...] | None = None
        # The largest measured so far. See `Demand`.
        self._passes, self._update = [0] * (len(stack) + 1), 0
        # Of the batch that is being measured.
        self._timeline: Timeline | None = None
        self._measuring = ExitStack()
        self._level_without_state = self._sums_before = 0
        for index, calls in enumerate(stack):
            calls.recomputes = partial(self._recomputes, index)

    def begin_batch(self, batch: Any) -> None:
        if self._timeline is not None:  # LBFGS runs the step again.
            return
        size = _BatchSizes.of(batch)
        is_new = self._needs != self._current_needs() or not self._sizes.covers(size)
        if self._agree("sizing a batch", [is_new])[0]:
            self._sizes.add(size, partial(self._agree, "comparing batch sizes"))
            self._apply(self._lean)
            self._start_measuring()

    def begin_update(self) -> None:
        if self._timeline is None:
            return
        self._passes = list(map(max, self._passes, self._above_lasting(self._timeline)))
        if not self._updates.completed and len(self._updates.optimizers) == 1:
            self._refuse_early(*self._updates.optimizers)
        self._meter.reset_peak()

    def end_update(self) -> None:
        if self._timeline is not None:
            self._update = max(self._update, self._above_lasting(self._timeline)[-1])

    def end_batch(self) -> None:
        if self._timeline is None:
            return
        self._passes = list(map(max, self._passes, self._above_lasting(self._timeline)))
        self.close()
        demand = self._agreed_demand(self._lasting(), self._update)
        self._passes, self._update = list(demand.passes), demand.update
        # The optimizer may not have shown its state yet, and a buffer may be about to grow.
        unsettled = not (self._updates.completed or self._state()) or bool(self._lender.lowering.read_exactly)
        # Fp32 sums that were allocated during this batch were missing from its peaks.
        unsettled |= len(self._gradients.fp32_sums()) > self._sums_before
        unsettled_anywhere, *self._largest_inputs = self._agree("sizing the layers", [unsettled, *self._largest_inputs])
        self._needs = None if unsettled_anywhere else self._current_needs()
        if not unsettled_anywhere:
            self._apply(self._choose(demand))
            self.demand = demand
            self._announce(demand)

    def close(self) -> None:
        self._measuring.close()
        self._timeline = None
        for calls in self._stack:
            calls.observe = None

    def current_plan(self) -> Plan:
        """With the dtypes that flats are gathered in now. See Note [Lowered weights]."""
        units = [
            replace(unit.plan, flats=tuple(replace(flat.plan, gather_dtype=flat.gather_dtype) for flat in unit.flats))
            for unit in self._lender.buffers.shards.units
        ]
        return replace(self._first_plan, units=tuple(units))

    def state_bytes(self) -> int:
        return sum(storage.nbytes() for storage in set(storages(self._state())))

    def _late_bytes(self) -> int:
        """Lasting memory that a measured batch may be the first to allocate."""
        return self.state_bytes() + sum(total.nbytes for total in self._gradients.fp32_sums())

    def _start_measuring(self) -> None:
        self._measuring.enter_context(self._meter)
        self._level_without_state = self._meter.live - self._late_bytes()
        self._sums_before = len(self._gradients.fp32_sums())
        self._timeline = Timeline(self._meter, len(self._stack))
        self._measuring.callback(self._timeline.close)
        for index, calls in enumerate(self._stack):
            calls.observe = partial(self._timeline.note_saved, index)

    def _above_lasting(self, timeline: Timeline) -> list[int]:
        level = self._level_without_state + self._late_bytes()
        return [peak - level for peak in timeline.take_peaks()]

    def _refuse_early(self, optimizer: torch.optim.Optimizer) -> None:
        """If nothing fits, say so before the optimizer's state is allocated, for which there may be no room."""
        if not is_elementwise(optimizer):
            return
        lasting = self._lasting()
        with suppress(ValueError):  # No such optimizer needs eight tensors per parameter. If those fit, look no closer.
            self._choose(self._agreed_demand(lasting + 8 * costs.memory(self._first_plan).gradients, 0))
            return
        state, temporaries = (0, 0) if self._state() else rehearse_first_step(optimizer, self._device)
        self._choose(self._agreed_demand(lasting + state, temporaries))

    def _lasting(self) -> int:
        """All that outlives a batch, except the weight buffers."""
        if isinstance(self._meter, CudaMeter):
            return self._meter.in_use_before + self._meter.live - costs.weight_buffers(self.current_plan())[0]
        # The meter has seen whatever was allocated later, such as the gradients of weights that have thawed.
        whole = [param for param in self._module.parameters() if not isinstance(param, Sharded)]
        self._meter.count((self._state(), self._gradients.fp32_sums(), whole, list(self._module.buffers())))
        memory = costs.memory(self._first_plan)
        return memory.weights + memory.gradients + costs.gradient_buffers(self._first_plan) + self._meter.live

    def _agreed_demand(self, lasting: int, update: int) -> Demand:
        lasting, update, *passes = self._agree("comparing memory figures", [lasting, update, *self._passes])
        buffers = costs.weight_buffers(self.current_plan())
        return Demand(lasting=lasting, passes=passes, update=update, weight_buffers=buffers)

    def _apply(self, choice: Choice) -> None:
        if choice.kept != self.choice.kept:
            self._lender.buffers.keep(choice.kept)
        self.choice = choice

    def _announce(self, demand: Demand) -> None:
        choice, before, self._announced = self.choice, self._announced, self.choice
        if choice != before:
            self.on_choice(
                f"{choice.recomputed} of {len(self._stack)} layers are recomputed and {choice.kept} of "
                f"{len(demand.weight_buffers) - 1} units stay gathered, for a peak of about "
                f"{format_size(demand.peak(choice.recomputed, choice.kept))} per rank"
            )

    def _recomputes(self, index: int, arguments: Any) -> bool:
        size = sum(tensor.numel() for tensor in _tensors(arguments))
        if self._timeline is not None:
            self._largest_inputs[index] = max(self._largest_inputs[index], size)
            self._timeline.ignore(arguments)
        elif size > self._largest_inputs[index]:  # The batch did not show its size, as raw text doesn't.
            self._needs = None
            return True
        return index < self.choice.recomputed

    def _current_needs(self) -> tuple[int, ...]:
        """Counts that change when memory does. All but the first two are known before it is allocated."""
        shards, optimizers = self._lender.buffers.shards, self._updates.optimizers
        return (
            len(self._gradients.fp32_sums()),
            sum(len(optimizer.state) for optimizer in optimizers),
            sum(len(group["params"]) for optimizer in optimizers for group in optimizer.param_groups),
            sum(weight.param.requires_grad for weight in shards.weights),
            sum(flat.is_lowered for flat in shards.flats),
        )

    def _state(self) -> list[Any]:
        return [entries for optimizer in self._updates.optimizers for entries in optimizer.state.values() if entries]

    def _agree(self, label: str, figures: Iterable[int]) -> tuple[int, ...]:
        """The largest of each figure over all ranks."""
        own = tuple(figures)
        return self._lender.schedule.ask(Kind.MEETING, label, peaks=lambda: own).tally.peaks


class _BatchSizes:
    """The batches that some rank has measured. Attention makes a few long sequences differ from many short ones, so a
    size is two numbers: elements, and the longest dimension."""

    def __init__(self) -> None:
        self._measured: set[tuple[int, int]] = set()

    @staticmethod
    def of(batch: Any) -> tuple[int, int]:
        tensors = _tensors(batch)
        longest = max((length for t in tensors if not t.is_nested for length in t.shape[1:]), default=0)
        return sum(tensor.numel() for tensor in tensors), longest

    def covers(self, size: tuple[int, int]) -> bool:
        return any(size[0] <= elements and size[1] <= longest for elements, longest in self._measured)

    def add(self, size: tuple[int, int], agree: Callable[[list[int]], tuple[int, ...]]) -> None:
        """This rank's batch, and of all ranks' the one with most elements and the longest one."""
        elements, longest = size
        fullest, lengthiest = (divmod(n, 1 << 64) for n in agree([elements << 64 | longest, longest << 64 | elements]))
        self._measured |= {other for other in (size, fullest, lengthiest[::-1]) if not self.covers(other)}


def _tensors(tree: Any) -> list[torch.Tensor]:
    """Also those in a tokenizer's mapping or a dataclass, which pytrees take for leaves."""
    leaves = tree_leaves(tree)
    inner = tree_leaves([vars(leaf) for leaf in leaves if _is_record(leaf)])
    return [leaf for leaf in (*leaves, *inner) if isinstance(leaf, torch.Tensor)]


def _is_record(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, torch.Tensor | torch.nn.Module | type)
