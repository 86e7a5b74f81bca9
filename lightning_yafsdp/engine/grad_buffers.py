"""The buffers that backward writes full, local gradients to, and the shards that those are reduce-scattered into.

Note [16-bit gradient buffers]
A weight that is gathered in 16 bits gets a gradient in 16 bits, so a buffer in that dtype loses nothing. The ranks'
values are summed in fp32: see Note [Summing 16-bit buffers in fp32]. That holds as long as each parameter gets one such
gradient per reduce-scatter. Before a rank would add a second one, or store a wider one, it has all ranks *widen* that
flat parameter's buffer to fp32, for the rest of the run. With `reduce_dtype`, buffers keep that dtype in any case.
Where gradients must travel in fp32, the layers' buffers are in fp32 from the start. Backward then does the cast, which
on the communication stream would leave a slow network idle. Under `param_dtype` a GPU even saves that cast: cuBLAS sums
a product in fp32 anyway, and writes that sum to the buffer. Without the option it is rounded first, as under DDP.

Note [Sums of 16-bit gradients]
`.grad` has its parameter's dtype, but a sum that is rounded to 16 bits after each term loses its small terms. A single
backward pass is summed over all ranks in fp32, and rounded once. Where passes accumulate, the shard keeps an fp32 sum
as well, and `.grad` holds it rounded. The user may write to `.grad` in between, so an element that no longer equals the
rounded sum replaces the sum.

Note [Embeddings and heads]
An embedding or a head can be several times as large as a layer, but is used only at the ends of a pass. So the layers
alone size the four buffers, and such a unit *borrows* from them. The two gradient buffers lie at the two ends of one
allocation. A large gradient starts at its end and reaches as far as it needs, over the other buffer too. A large weight
is all-gathered into the start of that allocation, which holds no gradients during forward. The last unit has its
gradient at the far end, so a head's backward finds its weight intact. The first gradient that overlaps a borrowed
weight reshards it. A unit that is needed later in backward stops borrowing, and enlarges a weight buffer.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from lightning_yafsdp._torch_compat import base_of
from lightning_yafsdp.comm.collectives import store_mean
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.comm.streams import Job, Wait
from lightning_yafsdp.engine.differences import GRADIENT_IS_A_VIEW, UNFROZEN
from lightning_yafsdp.engine.state import FlatParam, ParamState, ShardedModelState, Unit
from lightning_yafsdp.plan import costs
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.local_shard import LocalShard


@dataclass(eq=False, slots=True)
class _Buffer:
    """Memory for the gradients of one unit at a time."""

    memory: torch.Tensor
    start: float = float("inf")  # its first byte in the shared allocation, if it lies there
    overlapping: list["_Buffer"] = field(default_factory=list)  # It is one of them itself.
    last_reduce_scatter: Job | None = None
    prepared_stream: Any = None  # the last compute stream that has waited for the buffer's reduce-scatters
    # The gradients that are not reduce-scattered yet, each with the compute stream that wrote to it last.
    written: dict[FlatParam, dict[ParamState, Any]] = field(default_factory=dict)
    full_flats: dict[FlatParam, torch.Tensor] = field(default_factory=dict)
    views: dict[ParamState, torch.Tensor] = field(default_factory=dict)


class _Scratch:
    """Memory that jobs use one after another. It grows to the largest size that is asked for."""

    def __init__(self, comm: CommContext, *, is_sent: bool = False) -> None:
        self._comm, self._is_sent, self.memory = comm, is_sent, comm.allocate(0, torch.uint8)
        self.last_job: Job | None = None

    def take(self, count: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        if (size := count * dtype.itemsize) > self.memory.numel():
            self._comm.join(Wait.MEMORY_IDLE)
            self.memory = self._comm.allocate(0, torch.uint8)  # Free the old memory before the new is allocated.
            self.memory = (self._comm.allocate_source if self._is_sent else self._comm.allocate)(size, torch.uint8)
        return self.memory[:size].view(dtype)


class GradBuffers:
    """Two buffers that units take in turn, and one for the root unit. They grow if a parameter is unfrozen."""

    def __init__(self, state: ShardedModelState, comm: CommContext, *, training: bool, offloads: bool = False) -> None:
        """A run that only evaluates starts without memory for gradients. With `offloads`, any may go to the host."""
        self._state, self._comm = state, comm
        self._reduce_dtype, self._staging_limit = state.plan.dtypes.reduce, costs.staging_limit(state.plan)
        self.shards = {flat: GradShard(flat, comm, state) for flat in state.flats if training and flat.plan.trainable}
        self._with_memory = {flat for flat in self.shards if not flat.unit.holds_experts}
        self._shared = comm.allocate(0, torch.uint8)
        by_side = {side: _Buffer(self._shared) for side in (0, 1, None)}
        units = [*state.units, *state.expert_units]
        self._buffer_of = {u: _Buffer(self._shared) if u.plan.borrows else by_side[u.plan.buffer] for u in units}
        self._in_shared = list(dict.fromkeys(self._buffer_of[unit] for unit in units[1:]))
        # See Note [Embeddings and heads].
        self._borrowed_bytes = 0
        self._evict_weights: Callable[[bool], bool] = lambda _: False
        self._staging, self._replica_staging = _Scratch(comm), _Scratch(comm)
        # The sums of gradients, until they are rounded to 16 bits or offloaded. Another stream may still use one.
        self._sums = [_Scratch(comm) for _ in range(2 if offloads or comm.mesh.replicas > 1 else 1)]
        # This rank sends zeros from here if the schedule has a reduce-scatter while another unit occupies the buffer.
        self._zeros = _Scratch(comm, is_sent=True)
        # These two ordered sets are the same on all ranks.
        self._reduced_in_pass: dict[FlatParam, None] = {}
        self._awaiting_all_reduce: dict[FlatParam, None] = {}
        self._expert_grads: list[torch.Tensor | None] = []  # Jobs may still read these temporaries.
        self.used_mask = 0  # a bit for each parameter that this rank has had a gradient for in this pass
        self._frozen_mask = sum(1 << param.index for param in state.params if not param.sharded.requires_grad)
        self.lay_out()
        for flat in sorted(self.shards, key=lambda flat: -flat.plan.chunk):
            if flat in self._with_memory:
                self._staging_for(flat, accumulate=False)
            self._replica_staging_for(flat)
            if self.shards[flat].is_16_bit or offloads:
                self._sum_for(flat).take(flat.plan.chunk, flat.plan.sum_dtype)

    # A steady step

    def next_destination(self, param: ParamState, dtype: torch.dtype) -> torch.Tensor | None:
        """The common case of `destination`: the parameter's first gradient, right after another one of its flat
        parameter, on the same stream. Return None in any other case."""
        flat = param.flat
        buffer = self._buffer_of[flat.unit]
        writers, stream = buffer.written.get(flat), self._comm.streams.current()
        if not writers or param in writers or stream != buffer.prepared_stream or param not in buffer.views:
            return None
        if dtype != flat.grad_dtype and self.must_widen(param, dtype):
            return None
        writers[param] = stream
        self.used_mask |= 1 << param.index
        return buffer.views[param]

    def must_widen(self, param: ParamState, dtype: torch.dtype) -> bool:
        """Whether the buffer would round a gradient of this dtype. See Note [16-bit gradient buffers]."""
        flat = param.flat
        if flat.grad_dtype in (flat.plan.sum_dtype, self._reduce_dtype):
            return False
        return dtype != flat.grad_dtype or param in self._buffer_of[flat.unit].written.get(flat, ())

    def destination(self, param: ParamState) -> tuple[torch.Tensor, bool]:
        """Return where to write the parameter's gradient, and whether to add to what is there."""
        flat, streams = param.flat, self._comm.streams
        buffer = self._buffer_of[flat.unit]
        self._prepare_for_write(buffer, flat)
        writers = buffer.written.setdefault(flat, {})
        if add := param in writers:
            streams.wait_for_compute_stream(writers[param])
        writers[param] = buffer.prepared_stream = streams.current()
        self.used_mask |= 1 << param.index
        return self._view(buffer, param), add

    def reduce_scatter(self, flat: FlatParam, *, all_reduce: bool) -> None:
        """Start the reduce-scatter, with zeros for the gradients that this rank lacks. All ranks must call this.

        `all_reduce` is False if more backward passes will be accumulated before the replicas need to agree.
        """
        full, buffer = self._complete_gradient(flat)
        accumulate = self._grad_shard(flat).begin_reduction()
        staging = self._staging_for(flat, accumulate=accumulate)
        collective = partial(self._comm.collectives.reduce_scatter, full=full, staging=staging, accumulate=accumulate)
        job = self._submit_sum(flat, collective, accumulate=accumulate, all_reduce=all_reduce)
        if buffer is not None:
            buffer.last_reduce_scatter = job

    def _submit_sum(
        self, flat: FlatParam, write: Callable[[torch.Tensor], None], *, accumulate: bool, all_reduce: bool
    ) -> Job:
        """`write` stores or adds the shard group's mean gradient. Then come the all-reduce and the copy to the host."""
        comm, shard = self._comm, self.shards[flat]

        # The sum is usually made in `.grad`. See Note [Sums of 16-bit gradients] and Note [Offload].
        total, scratch = shard.memory, None
        keeps_sum = shard.is_16_bit and (not all_reduce or (accumulate and not shard.was_stepped))
        if keeps_sum and not flat.is_offloaded:
            total = shard.persistent_sum(load=accumulate)
        elif shard.is_16_bit or flat.is_offloaded:
            scratch = self._sum_for(flat)
            total = scratch.take(flat.plan.chunk, flat.plan.sum_dtype)

        work = shard.make_work(partial(write, total), total, load=accumulate and scratch is not None)
        for earlier in (shard.last_job, scratch.last_job if scratch else None):
            comm.streams.wait_before("reduce-scatter", earlier, Wait.ALL_REDUCED)
        job = comm.streams.submit("reduce-scatter", flat.unit.name, work, reason=Wait.GRADIENT_WRITTEN)
        shard.last_job = job
        self._reduced_in_pass[flat] = None
        if comm.mesh.replicas > 1:
            self._awaiting_all_reduce[flat] = None
            if all_reduce:
                self._all_reduce(flat, total)
        if flat.is_offloaded:
            self._copy_out(flat, total, keeps_sum=keeps_sum)
        if scratch is not None:
            scratch.last_job = shard.last_job
        return job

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
        self._expert_grads.clear()
        # A rank that only serves this request may be in the middle of a backward pass of its own.
        unreduced = (param for buffer in self._in_shared for params in buffer.written.values() for param in params)
        self.used_mask = sum(1 << param.index for param in unreduced)
        reduced, self._reduced_in_pass = self._reduced_in_pass, {}
        assigned = [param for flat in reduced for param in self.shards[flat].assign_grads(used_mask)]
        if assigned:
            self._state.context.mark_written()
        return assigned

    def all_reduce_pending(self) -> None:
        """Average over the replicas. That leaves an earlier average unchanged, so it may follow any accumulation."""
        for flat in list(self._awaiting_all_reduce):
            shard = self.shards[flat]
            if flat.is_offloaded:
                self._all_reduce_offloaded(flat)
            else:
                self._all_reduce(flat, shard.persistent_sum(load=True) if shard.is_16_bit else shard.memory)

    def is_written(self, flat: FlatParam) -> bool:
        return flat in self._buffer_of[flat.unit].written

    def occupant(self, flat: FlatParam) -> FlatParam | None:
        """A flat parameter of another unit that must be reduce-scattered before this one can use the buffer."""
        if flat not in self._with_memory:  # It was frozen, or holds experts, so it has had no place in the buffer.
            self._with_memory.add(flat)
            self.lay_out()
        for buffer in self._buffer_of[flat.unit].overlapping:
            for other in buffer.written:
                if other.unit is not flat.unit:
                    return other
        return None

    def unreduced(self) -> list[FlatParam]:
        """The flat parameters that have gradients in the shared buffers, the last layer's first."""
        return sorted((flat for buffer in self._in_shared for flat in buffer.written), key=lambda flat: -flat.index)

    def note_optimizer_step(self, params: Iterable[ParamState]) -> None:
        for flat in self.shards.keys() & {param.flat for param in params}:
            self.shards[flat].was_stepped = True

    def accumulation_digest(self, params: Iterable[ParamState]) -> int:
        """A hash of how many backward passes each gradient sums. It differs if only some ranks called `zero_grad`."""
        shards, with_grad = self.shards, [param for param in params if param.sharded.grad is not None]
        passes = [(p.index, shards[p.flat].param_grads[p].passes if p.flat in shards else 0) for p in with_grad]
        return hash(tuple(passes))

    def _grad_shard(self, flat: FlatParam) -> "GradShard":
        if flat not in self.shards:
            self.shards[flat] = GradShard(flat, self._comm, self._state)
        return self.shards[flat]

    def _complete_gradient(self, flat: FlatParam) -> tuple[torch.Tensor, _Buffer | None]:
        """Fill in zeros for what this rank has not written. Return the full gradient, and the buffer that holds it."""
        if self.occupant(flat):
            if self._zeros.memory.numel():
                self._comm.join(Wait.GRADIENT_BUFFER_FREE)
            return self._zeros.take(flat.plan.numel, flat.grad_dtype).zero_(), None
        buffer = self._buffer_of[flat.unit]
        self._prepare_for_write(buffer, flat)
        if flat in buffer.written:
            for param in flat.params - buffer.written.pop(flat).keys():
                self._view(buffer, param).zero_()
        else:
            self._full_flat(buffer, flat).zero_()
        return self._full_flat(buffer, flat), buffer

    def _all_reduce(self, flat: FlatParam, total: torch.Tensor) -> None:
        del self._awaiting_all_reduce[flat]
        shard, streams = self.shards[flat], self._comm.streams
        collective = partial(self._comm.collectives.all_reduce_replicas, total, self._replica_staging_for(flat))
        streams.wait_before("all-reduce", shard.last_job, Wait.SCATTERED)
        work = shard.make_work(collective, total, load=False)
        shard.last_job = streams.submit("all-reduce", flat.unit.name, work, reason=Wait.GRADIENT_WRITTEN)

    def _prepare_for_write(self, buffer: _Buffer, flat: FlatParam) -> None:
        """Let the current compute stream write to the flat parameter's part of the buffer."""
        if buffer.start < self._borrowed_bytes:
            self._borrowed_bytes = 0
            if self._evict_weights(False):
                self.lay_out(move=True)
        for other in buffer.overlapping:
            if other.last_reduce_scatter is not None:
                self._comm.wait(other.last_reduce_scatter, Wait.GRADIENT_BUFFER_FREE)

    def _staging_for(self, flat: FlatParam, *, accumulate: bool) -> torch.Tensor:
        sum_dtype = flat.grad_dtype if flat.grad_dtype == self._reduce_dtype else flat.plan.sum_dtype
        needs = flat.plan.chunk, flat.grad_dtype, sum_dtype, accumulate, self._staging_limit
        return self._staging.take(self._comm.collectives.staging_bytes(*needs))

    def _replica_staging_for(self, flat: FlatParam) -> torch.Tensor | None:
        is_cast = self._comm.mesh.replicas > 1 and flat.grad_dtype == self._reduce_dtype
        return self._replica_staging.take(flat.plan.chunk, flat.grad_dtype) if is_cast else None

    def _sum_for(self, flat: FlatParam) -> _Scratch:
        return self._sums[flat.unit.index % len(self._sums)]

    def _full_flat(self, buffer: _Buffer, flat: FlatParam) -> torch.Tensor:
        if flat not in buffer.full_flats:
            start = sum(
                _bytes(other) for other in flat.unit.flats if other.index < flat.index and other in self._with_memory
            )
            with torch.inference_mode(False):
                buffer.full_flats[flat] = buffer.memory[start : start + _bytes(flat)].view(flat.grad_dtype)
        return buffer.full_flats[flat]

    def _view(self, buffer: _Buffer, param: ParamState) -> torch.Tensor:
        if param not in buffer.views:
            with torch.inference_mode(False):
                buffer.views[param] = param.view_in(self._full_flat(buffer, param.flat))
        return buffer.views[param]

    # For `expert_parallel` alone. See Note [Expert parallelism].

    def add_expert_gradient(self, param: ParamState, grad: torch.Tensor | None, *, all_reduce: bool) -> None:
        """In place of a reduce-scatter, take the gradient of this rank's experts from all tokens of the shard group.
        All ranks must call this."""
        accumulate, size = self._grad_shard(param.flat).begin_reduction(), self._comm.mesh.shard_size

        def store(total: torch.Tensor) -> None:
            if grad is not None:
                store_mean(total.view(grad.shape), grad, size, accumulate=accumulate)
            elif not accumulate:
                total.zero_()

        self.used_mask |= (grad is not None) << param.index
        self._expert_grads.append(grad)
        self._submit_sum(param.flat, store, accumulate=accumulate, all_reduce=all_reduce)

    def free_expert_gradients(self) -> None:
        """The current compute stream must have waited for a job that was submitted after those that read them."""
        if self._expert_grads:
            self._comm.streams.join_compute_streams()  # Their memory goes back to the stream that computed them.
            self._expert_grads.clear()

    # For `cpu_offload` alone. See Note [Offload].

    def _all_reduce_offloaded(self, flat: FlatParam) -> None:
        """This is rare: the last pass of an accumulation has not used the flat parameter on any rank."""
        shard = self.shards[flat]
        self._comm.join(Wait.REDUCED)
        shard.make_load(total := self._sum_for(flat).take(flat.plan.chunk, flat.plan.sum_dtype))()
        self._all_reduce(flat, total)
        self._copy_out(flat, total, keeps_sum=False)
        self._comm.join(Wait.REDUCED)

    def _copy_out(self, flat: FlatParam, total: torch.Tensor, *, keeps_sum: bool) -> None:
        shard, streams = self.shards[flat], self._comm.streams
        streams.wait_before("copy-out", shard.last_job, Wait.SUMMED)
        work = shard.make_copy_out(total, keeps_sum=keeps_sum)
        shard.last_job = streams.submit("copy-out", flat.unit.name, work, reason=Wait.GRADIENT_WRITTEN)

    # Weights that borrow this memory. See Note [Embeddings and heads].

    def has_room_for_weights(self, unit: Unit, size: int) -> bool:
        """False if gradients occupy the memory, or are about to because backward has reached other units."""
        is_occupied = any(buffer.written and buffer.start < size for buffer in self._in_shared)
        return not is_occupied and all(flat.unit is unit for flat in self._reduced_in_pass)

    def reserve_for_weights(self, size: int, evict: Callable[[bool], bool]) -> torch.Tensor:
        """Return the allocation, whose first bytes the caller may all-gather into.

        `evict` must reshard that unit, and return whether anything still views it. It is told whether to let go of the
        allocation as well.
        """
        self._borrowed_bytes, self._evict_weights = size, evict
        return self._shared

    # Allocation

    def widen(self, flat: FlatParam) -> None:
        """All ranks must call this. See Note [16-bit gradient buffers]."""
        if flat.grad_dtype != self._reduce_dtype:
            flat.grad_dtype = flat.plan.sum_dtype
        self.lay_out()

    def lay_out(self, *, move: bool = False) -> None:
        """Place the buffers for the present sizes and dtypes, and keep the gradients that they hold.

        With `move`, the shared allocation is left to the weights that still view it, and replaced.
        """
        self._comm.join(Wait.MEMORY_IDLE)
        self._borrowed_bytes = 0
        move |= self._evict_weights(True)
        root = self._buffer_of[self._state.root]
        buffers = [root, *self._in_shared]
        held = [(b, p, b.views[p].clone()) for b in buffers for params in b.written.values() for p in params]
        self._comm.streams.join_compute_streams()  # The old memory goes back to the stream that allocated it.
        plans, sizes = [], dict.fromkeys(buffers, 0)
        for unit, buffer in self._buffer_of.items():
            plan = unit.current_plan()
            flats = (
                replace(own, trainable=flat in self._with_memory)
                for flat, own in zip(unit.flats, plan.flats, strict=True)
            )
            plans.append(replace(plan, flats=tuple(flats), borrows=unit.plan.borrows))
            sizes[buffer] = max(sizes[buffer], plans[-1].gradient_bytes)
            buffer.memory, buffer.full_flats, buffer.views = self._comm.allocate(0, torch.uint8), {}, {}
        size = costs.shared_gradient_bytes(replace(self._state.plan, units=tuple(plans)))
        size = max(size, sum(sizes[buffer] for buffer in self._in_shared if buffer.written))  # Those must not overlap.
        if move or size != self._shared.numel():
            self._shared = root.memory  # Free the old memory before the new is allocated.
            self._shared = self._comm.allocate_source(size, torch.uint8)
        root.memory, root.overlapping = self._comm.allocate_source(sizes[root], torch.uint8), [root]
        for unit in (*self._state.units[1:], *self._state.expert_units):
            buffer = self._buffer_of[unit]
            buffer.start = start = size - sizes[buffer] if unit.plan.buffer else 0
            with torch.inference_mode(False):
                buffer.memory = self._shared[start : start + sizes[buffer]]
        for buffer in self._in_shared:
            before_its_end = (other for other in self._in_shared if other.start < buffer.start + sizes[buffer])
            buffer.overlapping = [other for other in before_its_end if buffer.start < other.start + sizes[other]]
        for buffer, param, values in held:
            self._view(buffer, param).copy_(values)
        self._comm.streams.join_compute_streams()  # They must not touch the new memory before these copies.

    def memory(self) -> list[torch.Tensor]:
        """The buffers and the scratch memory, but not the shards."""
        scratches = self._staging, self._replica_staging, self._zeros, *self._sums
        return [self._shared, self._buffer_of[self._state.root].memory, *(scratch.memory for scratch in scratches)]

    def fp32_sums(self) -> list[torch.Tensor]:
        """Those on the device. See Note [Sums of 16-bit gradients]."""
        sums = (shard.fp32_sum for flat, shard in self.shards.items() if not flat.is_offloaded)
        return [total for total in sums if total is not None]

    def discard(self) -> None:
        """Forget the gradients of a backward pass that has failed."""
        for buffer in self._buffer_of.values():
            buffer.written.clear()
        self.used_mask = 0

    def release(self) -> None:
        self._shared = empty = self._comm.allocate(0, torch.uint8)
        for scratch in (self._staging, self._replica_staging, self._zeros, *self._sums):
            scratch.memory = empty
        for buffer in self._buffer_of.values():
            buffer.overlapping.clear()
        self._buffer_of.clear()
        self._in_shared.clear()
        self.shards.clear()
        self._expert_grads.clear()
        self._evict_weights = lambda _: False


@dataclass(eq=False, slots=True)
class _ParamGrad:
    """One parameter's part of a gradient shard."""

    param: ParamState
    local: torch.Tensor
    valid: bool = False  # It holds a gradient that the next reduce-scatter must add to.
    assigned: bool = False  # `.grad` was set to it, and still was when we last looked.
    passes: int = 0  # how many reduce-scatters it holds the sum of
    handed_out: Callable[[], LocalShard | None] = lambda: None  # a weak reference to the last `.grad` that viewed it


class GradShard:
    """The gradient shard of one FlatParam. Each parameter's `.grad` is a ShardedTensor that views a part of it.

    Users clear, replace and keep `.grad` without any hook, so each reduce-scatter first looks at what they have done.
    """

    def __init__(self, flat: FlatParam, comm: CommContext, state: ShardedModelState) -> None:
        self._comm, self._claims, self._differences = comm, state.claims, state.differences
        self._flat = flat
        if flat.is_offloaded:
            self.memory = comm.host_memory.allocate(flat.plan.chunk, flat.plan.dtype).zero_()
        else:
            self.memory = comm.allocate(flat.plan.chunk, flat.plan.dtype)
        self.last_job: Job | None = None
        # See Note [Sums of 16-bit gradients].
        self.is_16_bit = flat.plan.sum_dtype != flat.plan.dtype
        self.fp32_sum: torch.Tensor | None = None  # It is allocated when passes first accumulate.
        self.was_stepped = False  # An optimizer has used the gradient, so the next pass starts a new sum.
        self._is_rounded_sum = False  # The last job rounded `memory` from `fp32_sum`.
        with torch.inference_mode(False):
            self.param_grads = {
                p: _ParamGrad(p, self.memory[p.slot.span.in_chunk(comm.shard_rank)]) for p in flat.params
            }

    def local(self, param: ParamState) -> torch.Tensor:
        return self.param_grads[param].local

    def move_to(self, memory: torch.Tensor) -> None:
        """Use other memory, which holds the same values."""
        self.memory, self.fp32_sum, self._is_rounded_sum = memory, None, False
        for param, part in self.param_grads.items():
            with torch.inference_mode(False):
                old, part.local = part.local, memory[param.slot.span.in_chunk(self._comm.shard_rank)]
            if (shard := part.handed_out()) is not None and shard.memory is old:
                shard.move_to(part.local, self._comm.device)

    def begin_reduction(self) -> bool:
        """Get ready for a reduce-scatter. Return whether it must add to what the shard holds."""
        parts, accumulate = self.param_grads.values(), False
        for part in parts:
            if part.assigned and part.param.sharded.grad is None and part.handed_out() is None:  # after `zero_grad`
                part.valid = part.assigned = False
            else:
                self._take_over_users_changes(part)
                accumulate |= part.valid
        for part in parts:
            if accumulate and not part.valid:
                self._wait()
                shard = self._local_shard(part)
                shard.store(shard.load().zero_())
            part.passes, part.valid = (part.passes + 1 if part.valid else 1), True
        return accumulate

    def make_work(self, collective: Callable[[], None], total: torch.Tensor, *, load: bool) -> Callable[[], None]:
        """Return work that runs `collective`, which writes `total`, and leaves the result in the shard. With `load`,
        `total` first gets the shard's values. The caller must submit it."""
        load_total = self.make_load(total)
        self._is_rounded_sum, self.was_stepped = total is self.fp32_sum, False
        if total is (memory := self.memory):
            return collective

        def work() -> None:
            if load:
                load_total()
            collective()
            if memory.device == total.device:  # Otherwise another job copies it to the host.
                memory.copy_(total)

        return work

    def make_load(self, total: torch.Tensor) -> Callable[[], Any]:
        """Return work that gives a temporary sum the shard's values."""
        if not (self._flat.is_offloaded and self._is_rounded_sum):
            return partial(total.copy_, self.memory, non_blocking=True)
        exact, rounded = self.fp32_sum, self.memory
        return lambda: _keep_unchanged(total.copy_(exact, non_blocking=True), rounded)  # type: ignore[arg-type]

    def make_copy_out(self, total: torch.Tensor, *, keeps_sum: bool) -> Callable[[], None]:
        """Return work that copies a sum to the offloaded shard, and with `keeps_sum` to `fp32_sum` on the host too."""
        if keeps_sum and self.fp32_sum is None:
            self.fp32_sum = self._comm.host_memory.allocate(self.memory.numel(), torch.float32)
        targets: list[Any] = [self.memory, self.fp32_sum] if keeps_sum else [self.memory]
        self._is_rounded_sum = keeps_sum

        def work() -> None:
            for target in targets:
                target.copy_(total, non_blocking=True)

        return work

    def assign_grads(self, used_mask: int) -> list[ParamState]:
        """Set `.grad` of the parameters that some rank had a gradient for, and return those. The others keep None."""
        used = []
        for param, part in self.param_grads.items():
            if (used_mask >> param.index) & 1:
                used.append(param)
                if not part.assigned:
                    self._assign(part)
            part.valid = part.assigned
        return used

    def persistent_sum(self, *, load: bool) -> torch.Tensor:
        """Return `fp32_sum`. With `load`, for a job that adds to it, it first takes over what `.grad` holds now."""
        if self.fp32_sum is None:
            self.fp32_sum = self._comm.allocate(self.memory.numel(), torch.float32)
        total = self.fp32_sum
        if load:
            self._wait()
            _keep_unchanged(total, self.memory) if self._is_rounded_sum else total.copy_(self.memory)
        return total

    def _take_over_users_changes(self, part: _ParamGrad) -> None:
        grad = part.param.sharded.grad
        if isinstance(grad, ShardedTensor) and grad.local_shard.memory is part.local:
            part.valid = part.assigned = True
            return
        if part.assigned:  # The user has cleared or replaced it.
            part.valid = part.assigned = False
            part.passes = 0
        if (old := part.handed_out()) is not None and old.memory is part.local:
            self._wait()
            old.memory = old.tensor.clone()  # The user still holds the old gradient, which must keep its values.
        if grad is not None:
            self._wait()
            local = _local_part(grad, part.param)
            if self._comm.mesh.shard_size > 1:  # Replicas may differ, because they are averaged after this.
                self._claims.add_gradient(part.param.name, grad)
            if not isinstance(grad, ShardedTensor) and base_of(grad).numel() > grad.numel():
                self._differences.warn_once(GRADIENT_IS_A_VIEW, part.param.name)
            shard = self._local_shard(part)
            shard.store(shard.load().add_(local) if part.valid else shard.load().copy_(local))
            self._assign(part)

    def _assign(self, part: _ParamGrad) -> None:
        shard = self._local_shard(part)
        part.param.sharded.grad = ShardedTensor(shard, part.param.slot.shape)
        part.handed_out, part.valid, part.assigned = weakref.ref(shard), True, True

    def _local_shard(self, part: _ParamGrad) -> LocalShard:
        return part.param.sharded.local_shard.like(part.local, self._comm.device if self._flat.is_offloaded else None)

    def _wait(self) -> None:
        if self.last_job is not None:
            self._comm.wait(self.last_job, Wait.REDUCED)


def _bytes(flat: FlatParam) -> int:
    return flat.plan.numel * flat.grad_dtype.itemsize


def _keep_unchanged(total: torch.Tensor, rounded: torch.Tensor) -> None:
    """Give an fp32 sum the elements that the user has changed in its rounded copy."""
    rounded = rounded.to(total.device, non_blocking=True)
    torch.where(total.to(rounded.dtype) == rounded, total, rounded, out=total)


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
    return grad.local_shard.load()
