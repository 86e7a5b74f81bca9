"""What one rank's host issues, in order. Streams and events are numbers."""

from dataclasses import dataclass
from typing import Literal

COMPUTE_STREAM = 0

Arithmetic = Literal["16-bit", "fp32", "attention"]
CollectiveKind = Literal["all-gather", "reduce-scatter", "all-to-all", "all-reduce"]


@dataclass(frozen=True, slots=True)
class Operator:
    """One call of torch's dispatcher. One that moves no bytes, such as a view, takes time only on the host."""

    stream: int
    name: str
    bytes: int  # read and written
    flops: int = 0  # of matrix products
    arithmetic: Arithmetic = "16-bit"


@dataclass(frozen=True, slots=True)
class Collective:
    """One collective among `ranks`."""

    stream: int
    kind: CollectiveKind
    bytes: int  # of the full tensor
    ranks: range


@dataclass(frozen=True, slots=True)
class RecordEvent:
    """The event is done when the stream has run all that came before it."""

    stream: int
    event: int


@dataclass(frozen=True, slots=True)
class WaitEvent:
    """The stream runs nothing more until the event is done."""

    stream: int
    event: int


@dataclass(frozen=True, slots=True)
class Negotiation:
    """The host exchanges messages with the other ranks' hosts."""

    ranks: int


@dataclass(frozen=True, slots=True)
class HostWait:
    """The host waits for the compute stream, to read the token counts of a layer's experts."""


@dataclass(frozen=True, slots=True)
class StepEnd:
    """The host waits for the compute stream, as it does when it logs the loss."""


Trace = list[Operator | Collective | RecordEvent | WaitEvent | Negotiation | HostWait | StepEnd]
