"""How a temporary was made, so that one rank alone can still read it, as in `p.grad.abs().max()` on rank 0.

Other ranks have no range of a temporary that they never computed. But they can serve the parameters, gradients and
optimizer state that it came from, and the lone rank can repeat the few elementwise operators on those.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch

from lightning_yafsdp.tensor.piece import Piece

MAX_DEPTH = 8


@dataclass(frozen=True, slots=True)
class Derivation:
    func: Any
    arguments: dict[str, Any]  # with a Derivation, or a weak reference to a piece, for each sharded operand
    writes: int  # the context's count when it was made
    depth: int

    def sources(self) -> Iterator[Piece | None]:
        for argument in self.arguments.values():
            if isinstance(argument, Derivation):
                yield from argument.sources()
            elif isinstance(argument, weakref.ref):
                yield argument()

    def replay(self, gather: Callable[[Piece], torch.Tensor]) -> torch.Tensor:
        def operand(argument: Any) -> Any:
            if isinstance(argument, Derivation):
                return argument.replay(gather)
            return gather(cast(Piece, argument())) if isinstance(argument, weakref.ref) else argument

        return self.func(**{name: operand(argument) for name, argument in self.arguments.items()})


def record(func: Any, arguments: dict[str, Any], writes: int) -> Derivation | None:
    """`arguments` has a piece for each sharded operand."""
    operands = {
        name: _operand(value, writes) if isinstance(value, Piece) else value for name, value in arguments.items()
    }
    depth = 1 + max((operand.depth for operand in operands.values() if isinstance(operand, Derivation)), default=0)
    return Derivation(func, operands, writes, depth) if depth <= MAX_DEPTH else None


def can_replay(piece: Piece) -> bool:
    derivation, context = piece.derivation, piece.context
    if derivation is None or derivation.writes != context.writes:
        return False
    return all(source is not None and context.peers.is_named(source) for source in derivation.sources())


def _operand(piece: Piece, writes: int) -> Any:
    return (
        piece.derivation if piece.derivation is not None and piece.derivation.writes == writes else weakref.ref(piece)
    )
