"""Fake communication for a dry run, in which one process acts as rank 0 of a mesh of any size.

Nothing is sent, and the result of every negotiation is this rank's own request.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch

from lightning_yafsdp.comm.collectives import Collectives
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.negotiation import NegotiationState
from lightning_yafsdp.comm.streams import Job, Streams, Wait
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.plan.span import Span


class FakeCommContext(CommContext):
    """A CommContext that has no process groups and no threads."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.device, self.timeout = mesh, torch.device("cpu"), timedelta(seconds=1)
        self.rank = self.shard_rank = 0
        self.collectives, self.streams = _FakeCollectives(), InlineStreams()
        self._out_of_step = self.uses_nccl = False

    def negotiate(self, own: NegotiationState) -> NegotiationState:
        return own

    def broadcast(self, tensor: torch.Tensor, label: str) -> None:
        pass

    @contextmanager
    def waiting_for(self, label: str) -> Iterator[None]:
        yield


class _FakeCollectives(Collectives):
    """Collectives that do nothing, since fake tensors have no values. Like NCCL's, they need no temporary tensors."""

    def __init__(self) -> None:
        pass

    def all_gather(self, full: torch.Tensor, shard: torch.Tensor) -> None:
        pass

    def reduce_scatter(self, shard: torch.Tensor, full: torch.Tensor, *, accumulate: bool, all_reduce: bool) -> None:
        pass

    def all_reduce_replicas(self, shard: torch.Tensor) -> None:
        pass

    def all_reduce(self, partial: torch.Tensor, *, maximum: bool) -> None:
        pass

    def gather_tensor(self, local: torch.Tensor, span: Span) -> torch.Tensor:
        return local.new_empty(span.numel)


class InlineStreams(Streams):
    """Streams that run each job at once on the calling thread, which is also the thread that issues them on CUDA."""

    def _submit(self, job: Job, work: Callable[[], None], reason: Wait) -> None:
        work()

    def _wait(self, job: Job, reason: Wait) -> None:
        pass

    def close(self) -> None:
        pass
