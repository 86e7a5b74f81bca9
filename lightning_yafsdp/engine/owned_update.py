"""One update in which each of some parameters is whole on one rank, its *owner*. See Note [Matrix optimizers].

Between updates, everything is a ShardedTensor. State that has its parameter's shape is sharded like the parameter. Any
other state has a span that lies entirely on the owner, so it never moves, and checkpoints need no special case for it.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.engine.scheduler import Scheduler
from lightning_yafsdp.engine.state import ParamState
from lightning_yafsdp.engine.weight_buffers import on_own_storage
from lightning_yafsdp.plan.span import Span
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.local_shard import LocalShard
from lightning_yafsdp.tensor.sharded import user_attributes


class _Move(NamedTuple):
    """A tensor that goes to its owner, or comes back."""

    owner: int
    shard: LocalShard
    full: torch.Tensor | None  # on the owner alone; contiguous


@dataclass(frozen=True, slots=True)
class _TensorInfo:
    """What the owner tells the other ranks of a tensor in its state."""

    shape: torch.Size
    dtype: torch.dtype
    value: float | None  # A number on the host, such as a count of steps, stays a plain tensor on every rank.


@dataclass(slots=True)
class _Entry:
    """One parameter, and what it had before the update."""

    param: ParamState
    owner: int
    grad: Any
    state: dict[str, Any]
    attributes: dict[str, Any]
    operands: dict[LocalShard, torch.Tensor]  # on the owner, the flattened full tensors
    swapped: Any = None  # on the owner, the tensor that holds the sharded contents for now
    grad_version: int = 0


class _VisibleState(dict[Any, Any]):
    """The optimizer's state during the update. A loop over it skips the parameters of other owners."""

    def __init__(self, state: dict[Any, Any], hidden: set[ShardedTensor]) -> None:
        super().__init__((key, value) for key, value in state.items() if key not in hidden)
        self._hidden = {param: dict(state[param]) for param in hidden}

    def __missing__(self, key: Any) -> Any:
        return self._hidden[key] if key in self._hidden else self.setdefault(key, {})


class OwnedUpdate:
    """Creating one moves the parameters, gradients and state to their owners, and hides the other ranks' gradients from
    the optimizer. The parameters stay the same Python objects, in the same places of their groups."""

    def __init__(
        self, optimizer: Optimizer, owners: dict[ParamState, int], scheduler: Scheduler, comm: CommContext
    ) -> None:
        self._optimizer, self._scheduler, self._comm = optimizer, scheduler, comm
        self._without_state = [param.sharded for param in owners if param.sharded not in optimizer.state]
        self._entries = [
            _Entry(
                param, owner, param.sharded.grad, optimizer.state.setdefault(param.sharded, {}), vars(param.sharded), {}
            )
            for param, owner in owners.items()
        ]
        self._move([move for entry in self._entries for move in self._moves_to_owner(entry)], to_owner=True)
        self._state = optimizer.state
        hidden = {entry.param.sharded for entry in self._entries if entry.owner != comm.shard_rank}
        optimizer.state = _VisibleState(self._state, hidden)  # type: ignore[assignment]
        for entry in self._entries:
            if entry.owner == comm.shard_rank:
                self._swap_in(entry)
            else:
                entry.param.sharded.grad = None

    def finish(self, has_written: Callable[[torch.Tensor], bool]) -> None:
        """Move the results back into the shards. All ranks must call this. `has_written` may know of a write through
        `.data`, which a tensor's version does not show."""
        own = [entry for entry in self._entries if entry.swapped is not None]
        results = {entry.param: self._take_results(entry, has_written) for entry in own}
        cleared = {entry.param for entry in own if entry.param.sharded.grad is None}
        self.restore()
        told = {
            param.index: (compat.tree_map(_describe, state), grad is not None, param in cleared)
            for param, (_, grad, state) in results.items()
        }
        told = self._scheduler.barrier("ending the update", shared=told).shared or {}
        moves = []
        for entry in self._entries:
            tensor, (description, has_new_grad, is_cleared) = entry.param.sharded, told[entry.param.index]
            values, grad, state = results.get(entry.param, (None, None, None))
            moves.append(_Move(entry.owner, tensor.local_shard, values))
            if has_new_grad:
                moves.append(_Move(entry.owner, entry.grad.local_shard, grad))
            if is_cleared:
                tensor.grad = None
            moves += self._renew_state(entry, description, state)
        self._move(moves, to_owner=False)
        for tensor in self._without_state:
            if not self._optimizer.state[tensor]:
                del self._optimizer.state[tensor]

    def restore(self) -> None:
        """Make the parameters sharded again. This needs no other rank."""
        for entry in self._entries:
            tensor = entry.param.sharded
            if entry.swapped is not None:
                entry.attributes.update(vars(tensor))
                compat.swap_contents(tensor, entry.swapped, entry.attributes)
                entry.swapped = None
            tensor.grad = entry.grad
        owned = {entry.param.sharded for entry in self._entries}
        self._state.update({key: value for key, value in self._optimizer.state.items() if key not in owned})
        self._optimizer.state = self._state

    def _moves_to_owner(self, entry: _Entry) -> list[_Move]:
        tensors = compat.tree_leaves((entry.param.sharded, entry.grad, entry.state))
        moves = []
        for shard in dict.fromkeys(tensor.local_shard for tensor in tensors if isinstance(tensor, ShardedTensor)):
            full = None
            if entry.owner == self._comm.shard_rank:
                local, numel = shard.tensor, shard.span.numel
                full = entry.operands[shard] = on_own_storage(local) if len(local) == numel else local.new_empty(numel)
            moves.append(_Move(entry.owner, shard, full))
        return moves

    def _swap_in(self, entry: _Entry) -> None:
        def whole(value: Any) -> Any:
            return value.view_in(entry.operands[value.local_shard]) if isinstance(value, ShardedTensor) else value

        tensor: Any = entry.param.sharded
        self._optimizer.state[tensor] = compat.tree_map(whole, entry.state)
        entry.swapped = full = nn.Parameter(whole(tensor), tensor.requires_grad)
        full.__class__, full.grad = entry.param.original_class, whole(entry.grad)
        compat.swap_contents(tensor, full, user_attributes(tensor))
        entry.grad_version = compat.version(tensor.grad)

    def _take_results(
        self, entry: _Entry, has_written: Callable[[torch.Tensor], bool]
    ) -> tuple[torch.Tensor, torch.Tensor | None, dict[str, Any]]:
        """Return the parameter's values, its gradient if that has changed, and its state."""
        tensor, old = entry.param.sharded, dict(compat.tree_leaves_with_path(entry.state))

        def result(value: Any, before: Any) -> Any:
            """Only what was changed in place may go on viewing a shard, which the moves back are going to overwrite."""
            if not isinstance(value, torch.Tensor):
                return value
            if isinstance(before, ShardedTensor) and value.is_contiguous():
                operand = entry.operands[before.local_shard]
                if (value.data_ptr(), value.nbytes) == (operand.data_ptr(), operand.nbytes):
                    return value.detach()
            return value.detach().clone(memory_format=torch.contiguous_format)

        sharded = entry.swapped
        sharded.__dict__ = entry.attributes
        grad = tensor.grad
        has_new_grad = grad is not None and (
            compat.version(grad) != entry.grad_version
            or grad.data_ptr() != entry.operands[entry.grad.local_shard].data_ptr()
            or has_written(grad)
        )
        state = compat.tree_map_with_path(lambda path, leaf: result(leaf, old.get(path)), self._optimizer.state[tensor])
        return result(tensor, sharded), result(grad, entry.grad) if has_new_grad else None, state

    def _renew_state(self, entry: _Entry, description: dict[str, Any], values: dict[str, Any] | None) -> list[_Move]:
        """Give the parameter's state the owner's entries, and return the moves that fill its tensors."""
        like, old = entry.param.sharded.local_shard, dict(compat.tree_leaves_with_path(entry.state))
        full = dict(compat.tree_leaves_with_path(values or {}))
        moves: list[_Move] = []

        def renew(path: tuple[Any, ...], info: Any) -> Any:
            if not isinstance(info, _TensorInfo):
                return info
            if info.value is not None:
                return torch.tensor(info.value, dtype=info.dtype, device="cpu")
            span, numel = like.span, info.shape.numel()
            tensor: Any = old.get(path)
            if len(path) > 1 or info.shape != entry.param.slot.shape:
                span = Span(numel=numel, offset=entry.owner * numel, chunk=max(numel, 1))
            is_sharded = isinstance(tensor, ShardedTensor) and not tensor.is_view and tensor.local_shard.span == span
            is_free = is_sharded and not any(move.shard is tensor.local_shard for move in moves)
            if not (is_free and (tensor.shape, tensor.dtype) == (info.shape, info.dtype)):
                local = like.tensor.new_empty(len(span.of(like.context.shard_rank)), dtype=info.dtype)
                tensor = ShardedTensor(LocalShard(local, span, like.context, like.origin), info.shape)
            moves.append(_Move(entry.owner, tensor.local_shard, full.get(path)))
            return tensor

        renewed = compat.tree_map_with_path(renew, description)
        entry.state.clear()
        entry.state.update(renewed)
        return moves

    def _move(self, moves: list[_Move], *, to_owner: bool) -> None:
        """In each round an owner gets or returns one tensor. Its parts go straight into place, in an all-to-all."""
        rank, by_owner = self._comm.shard_rank, defaultdict(list)
        for move in moves:
            if move.full is not None and (held := move.shard.held):
                part, local = move.full.view(-1)[held.start : held.stop], move.shard.tensor
                if part.data_ptr() != local.data_ptr():
                    part.copy_(local) if to_owner else local.copy_(part)
            if (holders := move.shard.span.owners()) and holders != range(move.owner, move.owner + 1):
                by_owner[move.owner].append(move)
        for round_ in zip_longest(*by_owner.values()):
            parts, locals_ = {}, {}
            for owner, shard, full in filter(None, round_):
                if full is not None:
                    ranges = {holder: shard.span.of(holder) for holder in shard.span.owners() if holder != rank}
                    parts = {holder: full.view(-1)[held.start : held.stop] for holder, held in ranges.items()}
                elif shard.held:
                    locals_[owner] = shard.tensor
            with self._comm.collective("the matrices of the optimizer") as collectives:
                collectives.all_to_all(*((parts, locals_) if to_owner else (locals_, parts)), self._comm.device)


def _describe(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return _TensorInfo(value.shape, value.dtype, value.item() if value.is_cpu and not value.ndim else None)
