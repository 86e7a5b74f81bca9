"""Record how a sharded temporary was computed, so that one rank alone can read it.

Note [Reading a temporary on one rank]
If only rank 0 runs `p.grad.abs().max()`, the other ranks have no shard of `p.grad.abs()`. But they can all-gather the
parameters, gradients and optimizer state that it came from. Rank 0 then replays the few elementwise ops on those.

These traces are not the init graphs of deferred_init/graph.py, because a graph owns its inputs and survives writes and
pickling, while a trace must keep no shard alive and expires at the next write.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch

from lightning_yafsdp.tensor.local_shard import LocalShard

MAX_DEPTH = 8


@dataclass(frozen=True, slots=True)
class OpTrace:
    """The elementwise op that computed a temporary, with its operands."""

    func: Any
    arguments: dict[str, Any]  # A sharded operand is an OpTrace, or a weak reference to a LocalShard.
    writes: int  # `ShardContext.writes` when the op ran
    depth: int

    def sources(self) -> Iterator[LocalShard | None]:
        """Yield each shard that a replay must all-gather, or None if it has been freed."""
        for argument in self.arguments.values():
            if isinstance(argument, OpTrace):
                yield from argument.sources()
            elif isinstance(argument, weakref.ref):
                yield argument()

    def replay(self, gather: Callable[[LocalShard], torch.Tensor]) -> torch.Tensor:
        def operand(argument: Any) -> Any:
            if isinstance(argument, OpTrace):
                return argument.replay(gather)
            return gather(cast(LocalShard, argument())) if isinstance(argument, weakref.ref) else argument

        return self.func(**{name: operand(argument) for name, argument in self.arguments.items()})


def record(func: Any, operands: dict[str, Any], writes: int) -> OpTrace | None:
    """Return the op's trace, unless it is too deep. Each sharded operand must have gone through `as_operand`."""
    depth = 1 + max((operand.depth for operand in operands.values() if isinstance(operand, OpTrace)), default=0)
    return OpTrace(func, operands, writes, depth) if depth <= MAX_DEPTH else None


def can_replay(shard: LocalShard) -> bool:
    trace, context = shard.trace, shard.context
    if trace is None or trace.writes != context.writes:
        return False
    return all(source is not None and context.communicator.is_addressable(source) for source in trace.sources())


def as_operand(shard: LocalShard, writes: int) -> Any:
    return shard.trace if shard.trace is not None and shard.trace.writes == writes else weakref.ref(shard)
