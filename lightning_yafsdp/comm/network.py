"""The process groups, streams and threads of one run."""

import contextlib
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_yafsdp.comm import abort, cuda
from lightning_yafsdp.comm.collectives import Collectives, DirectCollectives, NativeCollectives, as_bytes
from lightning_yafsdp.comm.errors import SEE_DOCS
from lightning_yafsdp.comm.lifeline import Lifeline
from lightning_yafsdp.comm.pulse import Pulse
from lightning_yafsdp.comm.roll_call import open_roll, roll_call
from lightning_yafsdp.comm.streams import CollectiveError, Job, Streams, ThreadStreams, Wait
from lightning_yafsdp.comm.team import Team
from lightning_yafsdp.comm.threads import starting_patient_threads
from lightning_yafsdp.comm.votes import GlooVotes, Tally, Votes
from lightning_yafsdp.comm.watch import Watch
from lightning_yafsdp.plan.groups import ShardGroups

# NCCL's own watchdog ends the process without naming a rank, so it gets its turn after ours.
NCCL_MARGIN = timedelta(seconds=60)
# After a failure, how long the device may go without finishing a job before its collectives count as stuck.
STUCK_SECONDS = 10.0


def make_streams(device: torch.device) -> Streams:
    return cuda.CudaStreams(device) if device.type == "cuda" else ThreadStreams()


def collectives_for(backend: str, device: torch.device) -> type[Collectives]:
    return DirectCollectives if "gloo" in backend and device.type == "cpu" else NativeCollectives


def make_votes(group: dist.ProcessGroup) -> Votes:
    return GlooVotes(group)


class Network:
    """All ranks create it together. Whatever waits here fails with a message that names the rank at fault."""

    def __init__(self, groups: ShardGroups, *, device: torch.device, backend: str, timeout: timedelta) -> None:
        self.groups, self.device, self.timeout = groups, device, timeout
        backend = backend.lower()
        self.rank = dist.get_rank()
        self.shard_rank = self.rank % groups.shard_size
        self.uses_nccl = "nccl" in backend
        self._out_of_step = False
        self.is_mid_collective = False
        self._owned: list[dist.ProcessGroup] = []
        self._aborted: list[dist.ProcessGroup] = []
        everyone = [range(groups.world_size)]
        host = backend if backend == "fake" else "gloo"
        voting = self._join(everyone, host)
        sharing = self._join(groups.sharing(), backend)
        replicating = self._join(groups.replicating(), backend) if groups.replicas > 1 else None
        self._scheduled = list(self._owned)
        self._data = [sharing] if replicating is None else [sharing, replicating]
        self.team = _team(self._join(everyone, host), groups, lasting=True)
        self.votes = make_votes(voting)
        self.collectives = collectives_for(backend, device)(sharing, replicating)
        self.streams = make_streams(device)
        store: Any = voting.get_group_store()
        # The store may outlive a job that torchrun restarts, and still hold the reason why that job ended.
        run = "" if backend == "fake" else self.team.broadcast(uuid.uuid4().hex)
        self._lifeline = lifeline = Lifeline(voting)
        store = store if backend == "fake" else store.clone()
        self.pulse = Pulse(dist.PrefixStore(f"pulse/{run}", store), rank=self.rank, size=groups.world_size)
        self.watch = Watch(
            dist.PrefixStore(f"watch/{run}", store),
            rank=self.rank,
            size=groups.world_size,
            timeout=timeout.total_seconds(),
            overdue=self.streams.overdue,
            neighbour_is_gone=lambda: lifeline.is_broken,
            cut=self._cut,
        )
        open_roll(run)
        # NCCL connects at a communicator's first use, which blocks the host. That must not fall inside a step.
        self.broadcast(torch.zeros(1, device=device), "the first collective")

    def vote(self, own: Tally) -> Tally:
        with self.indivisible(), self.waiting_for(f"the other ranks while {own.first.label}"):
            return self.votes.cast(own)

    def wait(self, job: Job, reason: Wait) -> None:
        if (stream := self.streams.current()) not in job.awaited_by:
            with self.waiting_for(job.label):
                self.streams.wait(job, reason)
            job.awaited_by.add(stream)

    def join(self, reason: Wait) -> None:
        with self.waiting_for("the collectives under way"):
            self.streams.join(reason)

    @contextlib.contextmanager
    def collective(self, label: str) -> Iterator[Collectives]:
        """For a collective outside the schedule. It runs on the compute stream, so it may use any memory."""
        self.join(Wait.COMMUNICATOR_IDLE)
        with self.indivisible(), self.waiting_for(label):
            yield self.collectives

    def broadcast(self, tensor: torch.Tensor, label: str) -> None:
        """From rank 0 to all ranks, on the compute stream."""
        with self.collective(label):
            for group in self._data:
                dist.broadcast(as_bytes(tensor), group=group, group_src=0)

    @contextlib.contextmanager
    def waiting_for(self, label: str) -> Iterator[None]:
        self.watch.waiting_for = label
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if not self.watch.is_to_blame_for(error):
                raise
            raise self.watch.explain(str(error) if isinstance(error, CollectiveError) else label) from error
        finally:
            self.watch.waiting_for = None

    @contextlib.contextmanager
    def indivisible(self) -> Iterator[None]:
        """Around collectives that all ranks have agreed on. A rank that left some out must never issue another, even
        if the user catches the exception, for they would pair up wrongly."""
        if self._out_of_step:
            raise RuntimeError(f"An earlier exception left this rank out of step with the others. {SEE_DOCS}")
        self._out_of_step = self.is_mid_collective = True
        try:
            yield
        finally:
            self.is_mid_collective = False
        self._out_of_step = False

    def confirm(self, label: str) -> None:
        """Hold the host until the compute stream's collectives have run. Raise if an abort ended them instead."""
        if self.uses_nccl:
            with self.waiting_for(label):
                self.streams.current().synchronize()
            if self._aborted:
                raise self.watch.explain(label)

    def finish_or_abort(self) -> bool:
        """After a failure: leave the device idle. False if that took an abort. See Note [Aborting NCCL]."""
        if not self._aborted and not self.streams.finish(STUCK_SECONDS):
            self._abort(self._owned)
        # The default group serves the process's next Trainer, so it is spared unless it holds up the device too.
        if self._aborted and not self.streams.finish(abort.ABORT_SECONDS):
            self._abort(abort.all_groups())
        return not self._aborted

    def close(self, *, failed: bool) -> None:
        self.pulse.close()
        self.watch.close()
        if failed:
            abort.cut_gloo(self._owned)
            self._abort(self._owned)  # To destroy a communicator in the usual way takes its other ranks.
        self._lifeline.close()
        self.streams.close()
        for group in self._owned:
            with contextlib.suppress(ValueError):  # The user has destroyed all groups.
                dist.destroy_process_group(group)
        # A group lets go of its threads and sockets with its last reference.
        del self._owned, self._scheduled, self._data, self._lifeline, self.team, self.votes, self.collectives
        del self.pulse, self._aborted

    def _join(self, partition: list[range], backend: str) -> dist.ProcessGroup:
        options: dict[str, Any] = {"timeout": self.timeout}
        if "nccl" in backend:
            options["timeout"] += NCCL_MARGIN
            if "gloo" not in backend:
                options["pg_options"] = cuda.nccl_options(options["timeout"])
        members: list[Any] = [list(ranks) for ranks in partition] if len(partition) > 1 else [None]
        with starting_patient_threads() if backend == "gloo" else contextlib.nullcontext():
            created = [dist.new_group(ranks, backend=backend, **options) for ranks in members]
        own = next(group for group, ranks in zip(created, partition, strict=True) if self.rank in ranks)
        self._owned.append(own)
        return own

    def _cut(self, everything: bool) -> None:
        """From the watchdog. The main thread may go on with garbage after an abort of NCCL, so the group that a save
        needs is cut before that."""
        assert dist.group.WORLD is not None
        abort.cut_gloo([*self._owned, dist.group.WORLD] if everything else self._scheduled)
        self.streams.abandon()
        if everything:
            self._abort(abort.all_groups())

    def _abort(self, groups: list[dist.ProcessGroup]) -> None:
        if self.uses_nccl:
            pending = [group for group in groups if group not in self._aborted]
            self._aborted += pending
            abort.abort_nccl(pending)


@contextlib.contextmanager
def temporary_team(label: str, groups: ShardGroups, timeout: timedelta) -> Iterator[Team]:
    """A team for work outside a run."""
    roll_call(label, timeout.total_seconds())
    group = dist.new_group(backend="gloo", timeout=timeout)
    try:
        yield _team(group, groups, lasting=False)
        dist.barrier(group)  # A rank that closes its sockets may take unread data with it.
    finally:
        dist.destroy_process_group(group)


def _team(group: dist.ProcessGroup, groups: ShardGroups, *, lasting: bool) -> Team:
    return Team(group=group, rank=group.rank(), size=groups.world_size, shard_size=groups.shard_size, lasting=lasting)
