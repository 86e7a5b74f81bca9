"""The buffers that weights are all-gathered into.

Note [Reusing the weight buffers]
Even units share one buffer and odd units the other, so an all-gather overwrites the weights of an earlier layer. If
anything still viewed those, it would silently compute with another layer's bytes. To rule that out, the model sees each
parameter through a storage object of its own, whose use count tells whether a view exists. A buffer is overwritten only
if no view does. Otherwise the views keep the old memory, and the buffer gets new memory. This one check covers layers
that call layers, nodes of backward that are half-way through, and views that the model has stored or returned.
"""

import gc
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import torch

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.comm.streams import Wait
from lightning_yafsdp.engine.grad_buffers import GradBuffers
from lightning_yafsdp.engine.slow_path_warnings import BUFFER_BUSY, VIEW_KEPT, SlowPathWarnings
from lightning_yafsdp.engine.state import FlatParam, ParamState, ShardedModelState, Unit
from lightning_yafsdp.engine.unsharded_param import UnshardedParam
from lightning_yafsdp.plan.prefetch import UnitStatus

_BORROWED = 2  # Among the shared buffers, the one that lies in the gradients' memory. See Note [Embeddings and heads].


class ParamView:
    """One parameter's part of a buffer, on a storage object of its own."""

    __slots__ = ("_param_version", "_storage", "idle_users", "param", "storage_id", "tensor", "version")

    def __init__(self, param: ParamState, part: torch.Tensor) -> None:
        self.param = param
        self.tensor = on_own_storage(part)
        self._storage = self.tensor.untyped_storage()  # This Python object counts as a user once it exists.
        self.storage_id = compat.storage_id(self.tensor)
        self.idle_users = compat.storage_users(self.storage_id)
        self.version, self._param_version = compat.version(self.tensor), compat.version(param.sharded)

    def new_tensor(self, cls: type) -> torch.Tensor:
        """Return a tensor on this memory that has no autograd history, and shares the parameter's attributes."""
        sharded = self.param.sharded
        if (current := compat.version(sharded)) != self._param_version:  # Layers key their caches by the version.
            torch.autograd.graph.increment_version(self.tensor)
            self.version, self._param_version = self.version + 1, current
        if type(self.tensor) is not torch.Tensor:  # A fake tensor needs its own class and attributes.
            tensor = self.tensor.detach()
        else:
            tensor = compat.detached_as(cls, self.tensor)
            tensor.__dict__ = sharded.__dict__
        if cls is UnshardedParam:
            tensor.sharded_param, tensor.aliases = sharded, ()  # type: ignore[attr-defined]
        return tensor

    def overwrite(self, values: torch.Tensor) -> None:
        """Write as through `.data`, which does not change the version that autograd checks."""
        self.tensor.data.copy_(values)
        self.version = -1

    def write_back(self, *, force: bool = False) -> None:
        """If the model has written to this memory, copy the change to the shard. `force` if the version may hide it."""
        if force or compat.version(self.tensor) != self.version:
            shard = self.param.sharded.local_shard
            if compat.version(self.tensor) != self.version:
                shard.context.communicator.note_write_by_layer(shard, self.tensor)
            self.version = compat.version(self.tensor)
            values, local = shard.slice_of(self.tensor), shard.load()
            if values.dtype != local.dtype:  # The elements that the model left alone keep their full precision.
                values = torch.where(values == local.to(values.dtype), local, values)
            shard.store(local.copy_(values))
            shard.context.mark_written()


@dataclass(eq=False, slots=True)
class _Buffer:
    """Memory for one unit at a time, with the views that are made once for each flat parameter that uses it."""

    memory: torch.Tensor
    owner: Unit | None = None
    full_flats: dict[FlatParam, torch.Tensor] = field(default_factory=dict)
    views: dict[FlatParam, dict[ParamState, ParamView]] = field(default_factory=dict)
    casts: dict[ParamState, ParamView] = field(default_factory=dict)  # See `WeightBuffers.view_for_cast`.


class WeightBuffers:
    """Two buffers that units take in turn, and one more for each unit that is not resharded after forward."""

    def __init__(
        self, state: ShardedModelState, grads: GradBuffers, comm: CommContext, warnings: SlowPathWarnings, *, kept: int
    ) -> None:
        self._state, self._grads, self._comm, self._warnings = state, grads, comm, warnings
        self._kept = kept
        self._shared = [self._empty_buffer() for _ in (0, 1, _BORROWED)]
        self._buffer_of: dict[Unit, _Buffer] = {}
        self.escaped: dict[Unit, set[ParamState]] = {}  # the parameters that the model views between their calls
        self._evicted_in_call: set[ParamState] = set()
        self._casts_may_view = True
        self._assign_buffers()

    # A steady step

    def all_gather(self, flat: FlatParam) -> None:
        """Start the all-gather, which reshards the unit that had the buffer before. All ranks must call this."""
        unit, comm = flat.unit, self._comm
        buffer = self._buffer_of[unit]
        is_new = buffer.owner is not unit or (buffer.casts and _has_cast_in_use(buffer) and unit not in self.escaped)
        if is_new:
            buffer = self._claim_buffer(unit)
        work = partial(comm.collectives.all_gather, self._full_flat(buffer, flat), flat.shard)
        flat.is_gathered, unit.unsharded_for = True, None
        flat.all_gather_job = comm.streams.submit("all-gather", unit.name, work, reason=Wait.WEIGHT_BUFFER_FREE)
        # If the model still holds views of this buffer, it may read them at any time.
        if unit in self.escaped or (not is_new and self._param_in_use(buffer, unit)):
            self.wait_for_all_gather(unit)

    def wait_for_all_gather(self, unit: Unit) -> None:
        for flat in unit.flats:
            if flat.all_gather_job is not None:
                self._comm.wait(flat.all_gather_job, Wait.GATHERED)

    def view_of(self, param: ParamState) -> ParamView:
        """The parameter's unit must be gathered."""
        flat = param.flat
        buffer = self._buffer_of[flat.unit]
        if flat not in buffer.views:
            self._make_views(buffer, flat)
        if buffer.casts:
            _check_casts(buffer)
        return buffer.views[flat][param]

    def mark_stale(self, flat: FlatParam) -> None:
        """The shard is about to change, so the next use must all-gather it again."""
        flat.is_gathered, flat.unit.unsharded_for = False, None
        flat.changes += 1

    def status_of(self, index: int) -> UnitStatus:
        unit = self._state.units[index]
        missing = tuple(flat.index for flat in unit.flats if not flat.is_gathered)
        return UnitStatus(self._buffer_of[unit], tuple(flat.index for flat in unit.flats), missing)

    def _claim_buffer(self, unit: Unit) -> _Buffer:
        size = sum(map(_bytes, unit.flats))
        if self._buffer_of[unit] is self._shared[_BORROWED] and not self._grads.has_room_for_weights(unit, size):
            unit.borrows = False
            self._assign_buffers()
        buffer = self._buffer_of[unit]
        if buffer is self._shared[_BORROWED] and buffer.owner and sum(map(_bytes, buffer.owner.flats)) > size:
            self._wait_for_borrower()  # Gradients that lie beyond the new borrower will not wait.
        self._evict(buffer)
        if buffer is self._shared[_BORROWED]:
            buffer.memory = self._grads.reserve_for_weights(size, self._evict_borrower)
        buffer.owner = unit
        return buffer

    def _evict(self, buffer: _Buffer) -> None:
        """See Note [Reusing the weight buffers]."""
        if buffer.owner is not None and (param := self._param_in_use(buffer, buffer.owner)):
            if param.active_calls:  # It happens once if the layer has a collective that is not yet in the schedule.
                if param in self._evicted_in_call:
                    self._warnings.warn_once(BUFFER_BUSY, param.name)
                self._evicted_in_call.add(param)
            self._reallocate(buffer, buffer.memory.numel())
        self._reshard(buffer)

    def _evict_borrower(self, drop_memory: bool) -> bool:
        """Gradients need their memory back. Return whether the model still views the weights in it."""
        buffer = self._shared[_BORROWED]
        is_viewed = buffer.owner is not None and self._param_in_use(buffer, buffer.owner) is not None
        self._wait_for_borrower()
        if drop_memory or is_viewed:
            self._drop_memory(buffer)
        self._reshard(buffer)
        return is_viewed

    def _wait_for_borrower(self) -> None:
        owner = self._shared[_BORROWED].owner
        for flat in owner.flats if owner else ():
            if flat.all_gather_job is not None:
                self._comm.wait(flat.all_gather_job, Wait.BORROWED_MEMORY_FREE)
        self._comm.streams.join_compute_streams()

    def _reshard(self, buffer: _Buffer) -> None:
        for flat in buffer.owner.flats if buffer.owner else ():
            flat.is_gathered, flat.all_gather_job, flat.unit.unsharded_for = False, None, None
        buffer.owner = None

    def _param_in_use(self, buffer: _Buffer, unit: Unit) -> ParamState | None:
        for views in (*(buffer.views.get(flat, {}) for flat in unit.flats), buffer.casts):
            if used := _in_use(views.values()):
                return used[0].param
        return None

    def _full_flat(self, buffer: _Buffer, flat: FlatParam) -> torch.Tensor:
        if flat not in buffer.full_flats:
            start = sum(_bytes(other) for other in flat.unit.flats if other.index < flat.index)
            with torch.inference_mode(False):
                buffer.full_flats[flat] = buffer.memory[start : start + _bytes(flat)].view(flat.gather_dtype)
        return buffer.full_flats[flat]

    # Views that outlive a call

    def view_for_cast(self, param: ParamState) -> ParamView | None:
        """Return a view that can stand in for autocast's copy of a gathered weight, and that keeps its values.

        Autograd holds it until backward. If its buffer is needed before that, it gets new memory. That must not recur
        in every step, so from then on this returns None.
        """
        flat, buffer = param.flat, self._buffer_of[param.flat.unit]
        if not self._casts_may_view or flat.unit in self.escaped:
            return None
        if param not in buffer.casts:
            with torch.inference_mode(False):
                buffer.casts[param] = ParamView(param, param.view_in(self._full_flat(buffer, flat)))
        return buffer.casts[param]

    def check_for_escaped(self, views: list[ParamView]) -> None:
        """After a call: if the model still views a unit's weights, that unit keeps its buffer until the views go."""
        for view in views if self.escaped else _in_use(views):
            param, unit = view.param, view.param.flat.unit
            was_escaped = param in self.escaped.get(unit, ())
            if param.active_calls or bool(_in_use([view])) == was_escaped:
                continue
            if was_escaped:
                self.escaped[unit].remove(param)
                if not self.escaped[unit]:
                    del self.escaped[unit]
                    self._assign_buffers()
            elif unit in self.escaped or unit.is_root or _is_in_use_after_gc(view):
                self.escaped.setdefault(unit, set()).add(param)
                self._dedicate_buffer(unit, param)

    def write_back_escaped(self) -> None:
        """The model may have written to the weights through those views."""
        for unit, params in self.escaped.items():
            for views in self._buffer_of[unit].views.values():
                for param in params.intersection(views):
                    views[param].write_back()

    def are_idle(self) -> bool:
        """Whether an all-gather could now overwrite any shared buffer."""
        return not any(buffer.owner and self._param_in_use(buffer, buffer.owner) for buffer in self._shared)

    def _dedicate_buffer(self, unit: Unit, param: ParamState) -> None:
        buffer = self._buffer_of[unit]
        if buffer not in self._shared:
            return
        self._warnings.warn_once(VIEW_KEPT, param.name)
        if buffer.owner is unit:  # The views point at this memory, so it is the other units that move.
            self._shared[index := self._shared.index(buffer)] = self._empty_buffer()
            if index == _BORROWED:
                self._grads.lay_out(move=True)
            for other in [other for other, used in self._buffer_of.items() if used is buffer and other is not unit]:
                del self._buffer_of[other]
            buffer.full_flats = {flat: full for flat, full in buffer.full_flats.items() if flat.unit is unit}
            buffer.views = {flat: views for flat, views in buffer.views.items() if flat.unit is unit}
        self._assign_buffers()

    # Allocation

    def keep_gathered(self, count: int) -> None:
        """From now on, do not reshard the first `count` units after forward."""
        self._kept = count
        self._assign_buffers()

    def use_full_precision(self, flat: FlatParam) -> None:
        self._state.needs_full_precision.discard(flat)
        if flat.is_autocast_only:
            flat.gather_dtype, flat.is_autocast_only = flat.plan.dtype, False
            self._reallocate(self._buffer_of[flat.unit], 0)
            self._grads.widen(flat)
            self._assign_buffers()

    def release(self) -> None:
        for flat in self._state.flats:
            self.mark_stale(flat)
        self._shared.clear()
        self._buffer_of.clear()

    def _assign_buffers(self) -> None:
        """Give every unit its buffer, and every buffer the size of its largest unit."""
        sizes = dict.fromkeys(self._shared, 0)
        for unit in self._state.units:
            buffer = old = self._buffer_of.get(unit)
            if unit.plan.buffer is not None and unit.index > self._kept and unit not in self.escaped:
                buffer = self._shared[_BORROWED if unit.borrows else unit.plan.buffer]
            elif buffer is None or buffer in self._shared:
                buffer = self._empty_buffer()
            if old is not None and old is not buffer and old.owner is unit:
                self._reallocate(old, 0)
            self._buffer_of[unit] = buffer
            sizes[buffer] = max(sizes.get(buffer, 0), sum(_bytes(flat) for flat in unit.flats))
        del sizes[self._shared[_BORROWED]]
        for buffer, size in sizes.items():
            if size > buffer.memory.numel() or (buffer in self._shared and size < buffer.memory.numel()):
                self._reallocate(buffer, size)

    def _reallocate(self, buffer: _Buffer, size: int) -> None:
        if buffer is self._shared[_BORROWED]:
            self._grads.lay_out()  # This calls `_evict_borrower`.
            return
        self._comm.join(Wait.MEMORY_IDLE)
        self._reshard(buffer)
        self._drop_memory(buffer)  # Free the old memory before the new is allocated.
        buffer.memory = self._comm.allocate(size, torch.uint8)

    def _drop_memory(self, buffer: _Buffer) -> None:
        self._casts_may_view &= not _has_cast_in_use(buffer)
        buffer.memory, buffer.full_flats, buffer.views, buffer.casts = self._empty_buffer().memory, {}, {}, {}

    @compat.hidden_from_selective_checkpointing
    def _make_views(self, buffer: _Buffer, flat: FlatParam) -> None:
        with torch.inference_mode(False):
            full_flat = self._full_flat(buffer, flat)
            buffer.views[flat] = {param: ParamView(param, param.view_in(full_flat)) for param in flat.params}

    def _empty_buffer(self) -> _Buffer:
        return _Buffer(self._comm.allocate(0, torch.uint8))


def _bytes(flat: FlatParam) -> int:
    return flat.plan.numel * flat.gather_dtype.itemsize


def _in_use(views: Iterable[ParamView]) -> list[ParamView]:
    """The views on whose memory some other tensor still lies."""
    return [view for view in views if compat.storage_users(view.storage_id) > view.idle_users]


def _has_cast_in_use(buffer: _Buffer) -> bool:
    return bool(_in_use(buffer.casts.values()))


def _check_casts(buffer: _Buffer) -> None:
    for param, view in buffer.casts.items():
        if compat.version(view.tensor) != view.version:
            raise RuntimeError(
                f"A cast of {param.name} to {view.tensor.dtype} was changed in place, and it shares memory with the "
                f"gathered weight. Make that copy with the method `.to(dtype)`. {SEE_COMPATIBILITY}"
            )


def _is_in_use_after_gc(view: ParamView) -> bool:
    gc.collect()
    return bool(_in_use([view]))


def on_own_storage(part: torch.Tensor) -> torch.Tensor:
    """Return a tensor on the same memory, with a use count and a version of its own."""
    storage = part.untyped_storage()
    if storage.device.type == "meta" or not part.numel():  # There is no memory to share.
        with compat.without_dispatch_modes():  # A dry run must not count this as an allocation.
            return torch.empty_like(part)
    start = int(part.storage_offset()) * part.element_size()
    return part.new_empty(0).set_(storage[start : start + part.nbytes], 0, part.shape, part.stride())
