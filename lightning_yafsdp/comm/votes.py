"""One small host-side exchange that tells all ranks what to do next.

Note [Votes]
A rank that needs the others casts a request. The most urgent request wins, and all ranks carry it out; a rank whose own
request lost votes again. So a rank that is done serves the rest until they are done too, and no collective is ever
issued that not all ranks have agreed on. Merging tallies is idempotent, which lets them spread in ceil(log2 N) rounds.
"""

import pickle
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist


class Kind(IntEnum):
    """What a rank can ask for, the most urgent first."""

    BROKEN = 0  # its backward pass failed half-way, which is harmless only if that happened on all ranks
    ERRAND = 1  # something that any rank can serve at once, such as a tensor that all know by name
    FORWARD = 2  # a pass
    OPTIONAL = 3  # a collective on a temporary, which the rank can replace by errands if it is alone
    BACKWARD = 4  # a pass; after FORWARD, so that no gradient arrives while a rank is yet to call zero_grad
    SETTLE = 5  # the end of a backward pass
    STEP_END = 6  # done, and free to go on when no rank has work left
    LOOP_END = 7  # done, and free to go on when no rank has steps left
    MEETING = 8  # something that all ranks must do together


class Request(NamedTuple):
    kind: int
    order: int  # among requests of one kind, the lowest goes first
    label: str  # what the rank is doing, in words; equal labels mean the same request
    rank: int = 0
    payload: Any = None

    def matches(self, other: "Request") -> bool:
        return self[:3] == other[:3]


class Tally(NamedTuple):
    first: Request  # the most urgent request, from the lowest rank that made it
    last: Request  # the least urgent one
    bits: int = 0  # the OR of all ranks' bits
    peaks: tuple[int, ...] = ()  # the maximum of all ranks' numbers, place by place
    signals: int = 0  # the OR of the signals that have reached any rank

    @property
    def unanimous(self) -> bool:
        return self.first.matches(self.last)

    def merge(self, other: "Tally") -> "Tally":
        short, long = sorted((self.peaks, other.peaks), key=len)
        return Tally(
            min(self.first, other.first, key=lambda request: request[:4]),
            max(self.last, other.last, key=lambda request: request[:4]),
            self.bits | other.bits,
            (*map(max, short, long), *long[len(short) :]),
            self.signals | other.signals,
        )


class Votes(Protocol):
    def cast(self, own: Tally) -> Tally:
        """Merge the tallies of all ranks."""


class GlooVotes:
    FRAME = 4096  # Receivers post a fixed size. The rare longer tally sends its rest in a second message.

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        rank, size = group.rank(), group.size()
        distances = [1 << power for power in range((size - 1).bit_length())]
        self._rounds = [((rank + distance) % size, (rank - distance) % size) for distance in distances]
        self._outbox, self._inbox = bytearray(self.FRAME), bytearray(self.FRAME)
        self._outgoing, self._incoming = _tensor_over(self._outbox), _tensor_over(self._inbox)

    def cast(self, own: Tally) -> Tally:
        for target, source in self._rounds:
            plain = (tuple(own.first), own.last[:4], *own[2:])
            first, last, *rest = pickle.loads(self._exchange(pickle.dumps(plain), target, source))
            own = own.merge(Tally(Request(*first), Request(*last), *rest))
        return own

    def _exchange(self, message: bytes, target: int, source: int) -> bytearray:
        framed = len(message).to_bytes(8, "little") + message
        self._outbox[: min(len(framed), self.FRAME)] = framed[: self.FRAME]
        receiving = self._group.recv([self._incoming], source, 0)
        sending = [self._group.send([self._outgoing], target, 0)]
        if len(framed) > self.FRAME:
            sending.append(self._group.send([_tensor_over(bytearray(framed[self.FRAME :]))], target, 1))
        receiving.wait()
        end = 8 + int.from_bytes(self._inbox[:8], "little")
        received = self._inbox[8:end]
        if end > self.FRAME:
            rest = bytearray(end - self.FRAME)
            self._group.recv([_tensor_over(rest)], source, 1).wait()
            received += rest
        for work in sending:
            work.wait()
        return received


def _tensor_over(memory: bytearray) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)
