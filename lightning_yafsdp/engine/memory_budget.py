"""Fit a run into `memory_budget`: measure a step with everything recomputed, then use the spare memory for speed.

The plan does not change the results, so a measured step is an ordinary one. It is repeated whenever a batch is
larger than those measured before it, or the model's memory use has changed, as when weights are unfrozen.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lightning_yafsdp._torch_compat import tree_leaves
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.engine import memory_tracker
from lightning_yafsdp.engine.activation_checkpoint import Observer, RecomputePolicy
from lightning_yafsdp.engine.grad_buffers import GradBuffers
from lightning_yafsdp.engine.memory_tracker import AllocatorTracker, OperatorTracker, Timeline
from lightning_yafsdp.engine.offload import Offload
from lightning_yafsdp.engine.optimizer import ElementwiseAdapter
from lightning_yafsdp.engine.scheduler import Scheduler
from lightning_yafsdp.engine.state import ShardedModelState
from lightning_yafsdp.engine.weight_buffers import WeightBuffers
from lightning_yafsdp.options import Options, RunSettings
from lightning_yafsdp.plan import costs
from lightning_yafsdp.plan.budget import MemoryPlan, MemoryProfile, choose, format_size, most_kept
from lightning_yafsdp.plan.layers import Layer
from lightning_yafsdp.plan.offload import OffloadChoice, host_bytes
from lightning_yafsdp.tensor import ShardedTensor


class MemoryBudget:
    """Measures the memory of some batches, and chooses which layers to recompute and which units to keep gathered."""

    def __init__(
        self,
        options: Options,
        stack: Sequence[Layer],
        module: torch.nn.Module,
        state: ShardedModelState,
        weights: WeightBuffers,
        grads: GradBuffers,
        scheduler: Scheduler,
        comm: CommContext,
        offload: Offload | None,
        settings: RunSettings,
    ) -> None:
        """`stack` has the stacked layers, which are those that can be recomputed."""
        layers = len(stack)
        self._options, self._first_plan, self._layers, self._module = options, state.plan, layers, module
        self._state, self._weights, self._grads, self._scheduler = state, weights, grads, scheduler
        self._device, self._log = (device := comm.device), settings.announce
        self._node_size = comm.mesh.node_size or comm.mesh.world_size
        self._budget = 0  # in bytes, as it was when the ranks last compared their figures
        self._offload, self._batches = offload, settings.batches
        level = offload.highest_level if offload and offload.option == "auto" else None
        self._lean = self.choice = MemoryPlan(recomputed=layers, kept=0, level=level)
        self._layer_sizes = [sum(param.numel() for param in layer.module.parameters()) for layer in stack]
        self._tokens = [0] * layers  # the most rows that each layer's first input has had
        self.profile: MemoryProfile | None = None  # the measurements that the choice rests on
        self._announced: MemoryPlan | None = None
        self._host_bytes = 0  # under `cpu_offload="auto"`
        self._tracker: Any = OperatorTracker() if device.type == "cpu" else AllocatorTracker(device)
        # The measurements hold for these batches, these inputs of the layers, and these counts.
        self._sizes = _BatchSizes()
        self._largest_inputs = [0] * layers
        self._needs: tuple[int, ...] | None = None
        # The largest peaks so far. See `MemoryProfile`.
        self._passes, self._update = [0] * (layers + 1), 0
        self._no_grad = 0  # the same for repeated passes without gradients, if a measured batch had any
        self._evaluation, self._evaluated_size = 0, (-1, -1)  # the same for evaluation steps, and their largest batch
        self._is_evaluating = self._measures_evaluation = False
        self._kept_without_grad: int | None = None  # during such passes
        # These belong to the batch that is being measured.
        self._timeline: Timeline | None = None
        self._measuring = ExitStack()
        self._level_without_state = self._gradient_bytes_before = 0

    def policy_for(self, layer: int) -> RecomputePolicy:
        return RecomputePolicy(partial(self._recomputes, layer), partial(self._observer, layer))

    def must_measure(self, batch: Any) -> bool:
        if self._timeline is not None:  # LBFGS runs the step again.
            return False
        return self._needs != self._current_needs() or not self._sizes.covers(_BatchSizes.of(batch))

    def begin_measuring(self, batch: Any) -> None:
        """All ranks must call this if any must measure its batch."""
        self._sizes.add(_BatchSizes.of(batch), partial(self._agree, "comparing batch sizes"))
        self._apply(self._lean)
        self._measuring.enter_context(self._tracker)
        if isinstance(self._tracker, OperatorTracker):
            self._tracker.count(self._grads.memory())
        self._level_without_state = self._tracker.live - self._late_bytes()
        self._gradient_bytes_before = self._gradient_bytes()
        self._timeline = Timeline(self._tracker, self._layers)
        self._measuring.callback(self._timeline.close)

    def begin_step(self, batch: Any, *, training: bool) -> AbstractContextManager[None]:
        """Return what to enclose the step method with. An evaluation step is one of many, so it keeps more units
        gathered from its first pass on, unless its batch is larger than any before it and must be measured."""
        self._is_evaluating, size = not training and self._timeline is None, self._evaluated_size
        if self._is_evaluating and self.profile is not None:
            elements, longest = map(max, size, _BatchSizes.of(batch))
            self._evaluated_size = elements, longest
        if self._is_evaluating and size == self._evaluated_size:
            self.begin_no_grad_pass()
            return nullcontext()
        self.end_no_grad()
        return self._measuring_evaluation() if self._is_evaluating else nullcontext()

    @contextmanager
    def _measuring_evaluation(self) -> Iterator[None]:
        self._measures_evaluation = True
        try:
            with self._tracker:
                self._tracker.reset_peak()
                before = self._tracker.live
                yield
                self._evaluation = max(self._evaluation, self._tracker.peak - before)
        finally:
            self._measures_evaluation, self._kept_without_grad = False, None

    def begin_no_grad_pass(self) -> None:
        """No activations are held, so their memory can keep more units gathered. Each rank decides that alone."""
        profile, before = self.profile, self._kept_without_grad
        if self._timeline is not None or self._measures_evaluation or profile is None:
            self._kept_without_grad = self.choice.kept
            return
        # If no generation was measured, it is taken to need no more than a pass that recomputes every layer.
        needed = self._evaluation if self._is_evaluating else self._no_grad or profile.passes[-1]
        now = self.choice.kept if before is None else before
        if isinstance(self._tracker, AllocatorTracker):  # A key-value cache may outgrow the one that was measured.
            in_use = self._tracker.in_use_before + self._tracker.live
            needed = max(needed, 2 * (in_use - profile.persistent - profile.weight_buffers[now]))
        kept = max(self.choice.kept, most_kept(profile, self._budget, needed))
        self._kept_without_grad = kept if before is None else min(kept, before)
        self._keep_gathered(self._kept_without_grad, now)

    def end_no_grad(self) -> None:
        now, self._kept_without_grad = self._kept_without_grad, None
        if now is None:
            return
        if self._timeline is not None:
            self._no_grad = max(self._no_grad, self._record_passes(self._timeline)[-1])
        self._keep_gathered(self.choice.kept, now)

    def begin_update(self) -> None:
        self.end_no_grad()
        if self._timeline is None:
            return
        self._record_passes(self._timeline)
        if not self._state.progress.optimizer_steps and len(self._state.optimizers) == 1:
            self._refuse_early(*self._state.optimizers)
        self._tracker.reset_peak()

    def end_update(self) -> None:
        if self._timeline is not None:
            self._update = max(self._update, self._above_persistent(self._timeline)[-1])

    def end_batch(self) -> None:
        self.end_no_grad()
        if self._timeline is None:
            return
        self._record_passes(self._timeline)
        self.close()
        profile = self._agreed_profile(self._persistent(), self._update)
        self._passes, self._update = list(profile.passes), profile.update
        # The optimizer may not have shown its state yet, and a buffer may be about to grow.
        incomplete = not (self._state.progress.optimizer_steps or self._optimizer_state())
        incomplete |= bool(self._state.needs_full_precision)
        # What was allocated for gradients during this batch was missing from its earlier peaks.
        incomplete |= self._gradient_bytes() != self._gradient_bytes_before
        incomplete_anywhere, self._no_grad, *self._largest_inputs = self._agree(
            "sizing the layers", [incomplete, self._no_grad, *self._largest_inputs]
        )
        self._needs = None if incomplete_anywhere else self._current_needs()
        if not incomplete_anywhere:
            choice, self.profile = self._choose(profile), profile
            if choice.level is not None:
                choice, self.profile = self._choose_offload(profile)
            self._apply(choice)
            self._announce(self.profile)

    def close(self) -> None:
        self._measuring.close()
        self._timeline = None

    def state_bytes(self) -> int:
        return sum(storage.nbytes() for storage in set(memory_tracker.storages(self._optimizer_state())))

    def _late_bytes(self) -> int:
        """Lasting memory that a measured batch may be the first to allocate."""
        return self.state_bytes() + self._gradient_bytes()

    def _gradient_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self._grads.fp32_sums(), *self._grads.memory()))

    def _choose(self, profile: MemoryProfile) -> MemoryPlan:
        return replace(choose(profile, self._budget, **self._fixed_choices()), level=self._lean.level)

    def _fixed_choices(self) -> dict[str, Any]:
        asked = self._options.activation_checkpointing
        recomputed = self._layers if asked == "all" else asked or None
        return {"recomputed": recomputed, "keep_all": self._options.zero_stage == 2}

    def _choose_offload(self, measured: MemoryProfile) -> tuple[MemoryPlan, MemoryProfile]:
        """Return the choice of `cpu_offload="auto"`, and the profile at its level."""
        assert self._offload is not None
        figures = self._agree("sizing the optimizer's state", [*self._tokens, *self._offload.state_bytes(self._state)])
        tokens, state_bytes = figures[: self._layers], figures[self._layers :]
        choices = OffloadChoice(
            host_bytes=host_bytes(self._first_plan, state_bytes)[: self._offload.highest_level + 1],
            recompute_flops=[
                2 * self._batches * size * count for size, count in zip(self._layer_sizes, tokens, strict=True)
            ],
        )
        choice = choices.choose(measured, self._budget, **self._fixed_choices())
        self._host_bytes = choices.host_bytes[choice.level or 0]
        return choice, choices.profile_at(measured, choice.level or 0)

    def _record_passes(self, timeline: Timeline) -> list[int]:
        """Count the peaks since the last reading toward those of forward and backward, and return them."""
        peaks = self._above_persistent(timeline)
        self._passes = list(map(max, self._passes, peaks))
        return peaks

    def _above_persistent(self, timeline: Timeline) -> list[int]:
        level = self._level_without_state + self._late_bytes()
        return [peak - level for peak in timeline.take_peaks()]

    def _refuse_early(self, optimizer: torch.optim.Optimizer) -> None:
        """If nothing fits, say so before the optimizer's state is allocated, for which there may be no room."""
        if self._offload is not None or not ElementwiseAdapter.applies(optimizer):
            return
        persistent = self._persistent()
        with suppress(ValueError):  # No such optimizer needs eight tensors per parameter. If that fits, we are done.
            self._choose(self._agreed_profile(persistent + 8 * costs.memory(self._first_plan).gradients, 0))
            return
        has_state = bool(self._optimizer_state())
        state, temporaries = (0, 0) if has_state else memory_tracker.predict_first_step(optimizer, self._device)
        self._choose(self._agreed_profile(persistent + state, temporaries))

    def _persistent(self) -> int:
        """All that outlives a batch, except the weight buffers."""
        if isinstance(self._tracker, AllocatorTracker):
            weight_buffers = costs.weight_buffers(self._state.current_plan())[0]
            return self._tracker.in_use_before + self._tracker.live - weight_buffers
        # The tracker has seen whatever was allocated later, such as the gradients of weights that were unfrozen.
        whole = [param for param in self._module.parameters() if not isinstance(param, ShardedTensor)]
        self._tracker.count((self._optimizer_state(), self._grads.fp32_sums(), whole, list(self._module.buffers())))
        memory = costs.memory(self._first_plan)
        return memory.weights + memory.gradients + self._tracker.live

    def _agreed_profile(self, persistent: int, update: int) -> MemoryProfile:
        budget = self._options.memory_budget
        if not isinstance(budget, int):  # By now NCCL and the libraries have allocated what a step needs.
            budget = memory_tracker.usable_memory(self._device, self._node_size)
        own = [-budget, persistent, update, *self._passes, *costs.weight_buffers(self._state.current_plan())]
        negated, persistent, update, *rest = self._agree("comparing memory figures", own)
        self._budget, passes, buffers = -negated, rest[: self._layers + 1], rest[self._layers + 1 :]
        return MemoryProfile(persistent=persistent, passes=passes, update=update, weight_buffers=buffers)

    def _apply(self, choice: MemoryPlan) -> None:
        self._keep_gathered(choice.kept, self.choice.kept)
        if choice.recomputed != self.choice.recomputed:
            self._scheduler.forget_backward_order()
        if self._offload is not None and choice.level is not None:
            self._offload.move_to(choice.level, self._state, self._grads)
        self.choice = choice

    def _keep_gathered(self, count: int, before: int) -> None:
        if count != before:
            self._scheduler.end_pass()  # Its schedule counts on the present buffers.
            self._weights.keep_gathered(count)

    def _announce(self, profile: MemoryProfile) -> None:
        choice, before, self._announced = self.choice, self._announced, self.choice
        if choice != before:
            self._log(
                f"YaFSDP: {choice.recomputed} of {self._layers} layers are recomputed and {choice.kept} of "
                f"{len(profile.weight_buffers) - 1} units stay gathered, for a peak of about "
                f"{format_size(profile.peak(choice.recomputed, choice.kept))} per rank"
                + (f" (memory_budget={format_size(self._budget)})" if self._options.memory_budget == "auto" else "")
                + ("" if choice.level is None else f", with {format_size(self._host_bytes)} offloaded")
            )

    def _observer(self, index: int) -> Observer | None:
        return None if self._timeline is None else partial(self._timeline.note_saved, index)

    def _recomputes(self, index: int, arguments: Any) -> bool:
        tensors = _tensors(arguments)
        size = sum(tensor.numel() for tensor in tensors)
        if self._timeline is not None:
            if tensors and not tensors[0].is_nested:
                self._tokens[index] = max(self._tokens[index], tensors[0].shape[:-1].numel())
            self._largest_inputs[index] = max(self._largest_inputs[index], size)
            self._timeline.ignore(arguments)
        elif size > self._largest_inputs[index]:  # The batch did not show its size, as raw text doesn't.
            self._needs = None
            return True
        return index < self.choice.recomputed

    def _current_needs(self) -> tuple[int, ...]:
        """Counts that change when memory does. All but the first three are known before it is allocated."""
        optimizers = self._state.optimizers
        return (
            self._gradient_bytes(),
            sum(unit.borrows for unit in self._state.units),
            sum(len(optimizer.state) for optimizer in optimizers),
            sum(len(group["params"]) for optimizer in optimizers for group in optimizer.param_groups),
            sum(param.sharded.requires_grad for param in self._state.params),
            sum(flat.is_autocast_only for flat in self._state.flats),
        )

    def _optimizer_state(self) -> list[Any]:
        return [entries for optimizer in self._state.optimizers for entries in optimizer.state.values() if entries]

    def _agree(self, label: str, figures: Iterable[int]) -> tuple[int, ...]:
        """The largest of each figure over all ranks."""
        own = tuple(figures)
        return self._scheduler.barrier(label, maxima=lambda: own).maxima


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
