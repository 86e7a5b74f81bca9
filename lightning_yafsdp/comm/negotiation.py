"""The few messages between hosts with which all ranks agree on their next collectives.

Note [Negotiation]
Under DDP, ranks may do different things: skip layers, evaluate different numbers of batches, or read a weight on rank 0
alone. With sharded weights each of those needs the other ranks. So no rank issues a collective on its own. It makes a
*request*, and the ranks *negotiate*: all learn which request is the most urgent, and all carry that one out. A rank
whose own request lost negotiates again. A rank that has nothing left to do makes one of the least urgent requests, and
so it *serves* the other ranks until they are done too. Merging requests is idempotent, so a negotiation takes
ceil(log2 N) rounds of messages.
"""

import operator
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_yafsdp.comm.links import Link, Links, connect


class RequestKind(IntEnum):
    """What a rank can request, the most urgent first."""

    BACKWARD_FAILED = 0  # Its backward pass raised half-way, which is harmless only if that happened on all ranks.
    REMOTE_OP = 1  # An operation that every rank can run at once, such as gathering one parameter.
    FORWARD = 2  # The schedule of a forward pass.
    TEMPORARY_OP = 3  # A collective on a temporary tensor. If the rank is alone, it can use remote operations instead.
    BACKWARD = 4  # After FORWARD, so that no gradient arrives at a rank that has yet to call zero_grad.
    FINALIZE_BACKWARD = 5
    STEP_END = 6  # The rank may go on when no rank has work left in its step.
    LOOP_END = 7  # The rank may go on when no rank has evaluation steps left.
    # The same two for a pass that DDP needs all ranks for. It also waits for ranks that are still evaluating.
    TRAINING_BACKWARD = 8
    FINALIZE_TRAINING_BACKWARD = 9
    RENDEZVOUS = 10  # It wins as soon as all members of a call have arrived. See Note [The user's collectives].
    BARRIER = 11  # Something that all ranks must do together. Ranks that arrive with different labels raise.


class Request(NamedTuple):
    """What one rank asks the others to do."""

    kind: int
    priority: int  # Among requests of one kind, the lowest number wins.
    label: str  # What the rank is doing, for error messages. Requests with different labels are different requests.
    rank: int = 0
    payload: Any = None

    def matches(self, other: "Request") -> bool:
        return self[:3] == other[:3]


class UserCall(NamedTuple):
    """A collective of the user's that a rank is about to enter."""

    members: int  # a bit for each rank that takes part
    label: str
    is_point_to_point: bool  # a send, a receive or a batch of them, which may start before all members have arrived


Intervals = dict[tuple[str, ...], tuple[float, float]]  # See engine/claims.py.


class NegotiationState(NamedTuple):
    """What a rank knows of all ranks' requests. It starts with its own, and merges in those of the others."""

    winner: Request  # the most urgent request, from the lowest rank that made it
    least_urgent: Request
    used_mask: int = 0  # a bit for each parameter that has a gradient on some rank
    maxima: tuple[int, ...] = ()  # the elementwise maximum of the numbers that the ranks sent along
    signals: int = 0  # a bit for each OS signal, such as SIGTERM, that has reached some rank
    arrivals: dict[UserCall, int] | None = None  # a bit for each rank that is at the call
    claims: Intervals | None = None  # the intersection of the ranks' intervals
    shared: dict[Any, Any] | None = None  # the union of the entries that the ranks sent along

    @property
    def unanimous(self) -> bool:
        return self.winner.matches(self.least_urgent)

    def merge(self, other: "NegotiationState") -> "NegotiationState":
        short, long = sorted((self.maxima, other.maxima), key=len)
        return NegotiationState(
            min(self.winner, other.winner, key=lambda request: request[:4]),
            max(self.least_urgent, other.least_urgent, key=lambda request: request[:4]),
            self.used_mask | other.used_mask,
            (*map(max, short, long), *long[len(short) :]),
            self.signals | other.signals,
            _merged(self.arrivals, other.arrivals, operator.or_),
            _merged(self.claims, other.claims, lambda a, b: (max(a[0], b[0]), min(a[1], b[1]))),
            _merged(self.shared, other.shared, lambda own, _: own),
        )

    def ready_calls(self) -> list[UserCall]:
        """The calls at which all members have arrived."""
        return [call for call, arrived in (self.arrivals or {}).items() if arrived == call.members]


def _merged(one: dict[Any, Any] | None, other: dict[Any, Any] | None, both: Callable[[Any, Any], Any]) -> Any:
    if not (one and other):
        return one or other
    return one | {key: both(one[key], value) if key in one else value for key, value in other.items()}


class Negotiator:
    """Exchanges requests over links. In round k, each rank sends all that it knows to the rank 2**k after it."""

    def __init__(self, links: Links, rounds: Sequence[Link] = ()) -> None:
        self.links, self._rounds = links, rounds

    @classmethod
    def connect(cls, store: dist.Store, rank: int, size: int, timeout: float) -> "Negotiator":
        links, distances = Links(timeout), [1 << power for power in range((size - 1).bit_length())]
        targets, sources = ([(rank + sign * distance) % size for distance in distances] for sign in (1, -1))
        return cls(links, connect(store, rank, targets, sources, links, "negotiation"))

    def negotiate(self, own: NegotiationState) -> NegotiationState:
        """Return the merged states of all ranks."""
        for link in self._rounds:
            plain = (tuple(own.winner), own.least_urgent[:4], *own[2:])  # Only the winner's payload is needed.
            winner, least_urgent, *rest = link.exchange(plain)
            own = own.merge(NegotiationState(Request(*winner), Request(*least_urgent), *rest))
        return own
