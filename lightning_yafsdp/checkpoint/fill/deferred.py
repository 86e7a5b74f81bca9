"""Tensors that note what is done to them instead of holding values. See "Recipes" in this package's `__init__.py`.

A deferred tensor reports the device that was asked for, not meta, because `nn.init`, transformers and peft all skip
their initialisation on meta. And it can do whatever a real one can: an operator that can't be noted runs on values
computed on the spot, and if it writes, the tensor *settles* into real memory.
"""

import copy
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import nn

from lightning_yafsdp.checkpoint.fill.recipe import History, Layout, Recipe
from lightning_yafsdp.tensor.private import IS_PARAMETER, make_wrapper, no_torch_function
from lightning_yafsdp.tensor.sharded import Sharded, users_attributes

_META = torch.device("meta")


@dataclass(eq=False, slots=True)
class Backing:
    """What a deferred tensor shares with its views: a history or, once it has settled, a storage."""

    content: History | torch.UntypedStorage


class Deferred(torch.Tensor):
    """A tensor with a recipe in place of its values."""

    backing: Backing
    _device: torch.device

    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls, backing: Backing, layout: Layout, device: torch.device) -> "Deferred":
        # Underneath it is a meta tensor. Otherwise torch would let `real.data = deferred` adopt a null pointer.
        tensor = make_wrapper(
            cls, layout.shape, layout.stride, layout.offset, dtype=layout.dtype, device=_META, dispatch_device=True
        )
        tensor.backing, tensor._device = backing, device
        return tensor

    @classmethod
    def blank(cls, like: torch.Tensor) -> "Deferred":
        meta = torch.empty(like.shape, dtype=like.dtype, device="meta")
        return cls(Backing(History(meta.nbytes, blank=True)), Layout.of(meta), torch.device("cpu"))

    @classmethod
    def following(cls, recipe: Recipe, device: torch.device) -> "Deferred":
        assert recipe.count == len(recipe.history.steps)
        return cls(Backing(recipe.history), recipe.layout, device)

    @classmethod
    def settled(cls, tensor: torch.Tensor) -> "Deferred":
        return cls(Backing(tensor.untyped_storage()), Layout.of(tensor), tensor.device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.prim.device.default:
            return args[0]._device
        from lightning_yafsdp.checkpoint.fill.recording import Call  # That module is built on this one.

        return Call(func, args, kwargs or {}, building=False).dispatch()

    def recipe(self) -> Recipe | None:
        """How to compute the present value, unless the tensor has settled."""
        content = self.backing.content
        return Recipe(content, len(content.steps), Layout.of(self)) if isinstance(content, History) else None

    def value(self) -> torch.Tensor:
        """The values, to read."""
        recipe = self.recipe()
        return recipe.compute().to(self.device) if recipe else self.settle()

    def settle(self) -> torch.Tensor:
        """Give this tensor and its views real memory from now on, and return a plain tensor on it."""
        if recipe := self.recipe():
            self.backing.content = recipe.compute().untyped_storage().to(device=self.device)
        assert isinstance(self.backing.content, torch.UntypedStorage)
        return Layout.of(self).over(self.backing.content)

    def assign(self, recipe: Recipe) -> None:
        """Take the value of a recipe that nothing else uses."""
        content = self.backing.content
        if isinstance(content, History) and Layout.of(self) == recipe.layout and recipe.layout.covers(content.nbytes):
            self.backing.content = recipe.history
        else:
            self.detach().copy_(Deferred.following(recipe, self.device))

    # What follows reaches a tensor's memory without passing through the dispatcher.

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, tensor: torch.Tensor) -> None:
        if not isinstance(tensor, Deferred):
            tensor = Deferred.settled(tensor)
        torch.Tensor.data.__set__(self, tensor)  # type: ignore[attr-defined]
        self.backing, self._device = tensor.backing, tensor._device

    def tolist(self) -> Any:
        return self.value().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.settle().numpy(force=force)

    def data_ptr(self) -> int:
        return self.settle().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.settle().untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.settle().__dlpack__(*args, **kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Deferred(shape={tuple(self.shape)}, dtype={self.dtype})" if self.recipe() else repr(self.settle())

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return _wear(self.detach().clone(), *copy.deepcopy(_outfit(self), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A pickled module must stay small, but a saved state_dict must open without this package.
        if isinstance(self, nn.Parameter):
            return _reduce_to_recipe(self)
        return dress(self.value(), like=self).__reduce_ex__(protocol)


def dress(tensor: torch.Tensor, *, like: torch.Tensor) -> torch.Tensor:
    """Make a tensor a parameter if the other is one, with the other's `requires_grad` and attributes."""
    return _wear(tensor, *_outfit(like))


def _outfit(tensor: torch.Tensor) -> tuple[bool, bool, dict[str, Any]]:
    ours = ("backing", "_device", IS_PARAMETER) if isinstance(tensor, Deferred) else ()
    attributes = users_attributes(tensor) if isinstance(tensor, Sharded) else vars(tensor)
    kept = {name: value for name, value in attributes.items() if name not in ours}
    return isinstance(tensor, nn.Parameter), tensor.requires_grad, kept


def _wear(tensor: torch.Tensor, is_parameter: bool, requires_grad: bool, attributes: dict[str, Any]) -> torch.Tensor:
    tensor = nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _reduce_to_recipe(tensor: Deferred) -> Any:
    if tensor.recipe():
        return _unpickle, (tensor.backing, Layout.of(tensor), tensor.device, *_outfit(tensor))
    return _wear, (tensor.settle(), *_outfit(tensor))


def _unpickle(backing: Backing, layout: Layout, device: torch.device, *outfit: Any) -> torch.Tensor:
    return _wear(Deferred(backing, layout, device), *outfit)


# Tensors go to spawned ranks as shared memory, and that of a value computed on the spot would be gone too soon.
ForkingPickler.register(Deferred, _reduce_to_recipe)
