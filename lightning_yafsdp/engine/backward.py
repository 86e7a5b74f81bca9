"""The backward pass: move each gradient into its buffer, reduce-scatter each flat parameter, and finalize."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.comm.negotiation import RequestKind
from lightning_yafsdp.engine.grad_buffers import GradBuffers
from lightning_yafsdp.engine.remote_ops import WidenGradients
from lightning_yafsdp.engine.scheduler import Phase, Scheduler
from lightning_yafsdp.engine.state import FlatParam, ParamState, ShardedModelState
from lightning_yafsdp.engine.validation import wrong_thread_error
from lightning_yafsdp.tensor import ShardedTensor, provenance


def current_phase() -> Phase:
    if not compat.in_backward():
        return Phase.FORWARD
    return Phase.BACKWARD if compat.backward_fills_all_grads() else Phase.PARTIAL_BACKWARD


class PostBackwardFunction(torch.autograd.Function):
    """Connects the unsharded tensors of one call to their sharded parameters, and takes their gradients.

    The tensors come in a list, so that autograd attaches this node to them and does not make new ones.
    """

    @staticmethod
    def forward(ctx: Any, hooks: "BackwardHooks", params: list[ParamState], unsharded: list[Any], *sharded: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.hooks, ctx.params, ctx.sharded_params = hooks, params, sharded
        return tuple(unsharded)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        return None, None, None, *ctx.hooks.take_gradients(ctx.params, grads)


_apply_post_backward = compat.direct_apply(PostBackwardFunction)


class BackwardHooks:
    """Follows the backward passes of one run."""

    def __init__(self, state: ShardedModelState, grads: GradBuffers, scheduler: Scheduler) -> None:
        self._grads, self._scheduler = grads, scheduler
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._refusal: str | None = None  # Once it is set, every entry to the engine raises it.
        self._is_trainers_pass = self._creates_graph = False
        self.averages_next_pass = False  # DDP does that after a forward pass through its wrapper.
        self.passes = 0  # that have given this rank gradients
        self._local_loss: provenance.Fingerprint | None = None  # See `note_start`.
        # Autograd holds the callback that ends the current pass, and drops it without a call if the pass raises.
        self._final_callback: weakref.ref[Callable[[], None]] | None = None
        self._tracked: int | None = None  # the backward pass that was seen last, while it runs
        self._phase = Phase.BACKWARD  # of that pass
        self._must_finalize = False
        self._missing_grads: dict[FlatParam, int] = {}
        self._deferred_hooks: list[tuple[dict[int, Any], dict[int, Any]]] = []
        self._accumulators = [
            self._hook_accumulator(param)
            for param in state.params
            if param.sharded.is_floating_point() or param.sharded.is_complex()
        ]

    def is_on_training_thread(self) -> bool:
        """On a GPU, autograd runs backward on a thread of its own, while the training thread waits."""
        return (threading.get_ident() == self._thread or compat.in_backward()) and os.getpid() == self._process

    def track_backward_pass(self, used: str = "a sharded tensor") -> Phase:
        """Call this first wherever the model or the user enters the engine. It returns `current_phase()`.

        Autograd announces neither the start of a backward pass nor its failure. So this cleans up after a pass that
        has raised, and queues the final callback of a pass that has just started.
        """
        if (task := compat.graph_task_id()) == self._tracked and self._refusal is None:
            return self._phase
        in_backward = task != -1
        if self._refusal is None and not in_backward and not self.is_on_training_thread():
            self._refusal = wrong_thread_error(used, is_forked=os.getpid() != self._process)
        if self._refusal is not None:
            raise RuntimeError(f"{self._refusal} {SEE_COMPATIBILITY}")
        if self._final_callback is not None and (not in_backward or self._final_callback() is None):
            self._recover_from_failed_pass()
        if in_backward and self._final_callback is None:
            callback = partial(self._on_backward_end)  # a new object, which only autograd holds
            self._final_callback = weakref.ref(callback)
            compat.after_backward(callback)
        if not in_backward:
            return Phase.FORWARD
        self._tracked, self._phase = task, current_phase()
        return self._phase

    def note_start(self, outputs: Sequence[Any], grads: Sequence[Any], create_graph: bool) -> None:
        """DDP does not average a pass that the user starts with `loss.backward()`. Here every pass is averaged, which
        is the same only if all ranks have the same loss."""
        if not compat.in_backward():
            self._scheduler.in_training_pass = self._is_trainers_pass or self.averages_next_pass
            self._local_loss, self._creates_graph, self.averages_next_pass = None, create_graph, False
            if not self._scheduler.in_training_pass:
                plain = (t for t in (*outputs, *grads) if type(t) is torch.Tensor and not t.is_meta)
                self._local_loss = provenance.combine(map(provenance.of_plain, plain)).fingerprint

    def average_next_pass_through(self, output: Any, *, all_reduce: bool) -> None:
        """Do for one of several models what its DDP wrapper does after a forward pass. Another model's backward pass
        may come first. If any model of a pass all-reduces between replicas, all do."""
        is_pending, self.averages_next_pass = True, True

        def note(_: torch.Tensor) -> None:
            nonlocal is_pending
            if is_pending and current_phase() is Phase.BACKWARD:
                is_pending, self._local_loss, self._scheduler.in_training_pass = False, None, True
                self._scheduler.all_reduce_grads |= all_reduce

        self._scheduler.all_reduce_grads |= all_reduce
        for tensor in _tensors_in(output, depth=3):
            if tensor.grad_fn is not None:
                tensor.register_hook(note)

    @contextmanager
    def finalizing_after(self, loss: torch.Tensor, *, averaged: bool = True) -> Iterator[None]:
        """Finalize when the backward pass of `loss` ends, even if it gives this rank no gradient."""

        def start(_: torch.Tensor) -> None:
            self.track_backward_pass()
            self._must_finalize = True

        handle = loss.register_hook(start) if loss.requires_grad else None
        self._is_trainers_pass = averaged
        try:
            yield
        finally:
            self._is_trainers_pass = self._scheduler.in_training_pass = False
            if handle is not None:
                handle.remove()

    def connect(self, unsharded: dict[ParamState, torch.Tensor]) -> None:
        """Give the tensors one autograd node, which passes their gradients to their parameters."""
        if torch.is_inference_mode_enabled():
            return
        arguments = self, list(unsharded), list(unsharded.values()), *[param.sharded for param in unsharded]
        if torch.is_grad_enabled():
            _apply_post_backward(*arguments)
        else:
            with torch.enable_grad():  # The layer may enable gradients itself.
                _apply_post_backward(*arguments)

    def may_bypass_autograd(self, param: ParamState) -> bool:
        """Whether a gradient may go straight to the buffer. If not, autograd or the user's hooks must see it first."""
        return self.track_backward_pass() is Phase.BACKWARD and not compat.gradient_hooks(param.sharded)

    def expect_gradients(self) -> None:
        """Finalize this pass, even if its only gradients are those that other ranks compute for this one."""
        self._must_finalize = True

    def take_gradients(self, params: list[ParamState], grads: Sequence[Any]) -> Sequence[torch.Tensor | None]:
        """Move those gradients to the buffer that may bypass autograd. Return the others, with None for those."""
        if self.track_backward_pass() is not Phase.BACKWARD:
            return grads
        passed_on: list[torch.Tensor | None] = [None] * len(grads)
        for position, (param, grad) in enumerate(zip(params, grads, strict=True)):
            if grad is None or compat.gradient_hooks(param.sharded):
                passed_on[position] = grad
            else:
                self.accumulate_grad(param, grad)
        return passed_on

    def accumulate_grad(self, param: ParamState, grad: torch.Tensor) -> None:
        """Copy or add this rank's full gradient to the buffer."""
        if not param.sharded.requires_grad:  # It was frozen after the forward pass.
            return
        if type(grad) is not torch.Tensor or grad.requires_grad:
            grad = grad.unsharded() if isinstance(grad, ShardedTensor) else grad.detach()
        destination, add = self.acquire_grad_buffer(param, grad.dtype)
        if add:
            destination.add_(grad)
        else:
            destination.zero_().add_(grad) if grad.is_sparse else destination.copy_(grad)

    def acquire_grad_buffer(self, param: ParamState, dtype: torch.dtype) -> tuple[torch.Tensor, bool]:
        """Return where to write the parameter's gradient of this dtype, and whether to add to what is there.

        If another unit's gradients are still in that buffer, they are reduce-scattered first.
        """
        self._must_finalize = True
        if (destination := self._grads.next_destination(param, dtype)) is not None:
            return destination, False
        if self._grads.must_widen(param, dtype):
            index = param.flat.index
            self._scheduler.run_remote(f"widening the gradients of flat parameter {index}", WidenGradients(index))
        while (occupant := self._grads.occupant(param.flat)) is not None:
            self._scheduler.reduce_scatter(occupant)
        return self._grads.destination(param)

    def _hook_accumulator(self, param: ParamState) -> tuple[Any, Any]:
        """Autograd runs a parameter's AccumulateGrad node once all its gradients are in, even if they went straight to
        the buffer. It keeps that node only while someone holds it, so this returns it with the hook's handle."""
        tensor, trainable = param.sharded, param.sharded.requires_grad
        node = torch.autograd.graph.get_gradient_edge(tensor.requires_grad_()).node
        tensor.requires_grad_(trainable)
        return node, node.register_prehook(partial(self._on_grad_complete, param))

    def _on_grad_complete(self, param: ParamState, grads: Sequence[torch.Tensor | None]) -> tuple[None] | None:
        flat, (grad,) = param.flat, grads
        if grad is not None:  # It did not bypass autograd.
            self.track_backward_pass()
            self.accumulate_grad(param, grad)
        if hooks := compat.post_accumulate_hooks(param.sharded):  # They must wait until there is a `.grad`.
            self.track_backward_pass()
            self._deferred_hooks.append((hooks, dict(hooks)))
            hooks.clear()
        if not flat.unit.is_root:  # The root unit is reduce-scattered once, when the pass is finalized.
            missing = self._missing_grads.pop(flat, 0) or sum([other.sharded.requires_grad for other in flat.params])
            if missing > 1:
                self._missing_grads[flat] = missing - 1
            elif self._grads.is_written(flat):
                self._scheduler.reduce_scatter(flat)
        return None if grad is None else (None,)  # Autograd itself accumulates nothing.

    def _on_backward_end(self) -> None:
        for flat in self._grads.unreduced():  # Some of their parameters were unused.
            if self._grads.is_written(flat):
                self._scheduler.reduce_scatter(flat)
        must_finalize = self._must_finalize
        self.passes += must_finalize
        self._reset()
        self._scheduler.end_pass()
        assigned = self._scheduler.agree_on_backward_end(self._local_loss) if must_finalize else []
        self._scheduler.in_training_pass = self._is_trainers_pass
        for param in assigned:
            if self._creates_graph:
                _NoHigherDerivative.attach(param)
            for hook in list((compat.post_accumulate_hooks(param.sharded) or {}).values()):
                hook(param.sharded)

    def _recover_from_failed_pass(self) -> None:
        """The user has caught an exception from backward."""
        had_grads = self._must_finalize
        self._reset()
        self._grads.discard()
        if had_grads:
            self._scheduler.request(RequestKind.BACKWARD_FAILED, "going on after a failed backward pass")
            self._grads.finalize_backward(0, all_reduce=False)

    def _reset(self) -> None:
        self._final_callback, self._tracked, self._must_finalize = None, None, False
        self._missing_grads.clear()
        while self._deferred_hooks:
            hooks, contents = self._deferred_hooks.pop()
            hooks.update(contents)

    def close(self) -> None:
        for _, handle in self._accumulators:
            handle.remove()
        self._accumulators.clear()
        self._reset()
        self._refusal = "This graph was built during a run that has ended. Run forward again."


def _tensors_in(output: Any, *, depth: int) -> Iterator[torch.Tensor]:
    """Search containers, and the attributes of objects such as dataclasses and distributions."""
    for leaf in compat.tree_leaves(output):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif depth and not isinstance(leaf, torch.nn.Module):
            yield from _tensors_in(list(getattr(leaf, "__dict__", {}).values()), depth=depth - 1)


class _NoHigherDerivative(torch.autograd.Function):
    """A reduce-scattered gradient has no graph. Without this node, autograd would silently treat it as a constant."""

    @classmethod
    def attach(cls, param: ParamState) -> None:
        grad: Any = param.sharded.grad
        with torch.enable_grad():
            param.sharded.grad = cls.apply([grad.detach()], param.name, param.sharded)

    @staticmethod
    def forward(ctx: Any, grad: list[torch.Tensor], name: str, param: torch.Tensor) -> torch.Tensor:
        ctx.param_name = name
        return grad[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(
            f"{ctx.param_name}.grad is the mean over all ranks, and cannot be differentiated. Get this rank's gradient "
            f"from `torch.autograd.grad(loss, params, create_graph=True)` instead. {SEE_COMPATIBILITY}"
        )
