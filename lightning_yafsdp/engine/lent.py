"""What a module holds in place of a parameter while it is called."""

import weakref
from typing import Any

import torch
from torch import nn

from lightning_yafsdp.tensor import private
from lightning_yafsdp.tensor.assignment import assign_data


class Lent(torch.Tensor):
    """A plain tensor to every operator. Writes through `.data` count as changes, so that they reach the shard, and what
    must outlast the call goes to the parameter."""

    __slots__ = ("aliases", "at_rest")  # Its `__dict__` is the parameter's.
    at_rest: torch.Tensor
    # What `.data` has handed out. Collectives and NumPy write to those without counting a version.
    aliases: tuple["weakref.ref[torch.Tensor]", ...]

    grad_fn = None  # Else modules would not accept it as a parameter. Autograd itself sees the link.

    __torch_function__ = private.no_torch_function  # type: ignore[assignment]

    @property
    def data(self) -> torch.Tensor:
        alias = self.detach()
        self.aliases += (weakref.ref(alias),)
        return alias

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        old = private.storage_id(self)
        assign_data(self, value)
        # The buffer is going to get the new values, and aliases must keep the old ones.
        for alias in (reference() for reference in self.aliases):
            if alias is not None and private.storage_id(alias) == old != private.storage_id(self):
                alias.data = alias.clone()

    @property
    def grad(self) -> torch.Tensor | None:
        # The compiler inspects its inputs' gradients down to their memory, which would gather them.
        return None if private.is_compiler_at_work() else self.at_rest.grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        self.at_rest.grad = value

    @property
    def requires_grad(self) -> bool:
        return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> "Lent":
        self.at_rest.requires_grad_(requires_grad)
        if not requires_grad:
            self.detach_()
        elif not self.requires_grad and not torch.is_inference_mode_enabled():
            with torch.enable_grad():
                _Thaw.apply([self], self.at_rest)
        return self

    def register_hook(self, hook: Any) -> Any:
        return self.at_rest.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        return self.at_rest.register_post_accumulate_grad_hook(hook)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def parameter_behind(tensor: Any) -> Any:
    """The parameter that a lent tensor stands for, also once autograd has saved and rebuilt it. Else the argument."""
    if isinstance(tensor, Lent):
        return tensor.at_rest
    params = getattr(getattr(tensor, "grad_fn", None), "lent_from", None)
    return tensor if params is None else params[tensor.output_nr]


class _Thaw(torch.autograd.Function):
    """Joins a tensor that was lent frozen to its parameter. In a list, so that it is not copied."""

    @staticmethod
    def forward(ctx: Any, lent: list[Lent], at_rest: torch.Tensor) -> Lent:
        ctx.lent_from = (at_rest,)
        return lent[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:  # type: ignore[override]
        return None, gradient
