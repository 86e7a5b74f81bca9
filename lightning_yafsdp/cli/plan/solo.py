"""A network for one rank that only pretends to have others: nothing is sent, and every vote goes its way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch

from lightning_yafsdp.comm.collectives import Collectives
from lightning_yafsdp.comm.network import Network
from lightning_yafsdp.comm.streams import Job, Streams, Wait
from lightning_yafsdp.comm.votes import Tally
from lightning_yafsdp.plan.groups import ShardGroups
from lightning_yafsdp.plan.span import Span


class SoloNetwork(Network):
    def __init__(self, groups: ShardGroups) -> None:
        self.groups, self.device, self.timeout = groups, torch.device("cpu"), timedelta(seconds=1)
        self.rank = self.shard_rank = 0
        self.collectives, self.streams = _NoCollectives(), InlineStreams()
        self._out_of_step = self.uses_nccl = False

    def vote(self, own: Tally) -> Tally:
        return own

    def broadcast(self, tensor: torch.Tensor, label: str) -> None:
        pass

    @contextmanager
    def waiting_for(self, label: str) -> Iterator[None]:
        yield


class _NoCollectives(Collectives):
    """Fake tensors have no values to move. Like NCCL's collectives, these allocate nothing."""

    def __init__(self) -> None:
        pass

    def gather(self, whole: torch.Tensor, shard: torch.Tensor) -> None:
        pass

    def reduce(self, shard: torch.Tensor, whole: torch.Tensor, *, accumulate: bool, across_groups: bool) -> None:
        pass

    def average_replicas(self, shard: torch.Tensor) -> None:
        pass

    def combine(self, partial: torch.Tensor, *, maximum: bool) -> None:
        pass

    def fetch(self, local: torch.Tensor, span: Span) -> torch.Tensor:
        return local.new_empty(span.numel)


class InlineStreams(Streams):
    """As on CUDA, the caller's thread issues the collectives."""

    def _submit(self, job: Job, work: Callable[[], None], after: Wait) -> None:
        work()

    def _wait(self, job: Job, reason: Wait) -> None:
        pass

    def close(self) -> None:
        pass
