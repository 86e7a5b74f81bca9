"""Follow autograd: take each gradient as it arrives, reduce a flat when it is complete, and settle at the end."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from lightning_yafsdp.comm.votes import Kind
from lightning_yafsdp.engine.gradient_buffers import GradientBuffers
from lightning_yafsdp.engine.schedule import Phase, Schedule
from lightning_yafsdp.engine.state import Flat, Shards, Weight
from lightning_yafsdp.tensor import Sharded, private


class Backward:
    def __init__(self, shards: Shards, buffers: GradientBuffers, schedule: Schedule) -> None:
        self._buffers, self._schedule = buffers, schedule
        schedule.services["settle"] = self._settle
        # Autograd holds the callback that ends the pass under way, and drops it unused if the pass fails.
        self._ending: weakref.ref[Callable[[], None]] | None = None
        self._must_settle = self._closed = False
        self._settled: list[Weight] = []
        self._held_back: list[tuple[dict[int, Any], dict[int, Any]]] = []
        self._arrivals: Counter[Flat] = Counter()
        self._accumulators = [
            self._intercept(w) for w in shards.weights if w.param.is_floating_point() or w.param.is_complex()
        ]

    def close(self) -> None:
        for _, handle in self._accumulators:
            handle.remove()
        self._accumulators.clear()
        self._reset()
        self._closed = True

    def phase(self) -> Phase:
        """Called first wherever the model or the user enters the engine."""
        if self._closed:
            raise RuntimeError("This graph was built during a run of the Trainer that has ended. Run forward again.")
        running = private.in_backward()
        if self._ending is not None and (not running or self._ending() is None):
            self._recover()
        if not running:
            return Phase.FORWARD
        if self._ending is None:
            ending = partial(self._end)
            self._ending = weakref.ref(ending)
            private.after_backward(ending)
        return Phase.BACKWARD if private.backward_fills_all_grads() else Phase.PARTIAL_BACKWARD

    @contextmanager
    def expecting(self, loss: torch.Tensor) -> Iterator[None]:
        """Settle when the backward pass of `loss` ends, even if it brings this rank no gradient."""

        def start(_: torch.Tensor) -> None:
            self.phase()
            self._must_settle = True

        handle = loss.register_hook(start) if loss.requires_grad else None
        try:
            yield
        finally:
            if handle is not None:
                handle.remove()

    def takes(self, weight: Weight) -> bool:
        """Whether a gradient may go straight to the buffer. If not, autograd or the user's hooks must see it first."""
        return self.phase() is Phase.BACKWARD and not private.gradient_hooks(weight.param)

    def target(self, weight: Weight) -> tuple[torch.Tensor, bool]:
        """Where to write the weight's gradient, and whether to add to what is there."""
        self._must_settle = True
        while (blocker := self._buffers.blocker(weight.flat)) is not None:
            self._schedule.reduce(blocker)
        return self._buffers.target(weight)

    def deposit(self, weight: Weight, gradient: torch.Tensor) -> None:
        if not weight.param.requires_grad:  # It was frozen after the forward pass.
            return
        gradient = gradient.whole() if isinstance(gradient, Sharded) else gradient.detach()
        target, add = self.target(weight)
        if gradient.is_sparse and not add:
            target.zero_()
        target.add_(gradient) if add or gradient.is_sparse else target.copy_(gradient)

    def _intercept(self, weight: Weight) -> tuple[Any, Any]:
        """Autograd runs a parameter's accumulator once all its gradients are in, even if they went straight to the
        buffer. It keeps the accumulator only while someone holds it."""
        param, trainable = weight.param, weight.param.requires_grad
        node = torch.autograd.graph.get_gradient_edge(param.requires_grad_()).node
        param.requires_grad_(trainable)
        return node, node.register_prehook(partial(self._arrive, weight))

    def _arrive(self, weight: Weight, gradients: Sequence[torch.Tensor | None]) -> tuple[None] | None:
        flat, (gradient,) = weight.flat, gradients
        if gradient is not None:
            self.phase()
            self.deposit(weight, gradient)
        if hooks := private.post_accumulate_hooks(weight.param):  # They must wait until there is a `.grad`.
            self.phase()
            self._held_back.append((hooks, dict(hooks)))
            hooks.clear()
        if not flat.unit.is_resident:
            if flat not in self._arrivals:
                self._arrivals[flat] = -sum(other.param.requires_grad for other in flat.weights)
            self._arrivals[flat] += 1
            if self._arrivals[flat] >= 0:
                del self._arrivals[flat]
                if self._buffers.is_written(flat):
                    self._schedule.reduce(flat)
        return None if gradient is None else (None,)

    def _end(self) -> None:
        for flat in self._buffers.unreduced():
            if self._buffers.is_written(flat):
                self._schedule.reduce(flat)
        must_settle = self._must_settle
        self._reset()
        self._schedule.end_pass()
        if must_settle:
            self._schedule.ask(Kind.SETTLE, "ending a backward pass", self._schedule.across_groups)
            settled, self._settled = self._settled, []
            for weight in settled:
                for hook in list((private.post_accumulate_hooks(weight.param) or {}).values()):
                    hook(weight.param)

    def _settle(self, used: int, across_groups: bool) -> None:
        weights = self._buffers.settle(used, across_groups=across_groups)
        if weights:
            weights[0].param.piece.context.note_write()
        self._settled = weights

    def _recover(self) -> None:
        """The user caught an exception from backward."""
        had_gradients = self._must_settle
        self._reset()
        self._buffers.discard()
        if had_gradients:
            self._schedule.ask(Kind.BROKEN, "going on after a failed backward pass")
            self._buffers.settle(0, across_groups=False)

    def _reset(self) -> None:
        self._ending, self._must_settle = None, False
        self._arrivals.clear()
        while self._held_back:
            hooks, contents = self._held_back.pop()
            hooks.update(contents)


class Link(torch.autograd.Function):
    """Joins weights that were lent to a call to their parameters at rest."""

    @staticmethod
    def forward(ctx: Any, backward: Backward, weights: list[Weight], lent: list[torch.Tensor], *params: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.engine, ctx.weights, ctx.lent_from = backward, weights, params
        return tuple(lent)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        passed_on: list[torch.Tensor | None] = []
        for weight, gradient in zip(ctx.weights, gradients, strict=True):
            if gradient is not None and ctx.engine.takes(weight):
                ctx.engine.deposit(weight, gradient)
                gradient = None
            passed_on.append(gradient)
        return None, None, None, *passed_on
