"""The models that a Fabric program has set up, and the steps of its loop.

Note [Steps under Fabric]
One engine runs all models, so that they share its buffers and its order of collectives. Setting up another model shards
them all again. Fabric has no hooks around a batch. So a step begins with the first forward pass with gradients since
the last backward pass or optimizer step, and ends with the next optimizer step, or else when the next one begins.

DDP needs all ranks at a forward pass only to broadcast buffers, and lets them differ otherwise. So the ranks meet at
the start of a step only for that, or to measure the step for `memory_budget`.
"""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.engine import module_buffers
from lightning_yafsdp.engine.engine import Engine
from lightning_yafsdp.options import RunSettings
from lightning_yafsdp.plan.layers import Models
from lightning_yafsdp.runtime import Runtime


class ShardedModels:
    """See Note [Steps under Fabric]."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.optimizer_steps = runtime, 0
        self._root = Models()
        self._wrappers: weakref.WeakValueDictionary[str, ModelWrapper] = weakref.WeakValueDictionary()
        self._count = 0  # of the models so far
        self._passes_before_step: int | None = None  # the count of backward passes, while a step is under way

    def __reduce__(self) -> Any:
        """A copy is no part of the run."""
        return ShardedModels, (self.runtime,)

    def add(self, module: nn.Module, settings: RunSettings) -> "ModelWrapper":
        """Shard one more model, on all ranks together."""
        self.end_step()
        self._forget_unused()
        self._count += 1
        self._root[name := "model" if self._count == 1 else f"model{self._count}"] = module
        compat.inherit_ignored_by_ddp(self._root)
        engine = self.runtime.shard(self._root, settings, (), prepare=lambda _: None, convert=lambda _: None)
        buffers = module_buffers.track(module, engine.comm) if self.runtime.options.broadcast_buffers else None
        engine.broadcast_module_buffers(buffers)
        self._wrappers[name] = wrapper = ModelWrapper(module, self, buffers)
        return wrapper

    @contextmanager
    def calling(self, engine: Engine, batch: Any, buffers: module_buffers.ModuleBuffers | None) -> Iterator[None]:
        """Enclose a forward pass, before which DDP would broadcast these buffers."""
        if self._passes_before_step not in (None, engine.backward.passes):
            self.end_step()
        if self._passes_before_step is None and torch.is_grad_enabled():
            self._passes_before_step, engine.scheduler.all_reduce_grads = engine.backward.passes, False
            engine.begin_step(batch, training=True, buffers=buffers, may_differ=True)
        else:
            if self._passes_before_step is None:
                engine.refresh()
            engine.broadcast_module_buffers(buffers)
        with engine.calling_model():
            yield

    def end_step(self) -> None:
        is_under_way, self._passes_before_step = self._passes_before_step is not None, None
        if is_under_way and (engine := self.runtime.engine) is not None:
            engine.scheduler.all_reduce_grads = True
            engine.end_training_batch(more_to_come=True)

    def _forget_unused(self) -> None:
        """A program may set up one model after another. Those that no rank uses any more must not take memory."""
        if self.runtime.engine is not None:
            gc.collect()
            own = tuple(name in self._wrappers for name in self._root)
            is_used = self.runtime.engine.scheduler.barrier("setting up another model", maxima=lambda: own).maxima
            for name in [name for name, used in zip(self._root, is_used, strict=True) if not used]:
                del self._root[name]


class ModelWrapper(nn.Module):
    """What Fabric gets in place of DistributedDataParallel."""

    def __init__(self, module: nn.Module, models: ShardedModels, buffers: module_buffers.ModuleBuffers | None) -> None:
        super().__init__()
        self.module, self._models, self._module_buffers = module, models, buffers
        self.require_backward_grad_sync = self._broadcasts_next = True

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_module_buffers": None}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        engine, trains = self._models.runtime.engine, torch.is_grad_enabled()
        if engine is None and trains and any(param.requires_grad for param in self.parameters()):
            raise RuntimeError(
                "This model is a copy, or its run has ended because another Fabric or Trainer has started. So its "
                f"gradients would not be averaged. Pass its `.module` to `fabric.setup` again. {SEE_COMPATIBILITY}"
            )
        if engine is None or compat.in_backward():
            return self.module(*args, **kwargs)
        buffers = self._module_buffers if self._broadcasts_next else None
        self._broadcasts_next = trains and self.require_backward_grad_sync
        with self._models.calling(engine, (args, kwargs), buffers):
            output = self.module(*args, **kwargs)
        if trains:
            engine.backward.average_next_pass_through(output, all_reduce=self.require_backward_grad_sync)
        return output

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """As under DDP, it is the forward pass that must be inside the block."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before
