"""Shards the averaged weights of Lightning's callbacks, which need no change for that."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.callbacks import StochasticWeightAveraging

from lightning_yafsdp.checkpoint.restore import reading_local_shards
from lightning_yafsdp.engine.engine import Engine
from lightning_yafsdp.patches import Patch, Patches
from lightning_yafsdp.trainer._lightning_compat import average_of, device_for_average, without_device_for_average

WeightAveraging: Any = getattr(callbacks, "WeightAveraging", ())  # Lightning has it from 2.6 on.


def copy_on_the_host(trainer: Trainer, patches: Patches) -> None:
    """Call this before the callbacks are set up."""

    def set_up(callback: Any, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with without_device_for_average(callback):
            original(*args, **kwargs)

    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, WeightAveraging):
            patches.wrap(Patch.COPY_FOR_AVERAGE, callback, partial(set_up, callback))


def shard_averages(trainer: Trainer, engine: Engine) -> None:
    """Call this right after the module has been sharded. The callbacks have copied it by then."""
    updating, loading = partial(_call_within, engine.averages.updating), partial(_call_within, reading_local_shards)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, WeightAveraging) and (average := average_of(callback)) is not None:
            engine.averages.shard(average.module, device := device_for_average(callback))
            average.to(device)
            engine.patches.wrap(Patch.UPDATE_AVERAGE, average, updating)
            engine.patches.wrap(Patch.LOAD_AVERAGE, callback, loading)
        elif isinstance(callback, StochasticWeightAveraging) and (average := average_of(callback)) is not None:
            engine.averages.shard(average, device_for_average(callback) or engine.comm.device)
            engine.patches.wrap(Patch.UPDATE_SWA, callback, updating)
            engine.patches.wrap(Patch.TRANSFER_SWA, callback, updating)
            engine.patches.wrap(Patch.LOAD_SWA, callback, loading)


def _call_within(
    context: Callable[[], AbstractContextManager[Any]], method: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with context():
        return method(*args, **kwargs)
