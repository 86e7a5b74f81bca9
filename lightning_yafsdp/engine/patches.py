"""The patches of torch that the engine needs during a run. The table in lightning_yafsdp/patches.py has the reasons."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.engine.unsharded_param import UnshardedParam, sharded_param_of
from lightning_yafsdp.patches import Patch, Patches


def patch_torch_for_run() -> Patches:
    disable = torch.autograd.graph.disable_saved_tensors_hooks

    @contextmanager
    def disable_beneath_ours(message: str) -> Iterator[None]:
        """What is saved of a buffer without our hooks keeps its memory. See Note [Reusing the weight buffers]."""
        ours = []
        while compat.PassingPackHook.is_innermost():
            ours.append(compat.pop_saved_tensor_hooks())
        try:
            with disable(message):
                yield
        finally:
            for hooks in reversed(ours):
                compat.push_saved_tensor_hooks(*hooks)

    with Patches() as patches:
        patches.replace(Patch.DISABLE_SAVED_TENSOR_HOOKS, torch.autograd.graph, disable_beneath_ours)
        # Hand-written checkpointing keeps `self.parameters()`, runs the layer again later, and differentiates by those.
        patches.wrap(Patch.RUN_BACKWARD, torch.autograd, compat.mapping_backward_inputs(sharded_param_of))
        handle = nn.modules.module.register_module_parameter_registration_hook(_register_sharded_param)
        patches.add(Patch.PARAMETER_REGISTRATION, undo=handle.remove)
        return patches.pop_all()


def _register_sharded_param(module: nn.Module, key: str, value: Any) -> Any:
    """An unsharded parameter is unbound only from the places where it was bound."""
    is_new = isinstance(value, UnshardedParam) and compat.parameter_table(module).get(key) is not value
    return value.sharded_param if is_new else None
