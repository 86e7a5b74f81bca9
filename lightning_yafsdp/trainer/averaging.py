"""Shards the averaged weights of Lightning's callbacks, which need no change for that."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from lightning_yafsdp.checkpoint.restore import reading_local_shards
from lightning_yafsdp.engine.engine import Engine
from lightning_yafsdp.patches import Patch
from lightning_yafsdp.trainer._lightning_compat import average_of, device_for_average


def shard_averages(trainer: Trainer, engine: Engine) -> None:
    """Call this right after the module has been sharded. The callbacks have copied it by then."""
    updating, loading = partial(_call_within, engine.averages.updating), partial(_call_within, reading_local_shards)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, WeightAveraging) and (average := average_of(callback)) is not None:
            engine.averages.shard(average.module, None)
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
