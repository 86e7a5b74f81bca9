"""Optimizers step on the parameters at rest. Those known to be elementwise get the local ranges instead."""

from collections import defaultdict
from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer

from lightning_yafsdp.engine.private import steps_like
from lightning_yafsdp.tensor import Sharded

ELEMENTWISE = (
    *(optim.Adam, optim.SGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),  # AdamW is an Adam
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.Rprop, optim.ASGD),
)
# Their state that is one number for the whole parameter, even where the parameter is one number too.
_SCALAR_STATE = ("step", "mu_product", "eta", "mu")
# These hand whole tensors' memory to kernels of their own, or shard the state themselves.
_REFUSED_PACKAGES = ("bitsandbytes", "apex", "deepspeed", "transformer_engine", "torchao", "torch.distributed.optim")


def check_optimizer(optimizer: Optimizer) -> None:
    if not any(isinstance(param, Sharded) for group in optimizer.param_groups for param in group["params"]):
        return
    name = type(optimizer).__name__
    if isinstance(optimizer, optim.SparseAdam):
        raise ValueError(f"{name} needs sparse gradients, and sharded ones are dense. Use torch.optim.Adam.")
    if any(
        f"{cls.__module__}.".startswith(f"{package}.")
        for cls in type(optimizer).__mro__
        for package in _REFUSED_PACKAGES
    ):
        raise ValueError(
            f"The optimizer {name} works on the raw memory of whole tensors, or shards its own state, so it cannot "
            "step on sharded parameters. Use torch.optim.AdamW(fused=True): its state is 1/N per rank here."
        )


def is_elementwise(optimizer: Optimizer) -> bool:
    return not optimizer.defaults.get("differentiable") and any(steps_like(optimizer, stock) for stock in ELEMENTWISE)


def shard_state(optimizer: Optimizer) -> None:
    """Split like its parameter any state that has the parameter's shape: loaded, or made before sharding."""
    for param, entries in optimizer.state.items():
        if isinstance(param, Sharded) and isinstance(entries, dict):
            for key, value in entries.items():
                entries[key] = _fitted(key, value, param)


def split_like(param: Sharded, whole: torch.Tensor) -> Sharded:
    """A copy of this rank's range of a plain tensor, on the parameter's device."""
    return Sharded.like(param, param.piece.cut(whole.detach().to_dense()).to(param.device, copy=True))


def _fitted(key: str, value: Any, param: Sharded) -> Any:
    if isinstance(value, Sharded) and value.piece.span is param.piece.span and not value.is_view:
        return value
    if not isinstance(value, torch.Tensor) or value.shape != param.shape or (not value.ndim and key in _SCALAR_STATE):
        return value
    if isinstance(value, Sharded):
        old, piece = value.piece, param.piece
        if not value.is_view and old.context.shard_size == piece.context.shard_size and old.splits_like(piece):
            return Sharded.like(param, old.local.to(param.device))
        value = value.whole()
    return split_like(param, value)


class Unwrapped:
    """While it lasts, the optimizer holds plain, flat ranges, so that its step costs no Python dispatch."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._state = optimizer, optimizer.state
        self._params = [group["params"] for group in optimizer.param_groups]
        # Each sharded parameter, its range, the state that the optimizer sees, and a copy of that from before the step.
        self._lent: list[tuple[Sharded, torch.Tensor, dict[str, Any], dict[str, Any]]] = []
        self._local_state: dict[torch.Tensor, dict[str, Any]] = defaultdict(dict)
        groups = [[self._unwrap(p) for p in params if p.grad is not None] for params in self._params]
        optimizer.state = self._local_state  # type: ignore[assignment]
        for group, params in zip(optimizer.param_groups, groups, strict=True):
            group["params"] = params

    def restore(self) -> None:
        self._optimizer.state = self._state
        for group, params in zip(self._optimizer.param_groups, self._params, strict=False):
            group["params"] = params
        for param, local, entries, before in self._lent:
            local.grad = None
            for key, value in entries.items():
                if key not in before or value is not before[key]:
                    is_range = isinstance(value, torch.Tensor) and value.shape == local.shape
                    self._state[param][key] = Sharded.like(param, value) if is_range else value

    def _unwrap(self, param: torch.Tensor) -> torch.Tensor:
        if not isinstance(param, Sharded):
            self._local_state[param] = self._state[param]
            return param
        if param.piece.local in self._local_state:  # torch only warns of a parameter that a group lists twice.
            return param.piece.local
        local, ranges = param.piece.local, {}
        local.grad = _fitted("grad", param.grad, param).piece.local
        for key, value in (entries := self._state.get(param, {})).items():
            entries[key] = value = _fitted(key, value, param)
            ranges[key] = value.piece.local if isinstance(value, Sharded) else value
        self._local_state[local] = ranges
        self._lent.append((param, local, ranges, ranges.copy()))
        return local
