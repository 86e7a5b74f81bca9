"""Decides when units are all-gathered and reduce-scattered. See Note [Schedules] and Note [Negotiation].

A steady training step takes four negotiations: at its start, at the start and at the end of backward, and before the
optimizer's update. The first also agrees on the forward pass's schedule, and the last on the next step's first
all-gathers. `expert_parallel` adds one in the backward pass of each layer of experts.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from itertools import islice
from typing import Any, NamedTuple

from lightning_yafsdp._torch_compat import hidden_from_selective_checkpointing
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.errors import SEE_DOCS, RanksDisagreeError
from lightning_yafsdp.comm.negotiation import Intervals, NegotiationState, Request, RequestKind, UserCall
from lightning_yafsdp.engine.grad_buffers import GradBuffers
from lightning_yafsdp.engine.remote_ops import RemoteOp, RemoteOps
from lightning_yafsdp.engine.state import FlatParam, ParamState, ShardedModelState, Unit
from lightning_yafsdp.engine.weight_buffers import WeightBuffers
from lightning_yafsdp.plan.prefetch import (
    EXCHANGES,
    LOOKAHEAD,
    REDUCE_SCATTER,
    RENDEZVOUS,
    UNSHARD,
    ExecutionOrder,
    Op,
    Schedule,
    UnitStatus,
    make_schedule,
)
from lightning_yafsdp.tensor.provenance import Fingerprint

Maxima = Callable[[], tuple[int, ...]]
_LOSS = ("loss",)
_DOING = {UNSHARD: "all-gathering", REDUCE_SCATTER: "reduce-scattering"}


class Phase(Enum):
    """The kind of pass that is running."""

    FORWARD = auto()
    BACKWARD = auto()
    PARTIAL_BACKWARD = auto()  # `autograd.grad`, which reduce-scatters nothing


class Outcome(NamedTuple):
    """The end of one negotiation."""

    agreed: NegotiationState
    result: Any  # what `Scheduler._execute` returned


class Scheduler:
    """Replays the schedule that the ranks have agreed on, and negotiates a new one when that does not fit."""

    def __init__(self, state: ShardedModelState, weights: WeightBuffers, grads: GradBuffers, comm: CommContext) -> None:
        self._state, self._weights, self._grads, self._comm = state, weights, grads, comm
        self.remote_ops = RemoteOps(state, weights, grads, comm)
        self.all_reduce_grads = True  # False under `no_sync`, where replicas accumulate without an all-reduce.
        self.in_training_pass = False  # This backward pass is one that DDP would average, or accumulate for that.
        self.negotiations = 0
        self.remote_ops_were_unanimous = True  # All ranks have requested each remote operation so far.
        self.own_os_signals = self.agreed_os_signals = 0
        # For the monitor: what to send along at the next training step's start, and what all ranks sent at the last.
        self.own_timings: dict[Any, Any] = {}
        self.all_timings: dict[Any, Any] = {}
        self._run_exchange: Callable[[Op, bool], None] | None = None
        self._order = ExecutionOrder()
        # The agreed schedule, of which the ops before the cursor have been issued.
        self._schedule: Schedule = []
        self._positions: dict[Op, int] = {}
        self._cursor = 0
        self._schedule_all_reduces = True
        self._first_op: Op | None = None  # of the last training step
        self._awaits_first_op = False
        # The last step came to the same first op as the one before it, and needed no negotiation on the way there.
        self._first_op_is_stable = False
        self._negotiations_at_start = 0
        self._is_in_lockstep = False
        self._started_by_peer: Counter[UserCall] = Counter()  # sends and receives whose other side has not waited

    # What the other parts ask for

    def unshard(self, unit: Unit, phase: Phase) -> None:
        """Make the unit's weights usable on the compute stream. Forward, backward and recomputation all call this."""
        stream = self._comm.streams.current()
        if unit.unsharded_for == (self._order.ended_passes, phase, stream):
            return
        if unit.is_root:
            if not unit.is_gathered:
                self._unshard_root(phase)
        elif not (unit.is_gathered and self._order.has_seen(phase, (UNSHARD, unit.index))):
            if self._awaits_first_op:
                self._note_first_op((UNSHARD, unit.index))
            self._run_op_of_pass((UNSHARD, unit.index), phase, lambda: unit.is_gathered)
        self._weights.wait_for_all_gather(unit)
        unit.unsharded_for = self._order.ended_passes, phase, stream

    def reduce_scatter(self, flat: FlatParam) -> None:
        """Start the reduce-scatter of a flat parameter whose gradients this rank has written."""
        self._run_op_of_pass((REDUCE_SCATTER, flat.index), Phase.BACKWARD, lambda: not self._grads.is_written(flat))

    def agree_on_backward_end(self, local_loss: Fingerprint | None) -> list[ParamState]:
        """Once all ranks have ended their backward pass, run `GradBuffers.finalize_backward` and return its result.

        `local_loss` is given for a pass whose gradients DDP would not average.
        """
        kind = RequestKind.FINALIZE_TRAINING_BACKWARD if self.in_training_pass else RequestKind.FINALIZE_BACKWARD
        claims: Intervals | None = None if local_loss is None else {_LOSS: local_loss.bounds()}
        return self.request(kind, "ending a backward pass", self.all_reduce_grads, claims=claims).result

    def run_remote(self, label: str, op: RemoteOp) -> Any:
        """Have all ranks run the operation, and return its result."""
        return self.request(RequestKind.REMOTE_OP, label, op).result

    def barrier(
        self, label: str, payload: Any = None, *, maxima: Maxima = tuple, shared: dict[Any, Any] | None = None
    ) -> NegotiationState:
        """Wait until all ranks have come with this label.

        The same messages also broadcast rank 0's payload, all-reduce the integers that `maxima` returns, merge the
        ranks' `shared` entries, and check the claims that have been made since the last barrier.
        """
        return self.request(RequestKind.BARRIER, label, payload, maxima=maxima, shared=shared).agreed

    @hidden_from_selective_checkpointing
    def request(
        self,
        kind: RequestKind,
        label: str,
        payload: Any = None,
        *,
        maxima: Maxima = tuple,
        claims: Intervals | None = None,
        shared: dict[Any, Any] | None = None,
    ) -> Outcome:
        """Serve the other ranks until this request wins. Serving may change `maxima`, so it is called each time."""
        self.end_pass()
        request = Request(kind, 0, label, self._comm.rank, payload)
        if self._is_in_lockstep:
            own = NegotiationState(request, request, maxima=maxima())
            return Outcome(own, self._execute(own))
        if kind == RequestKind.BARRIER and self._state.claims.are_pending:
            claims = self._state.claims.intervals()
        while True:
            outcome = self._negotiate(request, maxima(), claims=claims, shared=shared)
            winner = outcome.agreed.winner
            if winner.kind == kind and (kind != RequestKind.REMOTE_OP or winner.matches(request)):
                return outcome
            self._finish_schedule()

    @hidden_from_selective_checkpointing
    def rendezvous(self, call: UserCall, phase: Phase) -> None:
        """Serve the other ranks until all members of the call have arrived. See Note [The user's collectives]."""
        if self._started_by_peer[call]:
            self._started_by_peer[call] -= 1
            return
        if (op := self._order.record_rendezvous(phase)) is None:
            self.end_pass()
        elif self._positions.get(op, -1) >= self._cursor:
            self._issue_until(self._positions[op])
            self._cursor += 1
            if call in self._scheduled_rendezvous(call):
                return
        request = Request(RequestKind.RENDEZVOUS, 0, call.label, self._comm.rank)
        while True:
            self._finish_schedule()
            agreed, released = self._negotiate(request, arrivals={call: 1 << self._comm.rank})
            if agreed.winner.kind == RequestKind.RENDEZVOUS and call in released:
                return

    @contextmanager
    def in_lockstep(self) -> Iterator[None]:
        """Right after a barrier, enclose code that makes the same requests on all ranks. Those need no negotiation."""
        self._is_in_lockstep = True
        try:
            yield
        finally:
            self._is_in_lockstep = False

    def agree_on_step(self, label: str, flags: tuple[bool, ...]) -> tuple[tuple[int, ...], Schedule]:
        """Wait for all ranks at the start of a training step. Return which of the flags are set on any rank, and the
        schedule to pass to `begin_training_step`."""
        self.end_pass()
        root = (UNSHARD, self._state.root.index), self._weights.status_of(self._state.root.index).missing
        forward = (
            self._order.recorded(Phase.FORWARD, self._first_op) if self._first_op_is_stable and self._first_op else []
        )
        schedule = [root, *make_schedule(forward, self._weights.status_of)]
        agreed = self.barrier(label, schedule, maxima=lambda: (not forward, *flags), shared=self.own_timings)
        self.own_timings, self.all_timings = {}, agreed.shared or {}
        # A rank that negotiates before its first layer would first have to issue the whole schedule, for nothing.
        return agreed.maxima[1:], agreed.winner.payload[: 1 if agreed.maxima[0] else None]

    def begin_training_step(self, schedule: Schedule) -> None:
        """Start the root unit's all-gather, which is the schedule's first entry. All ranks must call this."""
        self._adopt(schedule)
        self._issue_until(min(1, len(schedule)))
        self._awaits_first_op, self._first_op_is_stable, self._negotiations_at_start = True, False, self.negotiations

    def first_all_gathers(self, stale: Collection[FlatParam] = ()) -> tuple[int, ...]:
        """The flat parameters that the root unit and a step's first units lack, once those in `stale` have changed."""

        def status_of(index: int) -> UnitStatus:
            missing = (flat.index for flat in self._state.units[index].flats if flat in stale or not flat.is_gathered)
            return self._weights.status_of(index)._replace(missing=tuple(missing))

        missing = status_of(self._state.root.index).missing
        if self._first_op is None or self._order.current:
            return missing
        unshards = (op for op in self._order.recorded(Phase.FORWARD, self._first_op) if op[0] == UNSHARD)
        first_ops = list(islice(unshards, LOOKAHEAD + 1))  # the first, and those it may prefetch
        _, all_gathers = make_schedule(first_ops, status_of)[0]
        return missing + all_gathers

    def prefetch(self, flats: tuple[int, ...]) -> None:
        """Start all-gathers that the ranks have agreed on, in their latest negotiation."""
        self._adopt([((UNSHARD, self._state.root.index), flats)])
        self._finish_schedule()

    def end_pass(self) -> None:
        self._finish_schedule()
        self._order.end_pass()

    # For `expert_parallel` alone. See Note [Expert parallelism].

    def register_exchanges(self, run: Callable[[Op, bool], None]) -> None:
        """`run` is called when the schedule comes to an exchange, and is told whether replicas all-reduce."""
        self._run_exchange = run

    def exchange(self, op: Op, phase: Phase, is_done: Callable[[], bool]) -> None:
        """Have all ranks run an exchange for this rank's call of some experts."""
        self._run_op_of_pass(op, phase, is_done)

    def all_reduce_on_hosts(self, label: str, numbers: tuple[int, ...]) -> tuple[int, ...]:
        """Return the maxima over all ranks. Call this only within an exchange, which all ranks run in one order."""
        return self._negotiate_in_schedule(label, maxima=numbers).maxima

    def forget_backward_order(self) -> None:
        """Call this when other layers are recomputed, because a recomputation adds an exchange to the backward pass."""
        if self._state.expert_units:
            self.end_pass()
            self._order.forget(Phase.BACKWARD)

    # Replaying the agreed schedule

    @hidden_from_selective_checkpointing
    def _run_op_of_pass(self, op: Op, phase: Phase, is_done: Callable[[], bool]) -> None:
        """Issue the schedule's collectives up to this op. In a steady step, only the first op of a pass is not in the
        schedule, so each pass takes one negotiation."""
        if not self._order.continues(phase, op):
            self.end_pass()
        self._order.record(phase, op)
        was_scheduled = self._issue_through(op)
        mispredicted = not was_scheduled and self._cursor < len(self._schedule)
        # The first case is that of a steady step. In the second, the rest of the schedule may still fit.
        if is_done() and (op in self._positions or mispredicted):
            return
        self._replan(op, phase, is_done, mispredicted=mispredicted)

    def _note_first_op(self, op: Op) -> None:
        self._first_op_is_stable = self._first_op in (None, op) and self.negotiations == self._negotiations_at_start
        self._first_op, self._awaits_first_op = op, False

    def _issue_through(self, op: Op) -> bool:
        """Issue the collectives up to this op's own. Return False, and issue none, if the op is not still to come."""
        position = self._positions.get(op, -1)
        if position < self._cursor:
            return False
        self._issue_until(position + 1)
        return True

    def _finish_schedule(self) -> None:
        """Other ranks may need the remaining collectives, even if this one does not."""
        if self._schedule:
            self._issue_until(len(self._schedule))
            self._adopt([])

    def _issue_until(self, end: int) -> None:
        flats = self._state.flats
        for (kind, index), all_gathers in self._schedule[self._cursor : end]:
            with self._comm.must_complete():
                self._cursor += 1
                for gathered in all_gathers:
                    self._weights.all_gather(flats[gathered])
                if kind == REDUCE_SCATTER:
                    self._grads.reduce_scatter(flats[index], all_reduce=self._schedule_all_reduces)
            if kind == RENDEZVOUS:  # This rank has skipped the call, and the others must learn that.
                self._scheduled_rendezvous(None)
            elif kind in EXCHANGES and self._run_exchange is not None:
                self._run_exchange((kind, index), self._schedule_all_reduces)

    def _scheduled_rendezvous(self, call: UserCall | None) -> list[UserCall]:
        """Every rank negotiates at this point of the schedule, and tells which call it is at, if any."""
        label = call.label if call else "passing a collective"
        return self._negotiate_in_schedule(label, arrivals=call and {call: 1 << self._comm.rank}).ready_calls()

    def _negotiate_in_schedule(self, label: str, **contents: Any) -> NegotiationState:
        """All ranks are at the same op of the schedule, so there is no request to execute, and the schedule goes on."""
        request = Request(RequestKind.RENDEZVOUS, 0, label, self._comm.rank)
        self.negotiations += 1
        return self._comm.negotiate(NegotiationState(request, request, **contents))

    def _adopt(self, schedule: Schedule) -> None:
        self._schedule, self._cursor = schedule, 0
        self._positions = {op: position for position, (op, _) in enumerate(schedule)}

    # Agreeing on a new schedule

    def _replan(self, op: Op, phase: Phase, is_done: Callable[[], bool], *, mispredicted: bool) -> None:
        """Propose a schedule that starts with this op, and follow the other ranks' schedules until the op is done."""
        self._finish_schedule()
        predicted = self._order.predict(op, self._default_order(op, phase), mispredicted=mispredicted)
        ops = [later for later in predicted if self._is_possible(later)]
        while True:
            schedule = make_schedule(ops, self._weights.status_of)
            if any(kind not in (UNSHARD, RENDEZVOUS) or all_gathers for (kind, _), all_gathers in schedule):
                self._propose(op, schedule, phase)
            else:  # It has no collective, so there is nothing to agree on.
                self._adopt([entry for entry in schedule if entry[0][0] != RENDEZVOUS])
            if self._issue_through(op) and is_done():
                return
            self._finish_schedule()
            if is_done():
                return

    @hidden_from_selective_checkpointing
    def _unshard_root(self, phase: Phase) -> None:
        """The root unit is no part of any pass, so it gets a schedule of its own."""
        root = self._state.root
        op: Op = UNSHARD, root.index
        while not root.is_gathered:
            self.end_pass()
            self._propose(op, [(op, self.first_all_gathers())], phase)
            self._finish_schedule()

    def _default_order(self, op: Op, phase: Phase) -> Iterator[Op]:
        """The ops that follow this one if the model calls each layer once, in the order of their definition."""
        if self._state.expert_units:  # An exchange that is not in the schedule would waste all that follows it.
            return
        start = self._unit_of(op).index
        if phase is Phase.FORWARD:
            yield from ((UNSHARD, index) for index in range(start + 1, len(self._state.units)))
            return
        for index in range(start, 0, -1):
            if index != start and not self._state.units[index].plan.is_lookup:
                yield UNSHARD, index
            if phase is Phase.BACKWARD:
                yield from ((REDUCE_SCATTER, flat.index) for flat in self._state.units[index].flats)

    def _is_possible(self, op: Op) -> bool:
        """False for the reduce-scatter of a frozen flat parameter."""
        kind, index = op
        if kind != REDUCE_SCATTER:
            return True
        flat = self._state.flats[index]
        return self._grads.is_written(flat) or any(param.sharded.requires_grad for param in flat.params)

    def _unit_of(self, op: Op) -> Unit:
        kind, index = op
        if kind in EXCHANGES:
            return self._state.expert_units[index]
        return self._state.units[index] if kind == UNSHARD else self._state.flats[index].unit

    def _propose(self, op: Op, schedule: Schedule, phase: Phase) -> None:
        """The rank that is furthest behind wins, because its schedule also covers the units that the others need."""
        unit = self._unit_of(op)
        label = f"{_DOING.get(op[0], 'sending tokens to')} {unit.name}"
        backward = RequestKind.TRAINING_BACKWARD if self.in_training_pass else RequestKind.BACKWARD
        kind = RequestKind.FORWARD if phase is Phase.FORWARD else backward
        priority = unit.index if phase is Phase.FORWARD else -unit.index
        self._negotiate(Request(kind, priority, label, self._comm.rank, (schedule, self.all_reduce_grads)))

    def _negotiate(self, request: Request, maxima: tuple[int, ...] = (), **extra: Any) -> Outcome:
        """Negotiate once, and execute the winning request."""
        assert self._cursor == len(self._schedule)
        own = NegotiationState(request, request, self._grads.used_mask, maxima, self.own_os_signals, **extra)
        agreed = self._comm.negotiate(own)
        self.negotiations += 1
        # In any other negotiation, a rank that only serves may already be a step ahead of those that would then stop.
        if agreed.winner.kind in (RequestKind.STEP_END, RequestKind.LOOP_END, RequestKind.BARRIER):
            self.agreed_os_signals = agreed.signals
        if agreed.arrivals and _user_calls_go_first(agreed):
            agreed = agreed._replace(winner=Request(RequestKind.RENDEZVOUS, 0, ""))
        return Outcome(agreed, self._execute(agreed))

    def _execute(self, agreed: NegotiationState) -> Any:
        """Every rank does what the winning request asks for, whichever rank made it."""
        winner, other = agreed.winner, agreed.least_urgent
        match winner.kind:
            case RequestKind.FORWARD | RequestKind.BACKWARD | RequestKind.TRAINING_BACKWARD:
                schedule, self._schedule_all_reduces = winner.payload
                self._adopt(schedule)
            case RequestKind.FINALIZE_BACKWARD | RequestKind.FINALIZE_TRAINING_BACKWARD:
                params = self._grads.finalize_backward(agreed.used_mask, all_reduce=winner.payload)
                synchronized = self._comm.mesh.world_size == 1 or (winner.payload and not _losses_differ(agreed))
                self._state.mark_gradients(params, synchronized=synchronized)
                return params
            case RequestKind.REMOTE_OP:
                self.remote_ops_were_unanimous &= agreed.unanimous
                return self.remote_ops.run(winner.payload)
            case RequestKind.RENDEZVOUS:
                return agreed.ready_calls() or self._release_point_to_point(agreed)
            case RequestKind.BARRIER if not agreed.unanimous:
                raise _disagreement(agreed)
            case RequestKind.BARRIER if agreed.claims and (error := self._state.claims.verify(agreed.claims)):
                self._state.progress.is_inconsistent |= self._state.claims.are_in_shards
                self._state.claims.forget()
                raise error
            case RequestKind.BACKWARD_FAILED if not agreed.unanimous:
                raise RuntimeError(
                    f"An exception was caught in the middle of rank {winner.rank}'s backward pass, while rank "
                    f"{other.rank} is {other.label}. Some of that pass's gradients are already reduced, so training "
                    f"cannot go on. Resume from the last checkpoint. {SEE_DOCS}"
                )

    def _release_point_to_point(self, agreed: NegotiationState) -> list[UserCall]:
        """No call is ready. A send or a receive may be asynchronous, as in a ring, so those start without a peer."""
        released = {call: ranks for call, ranks in (agreed.arrivals or {}).items() if call.is_point_to_point}
        if not released:
            raise _disagreement(agreed)
        for call, arrived in released.items():
            if call.members.bit_count() == 2 and call.members ^ arrived == 1 << self._comm.rank:
                self._started_by_peer[call] += 1
        return list(released)


def _user_calls_go_first(agreed: NegotiationState) -> bool:
    """A rank at a call may have its own backward pass still to run. The others must not end theirs without it."""
    needs_all = agreed.winner.kind in (RequestKind.TRAINING_BACKWARD, RequestKind.FINALIZE_TRAINING_BACKWARD)
    return bool(agreed.ready_calls()) or (needs_all and any(call.is_point_to_point for call in agreed.arrivals or ()))


def _disagreement(agreed: NegotiationState) -> RanksDisagreeError:
    return RanksDisagreeError(*(f"rank {side.rank} is {side.label}" for side in (agreed.winner, agreed.least_urgent)))


def _losses_differ(agreed: NegotiationState) -> bool:
    """If all ranks have the same loss, the mean of their gradients is each rank's own."""
    bounds = (agreed.claims or {}).get(_LOSS)
    return bounds is not None and (bounds[0] > bounds[1] or not agreed.unanimous)
