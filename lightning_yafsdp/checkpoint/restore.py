"""Put a loaded checkpoint into a sharded module and its optimizers, each rank reading only its own ranges."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_yafsdp.checkpoint.stored import Stored
from lightning_yafsdp.engine.optimizers import shard_state, split_like
from lightning_yafsdp.tensor import Sharded
from lightning_yafsdp.tensor.private import tree_map_only


def check_fit(module: torch.nn.Module, state: Mapping[str, Any], strict: bool) -> None:
    """Raise what `load_state_dict` would, before it has changed the weights that do fit."""
    if any(map(_has_own_loading_code, module.modules())):  # It may edit the checkpoint or the module, so it runs once.
        return
    own = {key: getattr(value, "shape", None) for key, value in module.state_dict().items()}
    saved = {key: getattr(value, "shape", None) for key, value in state.items()}
    if own != saved:
        # Only the module knows whether the difference matters, so rehearse.
        with _Copies(skip=True):
            module.load_state_dict(copy.copy(state), strict=strict)


def load_module(module: torch.nn.Module, state: Mapping[str, Any], strict: bool) -> None:
    with _Copies(skip=False):
        module.load_state_dict(state, strict=strict)


def load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    optimizer.load_state_dict(_cut_state(optimizer, saved))
    shard_state(optimizer)  # That of scalar parameters, and whatever the optimizer itself has made whole.


def _has_own_loading_code(module: torch.nn.Module) -> bool:
    methods = module.load_state_dict, module._load_from_state_dict, module.set_extra_state
    packages = {str(getattr(method, "__module__", "")).partition(".")[0] for method in methods}
    has_hooks = bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)
    return has_hooks or not packages <= {"torch", "torchmetrics"}


def _cut_state(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """`load_state_dict` moves all that it is given to the device, so it gets only this rank's ranges."""
    if not {"state", "param_groups"} <= saved.keys():  # A wrapper with a format of its own.
        return dict(tree_map_only(Stored, _whole, saved))
    params = [param for group in optimizer.param_groups for param in group["params"]]
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    by_number = dict(zip(numbers, params, strict=False))  # load_state_dict refuses groups that differ.
    # torch's converter for checkpoint folders turns the numbers into strings.
    spelled = {str(number): number for number in numbers}
    state = {spelled.get(key, key): value for key, value in saved["state"].items()}
    cut = {number: _cut(by_number.get(number), value) for number, value in state.items()}
    return {key: cut if key == "state" else tree_map_only(Stored, _whole, value) for key, value in saved.items()}


def _cut(param: torch.Tensor | None, state: Any) -> Any:
    def cut(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(param, Sharded) or not param.ndim or tensor.shape != param.shape:
            return _whole(tensor) if isinstance(tensor, Stored) else tensor
        if isinstance(tensor, Stored):
            return _read_like(param, tensor)
        return tensor if isinstance(tensor, Sharded) else split_like(param, tensor)

    return tree_map_only(torch.Tensor, cut, state)


def _read_like(param: Sharded, source: Stored) -> Sharded:
    return Sharded.like(param, source.elements(param.piece.held).to(param.device))


def _whole(tensor: Stored) -> torch.Tensor:
    return tensor.elements(range(tensor.numel())).view(tensor.shape)


class _Copies(TorchFunctionMode):
    """Steps into the `copy_` calls of `load_state_dict`, so that modules' own loading code and hooks still run."""

    def __init__(self, *, skip: bool) -> None:
        super().__init__()
        self._skip = skip

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and len(args) > 1:
            target, source, *rest = args
            if self._skip:
                return target
            if isinstance(source, Stored):
                by_range = isinstance(target, Sharded) and not target.is_view and target.shape == source.shape
                args = (target, _read_like(target, source) if by_range else _whole(source), *rest)
        return func(*args, **(kwargs or {}))
