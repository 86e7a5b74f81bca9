"""The lasting home of reduced gradients, and what `param.grad` shows of it.

Note [Sums of 16-bit gradients]
`.grad` has its parameter's dtype, but a sum that is rounded to 16 bits after each term loses its small terms. A single
backward pass is summed over all ranks in the fp32 gradient buffer, and rounded once. Where passes accumulate, the shard
keeps an fp32 sum as well, and `.grad` shows it rounded. The user may write to `.grad` in between, so an element that no
longer is the rounded sum replaces the sum.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lightning_yafsdp.comm.network import Network
from lightning_yafsdp.comm.streams import Job, Wait
from lightning_yafsdp.engine.state import Flat, Weight, allocate
from lightning_yafsdp.tensor import Sharded
from lightning_yafsdp.tensor.piece import Piece


@dataclass(eq=False, slots=True)
class _Range:
    weight: Weight
    local: torch.Tensor
    valid: bool = False  # it holds a gradient that the next reduce must add to
    shown: bool = False  # `param.grad` was set to it, and was still so at the last look
    passes: int = 0  # the reduces that it holds the sum of
    piece: "weakref.ref[Piece] | None" = None


class GradientShard:
    """One flat's. Users clear, replace and keep `.grad` without telling anyone, so each reduce looks first."""

    def __init__(self, flat: Flat, network: Network) -> None:
        self._network = network
        self.memory = allocate(flat.plan.chunk, flat.plan.dtype, network.device)
        self.last_reduce: Job | None = None
        # See Note [Sums of 16-bit gradients].
        self.is_16_bit = flat.plan.reduce_dtype != flat.plan.dtype
        self.fp32_sum: torch.Tensor | None = None  # allocated when passes first accumulate
        self.was_stepped = False  # An optimizer has used the gradient, so the next pass starts a new sum.
        self._shows_sum = False  # The last job rounded `memory` from `fp32_sum`.
        with torch.inference_mode(False):
            self._ranges = {w: _Range(w, self.memory[w.slot.span.in_chunk(network.shard_rank)]) for w in flat.weights}

    def local(self, weight: Weight) -> torch.Tensor:
        return self._ranges[weight].local

    def prepare(self) -> bool:
        """Get ready for a reduce. Return whether it must add to what is there."""
        ranges = self._ranges.values()
        for range_ in ranges:
            self._look(range_)
        accumulate = any(range_.valid for range_ in ranges)
        for range_ in ranges:
            if accumulate and not range_.valid:
                self._wait()
                range_.local.zero_()
            range_.valid, range_.passes = True, range_.passes + 1 if range_.valid else 1
        return accumulate

    def load_fp32_sum(self) -> None:
        """Before a job that adds to the fp32 sum: make that sum agree with what `.grad` holds now."""
        self._wait()
        total = self._fp32_sum()
        if self._shows_sum:
            torch.where(total.to(self.memory.dtype) == self.memory, total, self.memory, out=total)
        else:
            total.copy_(self.memory)

    def as_job(self, collective: Callable[[torch.Tensor], None], *, in_fp32: bool) -> Callable[[], None]:
        """Work that lets `collective` write the gradient, or its fp32 sum."""
        memory, self._shows_sum, self.was_stepped = self.memory, in_fp32, False
        if not in_fp32:
            return lambda: collective(memory)
        total = self._fp32_sum()

        def work() -> None:
            collective(total)
            memory.copy_(total)

        return work

    def _fp32_sum(self) -> torch.Tensor:
        if self.fp32_sum is None:
            self.fp32_sum = allocate(self.memory.numel(), torch.float32, self.memory.device)
        return self.fp32_sum

    def passes(self, weight: Weight) -> int:
        return self._ranges[weight].passes

    def show(self, used: int) -> list[Weight]:
        """After backward. `used` has a bit for each weight that some rank had a gradient for; the others keep None."""
        shown = []
        for weight, range_ in self._ranges.items():
            if used >> weight.index & 1:
                shown.append(weight)
                if not range_.shown:
                    self._attach(range_)
            range_.valid = range_.shown
        return shown

    def _look(self, range_: _Range) -> None:
        grad = range_.weight.param.grad
        if isinstance(grad, Sharded) and grad.piece.local is range_.local:
            range_.valid = range_.shown = True
            return
        if range_.shown:
            range_.valid = range_.shown = False
            range_.passes = 0
        if range_.piece is not None and (kept := range_.piece()) is not None and kept.local is range_.local:
            self._wait()
            kept.local = kept.local.clone()  # The user still holds an old gradient.
        if grad is not None:
            self._wait()
            local = _own_range(grad, range_.weight)
            range_.local.add_(local) if range_.valid else range_.local.copy_(local)
            self._attach(range_)

    def _attach(self, range_: _Range) -> None:
        param = range_.weight.param
        param.grad = grad = Sharded.like(param, range_.local)
        range_.piece, range_.valid, range_.shown = weakref.ref(grad.piece), True, True

    def _wait(self) -> None:
        if self.last_reduce is not None:
            self._network.wait(self.last_reduce, Wait.REDUCED)


def _own_range(grad: torch.Tensor, weight: Weight) -> torch.Tensor:
    """Of a gradient that the user assigned."""
    piece = weight.param.piece
    if not isinstance(grad, Sharded):
        return piece.cut(grad.detach())
    if grad.is_view or not grad.piece.splits_like(piece):
        raise RuntimeError(
            f"{weight.name}.grad was set to a tensor that is sharded like {grad.piece.origin}, so backward cannot add "
            "to it. Assign `torch.empty_like(param).copy_(tensor)` instead."
        )
    return grad.piece.local
