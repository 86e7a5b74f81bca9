"""The process groups, links, streams and watchdog threads of one run."""

import contextlib
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_yafsdp._torch_compat import all_process_groups, nccl_options
from lightning_yafsdp.comm import shared_memory
from lightning_yafsdp.comm.accelerator import AcceleratorStreams
from lightning_yafsdp.comm.collectives import Collectives, DirectCollectives, NativeCollectives, as_bytes
from lightning_yafsdp.comm.errors import SEE_DOCS
from lightning_yafsdp.comm.fault import abort
from lightning_yafsdp.comm.fault.deadline import exiting_after
from lightning_yafsdp.comm.fault.store_barrier import default_store, reset_store_barrier, store_barrier
from lightning_yafsdp.comm.fault.watchdog import Watchdog
from lightning_yafsdp.comm.host_group import HostGroup
from lightning_yafsdp.comm.host_memory import HostMemory
from lightning_yafsdp.comm.links import Links
from lightning_yafsdp.comm.negotiation import NegotiationState, Negotiator
from lightning_yafsdp.comm.streams import CollectiveError, Job, Streams, ThreadStreams, Wait, starting_batch_threads
from lightning_yafsdp.plan.mesh import Mesh

# NCCL's own watchdog ends the process without naming a rank, so its timeout is this much longer than ours.
NCCL_MARGIN = timedelta(seconds=60)
# After a failure, the device's collectives count as stuck when no job has finished for this long.
STUCK_SECONDS = 10.0
# The description of this package's process groups, which tells them from the user's.
OWN_GROUP = "yafsdp"


def make_streams(device: torch.device) -> Streams:
    return ThreadStreams() if device.type == "cpu" else AcceleratorStreams(device)


def collectives_for(backend: str, device: torch.device) -> type[Collectives]:
    return DirectCollectives if "gloo" in backend and device.type == "cpu" else NativeCollectives


class CommContext:
    """All ranks create it together. If a wait in one of its methods fails, the error names the rank at fault."""

    def __init__(
        self, mesh: Mesh, *, device: torch.device, backend: str, timeout: timedelta, share_memory: bool = True
    ) -> None:
        self.mesh, self.device, self.timeout = mesh, device, timeout
        backend = backend.lower()
        self.rank = dist.get_rank()
        self.shard_rank = mesh.shard_rank(self.rank)
        self.uses_nccl = "nccl" in backend
        self._out_of_step = self.is_mid_collective = False  # See `must_complete`.

        self._groups: list[dist.ProcessGroup] = []
        self._aborted: list[dist.ProcessGroup] = []
        with exiting_after(timeout.total_seconds(), self.rank, "the other ranks to connect"):
            store = self._connect_hosts(is_fake=backend == "fake")
        with exiting_after(timeout.total_seconds(), self.rank, "the process groups to form"):
            shard_group = self._new_group(mesh.shard_groups(), backend)
            replica_group = self._new_group(mesh.replica_groups(), backend) if mesh.replicas > 1 else None
        transport = collectives_for(backend, device)
        self.collectives = transport(shard_group, replica_group, within_node=mesh.shards_within_node)
        self.streams, self.host_memory = make_streams(device), HostMemory()
        parts = self.negotiator.links, store, timeout, self.streams, self._abort_from_watchdog
        self.watchdog = Watchdog(self.rank, mesh.world_size, *parts)
        # NCCL connects at a communicator's first use, which blocks the host. That must not happen inside a step.
        self.broadcast(torch.zeros(1, device=device), "the first collective")
        if transport is DirectCollectives and mesh.shards_within_node and mesh.shard_size > 1:
            with self.waiting_for("the other ranks to share their memory"):
                shared = shared_memory.connect(shard_group, replica_group, timeout, wanted=share_memory)
            self.collectives = shared or self.collectives

    def allocate(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Return zeroed memory that the collectives will read or write."""
        return self.collectives.allocate(count, dtype, self.device)

    def allocate_source(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """The same for weight shards and gradient buffers, which other ranks may read in place."""
        return self.collectives.allocate_source(count, dtype, self.device)

    def negotiate(self, own: NegotiationState) -> NegotiationState:
        label = f"the other ranks while {own.winner.label}"
        with self.must_complete(), self.waiting_for(label), self.streams.negotiating():
            return self.negotiator.negotiate(own)

    def wait(self, job: Job, reason: Wait) -> None:
        """Make the current compute stream wait for the job, unless it has done so before."""
        if (stream := self.streams.current()) not in job.awaited_by:
            with self.waiting_for(job.label):
                self.streams.wait(job, reason)
            job.awaited_by.add(stream)

    def join(self, reason: Wait) -> None:
        """Make all compute streams wait for all jobs."""
        with self.waiting_for("the pending collectives"):
            self.streams.join(reason)

    def read(self, tensor: torch.Tensor, label: str) -> list[Any] | None:
        """Wait on the host for the tensor's values. A dry run has none, and returns None."""
        with self.waiting_for(label):
            values = tensor.tolist()
        if self._aborted:  # See Note [Aborting NCCL].
            raise self.watchdog.explain(label)
        return values

    @contextlib.contextmanager
    def collective(self, label: str) -> Iterator[Collectives]:
        """Enclose a collective outside the schedule. It runs on the compute stream, so it may use any memory."""
        self.join(Wait.COMMUNICATOR_IDLE)
        with self.must_complete(), self.waiting_for(label):
            yield self.collectives

    def broadcast(self, tensor: torch.Tensor, label: str) -> None:
        """Send rank 0's tensor to all ranks, on the compute stream."""
        with self.collective(label):
            for group in self._groups:
                dist.broadcast(as_bytes(tensor), group=group, group_src=0)

    @contextlib.contextmanager
    def waiting_for(self, label: str) -> Iterator[None]:
        """Tell the watchdog what this rank waits for, and turn a backend's error into one that names the cause."""
        self.watchdog.waiting_for = label
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if not self.watchdog.may_be_remote(error):
                raise
            raise self.watchdog.explain(str(error) if isinstance(error, CollectiveError) else label) from error
        finally:
            self.watchdog.waiting_for = None

    @contextlib.contextmanager
    def must_complete(self) -> Iterator[None]:
        """Enclose collectives that all ranks have agreed on. A rank that left some of them out must never issue
        another, even if the user catches the exception, because the ranks' collectives would no longer match."""
        if self._out_of_step:
            raise RuntimeError(f"An earlier exception left this rank out of step with the others. {SEE_DOCS}")
        self._out_of_step = self.is_mid_collective = True
        try:
            yield
        finally:
            self.is_mid_collective = False
        self._out_of_step = False

    # Failures and teardown. See Note [Aborting NCCL].

    def confirm(self, label: str) -> None:
        """Block the host until the compute stream's collectives have run. Raise if an abort ended them instead."""
        if self.uses_nccl:
            with self.waiting_for(label):
                self.streams.current().synchronize()
            if self._aborted:
                raise self.watchdog.explain(label)

    def finish_or_abort(self) -> bool:
        """After a failure, wait until the device is idle. Return False if that took an abort."""
        if not self._aborted and not self.streams.finish(STUCK_SECONDS):
            self._abort_nccl(self._groups)
        # The process's next Trainer needs the default group, so that is aborted only if it blocks the device too.
        if self._aborted and not self.streams.finish(abort.ABORT_SECONDS):
            self._abort_nccl(all_process_groups())
        return not self._aborted

    def close(self, *, failed: bool) -> None:
        self.watchdog.close()
        if failed:
            self.negotiator.links.abort()
            self.host_group.links.abort()
            abort.abort_gloo(self._groups)
            self.collectives.abort()
            self._abort_nccl(self._groups)  # Destroying a communicator in the usual way needs its other ranks.
        else:  # A watchdog that is still running would take a closed link for a lost rank.
            with contextlib.suppress(dist.DistNetworkError):
                self.host_group.barrier()
        self.negotiator.links.close()
        self.host_group.links.close()
        self.streams.close()
        self.collectives.close()
        for group in self._groups:
            with contextlib.suppress(ValueError):  # The user has destroyed all groups.
                dist.destroy_process_group(group)
        # A group releases its threads and sockets only with its last reference.
        del self._groups, self._aborted, self.collectives

    def _abort_from_watchdog(self, everything: bool) -> None:
        """The main thread may go on with garbage after NCCL is aborted, so the host group, which a save needs, is
        aborted before that."""
        assert dist.group.WORLD is not None
        self.negotiator.links.abort()
        if everything:
            self.host_group.links.abort()
        abort.abort_gloo([*self._groups, dist.group.WORLD] if everything else self._groups)
        self.collectives.abort()
        self.streams.abandon()
        if everything:
            self._abort_nccl(all_process_groups())

    def _connect_hosts(self, *, is_fake: bool) -> dist.Store:
        """Make the links, and return a connection to the rendezvous store that only the watchdog uses."""
        store, seconds = default_store(), self.timeout.total_seconds()
        if is_fake:
            self.negotiator, self.host_group = Negotiator(Links(seconds)), HostGroup(rank=self.rank, mesh=self.mesh)
            return store
        self.negotiator = Negotiator.connect(store, self.rank, self.mesh.world_size, seconds)
        self.host_group = HostGroup.connect(store, self.rank, self.mesh, seconds)
        # The store may outlive a job that torchrun restarts, and still hold the reason why that job ended.
        run_id = self.host_group.all_reduce(uuid.uuid4().hex, min)
        reset_store_barrier(run_id)
        return dist.PrefixStore(f"yafsdp/watchdog/{run_id}", store.clone())  # type: ignore[attr-defined]

    def _abort_nccl(self, groups: list[dist.ProcessGroup]) -> None:
        if self.uses_nccl:
            pending = [group for group in groups if group not in self._aborted]
            self._aborted += pending
            abort.abort_nccl(pending)

    def _new_group(self, partition: list[range], backend: str) -> dist.ProcessGroup:
        """Create a process group for each part, as every rank must, and return the one that this rank is in."""
        options: dict[str, Any] = {"timeout": self.timeout, "group_desc": OWN_GROUP}
        if "nccl" in backend:
            options["timeout"] += NCCL_MARGIN
            if "gloo" not in backend:
                options["pg_options"] = nccl_options(options["timeout"])
        members: list[Any] = [list(ranks) for ranks in partition] if len(partition) > 1 else [None]
        with starting_batch_threads() if backend == "gloo" else contextlib.nullcontext():
            created = [dist.new_group(ranks, backend=backend, **options) for ranks in members]
        own = next(group for group, ranks in zip(created, partition, strict=True) if self.rank in ranks)
        self._groups.append(own)
        return own


@contextlib.contextmanager
def temporary_host_group(label: str, mesh: Mesh, timeout: timedelta) -> Iterator[HostGroup]:
    """Create a host group for work outside a run, once all ranks have arrived with the same label."""
    store_barrier(label, timeout.total_seconds())
    host_group = HostGroup.connect(default_store(), dist.get_rank(), mesh, timeout.total_seconds(), is_temporary=True)
    with contextlib.closing(host_group.links):
        yield host_group
        host_group.barrier()
