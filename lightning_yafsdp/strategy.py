"""`YaFSDPStrategy`: Lightning's hooks, passed on to the engine."""

import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch import Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_yafsdp.checkpoint import fill
from lightning_yafsdp.checkpoint.makeup import Makeup, admit_new_parameters
from lightning_yafsdp.checkpoint.tree import leaves
from lightning_yafsdp.checkpointing import Checkpointing
from lightning_yafsdp.comm.errors import SEE_DOCS
from lightning_yafsdp.comm.network import Network, temporary_team
from lightning_yafsdp.comm.streams import Streams
from lightning_yafsdp.comm.team import Team
from lightning_yafsdp.engine.engine import Engine, Settings
from lightning_yafsdp.failure import NOT_IN_STEP, Failure, check_before_saving
from lightning_yafsdp.launcher import Launcher
from lightning_yafsdp.meetings import MeetingStrategy
from lightning_yafsdp.options import Options, refusing_unknown_options
from lightning_yafsdp.plan import summary
from lightning_yafsdp.plan.groups import ShardGroups
from lightning_yafsdp.plan.layout import AUTOCAST_DTYPES
from lightning_yafsdp.tensor import Sharded
from lightning_yafsdp.trainer_hooks import TrainerHooks, resume_as_rank_zero_does

log = logging.getLogger("lightning_yafsdp")


class YaFSDPStrategy(MeetingStrategy):
    """Shards weights, gradients and optimizer state over all ranks, and trains to DDP's numbers.

    Args:
        layers: Classes, class names or patterns of module names that are sharded as one layer each. By default, the
            members of every ``ModuleList`` and ``Sequential``.
        zero_stage: 3 gathers a layer for forward and again for backward. 2 keeps all weights gathered in between.
        activation_checkpointing: How many layers are recomputed in backward, or ``"all"``.
        memory_budget: Memory per rank, such as ``"70GiB"``. Layers are recomputed, or kept gathered, to fit it.
        shard_size: Ranks that share out one copy of the model, or ``"node"``. By default, all.
        checkpoint_format: ``"file"``, one ordinary .ckpt, or ``"distributed"``, a torch.distributed.checkpoint folder.
        async_checkpoint: Write checkpoints while training goes on.
        timeout: How long a rank waits for the others, in seconds or as a timedelta (``"h:mm:ss"`` in YAML).
        process_group_backend: By default, NCCL on CUDA and gloo on the CPU.
        start_method: How Lightning starts the ranks, unless torchrun or SLURM did.
    """

    strategy_name = "yafsdp"

    @refusing_unknown_options
    def __init__(
        self,
        *,
        layers: list[str | type[nn.Module]] | str | type[nn.Module] | None = None,
        zero_stage: Literal[2, 3] = 3,
        activation_checkpointing: int | Literal["all"] = 0,
        memory_budget: int | float | str | None = None,
        shard_size: int | Literal["node"] | None = None,
        checkpoint_format: Literal["file", "distributed"] = "file",
        async_checkpoint: bool = False,
        timeout: float | timedelta = 1800,
        process_group_backend: str | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
    ) -> None:
        self._options = options = Options.parse(
            layers=layers,
            zero_stage=zero_stage,
            activation_checkpointing=activation_checkpointing,
            memory_budget=memory_budget,
            shard_size=shard_size,
            checkpoint_format=checkpoint_format,
            async_checkpoint=async_checkpoint,
            timeout=timeout,
            process_group_backend=process_group_backend,
            start_method=start_method,
        )
        super().__init__(
            process_group_backend=process_group_backend, timeout=options.timeout, start_method=start_method
        )
        self._checkpointing = Checkpointing(format=checkpoint_format, asynchronous=async_checkpoint, team=self._team)
        self._users_checkpoint_io: CheckpointIO | None = None
        # Those of the run that is under way.
        self._network: Network | None = None
        self._engine: Engine | None = None
        self._hooks: TrainerHooks | None = None
        self._before_load: Makeup | None = None  # from a load until set-up
        self._buffers_are_due = False
        self._failure: Failure | None = None  # It lasts until the next run.

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, description="Sharded training with YaFSDP", override=True)

    @override
    def __repr__(self) -> str:
        # The other package's Trainer refuses this object, and quotes this in its error.
        if DDPStrategy.__module__.startswith("pytorch_lightning"):
            return f"<{type(self).__name__} for pytorch_lightning; for lightning, import it from lightning_yafsdp>"
        return f"<{type(self).__name__} for lightning; for pytorch_lightning, import it from lightning_yafsdp.pl>"

    # Set-up and teardown

    @override
    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if self._options.start_method == "popen":
            assert self.cluster_environment is not None
            self._launcher = Launcher(self.cluster_environment, self.num_processes, self.num_nodes)

    @override
    def setup_environment(self) -> None:
        if self.root_device.type not in ("cpu", "cuda"):
            raise ValueError(f'YaFSDP does not run on {self.root_device.type}. Use accelerator="cuda" or "cpu".')
        self._failure = None
        super().setup_environment()
        backend = self._get_process_group_backend()
        self._network = Network(self._groups(), device=self.root_device, backend=backend, timeout=self._options.timeout)
        if self.lightning_module is not None:
            resume_as_rank_zero_does(self.lightning_module.trainer)

    @contextmanager
    @override
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # Not on the device, which may not have room for the whole model.
        with fill.empty_init() if empty_init else nullcontext(), self.precision_plugin.tensor_init_context():
            yield

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self._drop_outdated_engine()
        engine = self._engine or self._shard()
        engine.module_buffers.follow_rank_zero()
        self._buffers_are_due = trainer.state.fn == TrainerFn.FITTING
        self._hooks = TrainerHooks(
            trainer,
            engine,
            self._checkpointing,
            is_open=lambda: self._engine is engine,
            in_step=self._is_in_step,
            fail=self._end_loop_early,
        )
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            _optimizers_to_device(self.optimizers, self.root_device)  # An earlier run left their state on the CPU.
            self._summarize(engine)
        self.setup_precision_plugin()

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers if self._engine else ():
            self._follow(optimizer)

    @override
    def teardown(self) -> None:
        if self._network is not None:
            self._end_run(self._network)
        if self._failure is not None:
            self._failure.end()
        # A module whose set-up failed may still be on the meta device, from where Lightning cannot move it.
        module = self._lightning_module
        if module is not None and any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
            self._lightning_module = None
        try:
            super().teardown()
        finally:
            self._lightning_module = module

    def _groups(self) -> ShardGroups:
        asked = self._options.shard_size
        size = self.num_processes if asked == "node" else asked or self.world_size
        return ShardGroups(world_size=self.world_size, shard_size=size)

    @torch.inference_mode(False)
    def _shard(self, provided: Mapping[str, Any] | None = None) -> Engine:
        """At set-up, or before it if a checkpoint is about to provide the weights."""
        module, options = self.lightning_module, self._options
        assert module is not None and self._network is not None
        if module.trainer.state.fn == TrainerFn.FITTING and self._layer_sync:
            self._layer_sync.apply(module)
        filler = fill.Filler(module, seed=self.broadcast(torch.initial_seed()), team=self._network.team)
        self.precision_plugin.convert_module(module)
        settings = Settings(
            layers=options.layers,
            training=module.trainer.state.fn == TrainerFn.FITTING,
            keep_all=options.zero_stage == 2,
            recomputed=options.activation_checkpointing,
            memory_budget=options.memory_budget,
            autocast_dtype=AUTOCAST_DTYPES.get(self.precision_plugin.precision),
        )
        self._engine = Engine(module, settings, self._network)
        filler.fill(module, provided=provided or ())
        self.model_to_device()
        return self._engine

    @torch.inference_mode(False)
    def _drop_outdated_engine(self) -> None:
        """DDP takes the module only after the load, whose hooks may add or replace parameters."""
        before, self._before_load = self._before_load, None
        if before is not None and self.reduce_boolean_decision(before.has_changed(), all=False):
            assert self.lightning_module is not None
            admit_new_parameters(self.lightning_module)
            self._close_engine(may_unshard=False)

    def _summarize(self, engine: Engine) -> None:
        recomputed = f"{engine.recomputed} layers"
        if engine.budget is not None:
            recomputed = "chosen after the first optimizer step, to fit memory_budget"
            engine.budget.on_choice = lambda choice: rank_zero_info(f"YaFSDP: {choice}")
        groups = engine.network.groups
        rank_zero_info(summary.describe(engine.plan, engine.layers, groups, kept=engine.kept, recomputed=recomputed))
        if advice := summary.advice(engine.plan, engine.kept):
            rank_zero_warn(advice)

    def _end_run(self, network: Network) -> None:
        """After an exception this may run on one rank alone, so it starts no collective then."""
        failure = self._failure
        if failure is None or failure.is_orderly:
            with self._guarded("ending the run"):
                self._meet("ending the run")
                self._checkpointing.finish()
                self._close_engine(may_unshard=failure is None)
                self.barrier()  # A rank that closes its sockets may take unread data with it.
        failed = failure is not None and not failure.is_orderly
        if failure is not None and failed:
            failure.wait_for_device(network)
            self._abandon_saves(network)
            self._close_engine(may_unshard=False)
        self._network = None
        network.close(failed=failed)

    def _end_loop_early(self, error: BaseException, orderly: bool) -> None:
        self._fail(error, orderly)
        if self._network is not None and self._options.start_method != "popen":  # Such ranks exit without teardown.
            if self._checkpointing.is_busy:
                self._network.pulse.start()
            self._abandon_saves(self._network)

    def _abandon_saves(self, network: Network) -> None:
        # After Ctrl-C, Lightning ignores a second one.
        patience = 0 if isinstance(sys.exception(), KeyboardInterrupt) else self._options.timeout.total_seconds()
        self._checkpointing.abandon(network.pulse.all_are_alive, patience)

    def _close_engine(self, *, may_unshard: bool) -> None:
        engine, hooks, self._engine, self._hooks = self._engine, self._hooks, None, None
        self._before_load = None
        if hooks is not None:
            hooks.remove()
        if engine is not None:
            # Spawned ranks hand the weights back to their parent, so there they must be whole in any case.
            engine.close(unshard=may_unshard and (engine.was_built_whole or self._options.start_method != "popen"))

    # Steps

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._engine is not None and self.lightning_module is not None
        # As under DDP, buffers follow rank 0's before the step after one whose gradients were shared automatically.
        is_due = self._engine.schedule.across_groups and self.lightning_module.automatic_optimization
        with self._step((args, kwargs), training=True, buffers_are_due_next=is_due):
            return super().training_step(*args, **kwargs)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step():
            return super().validation_step(*args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step():
            return super().test_step(*args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step():
            return super().predict_step(*args, **kwargs)

    @contextmanager
    def _step(self, batch: Any = None, *, training: bool = False, buffers_are_due_next: bool = False) -> Iterator[None]:
        assert self._engine is not None and self._hooks is not None and self.lightning_module is not None
        trainer = self.lightning_module.trainer
        self._engine.network.watch.position = f"at step {trainer.global_step} ({trainer.state.stage.value})"  # type: ignore[union-attr]
        due, self._buffers_are_due = self._buffers_are_due, buffers_are_due_next
        with self._engine.step(batch, training=training, share_buffers=due):
            yield
        if not training:
            self._hooks.act_on_signals()

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        with self._engine.backward.expecting(closure_loss) if self._engine else nullcontext():
            return super().backward(closure_loss, optimizer, *args, **kwargs)

    @contextmanager
    @override
    def block_backward_sync(self) -> Iterator[None]:
        # Within a group gradients are always reduced, as only shards of them are kept.
        assert self._engine is not None
        schedule = self._engine.schedule
        before, schedule.across_groups = schedule.across_groups, False
        try:
            yield
        finally:
            schedule.across_groups = before

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        assert self._engine is not None
        updates = self._engine.updates
        self._follow(optimizer)
        try:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        finally:
            updates.interrupt()

    def _follow(self, optimizer: Any) -> None:
        assert self._engine is not None
        self._engine.updates.follow(optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer)

    # Checkpoints

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        return super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = self._users_checkpoint_io = io

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: _PATH, storage_options: Any = None) -> None:
        if not self._is_in_step():
            log.warning("%s is not saved: %s.", filepath, NOT_IN_STEP)
        elif self._is_mid_operation():
            raise RuntimeError(
                f"Cannot save {filepath} in the middle of an optimizer's update or a collective, where a signal "
                f"handler may run. Set a flag there, and save on all ranks in `on_train_batch_end`. {SEE_DOCS}"
            )
        elif not dist.is_initialized() and not any(isinstance(leaf, Sharded) for _, leaf in leaves(checkpoint)):
            # As in the parent of spawned ranks.
            if self._custom_io() is not None or storage_options is not None:
                super().save_checkpoint(checkpoint, filepath, storage_options)
            elif self.is_global_zero:
                self._checkpointing.save_alone(checkpoint, filepath)
        else:
            with self._guarded(f"saving {filepath}"):
                self._checkpointing.save(checkpoint, filepath, storage_options, self._custom_io())
                if self.lightning_module is not None:
                    self._checkpointing.settle(self.lightning_module.trainer)

    @override
    def remove_checkpoint(self, filepath: _PATH) -> None:
        if self._is_in_step():
            self._checkpointing.remove(filepath, self._custom_io(), is_global_zero=self.is_global_zero)

    @override
    def load_checkpoint(self, checkpoint_path: _PATH, weights_only: bool | None = None) -> dict[str, Any]:
        # Lightning 2.5 trusts every checkpoint, and its plugins, which also read web addresses, lack the argument.
        by_plugin = self._custom_io() is not None or str(checkpoint_path).startswith(("http://", "https://"))
        if not by_plugin and "weights_only" not in inspect.signature(Trainer.fit).parameters:
            weights_only = False
        return self._checkpointing.load(checkpoint_path, weights_only, self._custom_io())

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        if self._network is not None and self._engine is None:
            self._shard(provided=checkpoint["state_dict"])
            self._before_load = Makeup(self.lightning_module)
        self._checkpointing.load_model(self.lightning_module, checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._checkpointing.load_optimizers(self.optimizers, checkpoint)

    def _is_mid_operation(self) -> bool:
        engine = self._engine if self._failure is None else None
        return engine is not None and (engine.updates.is_under_way or engine.network.is_mid_collective)

    def _custom_io(self) -> CheckpointIO | None:
        return self.checkpoint_io if self._users_checkpoint_io is not None else None

    @contextmanager
    def _team(self, purpose: str) -> Iterator[Team]:
        label = f"calling {purpose}"
        if self._network is not None:
            self._meet(label)
            yield self._network.team
            return
        with temporary_team(label, self._groups(), self._options.timeout) as team:
            if purpose == "save_checkpoint":
                check_before_saving(self._failure, team)
            yield team


def streams_of(strategy: YaFSDPStrategy) -> Streams:
    """Those of the run that is under way. As a method, this would be a public name."""
    assert strategy._network is not None
    return strategy._network.streams
