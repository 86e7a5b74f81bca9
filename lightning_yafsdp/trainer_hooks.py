"""The places inside Lightning's loops that a strategy has no hook for. All their private names are here."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torchmetrics
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.precision import MixedPrecision, Precision

from lightning_yafsdp.comm.votes import Kind
from lightning_yafsdp.engine.engine import Engine

log = logging.getLogger("lightning_yafsdp")

SIGTERM, REQUEUE = 1, 2


class TrainerHooks:
    """In force from a run's set-up to its teardown."""

    def __init__(
        self, trainer: Trainer, engine: Engine, *, after_batch: Callable[[], None], in_step: Callable[[], bool]
    ):
        """`in_step` is false once this rank has failed alone."""
        self._trainer, self._engine, self._after_batch, self._in_step = trainer, engine, after_batch, in_step
        self._requeue: Callable[[], None] | None = None
        self._undo = ExitStack()
        epoch_loop, signals = trainer.fit_loop.epoch_loop, trainer._signal_connector
        # Ranks meet after each training batch, and learn there of signals. Lightning's own broadcast for that would
        # make the host wait for the device, and hide the rank from those that need it.
        self._wrap(epoch_loop, "advance", self._advance)
        self._wrap(epoch_loop, "_broadcast_sigterm_tensor", lambda _: None)
        self._wrap(signals, "_sigterm_notifier_fn", self._note_sigterm)
        self._wrap(signals, "_slurm_sigusr_handler_fn", self._note_requeue)
        self._requeue = functools.partial(type(signals)._slurm_sigusr_handler_fn, signals, 0, None)  # type: ignore[arg-type]
        # Metrics are synchronized before the epoch-end hooks, and by raw collectives.
        for loop in (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            self._wrap(loop, "_store_dataloader_outputs", self._end_loop)
        self._wrap(trainer.predict_loop, "_on_predict_epoch_end", self._end_loop)
        self._undo.enter_context(self._draining_before_metric_sync())
        plugin = trainer.precision_plugin
        if type(plugin) is MixedPrecision and plugin.scaler is None:
            # It refuses to clip for fused optimizers, as they unscale by themselves. Nothing is scaled in bf16.
            self._wrap(
                plugin, "clip_gradients", lambda _, *args, **kwargs: Precision.clip_gradients(plugin, *args, **kwargs)
            )

    def remove(self) -> None:
        self._undo.close()

    def act_on_signals(self) -> None:
        """Call only where all ranks have just voted and are between steps."""
        schedule = self._engine.schedule
        if schedule.agreed_signals & SIGTERM:
            self._trainer._signal_connector.received_sigterm = True

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        if hasattr(owner, name):
            before = {name: vars(owner)[name]} if name in vars(owner) else {}
            vars(owner)[name] = functools.partial(wrapper, getattr(owner, name))
            self._undo.callback(vars(owner).update, before)
            self._undo.callback(vars(owner).pop, name)

    def _advance(self, advance: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            advance(*args, **kwargs)
        except StopIteration:
            self._engine.end_training_batch(more_to_come=False)
            raise
        self._engine.end_training_batch(more_to_come=not self._trainer.fit_loop.epoch_loop.done)
        self._after_batch()
        self.act_on_signals()
        schedule = self._engine.schedule
        if schedule.agreed_signals & REQUEUE and self._requeue is not None:
            requeue, self._requeue = self._requeue, None
            requeue()

    def _end_loop(self, method: Callable[[], Any]) -> Any:
        self._engine.drain(Kind.LOOP_END, "ending an evaluation loop")
        return method()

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
