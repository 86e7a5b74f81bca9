"""One rank's range of a tensor, and the way to the other ranks' ranges."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING

import torch

from lightning_yafsdp.plan.span import Span

if TYPE_CHECKING:
    from lightning_yafsdp.tensor.derivations import Derivation

# A reduction over whole tensors, as plain data for votes: ("sum",), ("max",), ("min",) or ("norm", order).
Reduction = tuple[str] | tuple[str, float]


class Stage(Enum):
    """Whose code is running, which tells whether plain operands are the same on all ranks."""

    HOOKS = "hooks"
    MODEL = "model"  # a step method: anything may depend on the rank's batch
    UPDATE = "update"  # an optimizer's step, after the closure: nothing does


class Peers(ABC):
    """The other ranks of the shard group. With `optional`, a call returns None if this rank alone makes it."""

    stage = Stage.HOOKS
    in_run = False

    @abstractmethod
    def gather(self, piece: "Piece", *, optional: bool) -> torch.Tensor | None:
        """The whole tensor, flat, in new memory."""

    def summarize(self, pieces: Sequence["Piece"], reduction: Reduction, *, optional: bool) -> torch.Tensor | None:
        """The reduction of each whole tensor. None makes the caller gather instead."""
        return None

    def combine_overflow(self, flag: torch.Tensor) -> None:
        raise RuntimeError("Sharded gradients can be unscaled only during a run of the Trainer.")

    def is_named(self, piece: "Piece") -> bool:
        """Whether other ranks can find their range of this tensor without being at the same line of code."""
        return False

    def before_write(self, pieces: Sequence["Piece"]) -> None:  # noqa: B027
        """Called before any operator changes these ranges."""

    def after_write(self) -> None:  # noqa: B027
        """Called when that operator is done."""

    def before_collective(self, piece: "Piece") -> None:  # noqa: B027
        """Called when the user passes the tensor to torch.distributed."""


class Context:
    """What the pieces of one sharded module share. They may outlive the run, whose peers then give way to others."""

    def __init__(self, shard_rank: int, shard_size: int, peers: Peers, *, was_built_whole: bool = True) -> None:
        self.shard_rank, self.shard_size = shard_rank, shard_size
        self.peers = peers
        self.was_built_whole = was_built_whole  # If not, no rank may have room for the whole module.
        self.writes = 0  # What was derived from a piece holds only while this count stands.
        self.snapshots: dict[Piece, torch.Tensor] = {}

    def note_write(self) -> None:
        self.writes += 1
        self.snapshots.clear()


class Piece:
    """Shared by all tensors that alias each other."""

    __slots__ = ("__weakref__", "context", "derivation", "is_parameter", "local", "origin", "span")

    def __init__(self, local: torch.Tensor, span: Span, context: Context, origin: str, is_parameter: bool = False):
        self.local = local  # plain and 1-D
        self.span = span
        self.context = context
        self.origin = origin  # the name of the parameter that it is, or was derived from
        self.is_parameter = is_parameter
        self.derivation: Derivation | None = None

    @property
    def held(self) -> range:
        return self.span.of(self.context.shard_rank)

    def like(self, local: torch.Tensor) -> "Piece":
        return Piece(local, self.span, self.context, self.origin)

    def splits_like(self, other: "Piece") -> bool:
        return self.span is other.span or self.span.splits_like(other.span)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's range of a plain tensor of the same size. Of a contiguous one it reads nothing else."""
        held = self.held
        return whole.reshape(-1)[held.start : held.stop]
