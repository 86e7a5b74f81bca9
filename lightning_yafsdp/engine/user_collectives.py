"""Serve the other ranks before this one blocks in a `torch.distributed` call of the user's.

Note [The user's collectives]
A rank serves the others only while it negotiates. If it blocked in `dist.barrier()` while rank 0 still needed its
shards, both would wait for ever. A serving thread would not help on a GPU, where the pending kernel blocks the stream.
So each call is preceded by a *rendezvous*: the rank negotiates until all members of the call's group have arrived at
the same call. A rendezvous in the middle of a pass becomes an op of that pass. From the next step on it is part of the
schedule, so it costs one negotiation, and the prefetching goes on.

The methods of `ProcessGroup` are patched, because all of `torch.distributed`'s functions call those, under whatever
name they were imported.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.comm.context import OWN_GROUP, CommContext
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.comm.negotiation import UserCall
from lightning_yafsdp.comm.streams import Wait
from lightning_yafsdp.engine.backward import BackwardHooks, current_phase
from lightning_yafsdp.engine.scheduler import Scheduler
from lightning_yafsdp.patches import Patch, Patches
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.local_shard import ShardContext

AT_A_BARRIER = "at a barrier"
_COLLECTIVES = re.compile(r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|send|recv)|.*barrier")


class UserCollectives:
    """Makes the rendezvous before the collectives of the user, of libraries, and of the strategy's own methods."""

    def __init__(self, context: ShardContext, scheduler: Scheduler, backward: BackwardHooks, comm: CommContext) -> None:
        self._context, self._scheduler, self._backward, self._comm = context, scheduler, backward, comm
        self.is_enabled = True  # After a failure, the other ranks no longer negotiate.
        self._postponed: Callable[[], None] | None = None
        self._is_coalescing = False

    def intercept(self, patches: Patches) -> None:
        for name in filter(_COLLECTIVES.match, list(vars(dist.ProcessGroup))):
            patches.replace(Patch.COLLECTIVES, dist.ProcessGroup, self._preceded(name), name=name)
        for patch in (Patch.START_COALESCING, Patch.END_COALESCING):
            patches.replace(patch, dist.ProcessGroup, self._coalescing(patch))
        patches.wrap(Patch.NEW_GROUP, dist.distributed_c10d, self._new_group)

    @contextmanager
    def enclosing(self, label: str, group: dist.ProcessGroup | None) -> Iterator[None]:
        """Make one rendezvous for all collectives of the block."""
        self._rendezvous(label, group or dist.group.WORLD)
        was_enabled, self.is_enabled = self.is_enabled, False
        try:
            yield
        finally:
            self.is_enabled = was_enabled

    def operands_are_gathered(self) -> None:
        """The rendezvous for a call with sharded operands comes last, because gathering those needs the other ranks."""
        postponed, self._postponed = self._postponed, None
        if postponed is not None:
            postponed()

    def _preceded(self, name: str) -> Callable[..., Any]:
        method = getattr(dist.ProcessGroup, name)

        def call(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if group.group_desc != OWN_GROUP and self._backward.is_on_training_thread():
                self._postponed = partial(self._before_method, name, group, args)
                if not any(isinstance(leaf, ShardedTensor) for leaf in compat.tree_leaves(args)):
                    self.operands_are_gathered()
                elif self._is_coalescing:
                    raise RuntimeError(
                        "A sharded tensor cannot be all-gathered inside a batch of NCCL calls, such as "
                        f"`batch_isend_irecv`. Pass a `copy.deepcopy` of it. {SEE_COMPATIBILITY}"
                    )
            return method(group, *args, **kwargs)

        return call

    def _coalescing(self, patch: Patch) -> Callable[..., Any]:
        """A batch of calls gets one rendezvous, before it. NCCL would not launch the engine's collectives inside it."""
        method, starts = getattr(dist.ProcessGroup, patch.name_in(dist.ProcessGroup)), patch is Patch.START_COALESCING

        def call(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if group.group_desc != OWN_GROUP and self._backward.is_on_training_thread():
                if starts:
                    self._rendezvous("starting a batch of calls", group, is_batch=True)
                self._is_coalescing = starts
            return method(group, *args, **kwargs)

        return call

    def _before_method(self, name: str, group: dist.ProcessGroup, args: tuple[Any, ...]) -> None:
        if name in ("send", "recv"):
            self._rendezvous("sending or receiving", group, peer=args[1])
        elif name == "recv_anysource" and self._takes_part(group):
            raise RuntimeError(
                "A rank that waits in `recv` must serve the sender until that has arrived, so it must know who sends. "
                f"Pass `src`. {SEE_COMPATIBILITY}"
            )
        else:
            self._rendezvous(AT_A_BARRIER if name == "barrier" else f"calling torch.distributed's {name}", group)

    def _new_group(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        needs_all_ranks = not kwargs.get("use_local_synchronization")
        if needs_all_ranks and kwargs.get("group_desc") != OWN_GROUP and self._backward.is_on_training_thread():
            self._rendezvous("creating a process group", dist.group.WORLD)
        return create(*args, **kwargs)

    def _rendezvous(self, label: str, group: Any, peer: int | None = None, *, is_batch: bool = False) -> None:
        if not self._takes_part(group):
            return
        members = (1 << self._comm.mesh.world_size) - 1
        if peer is not None:
            members = 1 << self._comm.rank | 1 << dist.get_global_rank(group, peer)
        elif group.size() < self._comm.mesh.world_size:
            members = sum(1 << rank for rank in dist.get_process_group_ranks(group))
            label += f" on a group of {group.size()} ranks"
        self._backward.track_backward_pass()
        self._scheduler.rendezvous(UserCall(members, label, is_batch or peer is not None), current_phase())
        self._comm.join(Wait.COMMUNICATOR_IDLE)
        self._context.snapshots.clear()  # So ranks that go on with the same code need each other equally often.

    def _takes_part(self, group: Any) -> bool:
        """False for a group without other ranks of this job, such as one that leads to an inference server."""
        return self.is_enabled and not self._is_coalescing and compat.is_group_of_this_job(group) and group.size() > 1
