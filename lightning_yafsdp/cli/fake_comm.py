"""Fake communication for a dry run, in which one process acts as rank 0 of a mesh of any size.

Nothing is sent, and the result of every negotiation is this rank's own request. Collectives, waits and negotiations go
into a recorder's trace.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch

from lightning_yafsdp._torch_compat import in_backward
from lightning_yafsdp.comm.collectives import NativeCollectives
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.negotiation import NegotiationState
from lightning_yafsdp.comm.streams import STREAM_OF, Job, JobKind, Streams, Wait
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.plan.span import Span
from lightning_yafsdp.timeline.recorder import Recorder
from lightning_yafsdp.timeline.trace import COMPUTE_STREAM, Collective, CollectiveKind, HostWait, Negotiation


class FakeCommContext(CommContext):
    """A CommContext that has no process groups and no threads."""

    def __init__(self, mesh: Mesh, recorder: Recorder) -> None:
        self.mesh, self.device, self.timeout = mesh, torch.device("cpu"), timedelta(seconds=1)
        self.rank = self.shard_rank = 0
        self.streams = streams = InlineStreams(recorder)
        self.collectives, self.token_bytes = _FakeCollectives(mesh, recorder, streams), streams.token_bytes
        self._out_of_step = self.uses_nccl = False
        self._trace = recorder.trace

    def negotiate(self, own: NegotiationState) -> NegotiationState:
        self._trace.append(Negotiation(self.mesh.world_size))
        return own

    def read(self, tensor: torch.Tensor, label: str) -> None:
        self._trace.append(HostWait())

    def broadcast(self, tensor: torch.Tensor, label: str) -> None:
        pass

    @contextmanager
    def waiting_for(self, label: str) -> Iterator[None]:
        yield


class _FakeCollectives(NativeCollectives):
    """The collectives that NCCL gets, with their casts, sums and staging memory, but without the calls of NCCL."""

    def __init__(self, mesh: Mesh, recorder: Recorder, streams: "InlineStreams") -> None:
        self._rank, self._size, self.uses_all_to_all = 0, mesh.shard_size, mesh.shards_within_node
        self._shard_ranks, self._replica_ranks = mesh.shard_group(0), mesh.replica_groups()[0]
        self._recorder, self._streams = recorder, streams

    def all_reduce(self, partial: torch.Tensor, *, maximum: bool) -> None:
        self._note("all-reduce", partial, self._shard_ranks)

    def gather_tensor(self, local: torch.Tensor, span: Span) -> torch.Tensor:
        self._note("all-gather", full := local.new_empty(span.numel), self._shard_ranks)
        return full

    def all_to_all_rows(self, result: torch.Tensor, rows: torch.Tensor, received: list[int], sent: list[int]) -> None:
        self._streams.note_tokens(sum(sent[1:]) * rows.shape[1] * rows.itemsize)
        self._note("all-to-all", rows, self._shard_ranks)

    def _gather_chunks(self, full: torch.Tensor, own: torch.Tensor) -> None:
        self._note("all-gather", full, self._shard_ranks)

    def _sum_chunks(self, own: torch.Tensor, full: torch.Tensor) -> None:
        self._note("reduce-scatter", full, self._shard_ranks)

    def _all_to_all_chunks(self, received: torch.Tensor, sent: torch.Tensor) -> None:
        self._note("all-to-all", sent, self._shard_ranks)

    def _sum_over_replicas(self, total: torch.Tensor) -> int:
        self._note("all-reduce", total, self._replica_ranks)
        return len(self._replica_ranks)

    def _note(self, kind: CollectiveKind, full: torch.Tensor, ranks: range) -> None:
        self._recorder.trace.append(Collective(self._recorder.stream, kind, full.nbytes, ranks))


class InlineStreams(Streams):
    """Streams that run each job at once on the calling thread, which is also the thread that issues them on CUDA."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._unit = recorder, ""
        self.token_bytes: Counter[tuple[str, bool]] = Counter()  # by module of experts, and whether sent in backward

    def note_tokens(self, size: int) -> None:
        self.token_bytes[self._unit, in_backward()] += size

    def submit(self, kind: JobKind, unit: str, work: Callable[[], None], *, reason: Wait) -> Job:
        self._unit = unit
        return super().submit(kind, unit, work, reason=reason)

    def _submit(self, job: Job, work: Callable[[], None], reason: Wait) -> None:
        recorder, stream = self._recorder, _in_trace(STREAM_OF[job.kind])
        recorder.wait_event(stream, recorder.record_event(COMPUTE_STREAM))
        with recorder.on_stream(stream):
            work()
        job.event = recorder.record_event(stream)

    def _wait(self, job: Job, reason: Wait) -> None:
        self._recorder.wait_event(COMPUTE_STREAM, job.event)

    def _wait_on_stream(self, stream: int, job: Job, reason: Wait) -> None:
        self._recorder.wait_event(_in_trace(stream), job.event)

    def close(self) -> None:
        pass


def _in_trace(stream: int) -> int:
    return COMPUTE_STREAM + 1 + stream
