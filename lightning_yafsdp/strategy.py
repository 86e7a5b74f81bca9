"""`YaFSDPStrategy`: Lightning's hooks, passed on to the engine."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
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
from lightning_yafsdp.checkpointing import Checkpointing, resume_as_rank_zero_does
from lightning_yafsdp.comm.network import Network, temporary_team
from lightning_yafsdp.comm.roll_call import roll_call
from lightning_yafsdp.comm.team import Team
from lightning_yafsdp.comm.votes import Kind
from lightning_yafsdp.engine.engine import Engine, Settings
from lightning_yafsdp.engine.optimizers import shard_state
from lightning_yafsdp.launcher import Launcher
from lightning_yafsdp.options import Options, refusing_unknown_options
from lightning_yafsdp.plan import summary
from lightning_yafsdp.plan.groups import ShardGroups
from lightning_yafsdp.tensor import Sharded
from lightning_yafsdp.trainer_hooks import TrainerHooks

log = logging.getLogger("lightning_yafsdp")

T = TypeVar("T")

_AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class YaFSDPStrategy(DDPStrategy):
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
        timeout: How long a rank waits for the others, in seconds or as a timedelta.
        process_group_backend: By default, NCCL on CUDA and gloo on the CPU.
        start_method: How Lightning starts the ranks, unless torchrun or SLURM did.
    """

    strategy_name = "yafsdp"

    @refusing_unknown_options
    def __init__(
        self,
        *,
        layers: list[str | type[nn.Module]] | None = None,
        zero_stage: Literal[2, 3] = 3,
        activation_checkpointing: int | Literal["all"] = 0,
        memory_budget: int | str | None = None,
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
        self._buffers_are_due = False
        self._failed_together: bool | None = None  # None until this rank fails

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, description="Sharded training with YaFSDP", override=True)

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
        super().setup_environment()
        self._failed_together = None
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
        engine = self._engine or self._shard()
        engine.module_buffers.follow_rank_zero()
        self._buffers_are_due = trainer.state.fn == TrainerFn.FITTING
        self._hooks = TrainerHooks(trainer, engine, after_batch=self._checkpointing.poll, in_step=self._is_in_step)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            self._summarize(engine)
        self.setup_precision_plugin()

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers if self._engine else ():
            self._follow(optimizer)

    @override
    def on_exception(self, exception: BaseException) -> None:
        if self._network is not None:
            self._network.watch.announce(exception)
        self._failed_together = bool(self._failed_together)

    @override
    def teardown(self) -> None:
        if self._network is not None:
            self._end_run(self._network, failed=self._failed_together is not None)
        super().teardown()

    def _groups(self) -> ShardGroups:
        asked = self._options.shard_size
        size = self.num_processes if asked == "node" else asked or self.world_size
        return ShardGroups(world_size=self.world_size, shard_size=size)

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
            autocast_dtype=_AUTOCAST_DTYPES.get(self.precision_plugin.precision),
        )
        self._engine = Engine(module, settings, self._network)
        filler.fill(module, provided=provided or ())
        self.model_to_device()
        return self._engine

    def _summarize(self, engine: Engine) -> None:
        recomputed = f"{engine.recomputed} layers"
        if engine.budget is not None:
            recomputed = "chosen after the first optimizer step, to fit memory_budget"
            engine.budget.on_choice = lambda choice: rank_zero_info(f"YaFSDP: {choice}")
        groups = engine.network.groups
        rank_zero_info(summary.describe(engine.plan, engine.layers, groups, kept=engine.kept, recomputed=recomputed))
        if advice := summary.advice(engine.plan, engine.kept):
            rank_zero_warn(advice)

    def _end_run(self, network: Network, *, failed: bool) -> None:
        """After an exception this may run on one rank alone, so it starts no collective then."""
        if failed:
            self._checkpointing.abandon()
        else:
            self._meet("ending the run")
            self._checkpointing.finish()
        engine, hooks, self._engine, self._hooks = self._engine, self._hooks, None, None
        if hooks is not None:
            hooks.remove()
        if engine is not None:
            # Spawned ranks hand the weights back to their parent, so there they must be whole in any case.
            engine.close(unshard=not failed and (engine.was_built_whole or self._options.start_method != "popen"))
        if not failed:
            super().barrier()  # A rank that closes its sockets may take unread data with it.
        self._network = None
        network.close(failed=failed)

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

    # Collectives. Each first serves the ranks that still need this one.

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._network is None and dist.is_initialized() and self._failed_together is None:
            roll_call("at a barrier", self._options.timeout.total_seconds())
        elif self._meet("at a barrier"):
            super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        return super().broadcast(obj, src) if self._meet("calling broadcast") else obj

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor) or not self._meet(
            "calling reduce, as `self.log(sync_dist=True)` does", group
        ):
            return tensor
        return super().reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        tensor = tensor.whole() if isinstance(tensor, Sharded) else tensor
        return (
            super().all_gather(tensor, group, sync_grads) if self._meet("calling all_gather", group) else tensor[None]
        )

    def _meet(self, label: str, group: Any = None) -> bool:
        """False if the other ranks will not come, because this one has failed alone."""
        if not self._is_in_step():
            return False
        if self._engine is not None and self._failed_together is None:
            everyone = group is None or group is dist.group.WORLD
            self._engine.drain(Kind.MEETING if everyone else Kind.LOOP_END, label)
        return True

    def _is_in_step(self) -> bool:
        """Callbacks hear of an exception before the strategy does, and may try to save. That is safe only if all ranks
        have stopped with the same weights."""
        if self._network is None or self.lightning_module is None:
            return True
        trainer = self.lightning_module.trainer
        if trainer.interrupted and self._failed_together is None:
            watch, updates = self._network.watch, self._engine.updates if self._engine else None
            watch.announce(sys.exception())
            state = f"step {trainer.global_step}, update {updates and updates.completed}"
            self._failed_together = watch.all_failed_at(None if updates and updates.was_cut_short else state)
        return self._failed_together is not False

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
            log.warning(
                "%s is not saved: the ranks did not all stop at the same step, and each has only its shard.", filepath
            )
            return
        try:
            self._checkpointing.save(checkpoint, filepath, storage_options, self._custom_io())
            if self.lightning_module is not None:
                self._checkpointing.settle(self.lightning_module.trainer)
        except Exception:
            if not self._failed_together:
                raise
            log.exception("%s is not saved.", filepath)  # The exception that ends the run stays the visible one.

    @override
    def remove_checkpoint(self, filepath: _PATH) -> None:
        if self._is_in_step():
            self._checkpointing.remove(filepath, self._custom_io(), is_global_zero=self.is_global_zero)

    @override
    def load_checkpoint(self, checkpoint_path: _PATH, weights_only: bool | None = None) -> dict[str, Any]:
        return self._checkpointing.load(checkpoint_path, weights_only, self._custom_io())

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        if self._network is not None and self._engine is None:
            self._shard(provided=checkpoint["state_dict"])
        self._checkpointing.load_model(self.lightning_module, checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._checkpointing.load_optimizers(self.optimizers, checkpoint)
        for optimizer in self.optimizers:
            shard_state(optimizer)

    def _custom_io(self) -> CheckpointIO | None:
        return self.checkpoint_io if self._users_checkpoint_io is not None else None

    def _team(self, purpose: str) -> AbstractContextManager[Team]:
        label = f"calling {purpose}"
        if self._network is None:
            return temporary_team(label, self._groups(), self._options.timeout)
        self._meet(label)
        return nullcontext(self._network.team)
