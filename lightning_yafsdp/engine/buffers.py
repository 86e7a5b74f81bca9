"""The memory that gathered weights live in.

Note [Never another layer's bytes]
The model sees a weight through a storage object of its own, so the storage's use count tells whether anything still
views it. A buffer is overwritten only when nothing views its owner's weights. Otherwise the viewers keep the memory,
and the buffer gets new memory. That one check covers layers that call layers, nodes of backward that are half-way
through, and views that the model stored or returned.
"""

import gc
from dataclasses import dataclass, field

import torch

from lightning_yafsdp.comm.network import Network
from lightning_yafsdp.comm.streams import Wait
from lightning_yafsdp.engine import notices
from lightning_yafsdp.engine.lent import Lent
from lightning_yafsdp.engine.modes import unrecorded
from lightning_yafsdp.engine.state import Flat, Shards, Unit, Weight, allocate
from lightning_yafsdp.plan.passes import Standing
from lightning_yafsdp.tensor.private import detached_as, storage_id, storage_users, version


class Window:
    """A weight's place in a buffer."""

    __slots__ = ("_idle_users", "_param_version", "_storage", "storage_id", "tensor", "version", "weight")

    def __init__(self, weight: Weight, view: torch.Tensor) -> None:
        self.weight = weight
        self.tensor = _on_own_storage(view)
        self._storage = self.tensor.untyped_storage()  # It would count as a user once anyone asked for it.
        self.storage_id = storage_id(self.tensor)
        self._idle_users = storage_users(self.storage_id)
        self.version, self._param_version = version(self.tensor), version(weight.param)

    @property
    def is_viewed(self) -> bool:
        return storage_users(self.storage_id) > self._idle_users

    def lend_as(self, cls: type) -> torch.Tensor:
        """A new tensor here, without history, that shares the parameter's attributes."""
        if (current := version(self.weight.param)) != self._param_version:  # Layers key their caches by the version.
            torch.autograd.graph.increment_version(self.tensor)
            self.version, self._param_version = self.version + 1, current
        if type(self.tensor) is not torch.Tensor:  # A fake one, which needs its class and attributes.
            tensor = self.tensor.detach()
        else:
            tensor = detached_as(cls, self.tensor)
            tensor.__dict__ = self.weight.param.__dict__
        if cls is Lent:
            tensor.at_rest, tensor.aliases = self.weight.param, ()  # type: ignore[attr-defined]
        return tensor

    def overwrite(self, values: torch.Tensor) -> None:
        """As a write through `.data` would: unseen by the version that autograd checks."""
        self.tensor.data.copy_(values)
        self.version = -1

    def keep_changes(self, *, uncounted: bool = False) -> None:
        """Copy to the shard what the model wrote to the weight. `uncounted` if the version may not show it."""
        if uncounted or version(self.tensor) != self.version:
            self.version = version(self.tensor)
            piece = self.weight.param.piece
            values = piece.cut(self.tensor)
            if values.dtype != piece.local.dtype:  # Lowered. What the model left alone keeps its full precision.
                values = torch.where(values == piece.local.to(values.dtype), piece.local, values)
            piece.local.copy_(values)
            piece.context.note_write()


@dataclass(eq=False, slots=True)
class Buffer:
    memory: torch.Tensor
    owner: Unit | None = None
    # Views of the memory, made once for each flat that uses it.
    wholes: dict[Flat, torch.Tensor] = field(default_factory=dict)
    windows: dict[Flat, dict[Weight, Window]] = field(default_factory=dict)


class WeightBuffers:
    """Two buffers that units take in turn, and one for each unit that stays gathered."""

    def __init__(self, shards: Shards, network: Network, notify: notices.Notices, *, kept: int) -> None:
        self.shards, self._network, self._notify = shards, network, notify
        self._kept = kept
        self._shared = [self._empty(), self._empty()]
        self._buffer_of: dict[Unit, Buffer] = {}
        self.escaped: dict[Unit, set[Weight]] = {}  # units whose weights the model views between their calls
        self._arrange()

    def keep(self, count: int) -> None:
        """Keep the first `count` units gathered from now on."""
        self._kept = count
        self._arrange()

    def stop_lowering(self, flat: Flat) -> None:
        if flat.is_lowered:
            flat.gather_dtype = flat.plan.dtype
            self._renew(self._buffer_of[flat.unit], 0)
            self._arrange()

    def standing(self, index: int) -> Standing:
        unit = self.shards.units[index]
        missing = tuple(flat.index for flat in unit.flats if not flat.present)
        return Standing(self._buffer_of[unit], tuple(flat.index for flat in unit.flats), missing)

    def are_idle(self) -> bool:
        """Whether a gather now would find both of the alternating buffers free."""
        return not any(buffer.owner and self._viewed(buffer, buffer.owner) for buffer in self._shared)

    def gather(self, flat: Flat) -> None:
        """Start the gather. All ranks must."""
        unit, network = flat.unit, self._network
        buffer = self._buffer_of[unit]
        if buffer.owner is not unit:
            self._evict(buffer)
            buffer.owner = unit
        whole, shard, collectives = self._whole(buffer, flat), flat.shard, network.collectives
        flat.present = True
        flat.arrival = network.streams.submit(
            f"the gather of {unit.name}", lambda: collectives.gather(whole, shard), after=Wait.WEIGHT_BUFFER_FREE
        )
        if unit in self.escaped or self._viewed(buffer, unit):  # Those viewers will not ask before they read.
            self.wait(unit)

    def wait(self, unit: Unit) -> None:
        for flat in unit.flats:
            if flat.arrival is not None:
                self._network.wait(flat.arrival, Wait.GATHERED)

    def window(self, weight: Weight) -> Window:
        """For a weight whose unit is present."""
        buffer, flat = self._buffer_of[weight.flat.unit], weight.flat
        if flat not in buffer.windows:
            self._make_windows(buffer, flat)
        return buffer.windows[flat][weight]

    def review(self, windows: list[Window]) -> None:
        """After a call: a unit whose weights are still viewed takes its buffer for itself, so the views stay true."""
        for window in windows:
            weight, unit = window.weight, window.weight.flat.unit
            if weight.calls or window.is_viewed == (weight in self.escaped.get(unit, ())):
                continue
            if not window.is_viewed:
                self.escaped[unit].remove(weight)
                if not self.escaped[unit]:
                    del self.escaped[unit]
                    self._arrange()
            elif unit in self.escaped or unit.is_resident or _outlives_garbage(window):
                self.escaped.setdefault(unit, set()).add(weight)
                self._take_over(unit, weight)

    def keep_changes_of_escaped(self) -> None:
        for unit, weights in self.escaped.items():
            for windows in self._buffer_of[unit].windows.values():
                for weight in weights.intersection(windows):
                    windows[weight].keep_changes()

    def release(self) -> None:
        self._shared.clear()
        self._buffer_of.clear()

    def _take_over(self, unit: Unit, weight: Weight) -> None:
        shared = self._buffer_of[unit]
        if shared not in self._shared:
            return
        self._notify.give(notices.VIEW_KEPT, weight.name)
        if shared.owner is unit:
            self._shared[self._shared.index(shared)] = self._empty()
            for other in [other for other, buffer in self._buffer_of.items() if buffer is shared and other is not unit]:
                del self._buffer_of[other]
            shared.wholes = {flat: whole for flat, whole in shared.wholes.items() if flat.unit is unit}
            shared.windows = {flat: windows for flat, windows in shared.windows.items() if flat.unit is unit}
        self._arrange()

    def _arrange(self) -> None:
        """Give every unit its buffer, and every buffer its size."""
        sizes = dict.fromkeys(self._shared, 0)
        for unit in self.shards.units:
            buffer = old = self._buffer_of.get(unit)
            if unit.plan.buffer is not None and unit.index > self._kept and unit not in self.escaped:
                buffer = self._shared[unit.plan.buffer]
            elif buffer is None or buffer in self._shared:
                buffer = self._empty()
            if old is not None and old is not buffer and old.owner is unit:
                self._renew(old, 0)
            self._buffer_of[unit] = buffer
            sizes[buffer] = max(sizes.get(buffer, 0), sum(_size(flat) for flat in unit.flats))
        for buffer, size in sizes.items():
            if size > buffer.memory.numel() or (buffer in self._shared and size < buffer.memory.numel()):
                self._renew(buffer, size)

    def _evict(self, buffer: Buffer) -> None:
        if buffer.owner is not None and (weight := self._viewed(buffer, buffer.owner)):
            if weight.calls:
                self._notify.give(notices.BUFFER_BUSY, weight.name)
            self._renew(buffer, buffer.memory.numel())
        self._vacate(buffer)

    def _vacate(self, buffer: Buffer) -> None:
        for flat in buffer.owner.flats if buffer.owner else ():
            flat.present, flat.arrival = False, None
        buffer.owner = None

    def _renew(self, buffer: Buffer, size: int) -> None:
        self._network.join(Wait.MEMORY_IDLE)
        self._vacate(buffer)
        buffer.wholes, buffer.windows = {}, {}
        buffer.memory = self._empty().memory  # Let go of the old memory first.
        buffer.memory = allocate(size, torch.uint8, self._network.device)

    def _viewed(self, buffer: Buffer, unit: Unit) -> Weight | None:
        for flat in unit.flats:
            for window in buffer.windows.get(flat, {}).values():
                if window.is_viewed:
                    return window.weight
        return None

    @unrecorded
    def _make_windows(self, buffer: Buffer, flat: Flat) -> None:
        with torch.inference_mode(False):
            whole = self._whole(buffer, flat)
            buffer.windows[flat] = {weight: Window(weight, weight.view_in(whole)) for weight in flat.weights}

    def _whole(self, buffer: Buffer, flat: Flat) -> torch.Tensor:
        if flat not in buffer.wholes:
            start = sum(_size(other) for other in flat.unit.flats if other.index < flat.index)
            with torch.inference_mode(False):
                buffer.wholes[flat] = buffer.memory[start : start + _size(flat)].view(flat.gather_dtype)
        return buffer.wholes[flat]

    def _empty(self) -> Buffer:
        return Buffer(allocate(0, torch.uint8, self._network.device))


def _size(flat: Flat) -> int:
    return flat.plan.numel * flat.gather_dtype.itemsize


def _outlives_garbage(window: Window) -> bool:
    gc.collect()
    return window.is_viewed


def _on_own_storage(view: torch.Tensor) -> torch.Tensor:
    """The same memory, with a use count and a version of its own."""
    storage = view.untyped_storage()
    if storage.device.type == "meta" or not view.numel():  # There is no memory to share.
        return torch.empty_like(view)
    start = int(view.storage_offset()) * view.element_size()
    return view.new_empty(0).set_(storage[start : start + view.nbytes], 0, view.shape, view.stride())
