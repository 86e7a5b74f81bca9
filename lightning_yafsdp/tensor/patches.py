"""The patches of torch that a ShardedTensor needs. They stay in force while any exists, which may be after the run."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.patches import Patch, Patches
from lightning_yafsdp.tensor.local_shard import ShardContext
from lightning_yafsdp.tensor.sharded import ShardedTensor


class _ActivePatches:
    """Applies the patches, and undoes them when it is garbage collected."""

    def __init__(self) -> None:
        patches = Patches()
        data = property(torch.Tensor.data.__get__, assign_data)  # type: ignore[attr-defined]
        patches.replace(Patch.PARAMETER_DATA, nn.Parameter, data)
        patches.add(Patch.TENSOR_DATA_CHECK, undo=compat.check_data_assignments(_refuse_sharded_data))
        stager = compat.dcp_stager()
        stage = getattr(stager, Patch.STAGE_TENSOR.name_in(stager))
        patches.replace(Patch.STAGE_TENSOR, stager, _staging_in_full(stage))
        for types in compat.foreach_type_lists:
            types.append(ShardedTensor)
            patches.add(Patch.FOREACH_TYPES, undo=partial(types.remove, ShardedTensor))
        weakref.finalize(self, patches.close).atexit = False


_active: weakref.WeakSet[_ActivePatches] = weakref.WeakSet()


def patch_torch_for(context: ShardContext) -> None:
    """Keep the patches in force while the context lives. Every ShardedTensor refers to its context."""
    context.patches = next(iter(_active), None) or _ActivePatches()
    _active.add(context.patches)


def assign_data(plain: torch.Tensor, value: torch.Tensor) -> None:
    """Do `plain.data = value`, with a full copy of the value if it is sharded."""
    full = value.unsharded() if isinstance(value, ShardedTensor) else value
    torch.Tensor.data.__set__(plain, full)  # type: ignore[attr-defined]


def _staging_in_full(stage: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def stage_in_full(stager: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if isinstance(tensor, ShardedTensor):
            return tensor.unsharded("dcp.async_save").cpu()
        return stage(stager, tensor, *args, **kwargs)

    return stage_in_full


def _refuse_sharded_data(target: torch.Tensor, value: torch.Tensor) -> None:
    if isinstance(value, ShardedTensor) and not isinstance(target, ShardedTensor):
        raise RuntimeError(
            f"A plain tensor's `.data` cannot be set to one that is sharded like {value.local_shard.origin}. "
            "Write `tensor.copy_(value)`, or assign `copy.deepcopy(value)`, which is a full copy. "
            f"{SEE_COMPATIBILITY}"
        )
