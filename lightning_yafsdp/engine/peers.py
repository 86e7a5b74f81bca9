"""The slow path: reads and writes of sharded tensors outside their layer's call, each agreed on in a vote."""

import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch

from lightning_yafsdp.comm.errors import is_library
from lightning_yafsdp.comm.network import Network
from lightning_yafsdp.comm.streams import Wait
from lightning_yafsdp.comm.votes import Kind
from lightning_yafsdp.engine import admission, notices
from lightning_yafsdp.engine.gradient_buffers import GradientBuffers
from lightning_yafsdp.engine.loan import Lender
from lightning_yafsdp.engine.schedule import Phase
from lightning_yafsdp.engine.state import Shards, Weight
from lightning_yafsdp.engine.updates import Updates
from lightning_yafsdp.tensor import Sharded, private, reductions
from lightning_yafsdp.tensor.piece import Peers, Piece, Reduction, Stage

# How all ranks know a tensor: a weight's index, then nothing, "grad", or an optimizer's index and a key of its state.
Name = tuple[Any, ...]


class PeersInRun(Peers):
    in_run = True

    def __init__(
        self,
        shards: Shards,
        lender: Lender,
        gradients: GradientBuffers,
        network: Network,
        notify: notices.Notices,
        updates: Updates,
    ) -> None:
        self._shards, self._lender, self._gradients, self._network = shards, lender, gradients, network
        self._notify, self._updates, self._optimizers = notify, updates, updates.optimizers
        self._schedule = lender.schedule
        self._schedule.services |= {"fetch": self._fetch_named, "summarize": self._summarize_named}
        self._last_write: tuple[int, CodeType | None] | None = None
        self._outdated: dict[Weight, torch.Tensor] = {}  # written to while they are lent
        self._thread = threading.current_thread()

    def is_named(self, piece: Piece) -> bool:
        return self._name(piece) is not None

    def gather(self, piece: Piece, *, optional: bool) -> torch.Tensor | None:
        self._check_caller(piece)
        in_model = self._lender.backward.phase() is not Phase.FORWARD or self.stage is Stage.MODEL
        name = self._name(piece)
        weight = self._shards.weights[name[0]] if name and piece.is_parameter else None
        self._explain(piece, weight, in_model)
        # The model's reads recur, so where they can they join its pass, and are prefetched with it.
        if weight and in_model and not weight.flat.is_lowered:
            unit = weight.flat.unit
            if unit.is_resident or unit.present or self._lender.buffers.are_idle():
                return self._lender.open(weight).tensor.flatten().clone()
        if name is not None:
            whole = self._schedule.ask(Kind.ERRAND, f"reading {self._describe(name)}", ("fetch", name)).result
        else:
            whole = self._together(f"reading {_temporary(piece)}", optional, lambda: self._fetch(piece.local, piece))
        if not in_model and self.stage is Stage.HOOKS:  # A hook may write it to a file. See Note [Aborting NCCL].
            self._network.confirm(f"the ranges of {piece.origin}")
        return whole

    def summarize(self, pieces: Sequence[Piece], reduction: Reduction, *, optional: bool) -> torch.Tensor | None:
        self._check_caller(pieces[0])
        self._lender.backward.phase()
        names = [self._name(piece) for piece in pieces]
        first = _temporary(pieces[0]) if names[0] is None else self._describe(names[0])
        digest = zlib.crc32(repr((reduction, names, [piece.origin for piece in pieces])).encode())
        label = f"taking the {reduction[0]} of {first} ({len(pieces)} in all, {digest:08x})"
        if all(names):
            return self._schedule.ask(Kind.ERRAND, label, ("summarize", names, reduction)).result
        return self._together(label, optional, lambda: self._summarize([piece.local for piece in pieces], reduction))

    def combine_overflow(self, flag: torch.Tensor) -> None:
        self._schedule.ask(Kind.MEETING, "checking gradients for overflow")
        with self._network.collective("the overflow flag") as collectives:
            collectives.combine(flag, maximum=True)

    def before_write(self, pieces: Sequence[Piece]) -> None:
        if self.stage is not Stage.UPDATE:  # There, all ranks have just met.
            self._meet_before_write(pieces)
        weights = [self._shards.by_name[piece.origin] for piece in pieces if piece.is_parameter]
        if weights:
            self._network.join(Wait.SHARD_SENT)
        for weight in weights:
            weight.flat.present = False
            self._note_exact_use(weight)
            if weight.lent_memory is not None:
                self._outdated[weight] = weight.lent_memory

    def after_write(self) -> None:
        while self._outdated:
            weight, memory = self._outdated.popitem()
            memory.data.copy_(weight.param.whole())

    def before_collective(self, piece: Piece) -> None:
        if self.stage is Stage.UPDATE and piece.is_parameter:
            raise RuntimeError(
                f"The optimizer sends {piece.origin} to other ranks, as if each rank updated parameters of its own. "
                "Here each holds a range of every parameter. Use its form for one device, such as torch.optim.Muon."
            )
        self._schedule.ask(Kind.MEETING, f"passing {piece.origin} to torch.distributed")

    def _check_caller(self, piece: Piece) -> None:
        admission.check_not_traced(piece.origin)
        if threading.current_thread() is not self._thread and not private.in_backward():
            raise RuntimeError(
                f"Another thread reads a tensor that is sharded like {piece.origin}, which takes the other ranks. Give "
                "the thread a `copy.deepcopy`, which is whole, or save with async_checkpoint=True."
            )

    def _meet_before_write(self, pieces: Sequence[Piece]) -> None:
        """A rank that is behind may still want the old values. Once a run has shown that its ranks read nothing alone,
        one meeting serves a whole loop of writes. Should one then read in the middle, the ranks disagree, loudly."""
        self._lender.backward.phase()
        named = min(filter(None, map(self._name, pieces)), key=lambda name: name[0], default=None)
        if named is None:
            return
        is_cautious = self._schedule.has_served_one_rank or self._updates.completed < 2
        if (self._schedule.votes, writer := _calling_code()) != self._last_write or is_cautious:
            self._schedule.ask(Kind.MEETING, f"writing to {self._describe(named)}")
            self._last_write = self._schedule.votes, writer
        if len(named) != 2:  # Gradients are not saved.
            self._updates.writes += 1

    def _together(self, label: str, optional: bool, collective: Callable[[], torch.Tensor]) -> torch.Tensor | None:
        tally = self._schedule.ask(Kind.OPTIONAL if optional else Kind.MEETING, label).tally
        return collective() if tally.unanimous else None

    def _explain(self, piece: Piece, weight: Weight | None, in_model: bool) -> None:
        if weight is not None and (self._note_exact_use(weight) or (in_model and weight.flat.unit.is_resident)):
            return
        if weight is not None and weight.calls and weight.flat.is_lowered:
            self._notify.give(notices.OUTSIDE_AUTOCAST, piece.origin)
        elif self.stage is Stage.UPDATE:
            self._notify.give(notices.OPTIMIZER_GATHERS, piece.origin)
        else:
            self._notify.give(notices.OUTSIDE_CALL if weight and in_model else notices.READ_WHOLE, piece.origin)

    def _note_exact_use(self, weight: Weight) -> bool:
        """See Note [Lowered weights]."""
        exact = bool(weight.calls) and weight.flat.is_lowered and weight.flat.called_under_autocast
        if exact:
            self._lender.lowering.read_exactly.add(weight.flat)
        return exact

    def _name(self, piece: Piece) -> Name | None:
        weight = self._shards.by_name[piece.origin]
        if piece.is_parameter:
            return (weight.index,)
        if piece.span is not weight.slot.span:
            return None
        if getattr(weight.param.grad, "piece", None) is piece:
            return weight.index, "grad"
        for index, optimizer in enumerate(self._optimizers):
            entries = optimizer.state.get(weight.param)
            for key, value in entries.items() if isinstance(entries, dict) else ():
                if isinstance(value, Sharded) and value.piece is piece:
                    return weight.index, index, key
        return None

    def _find(self, name: Name) -> torch.Tensor:
        """This rank's range of a tensor that some rank has named."""
        weight = self._shards.weights[name[0]]
        tensor: Any = weight.param
        if len(name) == 2:
            tensor = weight.param.grad
            if tensor is None and weight.flat in self._gradients.shards:  # This rank is ahead, and has cleared it.
                return self._gradients.shards[weight.flat].local(weight)
        elif len(name) == 3:
            tensor = self._optimizers[name[1]].state.get(weight.param, {}).get(name[2])
        if not isinstance(tensor, Sharded):
            raise RuntimeError(f"Another rank reads {self._describe(name)}, which rank {self._network.rank} lacks.")
        return tensor.piece.local

    def _describe(self, name: Name) -> str:
        base = self._shards.weights[name[0]].name
        return base if len(name) == 1 else f"{base}.grad" if len(name) == 2 else f"the optimizer's {name[2]} of {base}"

    def _fetch_named(self, name: Name) -> torch.Tensor:
        return self._fetch(self._find(name), self._shards.weights[name[0]].param.piece)

    def _fetch(self, local: torch.Tensor, like: Piece) -> torch.Tensor:
        with self._network.collective(f"the ranges of {like.origin}") as collectives:
            return collectives.fetch(local.to(self._network.device), like.span).to(local.device)

    def _summarize_named(self, names: list[Name], reduction: Reduction) -> torch.Tensor:
        return self._summarize([self._find(name) for name in names], reduction)

    def _summarize(self, locals_: list[torch.Tensor], reduction: Reduction) -> torch.Tensor:
        with self._network.collective(f"the other ranks' parts of a {reduction[0]}") as collectives:
            return reductions.reduce(locals_, reduction, collectives.combine, self._network.device)


def _temporary(piece: Piece) -> str:
    return f"a {piece.local.dtype} tensor computed from {piece.origin}"


def _calling_code() -> CodeType | None:
    frame: Any = sys._getframe()
    while frame is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return None if frame is None else frame.f_code
