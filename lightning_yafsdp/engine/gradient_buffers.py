"""The memory that whole, local gradients are written to, and their reduces."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from lightning_yafsdp.comm.network import Network
from lightning_yafsdp.comm.streams import Job, Wait
from lightning_yafsdp.engine.gradient_shards import GradientShard
from lightning_yafsdp.engine.state import Flat, Shards, Weight, allocate


@dataclass(eq=False, slots=True)
class _Buffer:
    memory: torch.Tensor
    last_reduce: Job | None = None
    # The gradients that are not reduced yet, all of one unit, each with the compute stream that wrote to it last.
    written: dict[Flat, dict[Weight, Any]] = field(default_factory=dict)
    wholes: dict[Flat, torch.Tensor] = field(default_factory=dict)
    views: dict[Weight, torch.Tensor] = field(default_factory=dict)


class GradientBuffers:
    """Two buffers that units take in turn, and the resident unit's. Frozen flats get room only once they thaw."""

    def __init__(self, shards: Shards, network: Network, *, training: bool) -> None:
        """A run that only evaluates starts without any of this memory."""
        self._shards, self._network = shards, network
        sizes = dict.fromkeys((0, 1, None), 0)
        for unit in shards.units if training else ():
            sizes[unit.plan.buffer] = max(sizes[unit.plan.buffer], unit.plan.gradient_bytes)
        self._buffers = {key: _Buffer(self._allocate(size)) for key, size in sizes.items()}
        self._spare = _Buffer(self._allocate(0))  # for zeros, when another rank reduces while the usual one is taken
        self.shards = {f: GradientShard(f, network) for f in shards.flats if training and f.plan.trainable}
        # What all ranks have done since the last settling, and what is still to be averaged across groups.
        self._reduced: dict[Flat, None] = {}
        self._unaveraged: dict[Flat, None] = {}
        self.used = 0  # a bit for each weight that this rank has had a gradient for

    def is_written(self, flat: Flat) -> bool:
        return flat in self._buffers[flat.unit.plan.buffer].written

    def blocker(self, flat: Flat) -> Flat | None:
        """Another unit's flat that must be reduced before this one can be written."""
        other = next(iter(self._buffers[flat.unit.plan.buffer].written), flat)
        return other if other.unit is not flat.unit else None

    def unreduced(self) -> list[Flat]:
        return sorted((flat for key in (0, 1) for flat in self._buffers[key].written), key=lambda flat: -flat.index)

    def target(self, weight: Weight) -> tuple[torch.Tensor, bool]:
        """Where to write the weight's gradient, and whether to add to what is there."""
        flat, streams = weight.flat, self._network.streams
        buffer = self._buffers[flat.unit.plan.buffer]
        self._claim(buffer, flat)
        writers = buffer.written.setdefault(flat, {})
        if add := weight in writers:
            streams.wait_for_compute_stream(writers[weight])
        writers[weight] = streams.current()
        self.used |= 1 << weight.index
        return self._view(buffer, weight), add

    def reduce(self, flat: Flat, *, across_groups: bool) -> None:
        """Start reducing whatever this rank has for the flat, which may be nothing. All ranks must."""
        network, collectives = self._network, self._network.collectives
        buffer = self._spare if self.blocker(flat) else self._buffers[flat.unit.plan.buffer]
        self._claim(buffer, flat)
        if flat in buffer.written:
            for weight in flat.weights - buffer.written.pop(flat).keys():
                self._view(buffer, weight).zero_()
        else:
            self._whole(buffer, flat).zero_()
        if flat not in self.shards:
            self.shards[flat] = GradientShard(flat, network)
        whole, shard = self._whole(buffer, flat), self.shards[flat]
        accumulate = shard.prepare()
        collectives.reserve(shard.memory, whole.dtype, accumulate=accumulate)
        # See Note [Sums of 16-bit gradients]. Without an fp32 sum, the groups must be averaged before the rounding.
        in_fp32 = shard.is_16_bit and (not across_groups or (accumulate and not shard.was_stepped))
        averages = network.groups.replicas > 1 and shard.is_16_bit and not in_fp32
        if in_fp32 and accumulate:
            shard.load_fp32_sum()
        reduce = partial(collectives.reduce, whole=whole, accumulate=accumulate, across_groups=averages)
        buffer.last_reduce = shard.last_reduce = network.streams.submit(
            f"the reduce of {flat.unit.name}",
            shard.as_job(reduce, in_fp32=in_fp32),
            after=Wait.GRADIENT_WRITTEN,
        )
        self._reduced[flat] = None
        if averages:
            self._unaveraged.pop(flat, None)
        elif network.groups.replicas > 1:
            self._unaveraged[flat] = None
            if across_groups:
                self._average(flat)

    def settle(self, used: int, *, across_groups: bool) -> list[Weight]:
        """Finish a backward pass, on all ranks. `used` is the OR of their bits. Return the weights it names."""
        for flat in self._shards.resident.flats:
            if used >> flat.weights[0].index & ((1 << len(flat.weights)) - 1):
                self.reduce(flat, across_groups=across_groups)
        if across_groups:
            self.average_across_groups()
        self._network.join(Wait.REDUCED)
        self.used = sum(1 << w.index for key in (0, 1) for ws in self._buffers[key].written.values() for w in ws)
        reduced, self._reduced = self._reduced, {}
        return [weight for flat in reduced for weight in self.shards[flat].show(used)]

    def average_across_groups(self) -> None:
        """A mean leaves alone what was averaged before, so this may follow any number of accumulated batches."""
        for flat in list(self._unaveraged):
            if self.shards[flat].is_16_bit:
                self.shards[flat].load_fp32_sum()
            self._average(flat)

    def note_step(self, weights: Iterable[Weight]) -> None:
        """An optimizer is about to use these weights' gradients."""
        for flat in self.shards.keys() & {weight.flat for weight in weights}:
            self.shards[flat].was_stepped = True

    def fp32_sums(self) -> list[torch.Tensor]:
        """See Note [Sums of 16-bit gradients]."""
        return [shard.fp32_sum for shard in self.shards.values() if shard.fp32_sum is not None]

    def history(self, weights: Iterable[Weight]) -> int:
        """A digest of how many backward passes each gradient sums. It is the same on all ranks that cleared alike."""
        held = (weight for weight in weights if weight.param.grad is not None and weight.flat in self.shards)
        return hash(tuple((weight.index, self.shards[weight.flat].passes(weight)) for weight in held))

    def discard(self) -> None:
        """Forget the gradients of a backward pass that failed."""
        for buffer in self._buffers.values():
            buffer.written.clear()
        self.used = 0

    def release(self) -> None:
        self._buffers.clear()
        self.shards.clear()
        self._spare = _Buffer(self._allocate(0))

    def _average(self, flat: Flat) -> None:
        del self._unaveraged[flat]
        shard, collectives = self.shards[flat], self._network.collectives
        shard.last_reduce = self._network.streams.submit(
            f"the average of {flat.unit.name} across groups",
            shard.as_job(collectives.average_replicas, in_fp32=shard.is_16_bit),
            after=Wait.GRADIENT_WRITTEN,
        )

    def _claim(self, buffer: _Buffer, flat: Flat) -> None:
        """Let the current compute stream write to the flat's part of the buffer."""
        if buffer.last_reduce is not None:
            self._network.wait(buffer.last_reduce, Wait.GRADIENT_BUFFER_FREE)
        if flat not in buffer.wholes and (end := _extent(flat).stop) > buffer.memory.numel():
            self._network.streams.join_compute_streams()  # Others may still be writing to the old memory.
            old, buffer.memory = buffer.memory, self._allocate(end)
            buffer.memory[: old.numel()] = old
            self._network.streams.join_compute_streams()  # They must not touch either memory before this copy.
            buffer.wholes, buffer.views = {}, {}

    def _whole(self, buffer: _Buffer, flat: Flat) -> torch.Tensor:
        if flat not in buffer.wholes:
            with torch.inference_mode(False):
                buffer.wholes[flat] = buffer.memory[_extent(flat)].view(flat.plan.reduce_dtype)
        return buffer.wholes[flat]

    def _view(self, buffer: _Buffer, weight: Weight) -> torch.Tensor:
        if weight not in buffer.views:
            with torch.inference_mode(False):
                buffer.views[weight] = weight.view_in(self._whole(buffer, weight.flat))
        return buffer.views[weight]

    def _allocate(self, size: int) -> torch.Tensor:
        return allocate(size, torch.uint8, self._network.device)


def _extent(flat: Flat) -> slice:
    sizes = [
        other.plan.numel * other.plan.reduce_dtype.itemsize for other in flat.unit.flats if other.index <= flat.index
    ]
    return slice(sum(sizes[:-1]), sum(sizes))
