"""The patches of torch that the engine needs during a run. The table in lightning_yafsdp/patches.py has the reasons."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.engine.backward import BackwardHooks
from lightning_yafsdp.engine.forward import LayerRunner
from lightning_yafsdp.engine.unsharded_param import UnshardedParam, sharded_param_of
from lightning_yafsdp.engine.user_collectives import UserCollectives
from lightning_yafsdp.engine.validation import traced_error
from lightning_yafsdp.patches import Patch, Patches
from lightning_yafsdp.tensor import ShardedTensor

_ZERO_MODULE = "torch.distributed.optim.zero_redundancy_optimizer"


def patch_torch_for_run(
    backward: BackwardHooks, user_collectives: UserCollectives, running_layers: list[LayerRunner]
) -> Patches:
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

    def checkpoint_with_weights(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(running_layers[-1].checkpointed(function) if running_layers else function, *args, **kwargs)

    def unwrap_if_zero(cls: type) -> None:
        if cls.__module__ == _ZERO_MODULE:
            run_patches.replace(Patch.ZERO_OPTIMIZER, cls, _become_plain_optimizer)

    with Patches() as patches:
        run_patches = patches.enter_context(Patches())
        for cls in torch.optim.Optimizer.__subclasses__():
            unwrap_if_zero(cls)
        patches.replace(Patch.NEW_OPTIMIZER_CLASS, torch.optim.Optimizer, classmethod(unwrap_if_zero))
        patches.wrap(Patch.CHECKPOINT, checkpoint, checkpoint_with_weights, name=compat.CHECKPOINT_SET_UP)
        patches.wrap(Patch.REENTRANT_CHECKPOINT, checkpoint.CheckpointFunction, checkpoint_with_weights)
        patches.replace(Patch.DISABLE_SAVED_TENSOR_HOOKS, torch.autograd.graph, disable_beneath_ours)
        # Hand-written checkpointing keeps `self.parameters()`, runs the layer again later, and differentiates by those.
        patches.wrap(
            Patch.RUN_BACKWARD, torch.autograd, compat.entering_backward(backward.note_start, sharded_param_of)
        )
        _keep_attributes_of_saved_tensors(patches)
        user_collectives.intercept(patches)
        if compat.script_compiler is not None:
            patches.wrap(Patch.SCRIPT_MODULE, compat.script_compiler, _script_unless_sharded)
        handle = nn.modules.module.register_module_parameter_registration_hook(_register_sharded_param)
        patches.add(Patch.PARAMETER_REGISTRATION, undo=handle.remove)
        return patches.pop_all()


def _keep_attributes_of_saved_tensors(patches: Patches) -> None:
    """Under saved-tensor hooks, autograd hands a custom backward new tensor objects."""
    context: Any = torch.autograd.function.BackwardCFunction
    save: Callable[..., None] = context.save_for_backward
    get_saved = context.saved_tensors.__get__

    def save_for_backward(ctx: Any, *tensors: Any) -> None:
        save(ctx, *tensors)
        if compat.PassingPackHook.is_innermost():
            plain = [(i, t) for i, t in enumerate(tensors) if type(t) in (torch.Tensor, nn.Parameter, UnshardedParam)]
            ctx.saved_attributes = {index: vars(tensor) for index, tensor in plain if vars(tensor)}

    def saved_tensors(ctx: Any) -> Any:
        tensors = get_saved(ctx)
        for index, attributes in getattr(ctx, "saved_attributes", {}).items():
            tensors[index].__dict__ = attributes
        return tensors

    patches.replace(Patch.SAVE_FOR_BACKWARD, context, save_for_backward)
    patches.replace(Patch.SAVED_TENSORS, context, property(saved_tensors))


def _become_plain_optimizer(
    self: Any,
    params: Any,
    optimizer_class: type[torch.optim.Optimizer],
    process_group: Any = None,
    parameters_as_bucket_view: bool = False,
    overlap_with_ddp: bool = False,
    **defaults: Any,
) -> None:
    if type(self).__module__ != _ZERO_MODULE:
        raise ValueError(
            f"{type(self).__name__} is a ZeroRedundancyOptimizer with code of its own, and the state is sharded "
            f"already. Derive it from {optimizer_class.__name__} instead. {SEE_COMPATIBILITY}"
        )
    plain = optimizer_class(params, **defaults)
    self.__class__, self.__dict__ = type(plain), vars(plain) | {"consolidate_state_dict": already_sharded}


def already_sharded(to: int = 0) -> None:
    """Stands for a ZeroRedundancyOptimizer's `consolidate_state_dict`. Any rank can read the sharded state."""


def _script_unless_sharded(create: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    for param in map(sharded_param_of, module.parameters()):
        if isinstance(param, ShardedTensor):
            raise traced_error(param.local_shard.origin)
    return create(module, *args, **kwargs)


def _register_sharded_param(module: nn.Module, key: str, value: Any) -> Any:
    """An unsharded parameter is unbound only from the places where it was bound."""
    is_new = isinstance(value, UnshardedParam) and compat.parameter_table(module).get(key) is not value
    return value.sharded_param if is_new else None
