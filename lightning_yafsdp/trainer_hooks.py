"""The places inside Lightning's loops that a strategy has no hook for. All their private names are here."""

import functools
import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torchmetrics
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.precision import MixedPrecision, Precision
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_yafsdp.checkpointing import Checkpointing
from lightning_yafsdp.comm.votes import Kind
from lightning_yafsdp.engine.engine import Engine

log = logging.getLogger("lightning_yafsdp")

SIGTERM, REQUEUE = 1, 2


def is_interrupted(module: LightningModule) -> bool:
    """Whether an exception has ended the module's run. The public `module.trainer` raises if there is no Trainer."""
    return module._trainer is not None and module._trainer.interrupted


def resume_as_rank_zero_does(trainer: Trainer) -> None:
    """Make this run restore from the path that rank 0 has resolved. Call it once the process group exists.

    Each rank looks for "last", or for SLURM's checkpoint, on its own disk, and skips the restore if it finds none.
    """
    connector = trainer._checkpoint_connector

    def resume_start(checkpoint_path: str | Path | None = None, *args: Any, **kwargs: Any) -> None:
        del connector.resume_start
        connector.resume_start(trainer.strategy.broadcast(checkpoint_path), *args, **kwargs)

    connector.resume_start = resume_start  # type: ignore[method-assign]


class TrainerHooks:
    """In force from a run's set-up to its teardown."""

    def __init__(
        self,
        trainer: Trainer,
        engine: Engine,
        checkpointing: Checkpointing,
        *,
        is_open: Callable[[], bool],
        in_step: Callable[[], bool],
        fail: Callable[[BaseException, bool], None],
    ) -> None:
        """`in_step` is false once this rank has failed alone. `fail` is told of the exception that ends the loop, and
        whether all ranks agreed to stop."""
        self._trainer, self._engine = trainer, engine
        self._checkpointing, self._in_step, self._fail = checkpointing, in_step, fail
        self._is_open = is_open  # False once a run that a hook started on this Trainer has closed the engine.
        self._has_requeued = False
        self._undo = ExitStack()
        # Here the other ranks hear of an exception before any callback does, and under spawn, where none does.
        self._wrap(trainer, "_run_stage", self._run_stage)
        for callback in trainer.checkpoint_callbacks:
            if getattr(callback, "save_last", None) == "link":
                self._wrap(callback, "_link_checkpoint", self._link_if_saved)
            if checkpointing.asynchronous and hasattr(callback, "file_exists"):
                self._wrap(callback, "file_exists", self._file_exists)
        self._wrap(trainer.fit_loop, "on_run_end", self._end_training)
        epoch_loop, signals = trainer.fit_loop.epoch_loop, trainer._signal_connector
        # Ranks meet after each training batch, and learn there of signals. Lightning's own broadcast for that would
        # make the host wait for the device, and hide the rank from those that need it.
        self._wrap(epoch_loop, "advance", self._advance)
        self._wrap(epoch_loop, "_broadcast_sigterm_tensor", lambda _: None)
        self._wrap(signals, "_sigterm_notifier_fn", self._note_sigterm)
        self._wrap(signals, "_slurm_sigusr_handler_fn", self._note_requeue)
        # Metrics are synchronized before the epoch-end hooks, and by raw collectives.
        for loop in (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            self._wrap(loop, "_store_dataloader_outputs", self._end_evaluation)
        self._wrap(trainer.predict_loop, "_on_predict_epoch_end", self._end_prediction)
        self._undo.enter_context(self._draining_before_metric_sync())
        plugin = trainer.precision_plugin
        if type(plugin) is MixedPrecision and plugin.scaler is None:
            # It refuses to clip for fused optimizers, as they unscale by themselves. Nothing is scaled in bf16.
            self._wrap(
                plugin, "clip_gradients", lambda _, *args, **kwargs: Precision.clip_gradients(plugin, *args, **kwargs)
            )

    def remove(self) -> None:
        self._undo.close()

    def act_on_signals(self) -> bool:
        """Call only where all ranks have just voted and are between steps. True if that took a collective."""
        agreed, signals = self._engine.schedule.agreed_signals, self._trainer._signal_connector
        if agreed & SIGTERM:
            signals.received_sigterm = True
        if not agreed & REQUEUE or self._has_requeued:
            return False
        self._has_requeued = True
        number = self._trainer.strategy.cluster_environment.requeue_signal  # type: ignore[attr-defined]
        type(signals)._slurm_sigusr_handler_fn(signals, number, None)  # type: ignore[arg-type]
        return True

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        before = {name: vars(owner)[name]} if name in vars(owner) else {}
        vars(owner)[name] = functools.partial(wrapper, getattr(owner, name))
        self._undo.callback(vars(owner).update, before)
        self._undo.callback(vars(owner).pop, name)

    def _run_stage(self, run: Callable[[], Any]) -> Any:
        try:
            result = run()
            if not self._trainer.predicting:  # As under DDP, it returns its results whatever the signal.
                self._stop_if_terminated()
            return result
        except BaseException as error:
            orderly = isinstance(error, SIGTERMException) and self._trainer.received_sigterm
            if orderly:
                # Lightning would exit with 0, and a scheduler would take the job for done.
                error.code = 128 + signal.SIGTERM  # type: ignore[attr-defined]
                self._engine.drain(Kind.MEETING, "stopping after SIGTERM")
            self._fail(error, orderly)
            raise

    def _link_if_saved(self, link: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._in_step():  # Else last.ckpt would leave a good checkpoint for one that was never written.
            self._checkpointing.wait()
            link(*args, **kwargs)

    def _file_exists(self, exists: Callable[..., bool], filepath: str | Path, *args: Any, **kwargs: Any) -> bool:
        """ModelCheckpoint takes a name for free if no file has it yet."""
        if self._in_step():
            self._trainer.strategy.barrier()  # Here a rank hears of another's exception, but not while it waits.
            self._checkpointing.wait_for(filepath)
        return exists(filepath, *args, **kwargs)

    def _end_training(self, on_train_end: Callable[[], None]) -> None:
        self._stop_if_terminated()
        self._checkpointing.wait()  # Those hooks often read the best checkpoint.
        on_train_end()

    def _stop_if_terminated(self) -> None:
        """After the last batch, no other vote would carry a signal."""
        if not self._is_open():
            return
        self._engine.drain(Kind.MEETING, "ending the run")
        self.act_on_signals()
        if self._trainer.received_sigterm:
            raise SIGTERMException

    def _advance(self, advance: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            advance(*args, **kwargs)
        except StopIteration:
            self._engine.end_training_batch(more_to_come=False)
            raise
        self._engine.end_training_batch(more_to_come=not self._trainer.fit_loop.epoch_loop.done)
        self._checkpointing.poll()
        self.act_on_signals()

    def _end_evaluation(self, method: Callable[[], Any]) -> Any:
        self._end_loop()
        if self._trainer.received_sigterm:  # Ranks that had batches left have raised it already.
            raise SIGTERMException
        return method()

    def _end_prediction(self, method: Callable[[], Any]) -> Any:
        self._end_loop()
        return method()

    def _end_loop(self) -> None:
        self._engine.drain(Kind.LOOP_END, "ending an evaluation loop")
        if self.act_on_signals():
            self._end_loop()  # The others may have batches left.

    def _note_sigterm(self, _: Any, *__: Any) -> None:
        log.info("Rank %d received SIGTERM. All ranks stop after this batch.", self._trainer.global_rank)
        self._engine.schedule.own_signals |= SIGTERM

    def _note_requeue(self, _: Any, *__: Any) -> None:
        self._engine.schedule.own_signals |= REQUEUE

    @contextmanager
    def _draining_before_metric_sync(self) -> Iterator[None]:
        sync = torchmetrics.Metric.sync

        @functools.wraps(sync)
        def drain_then_sync(
            metric: Any,
            dist_sync_fn: Any = None,
            process_group: Any = None,
            should_sync: bool = True,
            *args: Any,
            **kwargs: Any,
        ) -> None:
            should_sync = should_sync and self._in_step()
            if should_sync and not self._trainer.interrupted:
                self._engine.drain(Kind.LOOP_END, "synchronizing a metric")
            sync(metric, dist_sync_fn, process_group, should_sync, *args, **kwargs)

        torchmetrics.Metric.sync = drain_then_sync  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            torchmetrics.Metric.sync = sync  # type: ignore[method-assign]
