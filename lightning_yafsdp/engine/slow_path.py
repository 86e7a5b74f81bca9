"""The slow path: reads and writes of sharded tensors outside their layer's call. Most take a negotiation."""

import sys
import zlib
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch

from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY, is_library
from lightning_yafsdp.comm.negotiation import Intervals, RequestKind
from lightning_yafsdp.comm.streams import Wait
from lightning_yafsdp.engine import slow_path_warnings as messages
from lightning_yafsdp.engine import validation
from lightning_yafsdp.engine.backward import BackwardHooks, current_phase
from lightning_yafsdp.engine.differences import UNSYNCHRONIZED_READ
from lightning_yafsdp.engine.remote_ops import Address, GatherTensor, ReduceTensors
from lightning_yafsdp.engine.scheduler import Phase, Scheduler
from lightning_yafsdp.engine.state import ParamState, ShardedModelState
from lightning_yafsdp.engine.user_collectives import UserCollectives
from lightning_yafsdp.engine.weight_buffers import WeightBuffers
from lightning_yafsdp.tensor import provenance
from lightning_yafsdp.tensor.local_shard import Caller, LocalShard, Reduction, ShardCommunicator
from lightning_yafsdp.tensor.provenance import Provenance


class RunCommunicator(ShardCommunicator):
    """Gives a ShardedTensor's operators the other ranks' shards while a run lasts."""

    in_run = True

    def __init__(
        self,
        state: ShardedModelState,
        weights: WeightBuffers,
        scheduler: Scheduler,
        backward: BackwardHooks,
        user_collectives: UserCollectives,
        comm: CommContext,
        warnings: messages.SlowPathWarnings,
    ) -> None:
        self._state, self._weights, self._scheduler, self._backward = state, weights, scheduler, backward
        self._remote_ops, self._comm, self._warnings = scheduler.remote_ops, comm, warnings
        self._last_write: tuple[int, CodeType | None] | None = None
        self._last_reduction: tuple[int, tuple[CodeType | None, int]] | None = None
        self._first_written, self._written_digest = "", 0  # the first write under the last barrier, and all since
        self._stale_bindings: dict[ParamState, torch.Tensor] = {}  # of parameters that are written while they are bound
        self._user_collectives = user_collectives

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        return tensor in self._state.by_tensor

    def is_addressable(self, shard: LocalShard) -> bool:
        return self._remote_ops.address_of(shard) is not None

    def is_check_due(self, shard: LocalShard) -> bool:
        """A temporary may outlive the step, and collect values from many. So it is checked always."""
        is_temporary = self.caller is not Caller.UPDATE and not self.is_addressable(shard)
        return is_temporary or self._state.claims.is_due((shard.origin, _calling_line()))

    def current_version(self) -> Provenance:
        return provenance.of_constant((self._state.progress.optimizer_steps, self._state.progress.writes))

    # Reads

    def read_in_buffer(
        self, shard: LocalShard, dtype: torch.dtype, *, reader: str, is_cast: bool
    ) -> torch.Tensor | None:
        """The model's reads recur in every step, so where they can they join its pass, and are prefetched with it."""
        param = self._state.by_name[shard.origin]
        flat, unit = param.flat, param.flat.unit
        if dtype != flat.gather_dtype or (flat.is_autocast_only and (param.active_calls or not is_cast)):
            return None
        if unit.holds_experts:  # They have no weight buffer.
            return None
        self._begin_read([shard])
        if not (unit.is_root or unit.is_gathered or self._weights.are_idle()):
            return None
        self._scheduler.unshard(unit, current_phase())
        values = self._weights.view_of(param).tensor.flatten()
        if not unit.plan.is_stacked:
            return values
        self._warnings.warn_once(messages.OUTSIDE_CALL, shard.origin, reader=reader)
        return values.clone()  # The op may read other layers too, which need this buffer.

    def view_for_cast(self, shard: LocalShard) -> torch.Tensor | None:
        param = self._state.by_name[shard.origin]
        view = None if param.flat.unit.plan.is_stacked else self._weights.view_for_cast(param)
        return None if view is None else view.tensor

    def gather(self, shard: LocalShard, *, optional: bool, reader: str) -> torch.Tensor | None:
        in_model = current_phase() is not Phase.FORWARD or self.caller is Caller.MODEL
        if in_model and shard.is_parameter:
            values = self.read_in_buffer(shard, shard.memory.dtype, reader=reader, is_cast=False)
            if values is not None:
                return values.clone()
        self._begin_read([shard])
        address = self._remote_ops.address_of(shard)
        param = self._state.params[address.param] if address and shard.is_parameter else None
        self._warn(shard, param, in_model, reader)
        if address is not None:
            full = self._scheduler.run_remote(f"reading {self._remote_ops.describe(address)}", GatherTensor(address))
        else:
            label = f"reading {_describe_temporary(shard)}"
            full = self._on_all_ranks(label, [shard], optional, lambda: self._remote_ops.gather(shard))
        if not in_model and self.caller is Caller.HOOK:  # A hook may write it to a file. See Note [Aborting NCCL].
            self._comm.confirm(f"the shards of {shard.origin}")
        return full

    def reduce(self, shards: Sequence[LocalShard], reduction: Reduction, *, optional: bool) -> torch.Tensor | None:
        self._begin_read(shards)
        self.has_taken_norm |= reduction.kind == "norm"
        addresses = [self._remote_ops.address_of(shard) for shard in shards]
        first = _describe_temporary(shards[0]) if addresses[0] is None else self._remote_ops.describe(addresses[0])
        digest = zlib.crc32(repr((reduction, addresses, [shard.origin for shard in shards])).encode())
        label = f"taking the {reduction.kind} of {first} ({len(shards)} in all, {digest:08x})"
        if all(addresses):
            result = self._scheduler.run_remote(label, ReduceTensors(list(filter(None, addresses)), reduction))
            self._last_reduction = self._scheduler.negotiations, _calling_line()
            return result
        return self._on_all_ranks(label, shards, optional, lambda: self._remote_ops.reduce(shards, reduction))

    def all_reduce_overflow(self, flag: torch.Tensor) -> None:
        self._scheduler.barrier("checking gradients for overflow")
        with self._comm.collective("the overflow flag") as collectives:
            collectives.all_reduce(flag, maximum=True)

    def before_collective(self, shard: LocalShard) -> None:
        if self.caller is Caller.UPDATE and shard.is_parameter:
            raise RuntimeError(
                f"The optimizer sends {shard.origin} to other ranks, as if each rank updated parameters of its own. "
                "Here each holds a shard of every parameter. Use its form for one device, such as torch.optim.Muon. "
                f"{SEE_COMPATIBILITY}"
            )
        self._user_collectives.operands_are_gathered()

    def _on_all_ranks(
        self, label: str, shards: Sequence[LocalShard], optional: bool, collective: Callable[[], torch.Tensor]
    ) -> torch.Tensor | None:
        """A collective on a temporary needs all ranks at the same line. With `optional`, return None if they aren't."""
        origin = provenance.combine(shard.provenance for shard in shards if shard.provenance is not None)
        if not optional:
            self._state.claims.add("read", _describe_temporary(shards[0]), origin)
            self._scheduler.barrier(label)
            return collective()
        digest, low, high = origin.summary()
        claims: Intervals = {("temporary",): (low, high)}
        agreed = self._scheduler.request(RequestKind.TEMPORARY_OP, f"{label} ({digest:08x})", claims=claims).agreed
        low, high = (agreed.claims or claims)["temporary",]
        return collective() if agreed.unanimous and low <= high else None

    def _begin_read(self, shards: Sequence[LocalShard]) -> None:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise validation.traced_error(shards[0].origin)
        self._backward.track_backward_pass(shards[0].origin)
        for shard in shards:
            if shard.provenance is not None and shard.provenance.is_unsynchronized:
                self._state.differences.warn_once(UNSYNCHRONIZED_READ, shard.origin)

    def _warn(self, shard: LocalShard, param: ParamState | None, in_model: bool, reader: str) -> None:
        if param is not None and self._note_full_precision_use(param, is_read_by_model=in_model):
            return
        if param is not None and param.active_calls and param.flat.is_autocast_only:
            message = messages.OUTSIDE_AUTOCAST
        elif self.caller is Caller.UPDATE:  # Whether that recurs is known when the update ends.
            shard.context.first_gather_of_update = shard.context.first_gather_of_update or (shard.origin, reader)
            return
        else:
            message = messages.OUTSIDE_CALL if param and in_model else messages.READ_IN_FULL
        self._warnings.warn_once(message, shard.origin, reader=reader)

    def _note_full_precision_use(self, param: ParamState, *, is_read_by_model: bool = False) -> bool:
        """Return whether this use makes the flat parameter switch to fp32. See Note [Low-precision all-gathers]."""
        flat = param.flat
        in_call = bool(param.active_calls) and flat.called_under_autocast
        # The second case is a head that a loss reads in fp32.
        if switches := flat.is_autocast_only and (in_call or (is_read_by_model and not flat.unit.plan.is_stacked)):
            self._state.needs_full_precision.add(flat)
        return switches

    # Writes

    def before_write(self, writes: Sequence[tuple[LocalShard, Provenance | None]]) -> None:
        in_update, addresses = self.caller is Caller.UPDATE, []
        for shard, origin in writes:
            address = None if in_update and origin is None else self._remote_ops.address_of(shard)
            if address is not None:
                addresses.append(address)
                origin = origin or Provenance()
                if not origin.is_unchecked and (origin.fingerprint is None or self.is_check_due(shard)):
                    self._state.claims.add_write(self._remote_ops.describe(address), origin)
                origin = Provenance(gradient=origin.gradient) if origin.is_unsynchronized else None
            shard.provenance = origin
        if addresses:
            first = min(addresses, key=lambda address: address.param)
            was_checked = not in_update and self._barrier_before_write(first)  # An update begins with a barrier.
            self._state.claims.are_in_shards |= not was_checked and first.role != "grad"
        params = [self._state.by_name[shard.origin] for shard, _ in writes if shard.is_parameter]
        if params:
            self._comm.join(Wait.SHARD_SENT)
        for param in params:
            self._weights.mark_stale(param.flat)
            self._note_full_precision_use(param)
            if param.bound_memory is not None:
                self._stale_bindings[param] = param.bound_memory

    def note_write_by_layer(self, shard: LocalShard, full: torch.Tensor) -> None:
        if self._state.claims.is_due(("layer", shard.origin)):
            self._state.claims.add("layer", shard.origin, provenance.of_plain(full))
            self._state.claims.are_in_shards = True

    def note_assignment(self, shard: LocalShard, source: torch.Tensor) -> None:
        self._state.by_name[shard.origin].data_assignments += 1
        self._state.differences.note_assignment(shard.origin, source)

    def after_write(self) -> None:
        while self._stale_bindings:
            param, memory = self._stale_bindings.popitem()
            memory.data.copy_(param.sharded.unsharded())

    def _barrier_before_write(self, first: Address) -> bool:
        """A rank that is behind may still want the old values, so a write waits for all ranks. Return whether it did.

        A loop over all parameters would take a barrier for each. So once a run has shown that no rank reads alone,
        consecutive writes from one function share a barrier. If a rank then does read in between, all ranks raise.
        A norm that all ranks have just taken in the same line, as `clip_grad_norm_` does, counts as such a barrier.
        """
        name = self._remote_ops.describe(first)
        self._backward.track_backward_pass(name)
        progress = self._state.progress
        may_share = self._scheduler.remote_ops_were_unanimous and progress.optimizer_steps >= 2
        count, line = self._scheduler.negotiations, _calling_line()
        shares = may_share and (count, line[0]) == self._last_write
        if waits := not shares and not (may_share and (count, line) == self._last_reduction):
            self._scheduler.barrier(f"writing to {name}")
        if not shares:
            self._last_write = self._scheduler.negotiations, line[0]
            self._first_written, self._written_digest = name, 0
        self._written_digest = zlib.crc32(name.encode(), self._written_digest)
        self._state.claims.add("skip", self._first_written, Provenance(self._written_digest))
        if first.role != "grad":  # A checkpoint holds no gradients.
            progress.writes += 1
        return waits


def _describe_temporary(shard: LocalShard) -> str:
    return f"a {shard.memory.dtype} tensor computed from {shard.origin}"


def _calling_line() -> tuple[CodeType | None, int]:
    """The innermost function outside torch and this package, and its current line."""
    frame: Any = sys._getframe()
    while frame is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return (None, 0) if frame is None else (frame.f_code, frame.f_lineno)
