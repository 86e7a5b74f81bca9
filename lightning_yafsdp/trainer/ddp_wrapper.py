"""What `trainer.model` is during a fit, for code that expects DistributedDataParallel there."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import nn

from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.runtime import Runtime


class DDPWrapper(nn.Module):
    """Has the members of DistributedDataParallel that training code uses. Any other attribute is the module's."""

    def __init__(self, module: nn.Module, runtime: Runtime) -> None:
        super().__init__()
        self.module, self._runtime = module, runtime
        self.no_sync: Callable[[], AbstractContextManager[None]] = runtime.no_sync

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.module(*args, **kwargs)
        if self._runtime.engine is not None and torch.is_grad_enabled():
            self._runtime.engine.backward.averages_next_pass = True
        return output

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":  # Copying and unpickling look for these.
                raise
            return getattr(self.module, name)

    @property
    def require_backward_grad_sync(self) -> bool:
        return self._runtime.engine is None or self._runtime.engine.scheduler.all_reduce_grads

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        if self._runtime.engine is not None:
            self._runtime.engine.scheduler.all_reduce_grads = value

    def register_comm_hook(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "`register_comm_hook` works on DDP's buckets, and gradients are reduce-scattered here without any. Leave "
            f"the hook out. To send less between nodes, use `shard_size`. {SEE_COMPATIBILITY}"
        )

    def join(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "`join` lets a rank stop early, but every optimizer step needs the shards of all ranks. Give all ranks the "
            f"same number of training batches, as DistributedSampler or `limit_train_batches` does. {SEE_COMPATIBILITY}"
        )
