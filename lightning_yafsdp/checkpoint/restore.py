"""Load a checkpoint dictionary into a sharded module and its optimizers. Each rank reads only its local shards."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_yafsdp._torch_compat import has_load_hooks, loading_code_of, tree_map_only, tree_map_with_path
from lightning_yafsdp.checkpoint.lazy import LazyTensor
from lightning_yafsdp.engine.optimizer_state import shard_state, sharded_state, span_of_state, state_tensor
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.subclasses import inner_tensors, is_wrapper, map_inner


def load_module(module: torch.nn.Module, state: Mapping[str, Any], strict: bool) -> None:
    _check_state_dict(module, state, strict)
    with reading_local_shards():
        module.load_state_dict(state, strict=strict)


def reading_local_shards() -> AbstractContextManager[Any]:
    """In this block, a copy from a checkpoint's tensor to a sharded one reads only what this rank holds."""
    return _InterceptCopies(skip=False)


def load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    params = (param for group in optimizer.param_groups for param in group["params"])
    contexts = {param.local_shard.context for param in params if isinstance(param, ShardedTensor)}
    local = _shard_optimizer_state(optimizer, saved)
    try:
        for context in contexts:
            context.is_loading_state = True
        optimizer.load_state_dict(local)
    finally:
        for context in contexts:
            context.is_loading_state = False
    # This shards the state of scalar parameters, and any tensor that the optimizer itself has unsharded.
    shard_state(optimizer)


def _check_state_dict(module: torch.nn.Module, state: Mapping[str, Any], strict: bool) -> None:
    """Raise the error that `load_state_dict` would raise, before it has changed the weights that do match."""
    # Custom loading code may change the checkpoint or the module, so it must run only once.
    if any(map(_has_own_loading_code, module.modules())):
        return
    own = {key: getattr(value, "shape", None) for key, value in module.state_dict().items()}
    saved = {key: getattr(value, "shape", None) for key, value in state.items()}
    if own != saved:
        # Only the module knows whether the difference matters, so do a dry run that copies nothing.
        with _InterceptCopies(skip=True):
            module.load_state_dict(copy.copy(state), strict=strict)


def _has_own_loading_code(module: torch.nn.Module) -> bool:
    packages = {str(getattr(method, "__module__", "")).partition(".")[0] for method in loading_code_of(module)}
    return has_load_hooks(module) or not packages <= {"torch", "torchmetrics"}


def _shard_optimizer_state(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Reduce a saved state to this rank's shards, because `load_state_dict` moves all that it gets to the device."""
    if not {"state", "param_groups"} <= saved.keys():  # This is an optimizer wrapper with its own format.
        return dict(_read_lazy_tensors(saved))
    params = [param for group in optimizer.param_groups for param in group["params"]]
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    by_number = dict(zip(numbers, params, strict=False))  # load_state_dict refuses groups that differ.
    # torch's converter for checkpoint folders turns the numbers into strings.
    by_string = {str(number): number for number in numbers}
    state = {by_string.get(key, key): value for key, value in saved["state"].items()}
    local = {number: _shard_param_state(by_number.get(number), value) for number, value in state.items()}
    return {key: local if key == "state" else _read_lazy_tensors(value) for key, value in saved.items()}


def _shard_param_state(param: torch.Tensor | None, state: Any) -> Any:
    """Shard the state tensors that follow the parameter's elements, and read the others in full."""
    if not isinstance(param, ShardedTensor):
        return _read_lazy_tensors(state)

    def shard(key: str, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor) or isinstance(tensor, ShardedTensor):
            return tensor
        if is_wrapper(tensor):
            return sharded_state(param, key, map_inner(tensor, lambda name, inner: shard(f"{key}.{name}", inner)))
        if (span := span_of_state(param, key, tensor)) is None:
            return _read_lazy_tensors(tensor)
        if span is not None and isinstance(tensor, LazyTensor):
            local = tensor.elements(span.of(param.local_shard.context.shard_rank)).to(param.device)
            return state_tensor(param, local, span, tensor.shape)
        return sharded_state(param, key, tensor)

    return tree_map_with_path(lambda path, leaf: shard(getattr(path[-1], "key", "") if path else "", leaf), state)


def _read_for(target: Any, source: Any) -> Any:
    """Read the elements of `source` that this rank holds of `target`."""
    if is_wrapper(source) and is_wrapper(target):
        parts = dict(inner_tensors(target))
        return map_inner(source, lambda name, inner: _read_for(parts.get(name), inner))
    if not isinstance(source, LazyTensor):
        return source
    if isinstance(target, ShardedTensor) and not target.is_view and target.shape == source.shape:
        return ShardedTensor.like(target, source.elements(target.local_shard.held).to(target.device))
    return source.read_full()


def _read_lazy_tensors(value: Any) -> Any:
    return tree_map_only(LazyTensor, LazyTensor.read_full, value)


class _InterceptCopies(TorchFunctionMode):
    """Intercepts the `copy_` calls of `load_state_dict`, to read only the local shard or to skip the copy.

    Working at this level lets the modules' own loading code and hooks run as usual.
    """

    def __init__(self, *, skip: bool) -> None:
        super().__init__()
        self._skip = skip

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and len(args) > 1:
            target, source, *rest = args
            if self._skip:
                return target
            args = (target, _read_for(target, source), *rest)
        return func(*args, **(kwargs or {}))
