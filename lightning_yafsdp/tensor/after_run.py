"""Reads of tensors that are still sharded when their run has ended."""

from typing import Any

import torch
import torch.distributed as dist

from lightning_yafsdp.comm.collectives import gather_tensor
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.comm.fault.store_barrier import store_barrier
from lightning_yafsdp.tensor.local_shard import LocalShard, ShardCommunicator
from lightning_yafsdp.tensor.provenance import DIFFERENT_INPUTS, Provenance


class AfterRunCommunicator(ShardCommunicator):
    """All-gathers over the default process group, which outlives the run's own groups.

    There are no negotiations after the run, so a rank cannot read alone. All ranks must make the same reads.
    """

    def __init__(self, device: torch.device, timeout: float) -> None:
        self._device, self._timeout = device, timeout

    def gather(self, shard: LocalShard, *, optional: bool, reader: str) -> torch.Tensor:
        store_barrier(f"reading {shard.origin}, which is still sharded after the run", self._timeout)
        assert dist.group.WORLD is not None
        summaries: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(summaries, (shard.provenance or Provenance()).summary())
        if not all(summary.agrees_with(summaries[0]) for summary in summaries):
            raise RuntimeError(f"{DIFFERENT_INPUTS.format(f'a tensor from {shard.origin}')} {SEE_COMPATIBILITY}")
        local = shard.load().to(self._device)
        return gather_tensor(local, shard.span, dist.group.WORLD, shard.context.shard_rank).to(shard.device)
