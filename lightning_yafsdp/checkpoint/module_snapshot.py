"""Detect that a load has added or replaced parts of a sharded module, and prepare the module to be sharded again."""

import torch
from torch import nn

from lightning_yafsdp._torch_compat import swap_contents
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.local_shard import LocalShard
from lightning_yafsdp.tensor.sharded import user_attributes


class ModuleSnapshot:
    """Records which object each submodule, parameter and buffer name of a module refers to."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._parts = self._current()

    def has_changed(self) -> bool:
        now = self._current()
        return now.keys() != self._parts.keys() or any(part is not self._parts[name] for name, part in now.items())

    def _current(self) -> dict[str, object]:
        kinds = self._module.named_modules, self._module.named_parameters, self._module.named_buffers
        return {name: part for named in kinds for name, part in named(remove_duplicate=False)}


def make_parameters_plain(module: nn.Module) -> None:
    """Turn the parameters that were built from a checkpoint's tensor or a sharded tensor's view into plain ones.

    All ranks call this together.
    """
    owners: dict[LocalShard, str] = {}
    for name, param in module.named_parameters():
        if isinstance(param, ShardedTensor) and owners.setdefault(param.local_shard, name) != name:
            raise ValueError(
                f"Loading the checkpoint made {name} share memory with the parameter {owners[param.local_shard]}. "
                "To tie weights, use the same Parameter in both places. If it is meant as a copy, `.clone()` it."
            )
        is_view = isinstance(param, ShardedTensor) and param.is_view
        if is_view or type(param) is torch.Tensor:
            values = param.unsharded().clone() if isinstance(param, ShardedTensor) else param.detach()
            swap_contents(param, nn.Parameter(values, param.requires_grad), user_attributes(param))
