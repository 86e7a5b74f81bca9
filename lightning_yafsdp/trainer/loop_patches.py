"""The patches of Lightning's loops, for the moments that have no strategy hook. patches.py gives each one's reason."""

import functools
import logging
import signal
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torchmetrics
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.precision import DoublePrecision, HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_yafsdp._torch_compat import NO_DATA_POINTER
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.comm.negotiation import RequestKind
from lightning_yafsdp.engine.engine import Engine
from lightning_yafsdp.patches import Patch, Patches
from lightning_yafsdp.runtime import Runtime
from lightning_yafsdp.trainer._lightning_compat import checkpoint_connector, signal_connector
from lightning_yafsdp.trainer.launcher import Launcher
from lightning_yafsdp.trainer.loader_workers import protect_workers

log = logging.getLogger("lightning_yafsdp")

SIGTERM, REQUEUE = 1, 2  # the bits of `NegotiationState.signals`
_RAW_MEMORY = (
    "YaFSDP: C++ code has asked for the memory of a tensor that has none. Outside its layer's call a parameter is "
    "sharded, and so are gradients and optimizer state. Pass that code a `copy.deepcopy` of the tensor, which is a "
    f"full copy, or call it inside the layer. {SEE_COMPATIBILITY}"
)


def resume_as_rank_zero_does(trainer: Trainer, runtime: Runtime) -> None:
    """Make this run restore from the path that rank 0 has resolved. Call it once the process group exists."""
    once = runtime.patches.enter_context(Patches())

    def resume_start(original: Callable[..., None], checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        once.close()
        original(trainer.strategy.broadcast(checkpoint_path), *args, **kwargs)

    once.wrap(Patch.RESUME_START, checkpoint_connector(trainer), resume_start)


class LoopPatches:
    """Patches one Trainer until the run ends."""

    def __init__(self, trainer: Trainer, runtime: Runtime) -> None:
        self._trainer, self._runtime, self._checkpoints = trainer, runtime, runtime.checkpoints
        patches, epoch_loop, signals = runtime.patches, trainer.fit_loop.epoch_loop, signal_connector(trainer)
        patches.wrap(Patch.RUN_STAGE, trainer, self._run_stage)
        patches.wrap(Patch.ADVANCE, epoch_loop, self._advance)
        patches.wrap(Patch.BROADCAST_SIGTERM, epoch_loop, lambda _: None)
        patches.wrap(Patch.END_OF_TRAINING, trainer.fit_loop, self._end_training)
        for loop in (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            patches.wrap(Patch.END_OF_EVALUATION, loop, self._end_evaluation)
        patches.wrap(Patch.END_OF_PREDICTION, trainer.predict_loop, self._end_prediction)
        self._worker_patches = patches.enter_context(Patches())
        protect_workers(self._worker_patches)
        patches.wrap(Patch.SIGTERM_HANDLER, signals, self._note_sigterm)
        self._requeue: Callable[..., None] | None = patches.wrap(Patch.REQUEUE_HANDLER, signals, self._note_requeue)
        patches.replace(Patch.METRIC_SYNC, torchmetrics.Metric, self._guarded_metric_sync())
        for callback in trainer.checkpoint_callbacks:
            if getattr(callback, "save_last", None) == "link":
                patches.wrap(Patch.LINK_CHECKPOINT, callback, self._link_if_saved)
            if self._checkpoints.asynchronous and hasattr(callback, "file_exists"):
                patches.wrap(Patch.FILE_EXISTS, callback, self._file_exists)
        plugin = trainer.precision_plugin
        if type(plugin) is MixedPrecision and plugin.scaler is None:
            patches.wrap(Patch.CLIP_GRADIENTS, plugin, lambda _, *a, **k: Precision.clip_gradients(plugin, *a, **k))
        is_stock = type(plugin) in (Precision, MixedPrecision, HalfPrecision, DoublePrecision)
        if is_stock and getattr(plugin, "scaler", None) is None:
            patches.wrap(Patch.CLIP_BEFORE_UPDATE, plugin, self._clip_before_update)

    @property
    def _engine(self) -> Engine:
        assert self._runtime.engine is not None
        return self._runtime.engine

    def __reduce__(self) -> Any:
        """A copy of the strategy is no part of the run."""
        return type(None), ()

    # In and after each batch

    def _clip_before_update(
        self, clip: Callable[..., None], model: Any, optimizer: Any, limit: Any, **kwargs: Any
    ) -> None:
        is_trainers = bool(limit) and isinstance(model, LightningModule) and model.automatic_optimization
        hooks = "configure_gradient_clipping", "clip_gradients"
        is_trainers = is_trainers and not any(is_overridden(name, model) for name in hooks)
        with self._engine.optimizer_hooks.clipping(optimizer) if is_trainers else nullcontext():
            clip(model, optimizer, limit, **kwargs)

    def _advance(self, advance: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            advance(*args, **kwargs)
        except StopIteration:
            self._engine.end_training_batch(more_to_come=False)
            raise
        self._engine.end_training_batch(more_to_come=not self._trainer.fit_loop.epoch_loop.done)
        if self._checkpoints.needs_polling:
            self._checkpoints.poll()
        self.act_on_signals()

    def act_on_signals(self) -> bool:
        """Call this only between steps, where all ranks do. Return True if it took a collective."""
        signals = self._engine.scheduler.agreed_os_signals
        if signals & SIGTERM:
            signal_connector(self._trainer).received_sigterm = True
        if not signals & REQUEUE or self._requeue is None:
            return False
        requeue, self._requeue = self._requeue, None
        requeue(self._trainer.strategy.cluster_environment.requeue_signal, None)  # type: ignore[attr-defined]
        return True

    def _note_sigterm(self, *_: Any) -> None:
        log.info("Rank %d received SIGTERM. All ranks stop after this batch or the next.", self._trainer.global_rank)
        self._engine.scheduler.own_os_signals |= SIGTERM

    def _note_requeue(self, *_: Any) -> None:
        self._engine.scheduler.own_os_signals |= REQUEUE

    # At the end of a loop

    def _run_stage(self, run: Callable[[], Any]) -> Any:
        try:
            result = run()
            if not self._trainer.predicting:  # As under DDP, prediction returns its results in spite of a signal.
                self._stop_if_terminated()
            return result
        except BaseException as error:
            orderly = isinstance(error, SIGTERMException) and self._trainer.received_sigterm
            if orderly:
                # Lightning would exit with 0, and a job scheduler would conclude that the job has finished.
                error.code = 128 + signal.SIGTERM  # type: ignore[attr-defined]
                self._engine.drain(RequestKind.BARRIER, "stopping after SIGTERM")
                if isinstance(launcher := self._trainer.strategy.launcher, Launcher):
                    launcher.let_ranks_exit()
            if isinstance(error, RuntimeError) and NO_DATA_POINTER in str(error):
                error.add_note(_RAW_MEMORY)
            self._runtime.fail(error, orderly=orderly)
            if self._runtime.options.start_method != "popen":  # Spawned ranks exit without a teardown.
                self._runtime.abandon_saves()
                self._worker_patches.close()
            raise

    def _end_training(self, on_train_end: Callable[[], None]) -> None:
        self._stop_if_terminated()
        self._checkpoints.wait()
        on_train_end()

    def _stop_if_terminated(self) -> None:
        """After the last batch, no other negotiation would carry a signal."""
        if self._runtime.engine is None:  # A hook has started another run, whose end closed the engine.
            return
        self._engine.drain(RequestKind.BARRIER, "ending the run")
        self.act_on_signals()
        if self._trainer.received_sigterm:
            raise SIGTERMException

    def _end_evaluation(self, method: Callable[[], Any]) -> Any:
        self._end_loop()
        if self._trainer.received_sigterm:  # Ranks that had batches left have raised it already.
            raise SIGTERMException
        return method()

    def _end_prediction(self, method: Callable[[], Any]) -> Any:
        self._end_loop()
        return method()

    def _end_loop(self) -> None:
        self._engine.drain(RequestKind.LOOP_END, "ending an evaluation loop")
        if self.act_on_signals():
            self._end_loop()  # The other ranks may have batches left.

    # Callbacks and metrics

    def _link_if_saved(self, link: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._runtime.allows_collectives():  # Otherwise the checkpoint was not written.
            self._checkpoints.wait()
            link(*args, **kwargs)

    def _file_exists(self, exists: Callable[..., bool], filepath: str | Path, *args: Any, **kwargs: Any) -> bool:
        if self._runtime.allows_collectives():
            self._trainer.strategy.barrier()  # Another rank's exception ends this barrier, but not the wait below.
            self._checkpoints.wait_for(filepath)
        return exists(filepath, *args, **kwargs)

    def _guarded_metric_sync(self) -> Callable[..., None]:
        sync = torchmetrics.Metric.sync

        @functools.wraps(sync)
        def sync_unless_failed(
            metric: Any,
            dist_sync_fn: Any = None,
            process_group: Any = None,
            should_sync: bool = True,
            *args: Any,
            **kwargs: Any,
        ) -> None:
            should_sync = should_sync and self._runtime.allows_collectives()
            sync(metric, dist_sync_fn, process_group, should_sync, *args, **kwargs)

        return sync_unless_failed
