"""What a module holds in place of a parameter while it is called."""

from typing import Any

import torch
from torch import nn

from lightning_yafsdp.tensor import Sharded, private


def assign_data(plain: torch.Tensor, value: torch.Tensor) -> None:
    torch.Tensor.data.__set__(plain, value.whole() if isinstance(value, Sharded) else value)  # type: ignore[attr-defined]


class Lent(torch.Tensor):
    """A plain tensor to every operator. Writes through `.data` count as changes, so that they reach the shard, and what
    must outlast the call goes to the parameter."""

    __slots__ = ("at_rest",)  # Its `__dict__` is the parameter's.
    at_rest: torch.Tensor

    __torch_function__ = private.no_torch_function  # type: ignore[assignment]

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        assign_data(self, value)

    @property
    def grad(self) -> torch.Tensor | None:
        return self.at_rest.grad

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


class _Thaw(torch.autograd.Function):
    """Joins a tensor that was lent frozen to its parameter. In a list, so that it is not copied."""

    @staticmethod
    def forward(ctx: Any, lent: list[Lent], at_rest: torch.Tensor) -> Lent:
        return lent[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:  # type: ignore[override]
        return None, gradient
