"""The buffers that backward writes full, local gradients to, and the shards that those are reduce-scattered into.

Note [Sums of 16-bit gradients]
`.grad` has its parameter's dtype, but a sum that is rounded to 16 bits after each term loses its small terms. A single
backward pass is summed over all ranks in the fp32 gradient buffer, and rounded once. Where passes accumulate, the shard
keeps an fp32 sum as well, and `.grad` holds it rounded. The user may write to `.grad` in between, so an element that no
longer equals the rounded sum replaces the sum.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from lightning_yafsdp._torch_compat import base_of
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.comm.streams import Job, Wait
from lightning_yafsdp.engine.differences import GRADIENT_IS_A_VIEW, UNFROZEN
from lightning_yafsdp.engine.state import FlatParam, ParamState, ShardedModelState
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.local_shard import LocalShard


@dataclass(eq=False, slots=True)
class _Buffer:
    """Memory for the gradients of one unit at a time."""

    memory: torch.Tensor
    last_reduce_scatter: Job | None = None
    # The gradients that are not reduce-scattered yet, each with the compute stream that wrote to it last.
    written: dict[FlatParam, dict[ParamState, Any]] = field(default_factory=dict)
    full_flats: dict[FlatParam, torch.Tensor] = field(default_factory=dict)
    views: dict[ParamState, torch.Tensor] = field(default_factory=dict)


class GradBuffers:
    """Two buffers that units take in turn, and one for the root unit. They grow if a parameter is unfrozen."""

    def __init__(self, state: ShardedModelState, comm: CommContext, *, training: bool) -> None:
        """A run that only evaluates starts without any of this memory."""
        self._state, self._comm = state, comm
        sizes = dict.fromkeys((0, 1, None), 0)
        for unit in state.units if training else ():
            sizes[unit.plan.buffer] = max(sizes[unit.plan.buffer], unit.plan.gradient_bytes)
        self._buffers = {key: _Buffer(comm.allocate(size, torch.uint8)) for key, size in sizes.items()}
        # This rank sends zeros from here if the schedule has a reduce-scatter while another unit occupies the buffer.
        self._spare = _Buffer(comm.allocate(0, torch.uint8))
        self.shards = {flat: GradShard(flat, comm, state) for flat in state.flats if training and flat.plan.trainable}
        # These two ordered sets are the same on all ranks.
        self._reduced_in_pass: dict[FlatParam, None] = {}
        self._awaiting_all_reduce: dict[FlatParam, None] = {}
        self.used_mask = 0  # a bit for each parameter that this rank has had a gradient for in this pass
        self._frozen_mask = sum(1 << param.index for param in state.params if not param.sharded.requires_grad)

    def destination(self, param: ParamState) -> tuple[torch.Tensor, bool]:
        """Return where to write the parameter's gradient, and whether to add to what is there."""
        flat, streams = param.flat, self._comm.streams
        buffer = self._buffers[flat.unit.plan.buffer]
        self._prepare_for_write(buffer, flat)
        writers = buffer.written.setdefault(flat, {})
        if add := param in writers:
            streams.wait_for_compute_stream(writers[param])
        writers[param] = streams.current()
        self.used_mask |= 1 << param.index
        return self._view(buffer, param), add

    def reduce_scatter(self, flat: FlatParam, *, all_reduce: bool) -> None:
        """Start the reduce-scatter, with zeros for the gradients that this rank lacks. All ranks must call this.

        `all_reduce` is False if more backward passes will be accumulated before the replicas need to agree.
        """
        comm, has_replicas = self._comm, self._comm.mesh.replicas > 1
        buffer = self._spare if self.occupant(flat) else self._buffers[flat.unit.plan.buffer]
        self._prepare_for_write(buffer, flat)
        if flat in buffer.written:
            for param in flat.params - buffer.written.pop(flat).keys():
                self._view(buffer, param).zero_()
        else:
            self._full_flat(buffer, flat).zero_()

        if flat not in self.shards:
            self.shards[flat] = GradShard(flat, comm, self._state)
        full, shard = self._full_flat(buffer, flat), self.shards[flat]
        accumulate = shard.begin_reduction()
        comm.collectives.reserve(shard.memory, full.dtype, accumulate=accumulate)
        # These lines matter only for 16-bit weights: Note [Sums of 16-bit gradients]. Without an fp32 sum, the
        # all-reduce between replicas must come before the rounding, so it is part of the same job.
        in_fp32 = shard.is_16_bit and (not all_reduce or (accumulate and not shard.was_stepped))
        same_job = has_replicas and shard.is_16_bit and not in_fp32
        if in_fp32 and accumulate:
            shard.load_fp32_sum()

        collective = partial(comm.collectives.reduce_scatter, full=full, accumulate=accumulate, all_reduce=same_job)
        work = shard.make_work(collective, in_fp32=in_fp32)
        job = comm.streams.submit("reduce-scatter", flat.unit.name, work, reason=Wait.GRADIENT_WRITTEN)
        buffer.last_reduce_scatter = shard.last_job = job
        self._reduced_in_pass[flat] = None
        if same_job:
            self._awaiting_all_reduce.pop(flat, None)
        elif has_replicas:
            self._awaiting_all_reduce[flat] = None
            if all_reduce:
                self._all_reduce(flat)

    def finalize_backward(self, used_mask: int, *, all_reduce: bool) -> list[ParamState]:
        """End a backward pass on all ranks. Assign `.grad` to the parameters that any rank used, and return those."""
        for flat in self._state.root.flats:
            if any((used_mask >> param.index) & 1 for param in flat.params):
                self.reduce_scatter(flat, all_reduce=all_reduce)
        if all_reduce:
            self.all_reduce_pending()
        if unfrozen := used_mask & self._frozen_mask:
            self._state.differences.warn_once(UNFROZEN, self._state.params[unfrozen.bit_length() - 1].name)
        self._comm.join(Wait.REDUCED)
        # A rank that only serves this request may be in the middle of a backward pass of its own.
        unreduced = (param for key in (0, 1) for params in self._buffers[key].written.values() for param in params)
        self.used_mask = sum(1 << param.index for param in unreduced)
        reduced, self._reduced_in_pass = self._reduced_in_pass, {}
        assigned = [param for flat in reduced for param in self.shards[flat].assign_grads(used_mask)]
        if assigned:
            self._state.context.mark_written()
        return assigned

    def all_reduce_pending(self) -> None:
        """Average over the replicas. That leaves an earlier average unchanged, so it may follow any accumulation."""
        for flat in list(self._awaiting_all_reduce):
            if self.shards[flat].is_16_bit:
                self.shards[flat].load_fp32_sum()
            self._all_reduce(flat)

    def is_written(self, flat: FlatParam) -> bool:
        return flat in self._buffers[flat.unit.plan.buffer].written

    def occupant(self, flat: FlatParam) -> FlatParam | None:
        """A flat parameter of another unit that must be reduce-scattered before this one can use the buffer."""
        other = next(iter(self._buffers[flat.unit.plan.buffer].written), flat)
        return other if other.unit is not flat.unit else None

    def unreduced(self) -> list[FlatParam]:
        """The flat parameters that have gradients in the two shared buffers, the last layer's first."""
        return sorted((flat for key in (0, 1) for flat in self._buffers[key].written), key=lambda flat: -flat.index)

    def note_optimizer_step(self, params: Iterable[ParamState]) -> None:
        for flat in self.shards.keys() & {param.flat for param in params}:
            self.shards[flat].was_stepped = True

    def fp32_sums(self) -> list[torch.Tensor]:
        """See Note [Sums of 16-bit gradients]."""
        return [shard.fp32_sum for shard in self.shards.values() if shard.fp32_sum is not None]

    def accumulation_digest(self, params: Iterable[ParamState]) -> int:
        """A hash of how many backward passes each gradient sums. It differs if only some ranks called `zero_grad`."""
        with_grad = (param for param in params if param.sharded.grad is not None and param.flat in self.shards)
        return hash(tuple((param.index, self.shards[param.flat].passes(param)) for param in with_grad))

    def discard(self) -> None:
        """Forget the gradients of a backward pass that has failed."""
        for buffer in self._buffers.values():
            buffer.written.clear()
        self.used_mask = 0

    def release(self) -> None:
        self._buffers.clear()
        self.shards.clear()
        self._spare = _Buffer(self._comm.allocate(0, torch.uint8))

    def _all_reduce(self, flat: FlatParam) -> None:
        del self._awaiting_all_reduce[flat]
        shard = self.shards[flat]
        work = shard.make_work(self._comm.collectives.all_reduce_replicas, in_fp32=shard.is_16_bit)
        shard.last_job = self._comm.streams.submit("all-reduce", flat.unit.name, work, reason=Wait.GRADIENT_WRITTEN)

    def _prepare_for_write(self, buffer: _Buffer, flat: FlatParam) -> None:
        """Let the current compute stream write to the flat parameter's part of the buffer."""
        if buffer.last_reduce_scatter is not None:
            self._comm.wait(buffer.last_reduce_scatter, Wait.GRADIENT_BUFFER_FREE)
        if flat not in buffer.full_flats and (end := _byte_range(flat).stop) > buffer.memory.numel():
            self._comm.streams.join_compute_streams()  # Others may still be writing to the old memory.
            old, buffer.memory = buffer.memory, self._comm.allocate(end, torch.uint8)
            buffer.memory[: old.numel()] = old
            self._comm.streams.join_compute_streams()  # They must not touch either memory before this copy.
            buffer.full_flats, buffer.views = {}, {}

    def _full_flat(self, buffer: _Buffer, flat: FlatParam) -> torch.Tensor:
        if flat not in buffer.full_flats:
            with torch.inference_mode(False):
                buffer.full_flats[flat] = buffer.memory[_byte_range(flat)].view(flat.plan.reduce_dtype)
        return buffer.full_flats[flat]

    def _view(self, buffer: _Buffer, param: ParamState) -> torch.Tensor:
        if param not in buffer.views:
            with torch.inference_mode(False):
                buffer.views[param] = param.view_in(self._full_flat(buffer, param.flat))
        return buffer.views[param]


@dataclass(eq=False, slots=True)
class _ParamGrad:
    """One parameter's part of a gradient shard."""

    param: ParamState
    local: torch.Tensor
    valid: bool = False  # It holds a gradient that the next reduce-scatter must add to.
    assigned: bool = False  # `.grad` was set to it, and still was when we last looked.
    passes: int = 0  # how many reduce-scatters it holds the sum of
    handed_out: "weakref.ref[LocalShard] | None" = None  # the last `.grad` that viewed it


class GradShard:
    """The gradient shard of one FlatParam. Each parameter's `.grad` is a ShardedTensor that views a part of it.

    Users clear, replace and keep `.grad` without any hook, so each reduce-scatter first looks at what they have done.
    """

    def __init__(self, flat: FlatParam, comm: CommContext, state: ShardedModelState) -> None:
        self._comm, self._claims, self._differences = comm, state.claims, state.differences
        self.memory = comm.allocate(flat.plan.chunk, flat.plan.dtype)
        self.last_job: Job | None = None
        # See Note [Sums of 16-bit gradients].
        self.is_16_bit = flat.plan.reduce_dtype != flat.plan.dtype
        self.fp32_sum: torch.Tensor | None = None  # It is allocated when passes first accumulate.
        self.was_stepped = False  # An optimizer has used the gradient, so the next pass starts a new sum.
        self._is_rounded_sum = False  # The last job rounded `memory` from `fp32_sum`.
        with torch.inference_mode(False):
            self._grads = {p: _ParamGrad(p, self.memory[p.slot.span.in_chunk(comm.shard_rank)]) for p in flat.params}

    def local(self, param: ParamState) -> torch.Tensor:
        return self._grads[param].local

    def passes(self, param: ParamState) -> int:
        return self._grads[param].passes

    def begin_reduction(self) -> bool:
        """Get ready for a reduce-scatter. Return whether it must add to what the shard holds."""
        parts = self._grads.values()
        for part in parts:
            self._take_over_users_changes(part)
        accumulate = any(part.valid for part in parts)
        for part in parts:
            if accumulate and not part.valid:
                self._wait()
                part.local.zero_()
            part.passes, part.valid = (part.passes + 1 if part.valid else 1), True
        return accumulate

    def make_work(self, collective: Callable[[torch.Tensor], None], *, in_fp32: bool) -> Callable[[], None]:
        """Return work that lets `collective` write the gradient, or its fp32 sum. The caller must submit it."""
        self._is_rounded_sum, self.was_stepped = in_fp32, False
        if not in_fp32:
            return partial(collective, self.memory)
        memory, total = self.memory, self._fp32_sum()

        def work() -> None:
            collective(total)
            memory.copy_(total)

        return work

    def assign_grads(self, used_mask: int) -> list[ParamState]:
        """Set `.grad` of the parameters that some rank had a gradient for, and return those. The others keep None."""
        used = []
        for param, part in self._grads.items():
            if (used_mask >> param.index) & 1:
                used.append(param)
                if not part.assigned:
                    self._assign(part)
            part.valid = part.assigned
        return used

    def load_fp32_sum(self) -> None:
        """Before a job that adds to the fp32 sum, make that sum agree with what `.grad` holds now."""
        self._wait()
        total = self._fp32_sum()
        if self._is_rounded_sum:
            torch.where(total.to(self.memory.dtype) == self.memory, total, self.memory, out=total)
        else:
            total.copy_(self.memory)

    def _fp32_sum(self) -> torch.Tensor:
        if self.fp32_sum is None:
            self.fp32_sum = self._comm.allocate(self.memory.numel(), torch.float32)
        return self.fp32_sum

    def _take_over_users_changes(self, part: _ParamGrad) -> None:
        grad = part.param.sharded.grad
        if isinstance(grad, ShardedTensor) and grad.local_shard.tensor is part.local:
            part.valid = part.assigned = True
            return
        if part.assigned:  # The user has cleared or replaced it.
            part.valid = part.assigned = False
            part.passes = 0
        if part.handed_out is not None and (old := part.handed_out()) is not None and old.tensor is part.local:
            self._wait()
            old.tensor = old.tensor.clone()  # The user still holds the old gradient, which must keep its values.
        if grad is not None:
            self._wait()
            local = _local_part(grad, part.param)
            if self._comm.mesh.shard_size > 1:  # Replicas may differ, because they are averaged after this.
                self._claims.add_gradient(part.param.name, grad)
            if not isinstance(grad, ShardedTensor) and base_of(grad).numel() > grad.numel():
                self._differences.warn_once(GRADIENT_IS_A_VIEW, part.param.name)
            part.local.add_(local) if part.valid else part.local.copy_(local)
            self._assign(part)

    def _assign(self, part: _ParamGrad) -> None:
        sharded = part.param.sharded
        sharded.grad = grad = ShardedTensor.like(sharded, part.local)
        part.handed_out, part.valid, part.assigned = weakref.ref(grad.local_shard), True, True

    def _wait(self) -> None:
        if self.last_job is not None:
            self._comm.wait(self.last_job, Wait.REDUCED)


def _byte_range(flat: FlatParam) -> slice:
    """Where the flat parameter's gradient lies in its unit's buffer."""
    plans = [other.plan for other in flat.unit.flats if other.index <= flat.index]
    sizes = [plan.numel * plan.reduce_dtype.itemsize for plan in plans]
    return slice(sum(sizes[:-1]), sum(sizes))


def _local_part(grad: torch.Tensor, param: ParamState) -> torch.Tensor:
    """This rank's part of a gradient that the user has assigned."""
    shard = param.sharded.local_shard
    if not isinstance(grad, ShardedTensor):
        return shard.slice_of(grad.detach())
    if grad.is_view or not grad.local_shard.splits_like(shard):
        raise RuntimeError(
            f"{param.name}.grad was set to a tensor that is sharded like {grad.local_shard.origin}, so backward cannot "
            f"add to it. Assign `torch.empty_like(param).copy_(tensor)` instead. {SEE_COMPATIBILITY}"
        )
    return grad.local_shard.tensor
