"""The strategy's own collectives. Each first serves the ranks that still need this one, unless this one has failed."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from typing_extensions import override

from lightning_yafsdp.checkpointing import Checkpointing
from lightning_yafsdp.comm.network import Network
from lightning_yafsdp.comm.roll_call import roll_call
from lightning_yafsdp.comm.votes import Kind
from lightning_yafsdp.engine.engine import Engine
from lightning_yafsdp.failure import Failure
from lightning_yafsdp.options import Options
from lightning_yafsdp.tensor import Sharded
from lightning_yafsdp.trainer_hooks import is_interrupted

T = TypeVar("T")


class MeetingStrategy(DDPStrategy):
    """The base of `YaFSDPStrategy`, which sets these attributes."""

    _options: Options
    _checkpointing: Checkpointing
    _network: Network | None
    _engine: Engine | None
    _failure: Failure | None

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._network is None and dist.is_initialized() and self._is_in_step():
            roll_call("at a barrier", self._options.timeout.total_seconds())
        self._collective("at a barrier", partial(super().barrier, *args, **kwargs), alone=None)

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._collective("calling broadcast", partial(super().broadcast, obj, src), alone=obj)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        label = "calling reduce, as `self.log(sync_dist=True)` does"
        return self._collective(label, partial(super().reduce, tensor, group, reduce_op), alone=tensor, group=group)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        tensor = tensor.whole() if isinstance(tensor, Sharded) else tensor
        gather = partial(super().all_gather, tensor, group, sync_grads)
        return self._collective("calling all_gather", gather, alone=tensor[None], group=group)

    def _collective(self, label: str, run: Callable[[], T], *, alone: T, group: Any = None) -> T:
        """`alone` is the result if the other ranks will not come. See Note [Saving after an exception]."""
        if self._is_in_step():
            with self._guarded("a collective"):
                self._meet(label, group)
                return run()
        return alone

    def _meet(self, label: str, group: Any = None) -> None:
        if self._engine is not None and (self._failure is None or self._failure.is_orderly):
            everyone = group is None or group is dist.group.WORLD
            self._engine.drain(Kind.MEETING if everyone else Kind.LOOP_END, label)

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._fail(exception)

    def _fail(self, error: BaseException | None, orderly: bool = False) -> None:
        if self._failure is None:
            step = self.lightning_module.global_step if self.lightning_module is not None else 0
            watch = self._network.watch if self._network else None
            self._failure = Failure(watch, self._engine.updates if self._engine else None, step, orderly=orderly)
        if self._network is not None and not self._failure.is_orderly:
            if self._engine is not None and self._network.uses_nccl:
                # Other ranks may have queued the rest of the agreed collectives, and can finish only if this one does.
                with suppress(Exception):
                    self._engine.schedule.end_pass()
            if self._checkpointing.is_busy:
                self._network.pulse.start()
            self._network.watch.announce(error)
            self._failure.wait_for_device(self._network)

    def _is_in_step(self) -> bool:
        module = self.lightning_module
        if self._failure is None and module is not None and is_interrupted(module):
            self._fail(sys.exception())
        return self._failure is None or self._failure.allows_collectives()

    def _guarded(self, what: str) -> AbstractContextManager[None]:
        return nullcontext() if self._failure is None else self._failure.staying_visible(what)
