"""Notice that a load has changed what a sharded module is made of, and make it fit to be sharded again."""

import torch
from torch import nn

from lightning_yafsdp.tensor import Sharded
from lightning_yafsdp.tensor.piece import Piece
from lightning_yafsdp.tensor.private import become
from lightning_yafsdp.tensor.sharded import users_attributes


class Makeup:
    """Which object is in each place of a module: its submodules, parameters and buffers."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._parts = self._current()

    def has_changed(self) -> bool:
        now = self._current()
        return now.keys() != self._parts.keys() or any(part is not self._parts[name] for name, part in now.items())

    def _current(self) -> dict[str, object]:
        kinds = self._module.named_modules, self._module.named_parameters, self._module.named_buffers
        return {name: part for named in kinds for name, part in named(remove_duplicate=False)}


def admit_new_parameters(module: nn.Module) -> None:
    """Make ordinary parameters of those that were built from a checkpoint's tensor or a view of a sharded one.

    All ranks call this together.
    """
    owners: dict[Piece, str] = {}
    for name, param in module.named_parameters():
        if isinstance(param, Sharded) and owners.setdefault(param.piece, name) != name:
            raise ValueError(
                f"Loading the checkpoint made {name} share memory with the parameter {owners[param.piece]}. To tie "
                "weights, use the same Parameter in both places. If it is meant as a copy, `.clone()` it."
            )
        is_view = isinstance(param, Sharded) and param.is_view
        if is_view or type(param) is torch.Tensor:
            values = param.whole().clone() if isinstance(param, Sharded) else param.detach()
            become(param, nn.Parameter(values, param.requires_grad), users_attributes(param))
