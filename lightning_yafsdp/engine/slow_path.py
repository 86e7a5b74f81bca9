"""The slow path: reads and writes of sharded tensors outside their layer's call. Most take a negotiation."""

import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch

from lightning_yafsdp._torch_compat import in_backward
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.errors import is_library
from lightning_yafsdp.comm.negotiation import RequestKind
from lightning_yafsdp.comm.streams import Wait
from lightning_yafsdp.engine import slow_path_warnings as messages
from lightning_yafsdp.engine import validation
from lightning_yafsdp.engine.backward import BackwardHooks, current_phase
from lightning_yafsdp.engine.remote_ops import GatherTensor, ReduceTensors
from lightning_yafsdp.engine.scheduler import Phase, Scheduler
from lightning_yafsdp.engine.state import ParamState, ShardedModelState
from lightning_yafsdp.engine.weight_buffers import WeightBuffers
from lightning_yafsdp.tensor.local_shard import Caller, LocalShard, Reduction, ShardCommunicator


class RunCommunicator(ShardCommunicator):
    """Gives a ShardedTensor's operators the other ranks' shards while a run lasts."""

    in_run = True

    def __init__(
        self,
        state: ShardedModelState,
        weights: WeightBuffers,
        scheduler: Scheduler,
        backward: BackwardHooks,
        comm: CommContext,
        warnings: messages.SlowPathWarnings,
    ) -> None:
        self._state, self._weights, self._scheduler, self._backward = state, weights, scheduler, backward
        self._remote_ops, self._comm, self._warnings = scheduler.remote_ops, comm, warnings
        self._last_write: tuple[int, CodeType | None] | None = None
        self._stale_bindings: dict[ParamState, torch.Tensor] = {}  # of parameters that are written while they are bound
        self._thread = threading.current_thread()

    def is_addressable(self, shard: LocalShard) -> bool:
        return self._remote_ops.address_of(shard) is not None

    # Reads

    def gather(self, shard: LocalShard, *, optional: bool) -> torch.Tensor | None:
        self._check_caller(shard)
        self._backward.track_backward_pass()
        phase = current_phase()
        in_model = phase is not Phase.FORWARD or self.caller is Caller.MODEL
        address = self._remote_ops.address_of(shard)
        param = self._state.params[address.param] if address and shard.is_parameter else None
        self._warn(shard, param, in_model)

        # The model's reads recur in every step, so where they can they join its pass, and are prefetched with it.
        if param and in_model and not param.flat.is_low_precision:
            unit = param.flat.unit
            if unit.is_root or unit.is_gathered or self._weights.are_idle():
                self._scheduler.unshard(unit, phase)
                return self._weights.view_of(param).tensor.flatten().clone()

        if address is not None:
            full = self._scheduler.run_remote(f"reading {self._remote_ops.describe(address)}", GatherTensor(address))
        else:
            label = f"reading {_describe_temporary(shard)}"
            full = self._on_all_ranks(label, optional, lambda: self._remote_ops.gather(shard.tensor, shard))
        if not in_model and self.caller is Caller.HOOK:  # A hook may write it to a file. See Note [Aborting NCCL].
            self._comm.confirm(f"the shards of {shard.origin}")
        return full

    def reduce(self, shards: Sequence[LocalShard], reduction: Reduction, *, optional: bool) -> torch.Tensor | None:
        self._check_caller(shards[0])
        self._backward.track_backward_pass()
        addresses = [self._remote_ops.address_of(shard) for shard in shards]
        first = _describe_temporary(shards[0]) if addresses[0] is None else self._remote_ops.describe(addresses[0])
        digest = zlib.crc32(repr((reduction, addresses, [shard.origin for shard in shards])).encode())
        label = f"taking the {reduction.kind} of {first} ({len(shards)} in all, {digest:08x})"
        if all(addresses):
            return self._scheduler.run_remote(label, ReduceTensors(list(filter(None, addresses)), reduction))
        tensors = [shard.tensor for shard in shards]
        return self._on_all_ranks(label, optional, lambda: self._remote_ops.reduce(tensors, reduction))

    def all_reduce_overflow(self, flag: torch.Tensor) -> None:
        self._scheduler.barrier("checking gradients for overflow")
        with self._comm.collective("the overflow flag") as collectives:
            collectives.all_reduce(flag, maximum=True)

    def before_collective(self, shard: LocalShard) -> None:
        if self.caller is Caller.UPDATE and shard.is_parameter:
            raise RuntimeError(
                f"The optimizer sends {shard.origin} to other ranks, as if each rank updated parameters of its own. "
                "Here each holds a shard of every parameter. Use its form for one device, such as torch.optim.Muon."
            )
        self._scheduler.barrier(f"passing {shard.origin} to torch.distributed")

    def _on_all_ranks(self, label: str, optional: bool, collective: Callable[[], torch.Tensor]) -> torch.Tensor | None:
        """A collective on a temporary needs all ranks at the same line. With `optional`, return None if they aren't."""
        agreed = self._scheduler.request(RequestKind.TEMPORARY_OP if optional else RequestKind.BARRIER, label).agreed
        return collective() if agreed.unanimous else None

    def _check_caller(self, shard: LocalShard) -> None:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise validation.traced_error(shard.origin)
        if threading.current_thread() is not self._thread and not in_backward():
            raise RuntimeError(
                f"Another thread reads a tensor that is sharded like {shard.origin}, which takes the other ranks. Give "
                "the thread a `copy.deepcopy`, which is a full copy, or save with async_checkpoint=True."
            )

    def _warn(self, shard: LocalShard, param: ParamState | None, in_model: bool) -> None:
        if param is not None and (self._note_full_precision_use(param) or (in_model and param.flat.unit.is_root)):
            return
        if param is not None and param.active_calls and param.flat.is_low_precision:
            message = messages.OUTSIDE_AUTOCAST
        elif self.caller is Caller.UPDATE:
            message = messages.OPTIMIZER_GATHERS
        else:
            message = messages.OUTSIDE_CALL if param and in_model else messages.READ_IN_FULL
        self._warnings.warn_once(message, shard.origin)

    def _note_full_precision_use(self, param: ParamState) -> bool:
        """Return whether this use makes the flat parameter switch to fp32. See Note [Low-precision all-gathers]."""
        switches = bool(param.active_calls) and param.flat.is_low_precision and param.flat.called_under_autocast
        if switches:
            self._state.needs_full_precision.add(param.flat)
        return switches

    # Writes

    def before_write(self, shards: Sequence[LocalShard]) -> None:
        if self.caller is not Caller.UPDATE:  # An update begins with a barrier of its own.
            self._barrier_before_write(shards)
        params = [self._state.by_name[shard.origin] for shard in shards if shard.is_parameter]
        if params:
            self._comm.join(Wait.SHARD_SENT)
        for param in params:
            self._weights.mark_stale(param.flat)
            self._note_full_precision_use(param)
            if param.bound_memory is not None:
                self._stale_bindings[param] = param.bound_memory

    def after_write(self) -> None:
        while self._stale_bindings:
            param, memory = self._stale_bindings.popitem()
            memory.data.copy_(param.sharded.unsharded())

    def _barrier_before_write(self, shards: Sequence[LocalShard]) -> None:
        """A rank that is behind may still want the old values, so a write waits for all ranks.

        A loop over all parameters would take a barrier for each. So once a run has shown that no rank reads alone,
        consecutive writes from one function share a barrier. If a rank then does read in between, all ranks raise.
        """
        self._backward.track_backward_pass()
        addresses = filter(None, map(self._remote_ops.address_of, shards))
        first = min(addresses, key=lambda address: address.param, default=None)
        if first is None:
            return
        progress = self._state.progress
        may_share = not self._scheduler.has_served_one_rank and progress.optimizer_steps >= 2
        if (self._scheduler.negotiations, writer := _calling_code()) != self._last_write or not may_share:
            self._scheduler.barrier(f"writing to {self._remote_ops.describe(first)}")
            self._last_write = self._scheduler.negotiations, writer
        if first.role != "grad":  # A checkpoint holds no gradients.
            progress.writes += 1


def _describe_temporary(shard: LocalShard) -> str:
    return f"a {shard.tensor.dtype} tensor computed from {shard.origin}"


def _calling_code() -> CodeType | None:
    """The innermost function outside torch and this package."""
    frame: Any = sys._getframe()
    while frame is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return None if frame is None else frame.f_code
