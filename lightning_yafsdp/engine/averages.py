"""Copies of the model that hold a running average of its weights.

Each parameter of a copy is sharded like the model's parameter of that name, on the device that the copy is meant for.
An update of the average is elementwise, so it runs on the local shards, as an unknown optimizer's does. The copy has no
layers and no buffers of the engine. Any other use of it takes the slow path.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lightning_yafsdp._torch_compat import IS_PARAMETER, swap_contents
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.engine.quantized import is_quantized
from lightning_yafsdp.engine.scheduler import Scheduler
from lightning_yafsdp.engine.state import ParamState, ShardedModelState
from lightning_yafsdp.tensor import ShardedTensor, provenance
from lightning_yafsdp.tensor.local_shard import Caller
from lightning_yafsdp.tensor.sharded import user_attributes


class Averages:
    """Shards such copies, and makes them whole again with the model. All ranks must make the same calls."""

    def __init__(self, state: ShardedModelState, scheduler: Scheduler, comm: CommContext) -> None:
        self._state, self._scheduler, self._comm = state, scheduler, comm

    @torch.inference_mode(False)
    def shard(self, average: nn.Module, device: torch.device | None) -> None:
        """Without a `device`, each parameter stays on its own."""
        self._scheduler.barrier("sharding the averaged weights")
        tensors: dict[ParamState, ShardedTensor] = {}
        for name, tensor in average.named_parameters():
            param = self._state.by_name.get(name)
            if param is None or param.slot.shape != tensor.shape or is_quantized(tensor):
                continue
            target = device or (self._comm.device if tensor.is_meta else tensor.device)
            local = self._local_values(tensor.detach(), param).to(target, tensor.dtype, copy=True)
            sharded = ShardedTensor.like(param.sharded, local)
            sharded.requires_grad_(tensor.requires_grad)
            is_plain = isinstance(tensor, ShardedTensor) or type(tensor) is nn.Parameter
            attributes = user_attributes(tensor) if is_plain else {}
            swap_contents(tensor, sharded, attributes | {"local_shard": sharded.local_shard, IS_PARAMETER: True})
            tensors[param] = tensor  # type: ignore[assignment]
        self._state.averages.append(tensors)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Enclose code that computes only from the weights and their average, and is the same on all ranks."""
        self._scheduler.barrier("averaging the weights")
        state, context = self._state, self._state.context
        before, context.communicator.caller = context.communicator.caller, Caller.UPDATE
        was_torn, state.progress.is_inconsistent = state.progress.is_inconsistent, True
        try:
            with torch.no_grad():
                yield
            state.progress.is_inconsistent = was_torn
            state.progress.writes += 1
            state.claims.add("update", "the weight average", provenance.of_numbers(context.numbers_of_update))
        finally:
            context.communicator.caller, context.first_gather_of_update = before, None
            context.numbers_of_update.clear()

    def unshard(self) -> None:
        for tensors in self._state.averages:
            for tensor in tensors.values():
                full = self._scheduler.remote_ops.gather(tensor.local_shard).view(tensor.shape)
                swap_contents(tensor, nn.Parameter(full, tensor.requires_grad), user_attributes(tensor))

    def _local_values(self, tensor: torch.Tensor, param: ParamState) -> torch.Tensor:
        """Return this rank's part of rank 0's values. A copy that has no memory starts from the model's."""
        shard = param.sharded.local_shard
        if isinstance(tensor, ShardedTensor):  # An earlier run left it sharded.
            return shard.slice_of(tensor.unsharded())
        if type(tensor) is not torch.Tensor or tensor.is_meta:
            return shard.tensor
        full = tensor.to(self._comm.device, copy=True, memory_format=torch.contiguous_format)
        self._comm.broadcast(full, f"rank 0's average of {param.name}")
        return shard.slice_of(full)
