"""Fit a run into `memory_budget`: measure a real step in the leanest plan, then spend what is left.

Recomputing and keeping change no number, so a measured step is an ordinary one. It is repeated whenever a batch is
larger than all before it, or an optimizer's state has grown.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from lightning_yafsdp.comm.cuda import CudaMeter
from lightning_yafsdp.comm.votes import Kind
from lightning_yafsdp.engine.calls import LayerCalls
from lightning_yafsdp.engine.loan import Lender
from lightning_yafsdp.engine.meter import Meter, OperatorMeter, storages
from lightning_yafsdp.engine.updates import Updates
from lightning_yafsdp.plan import costs
from lightning_yafsdp.plan.budget import Choice, Demand, format_size
from lightning_yafsdp.plan.layout import Plan


class Budget:
    def __init__(
        self,
        choose: Callable[[Demand], Choice],
        plan: Plan,
        stack: list[LayerCalls],
        lender: Lender,
        updates: Updates,
        module: torch.nn.Module,
        device: torch.device,
    ) -> None:
        self._choose, self._plan, self._stack, self._lender = choose, plan, stack, lender
        self._updates, self._module, self._device = updates, module, device
        self._lean = self.choice = Choice(recomputed=len(stack), kept=0)
        self.on_choice: Callable[[str], None] = lambda _: None
        self._largest_batch = (0, 0)  # elements, and longest dimension
        self._largest_inputs = [0] * len(stack)
        self._state_count = -1
        self._outgrown = True
        # The largest figures measured so far.
        self._passes = self._update = 0
        self._activations = [0] * len(stack)
        # Of the batch that is being measured.
        self._meter: Meter | None = None
        self._measuring = ExitStack()
        self._saved = [0] * len(stack)
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        for index, calls in enumerate(stack):
            calls.recomputes = partial(self._recomputes, index)

    def begin_batch(self, batch: Any) -> None:
        if self._meter is not None:  # LBFGS runs the step again.
            return
        tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor) and not leaf.is_nested]
        size = sum(t.numel() for t in tensors), max((length for t in tensors for length in t.shape), default=0)
        outgrown = self._outgrown or self._count_state() != self._state_count
        *largest, outgrown_anywhere = self._agree("sizing a batch", (*map(max, size, self._largest_batch), outgrown))
        if not outgrown_anywhere and tuple(largest) == self._largest_batch:
            return
        self._largest_batch = largest[0], largest[1]
        self._apply(self._lean)
        self._saved = [0] * len(self._stack)
        self._meter = CudaMeter(self._device) if self._device.type == "cuda" else OperatorMeter()
        self._measuring.enter_context(self._meter)
        for index, calls in enumerate(self._stack):
            calls.observe = partial(self._observe, index)

    def begin_update(self) -> None:
        if self._meter is not None:
            self._passes = max(self._passes, self._meter.peak)
            self._meter.reset_peak()

    def end_update(self) -> None:
        if self._meter is not None:
            self._update = max(self._update, self._meter.peak - self._meter.live)
            self._meter.reset_peak()

    def end_batch(self) -> None:
        if self._meter is None:
            return
        meter, lasting = self._meter, self._lasting()
        # What the batch left behind, such as new optimizer state, counts as lasting from now on.
        self._passes = max(self._passes, meter.peak - meter.live)
        if isinstance(meter, CudaMeter):
            lasting = max(lasting, meter.in_use_before + meter.live)
        self.close()
        own = (lasting, self._passes, self._update, *map(max, self._saved, self._activations))
        lasting, self._passes, self._update, *self._activations = self._agree("comparing memory figures", own)
        self._state_count, self._outgrown = self._count_state(), not self._updates.completed
        if self._outgrown:  # The optimizer has not shown its state yet.
            return
        weights = [unit.weight_bytes for unit in self._plan.units[1:]]
        demand = Demand(
            lasting=lasting, passes=self._passes, update=self._update, activations=self._activations, weights=weights
        )
        self._apply(self._choose(demand))
        self.on_choice(
            f"{self.choice.recomputed} of {len(self._stack)} layers are recomputed and {self.choice.kept} of "
            f"{len(weights)} units stay gathered, for a peak of at most "
            f"{format_size(demand.peak(self.choice.recomputed, self.choice.kept))} per rank"
        )

    def close(self) -> None:
        self._measuring.close()
        self._meter = None
        for calls in self._stack:
            calls.observe = None

    def _apply(self, choice: Choice) -> None:
        self.choice = choice
        self._lender.buffers.keep(choice.kept)

    def _recomputes(self, index: int, arguments: Any) -> bool:
        size = sum(leaf.numel() for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor))
        if self._meter is not None:
            self._largest_inputs[index] = max(self._largest_inputs[index], size)
            self._counted.update(storages(arguments))  # A recomputed layer keeps these too.
        elif size > self._largest_inputs[index]:  # The batch did not show its size, as raw text doesn't.
            self._outgrown = True
            return True
        return index < self.choice.recomputed

    def _observe(self, index: int, tensor: torch.Tensor) -> None:
        for storage in storages(tensor):
            if storage not in self._counted:
                self._counted.add(storage)
                self._saved[index] += storage.nbytes()

    def _lasting(self) -> int:
        memory = costs.memory(self._plan)
        state = [list(optimizer.state.values()) for optimizer in self._updates.optimizers]
        whole = [p for p in self._module.parameters() if type(p) is torch.nn.Parameter]
        others = set(storages((state, whole, list(self._module.buffers()))))
        return memory.weights + memory.gradients + memory.buffers + sum(storage.nbytes() for storage in others)

    def _count_state(self) -> int:
        return sum(len(optimizer.state) for optimizer in self._updates.optimizers)

    def _agree(self, label: str, figures: tuple[int, ...]) -> tuple[int, ...]:
        return self._lender.schedule.ask(Kind.MEETING, label, peaks=figures).tally.peaks
