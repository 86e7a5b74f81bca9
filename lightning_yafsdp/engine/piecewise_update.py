"""An update that runs the user's optimizer on pieces of the local shards, a few at a time.

That is possible because each element, or each block of elements, is updated on its own. It serves the 8-bit optimizers,
and any optimizer under `cpu_offload`. There, while one group of pieces is updated in one staging buffer, the copy-in
stream fills the other buffer. The copy-out stream empties a buffer while the other is being filled, so the link to the
host is busy in both directions. See Note [Offload].
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.streams import Job, Wait
from lightning_yafsdp.engine.offload import Offload
from lightning_yafsdp.engine.optimizer_state import map_state, sharded_like, sharded_state
from lightning_yafsdp.engine.weight_buffers import on_own_storage
from lightning_yafsdp.plan.layout import BLOCK
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.local_shard import LocalShard
from lightning_yafsdp.tensor.subclasses import is_wrapper

_ALIGNMENT = 64  # bytes, of each tensor in a staging buffer
_PADDING = 16 * _ALIGNMENT  # enough for all tensors of one piece


@dataclass(eq=False, slots=True)
class Piece:
    """A range of one parameter's local shard. A parameter that is not sharded is one piece."""

    group: int
    position: int  # in its group
    param: Any
    elements: range
    # The optimizer sees these two in place of the parameter and its state.
    tensor: torch.Tensor = field(init=False)
    state: dict[str, Any] = field(init=False)
    given: dict[str, Any] = field(init=False)  # `state` before the step

    @property
    def is_last(self) -> bool:
        return self.elements.stop == self.param.local_shard.memory.numel()


class Stepper:
    """Runs an elementwise optimizer of torch on pieces. The 8-bit optimizers have subclasses."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def bytes_per_element(self, group: dict[str, Any]) -> float:
        """How much state the optimizer will create. A step on two elements tells."""
        dtype = next((param.dtype for param in group["params"] if param.requires_grad), None)
        tensor = torch.zeros(2, dtype=dtype, device="cpu")
        tensor.grad = torch.zeros_like(tensor)
        plain = {"params": [tensor], "lr": float(group["lr"]), "foreach": False, "fused": False, "capturable": False}
        probe = type(self.optimizer).__new__(type(self.optimizer))
        probe.__setstate__(
            {"defaults": dict(self.optimizer.defaults), "state": defaultdict(dict), "param_groups": [group | plain]}
        )
        compat.step_without_hooks(probe)
        return sum(value.itemsize for value in probe.state[tensor].values() if getattr(value, "shape", ()) == (2,))

    def create_state(self, group: int, position: int, param: ShardedTensor) -> None:
        """Give a parameter its first state, if that depends on the size of the full tensor."""

    def step(self, pieces: list[Piece]) -> None:
        optimizer = self.optimizer
        state, params = optimizer.state, [group["params"] for group in optimizer.param_groups]
        optimizer.state = {piece.tensor: piece.state for piece in pieces}  # type: ignore[assignment]
        for index, group in enumerate(optimizer.param_groups):
            group["params"] = [piece.tensor for piece in pieces if piece.group == index]
        try:
            compat.step_without_hooks(optimizer)
        finally:
            optimizer.state = state
            for group, own in zip(optimizer.param_groups, params, strict=True):
                group["params"] = own


@dataclass(eq=False, slots=True)
class _Round:
    """The pieces that share a staging buffer, with the copies that they need as (source, target)."""

    staging: torch.Tensor | None
    pieces: list[Piece] = field(default_factory=list)
    used: int = 0  # bytes
    copies_in: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    copies_out: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    copy_in: Job | None = None

    def view(self, shard: LocalShard, elements: range, *, is_written: bool = True) -> torch.Tensor:
        """Return those elements on the device. Each has a storage of its own, as `torch.compile` needs."""
        part = shard.memory[elements.start : elements.stop]
        if not shard.is_offloaded:
            return on_own_storage(part)
        assert self.staging is not None
        staged = on_own_storage(self.staging[self.used : self.used + part.nbytes].view(part.dtype))
        self.used += part.nbytes + -part.nbytes % _ALIGNMENT
        self.copies_in.append((part, staged))
        if is_written:
            self.copies_out.append((staged, part))
        return staged


class PiecewiseUpdate:
    """An `OptimizerAdapter` that makes the whole update itself, and leaves the optimizer's own step nothing to do."""

    def __init__(self, stepper: Stepper, comm: CommContext, offload: Offload | None) -> None:
        self._stepper, self._optimizer, self._comm, self._offload = stepper, stepper.optimizer, comm, offload
        self._params = [group["params"] for group in self._optimizer.param_groups]
        self._created: dict[str, ShardedTensor] = {}  # the first state of the parameter whose pieces are being updated

    def begin(self) -> None:
        rounds, copy_out = self._rounds(), None
        current = self._copy_in(next(rounds, None), after=None)
        while current is not None:
            # The next round's buffer is the one that the last round used.
            following = self._copy_in(next(rounds, None), after=copy_out)
            copy_out = self._update(current)
            current = following
        self._comm.join(Wait.COPIED_OUT)
        for group in self._optimizer.param_groups:
            group["params"] = []

    def restore(self) -> None:
        for group, params in zip(self._optimizer.param_groups, self._params, strict=False):
            group["params"] = params

    def _copy_in(self, round_: _Round | None, *, after: Job | None) -> _Round | None:
        if round_ is not None and self._offload is not None:
            streams, work = self._comm.streams, partial(_copy_all, round_.copies_in)
            streams.wait_before("copy-in", after, Wait.STAGING_FREE)
            round_.copy_in = streams.submit("copy-in", "the optimizer's operands", work, reason=Wait.HOST_WRITTEN)
        return round_

    def _update(self, round_: _Round) -> Job | None:
        if round_.copy_in is not None:
            self._comm.wait(round_.copy_in, Wait.COPIED_IN)
        self._stepper.step(round_.pieces)
        for piece in round_.pieces:
            if isinstance(piece.param, ShardedTensor):
                self._keep_new_state(piece)
        if self._offload is None:
            return None
        work = partial(_copy_all, round_.copies_out)
        return self._comm.streams.submit("copy-out", "the optimizer's results", work, reason=Wait.UPDATED)

    def _rounds(self) -> Iterator[_Round]:
        """Under offload, a round has no more bytes than a staging buffer, which also bounds the temporaries."""
        buffers: list[Any] = self._offload.staging if self._offload else [None, None]
        capacity = len(buffers[0]) if self._offload else 1 << 62
        round_, room = _Round(buffers[0]), capacity
        for group, position, param in self._params_with_gradients():
            if not isinstance(param, ShardedTensor):
                piece = Piece(group, position, param, range(param.numel()))
                piece.tensor, piece.state = param, self._optimizer.state[param]
                round_.pieces.append(piece)
                continue
            grad, size = self._prepare(group, position, param)
            # Pieces have few different lengths, because torchao compiles its step for each.
            local = range(param.local_shard.memory.numel())
            length = int((capacity - _PADDING) / size) // BLOCK * BLOCK
            for elements in [local[start : start + length] for start in local[::length]] or [local]:
                if (needed := int(len(elements) * size) + _PADDING * bool(elements)) > room:
                    yield round_
                    round_, room = _Round(buffers[round_.staging is buffers[0]]), capacity
                self._add(round_, Piece(group, position, param, elements), grad)
                room -= needed
        if round_.pieces:
            yield round_

    def _params_with_gradients(self) -> Iterator[tuple[int, int, Any]]:
        for group, params in enumerate(self._params):
            yield from ((group, position, param) for position, param in enumerate(params) if param.grad is not None)

    def _prepare(self, group: int, position: int, param: ShardedTensor) -> tuple[LocalShard, float]:
        """Return the parameter's gradient, and the bytes that the update handles for each element."""
        if not self._optimizer.state.get(param):
            self._stepper.create_state(group, position, param)
        entries = self._optimizer.state[param]
        entries.update({key: sharded_state(param, key, value) for key, value in entries.items()})
        size = 2.0 * param.itemsize

        def count(tensor: ShardedTensor) -> ShardedTensor:
            nonlocal size
            size += tensor.itemsize * _share_of(tensor, param)
            return tensor

        for value in entries.values():
            map_state(value, count)
        return sharded_like(param, "grad", param.grad).local_shard, size if entries else 2 * size

    def _add(self, round_: _Round, piece: Piece, grad: LocalShard) -> None:
        param, elements = piece.param, piece.elements
        piece.tensor = round_.view(param.local_shard, elements)
        # A fused optimizer unscales the gradients in place.
        piece.tensor.grad = round_.view(grad, elements, is_written=hasattr(self._optimizer, "grad_scale"))

        def view(tensor: ShardedTensor) -> torch.Tensor:
            step = round(1 / _share_of(tensor, param))
            return round_.view(tensor.local_shard, range(elements.start // step, -(-elements.stop // step)))

        piece.state = {}
        for key, value in self._optimizer.state[param].items():
            if type(value) is torch.Tensor and not value.ndim and not piece.is_last:
                value = value.clone()  # Each piece counts the step, and the last one's count is kept.
            # A quantized moment cannot be empty. Its optimizer is not run on an empty piece.
            piece.state[key] = value if is_wrapper(value) and not elements else map_state(value, view, [len(elements)])
        piece.given = dict(piece.state)
        round_.pieces.append(piece)

    def _keep_new_state(self, piece: Piece) -> None:
        """Store what the optimizer has assigned. It has changed the rest in place."""
        entries = self._optimizer.state[piece.param]
        for key, value in piece.state.items():
            if key in piece.given and value is piece.given[key]:
                continue
            if not isinstance(value, torch.Tensor) or value.shape != piece.tensor.shape:
                if piece.is_last:
                    entries[key] = value
            elif isinstance(piece.given.get(key), torch.Tensor):
                piece.given[key].copy_(value)
            else:
                if key not in self._created:
                    self._created[key] = self._new_state(piece.param, value.dtype)
                memory = self._created[key].local_shard.memory
                memory[piece.elements.start : piece.elements.stop].copy_(value, non_blocking=True)
        if piece.is_last:
            entries.update(self._created)
            self._created.clear()

    def _new_state(self, param: ShardedTensor, dtype: torch.dtype) -> ShardedTensor:
        like, comm = param.local_shard, self._comm
        on_host = self._offload is not None and self._offload.holds_state_of(like.origin)
        memory = (comm.host_memory.allocate if on_host else comm.allocate)(like.memory.numel(), dtype)
        return ShardedTensor(like.like(memory, device=comm.device), param.shape)


def _share_of(tensor: ShardedTensor, param: ShardedTensor) -> float:
    """The elements of a state tensor for each element of its parameter. It is less than 1 for the scales of blocks."""
    return tensor.local_shard.span.chunk / param.local_shard.span.chunk if tensor.shape != param.shape else 1


def _copy_all(copies: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for source, target in copies:
        target.copy_(source, non_blocking=True)
