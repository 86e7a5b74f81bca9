"""Keeps shards in pinned host memory under `cpu_offload`.

Note [Offload]
Nothing is computed on the host, so the numbers are those without offload. An offloaded ShardedTensor still reports the
GPU as its device, and only the memory of its local shard is on the host. It visits the device in four ways:

- A weight shard is copied into its place in the weight buffer, as the first half of its all-gather.
- A reduce-scatter sums into device memory, which the copy-out stream then moves to the gradient shard.
- The optimizer steps on pieces that pass through two staging buffers: see piecewise_update.py.
- Any other operator, such as those of clipping, gets a temporary copy of one shard at a time on the compute stream.

Outside a backward pass and an update, the compute stream has waited for all copies to the host. So code that needs the
memory itself, as a checkpoint does, only waits for the compute stream: see `LocalShard.tensor`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_yafsdp._torch_compat import tree_leaves
from lightning_yafsdp.comm import host_memory
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.errors import SEE_DOCS
from lightning_yafsdp.comm.streams import Wait
from lightning_yafsdp.engine.grad_buffers import GradBuffers
from lightning_yafsdp.engine.state import FlatParam, ShardedModelState
from lightning_yafsdp.plan import offload as sizes
from lightning_yafsdp.plan.budget import format_size
from lightning_yafsdp.plan.layout import Plan
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.local_shard import LocalShard
from lightning_yafsdp.tensor.subclasses import inner_tensors, is_wrapper, map_inner


class Offload:
    """Decides where each shard of a run is kept, and moves it there. plan/offload.py defines the levels."""

    def __init__(self, option: sizes.OffloadOption, plan: Plan, comm: CommContext, *, training: bool) -> None:
        """All ranks must create it together, before the module is sharded."""
        self.option, self._plan, self._comm = option, plan, comm
        flats = list(plan.flats())
        self._flats = len(flats)
        self._flat_of = {slot.name: index for index, flat in enumerate(flats) for slot in flat.slots}
        self._node_size = comm.mesh.node_size or comm.mesh.world_size
        self._limit = comm.host_group.all_reduce(sizes.host_limit(host_memory.node_memory(), self._node_size), min)
        self.level = sizes.level_of(option, plan)
        if option == "auto":  # The first step is measured with as little on the device as the host allows.
            adam = [2 * flat.chunk * flat.dtype.itemsize * (flat.trainable and training) for flat in flats]
            self.level = sum(size <= self._limit for size in sizes.host_bytes(plan, adam, training=training)) - 1
        self.highest_level = self.level
        self._planned = sizes.host_bytes(plan, [0] * len(flats), training=training)[self.level]
        self._check_host_memory()
        self.staging = [comm.allocate(sizes.staging_bytes(plan), torch.uint8) for _ in range(2)]
        # All-gathers never overlap with an update.
        comm.collectives.cast_staging = self.staging[0]

    @property
    def may_hold_weights(self) -> bool:
        return self.highest_level > self._flats

    @property
    def flats_with_weights(self) -> int:
        """How many flat parameters, from the first on, have their weights and gradients on the host."""
        return max(0, self.level - self._flats)

    def expect_state(self, optimizer: Optimizer, bytes_per_element: list[float]) -> None:
        """Raise if the optimizer's state will not fit. `bytes_per_element` has a figure for each parameter group."""
        if self.option != "auto":
            for group, size in zip(optimizer.param_groups, bytes_per_element, strict=True):
                trained = (p for p in group["params"] if isinstance(p, ShardedTensor) and p.requires_grad)
                self._planned += int(size * sum(p.numel() for p in trained) / self._plan.shard_size)
            self._check_host_memory()

    def holds_state_of(self, name: str) -> bool:
        return self._flat_of[name] < self.level

    def place_state(self, shard: LocalShard) -> None:
        """Move one tensor of an optimizer's state to where it belongs."""
        if self.holds_state_of(shard.origin) != shard.is_offloaded:
            shard.move_to(self._moved(shard.memory, to_host=not shard.is_offloaded), self._comm.device)

    def state_bytes(self, state: ShardedModelState) -> list[int]:
        """The size of each flat parameter's optimizer state on this rank."""
        total = [0] * self._flats
        for shard in _state_shards(state):
            total[self._flat_of[shard.origin]] += shard.memory.nbytes
        return total

    def move_to(self, level: int, state: ShardedModelState, grads: GradBuffers) -> None:
        """Change the level, between batches."""
        if level == self.level:
            return
        self._comm.join(Wait.MEMORY_IDLE)
        self.level = level
        for shard in _state_shards(state):
            self.place_state(shard)
        for flat in state.flats:
            if flat.is_offloaded != (flat.index < self.flats_with_weights):
                self._move_weights(flat, grads)

    def release(self) -> None:
        self.staging.clear()
        self._comm.collectives.cast_staging = None
        self._comm.host_memory = host_memory.HostMemory()

    def _move_weights(self, flat: FlatParam, grads: GradBuffers) -> None:
        flat.is_offloaded = to_host = not flat.is_offloaded
        flat.shard = self._moved(flat.shard, to_host=to_host)
        for param in flat.params:
            with torch.inference_mode(False):
                local = flat.shard[param.slot.span.in_chunk(self._comm.shard_rank)]
            param.sharded.local_shard.move_to(local, self._comm.device)
        if flat in grads.shards:
            grads.shards[flat].move_to(self._moved(grads.shards[flat].memory, to_host=to_host))

    def _moved(self, memory: torch.Tensor, *, to_host: bool) -> torch.Tensor:
        if to_host:
            return self._comm.host_memory.allocate(memory.numel(), memory.dtype).copy_(memory)
        moved = self._comm.allocate(memory.numel(), memory.dtype).copy_(memory)
        self._comm.host_memory.give_back(memory)
        return moved

    def _check_host_memory(self) -> None:
        if self._planned > self._limit:
            raise ValueError(
                f"cpu_offload={self.option!r} needs {format_size(self._planned)} of host memory for each of a node's "
                f"{self._node_size} ranks, and each can have {format_size(self._limit)}. Shard over more nodes, use an "
                f'8-bit optimizer, or use cpu_offload="auto", which leaves more on the GPU. {SEE_DOCS}'
            )


def report_host_as_device(module: torch.nn.Module, optimizers: list[Optimizer]) -> None:
    """After the run, make the offloaded tensors CPU tensors. Moving them to the CPU would take their memory twice."""

    def on_host(tensor: Any) -> Any:
        is_offloaded = isinstance(tensor, ShardedTensor) and tensor.local_shard.is_offloaded
        return ShardedTensor.like(tensor, tensor.local_shard.tensor) if is_offloaded else tensor

    for param in module.parameters():
        if (moved := on_host(param)) is not param:
            grad, param.grad, param.data = param.grad, None, moved
            param.grad = None if grad is None else on_host(grad).cpu()
    for entries in (entries for optimizer in optimizers for entries in optimizer.state.values()):
        for key, value in entries.items() if isinstance(entries, dict) else ():
            if any(isinstance(leaf, ShardedTensor) and leaf.local_shard.is_offloaded for leaf in _leaves(value)):
                entries[key] = map_inner(value, lambda _, t: on_host(t).cpu()) if is_wrapper(value) else on_host(value)


def _leaves(tree: Any) -> list[Any]:
    leaves = tree_leaves(tree)
    return leaves + [inner for leaf in leaves if is_wrapper(leaf) for _, inner in inner_tensors(leaf)]


def _state_shards(state: ShardedModelState) -> Iterator[LocalShard]:
    leaves = _leaves([list(optimizer.state.values()) for optimizer in state.optimizers])
    shards = (leaf.local_shard for leaf in leaves if isinstance(leaf, ShardedTensor))
    return (shard for shard in dict.fromkeys(shards) if not shard.is_parameter)
