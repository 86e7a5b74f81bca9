"""The tensor that a module holds in place of a sharded parameter during its layer's call."""

import weakref
from typing import Any

import torch
from torch import nn

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.tensor.patches import assign_data


class UnshardedParam(torch.Tensor):
    """A full parameter that views the weight buffer. To every operator it is a plain tensor.

    It notices writes through `.data`, so that they reach the shard. It passes `.grad`, `requires_grad` and hooks on to
    the sharded parameter, because those must outlast the call.
    """

    __slots__ = ("aliases", "sharded_param")  # Its `__dict__` is the parameter's.
    sharded_param: torch.Tensor
    # What `.data` has handed out. Collectives and NumPy write to those without counting a version.
    aliases: tuple["weakref.ref[torch.Tensor]", ...]

    grad_fn = None  # Modules accept only leaves as parameters. Autograd itself sees the real node.

    __torch_function__ = compat.no_torch_function  # type: ignore[assignment]

    @property
    def data(self) -> torch.Tensor:
        alias = self.detach()
        self.aliases += (weakref.ref(alias),)
        return alias

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        old = compat.storage_id(self)
        assign_data(self, value)
        # The buffer is going to get the new values, and aliases must keep the old ones.
        for alias in (reference() for reference in self.aliases):
            if alias is not None and compat.storage_id(alias) == old != compat.storage_id(self):
                alias.data = alias.clone()

    @property
    def grad(self) -> torch.Tensor | None:
        # The compiler inspects its inputs' gradients down to their memory, which would gather them.
        return None if compat.is_compiler_at_work() else self.sharded_param.grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        self.sharded_param.grad = value

    @property
    def requires_grad(self) -> bool:
        return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> "UnshardedParam":
        self.sharded_param.requires_grad_(requires_grad)
        if not requires_grad:
            self.detach_()
        elif not self.requires_grad and not torch.is_inference_mode_enabled():
            with torch.enable_grad():
                _Unfreeze.apply([self], self.sharded_param)
        return self

    def register_hook(self, hook: Any) -> Any:
        return self.sharded_param.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        return self.sharded_param.register_post_accumulate_grad_hook(hook)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def sharded_param_of(tensor: Any) -> Any:
    """Map an unsharded parameter to its sharded one, even after autograd has saved it. Return other tensors as is."""
    if isinstance(tensor, UnshardedParam):
        return tensor.sharded_param
    params = getattr(getattr(tensor, "grad_fn", None), "sharded_params", None)
    return tensor if params is None else params[tensor.output_nr]


class _Unfreeze(torch.autograd.Function):
    """Connects a tensor that was bound while frozen to its parameter. It comes in a list, so that it is not copied."""

    @staticmethod
    def forward(ctx: Any, unsharded: list[UnshardedParam], sharded_param: torch.Tensor) -> UnshardedParam:
        ctx.sharded_params = (sharded_param,)
        return unsharded[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:  # type: ignore[override]
        return None, gradient
