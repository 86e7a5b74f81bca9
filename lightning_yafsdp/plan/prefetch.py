"""Predict the order in which a pass uses the units, and turn that prediction into a schedule of collectives.

Note [Schedules]
An *op* unshards a unit, so that it can compute, or reduce-scatters the gradient of a flat parameter, or exchanges
tokens with the ranks of their experts, or is the rendezvous before a collective of the user's. A *pass* is a sequence
of different ops, usually a whole forward or backward. Its *schedule* lists the predicted ops, each with the all-gathers
that start when a rank reaches it. The ranks agree on the schedule in one negotiation. Each then issues every collective
in it, in order, whether it needs that op or not. So a wrong prediction costs traffic and another negotiation, but never
gives a wrong number.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from typing import Final, Literal, NamedTuple

UNSHARD: Final = "unshard"
REDUCE_SCATTER: Final = "reduce-scatter"
RENDEZVOUS: Final = "rendezvous"
EXPERTS_FORWARD: Final = "experts"
EXPERTS_BACKWARD: Final = "experts-backward"
EXCHANGES = EXPERTS_FORWARD, EXPERTS_BACKWARD  # See Note [Expert parallelism].

# These are plain tuples, because every negotiation of a pass pickles hundreds of them.
OpKind = Literal["unshard", "reduce-scatter", "rendezvous", "experts", "experts-backward"]
Op = tuple[OpKind, int]  # with the index of a unit, a flat parameter, a call or a module of experts
Schedule = list[tuple[Op, tuple[int, ...]]]  # each op, with the flat parameters whose all-gathers start at it

# How many units may be prefetched beyond the one that computes. The two shared buffers allow only one, so the second
# needs a unit that has a buffer of its own.
LOOKAHEAD = 2


class UnitStatus(NamedTuple):
    """The state of a unit at the start of a pass."""

    buffer: Hashable
    flats: tuple[int, ...]
    missing: tuple[int, ...]  # the flat parameters that are not in the buffer


def make_schedule(ops: Sequence[Op], status_of: Callable[[int], UnitStatus]) -> Schedule:
    """Start each all-gather as soon as no earlier unit of the pass still needs its buffer.

    A forward pass over units 1 to 4, in two buffers, all-gathers units 1 and 2 at unit 1, unit 3 at unit 2, and unit 4
    at unit 3. Below, `position` is the unit that computes, and `issued` the first that is not yet being gathered.
    """
    units = [status_of(index) for kind, index in ops if kind == UNSHARD]
    all_gathers: list[tuple[int, ...]] = []
    claimed_buffers: set[Hashable] = set()
    issued = 0
    for position in range(len(units)):
        started: list[int] = []
        while issued < min(len(units), position + LOOKAHEAD + 1):
            unit = units[issued]
            if any(earlier.buffer == unit.buffer for earlier in units[position:issued]):
                break
            started += unit.flats if unit.buffer in claimed_buffers else unit.missing
            claimed_buffers.add(unit.buffer)
            issued += 1
        all_gathers.append(tuple(started))
    in_order = iter(all_gathers)
    return [(op, next(in_order) if op[0] == UNSHARD else ()) for op in ops]


class ExecutionOrder:
    """Records the ops of each pass, and predicts a pass from earlier ones with the same phase and the same first op."""

    def __init__(self) -> None:
        self.current: dict[Op, None] = {}  # the ops of this pass so far, as an ordered set
        self.ended_passes = 0
        self._phase: Hashable = None
        self._predicted_length = self._rendezvous_count = 0
        self._recorded: dict[tuple[Hashable, Op], _RecordedPass] = {}

    def has_seen(self, phase: Hashable, op: Op) -> bool:
        return op in self.current and phase == self._phase

    def continues(self, phase: Hashable, op: Op) -> bool:
        """Whether the op belongs to the current pass. If not, it starts a new one."""
        return not self.current or (phase == self._phase and op not in self.current)

    def record(self, phase: Hashable, op: Op) -> None:
        self._phase = phase
        self.current[op] = None

    def record_rendezvous(self, phase: Hashable) -> Op | None:
        """Add a rendezvous to the current pass. Return None if no pass of this phase is under way."""
        if not self.current or phase != self._phase:
            return None
        op: Op = RENDEZVOUS, self._rendezvous_count
        self._rendezvous_count += 1
        self._predicted_length = 0  # Unless it was predicted, the rest of the schedule is wasted.
        self.current[op] = None
        return op

    def end_pass(self) -> None:
        if self.current:
            key = self._phase, next(iter(self.current))
            self._recorded.setdefault(key, _RecordedPass()).update(list(self.current))
            self.current, self._predicted_length, self._rendezvous_count = {}, 0, 0
            self.ended_passes += 1

    def forget(self, phase: Hashable) -> None:
        self._recorded = {key: recorded for key, recorded in self._recorded.items() if key[0] != phase}

    def recorded(self, phase: Hashable, first: Op) -> list[Op]:
        """The ops of the earlier passes that started with `first`."""
        recorded = self._recorded.get((phase, first))
        return recorded.ops if recorded else [first]

    def predict(self, op: Op, default: Iterable[Op], *, mispredicted: bool) -> list[Op]:
        """The rest of the pass, starting with `op`, which has just been recorded.

        Without a recorded pass to go by, this follows `default`, the order of the model's layers. Such a prediction is
        short after a wrong one and doubles while it holds, which keeps wasted traffic in proportion to useful traffic.
        """
        if len(self.current) == 1 and (self._phase, op) in self._recorded:
            return self.recorded(self._phase, op)
        length = 2 if mispredicted else max(2, 2 * self._predicted_length)
        predicted = list(islice((later for later in default if later not in self.current), length))
        self._predicted_length = len(predicted)
        return [op, *predicted]


class _RecordedPass:
    """The ops of the passes that start alike. An op that only some of them have stays in the list for a while, because
    skipping a scheduled op takes no negotiation, but adding one does."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._absences: dict[Op, int] = {}  # how many passes in a row have lacked the op
        self._allowed_absences: dict[Op, int] = {}  # It doubles whenever the op returns after it was dropped.

    def update(self, seen: list[Op]) -> None:
        if seen == self.ops and not self._absences:
            return
        # An absent op that stays keeps its place behind the last op that was seen before it.
        followers: dict[Op, list[Op]] = {op: [] for op in seen}
        absences, anchor = {}, seen[0]
        for op in self.ops:
            if op in followers:
                anchor = op
            elif (count := self._absences.get(op, 0) + 1) <= self._allowed_absences[op]:
                absences[op] = count
                followers[anchor].append(op)
        for op in set(seen).difference(self.ops):
            self._allowed_absences[op] = 2 * self._allowed_absences.get(op, 1)
        self.ops = [op for first, rest in followers.items() for op in (first, *rest)]
        self._absences = absences
