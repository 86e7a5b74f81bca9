"""`YaFSDPStrategy`, which passes the Trainer's hooks on to the runtime and its engine."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_yafsdp import deferred_init
from lightning_yafsdp.checkpoint.manager import has_sharded_tensors
from lightning_yafsdp.engine.engine import Engine, RunSettings
from lightning_yafsdp.options import Options, refusing_unknown_options
from lightning_yafsdp.plan import summary
from lightning_yafsdp.plan.layout import AUTOCAST_DTYPES
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.runtime import Runtime
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.trainer._lightning_compat import StrategyBase, check_lightning, optimizers_to_device
from lightning_yafsdp.trainer.launcher import Launcher
from lightning_yafsdp.trainer.loop_patches import LoopPatches, resume_as_rank_zero_does

T = TypeVar("T")


class YaFSDPStrategy(StrategyBase):
    """Shards weights, gradients and optimizer state over all ranks, with the same results as DDP, up to rounding.

    Args:
        layers: Classes, class names or patterns of module names that are sharded as one layer each. By default, the
            members of every ``ModuleList`` and ``Sequential``.
        zero_stage: 3 all-gathers a layer for forward and again for backward. 2 does not reshard after forward.
        activation_checkpointing: How many layers are recomputed in backward, or ``"all"``.
        memory_budget: Memory per rank, such as ``"70GiB"``. Layers are recomputed, or kept gathered, to fit it.
        shard_size: How many ranks one copy of the model is sharded over, or ``"node"``. By default, all.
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
        options = Options.parse(locals())
        super().__init__(
            process_group_backend=process_group_backend, timeout=options.timeout, start_method=start_method
        )
        self._runtime = Runtime(
            options,
            mesh=self._mesh,
            global_step=self._global_step,
            is_interrupted=self._is_interrupted,
            stock_plugin=TorchCheckpointIO(),
        )
        self._has_user_checkpoint_io = False
        self._loop_patches: LoopPatches | None = None
        self._broadcast_buffers_next = False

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
    def _own_launcher(self) -> Launcher | None:
        if self._runtime.options.start_method != "popen":
            return None
        return Launcher(self.cluster_environment, self.num_processes, self.num_nodes)

    @override
    def setup_environment(self) -> None:
        if self.root_device.type not in ("cpu", "cuda"):
            raise ValueError(f'YaFSDP does not run on {self.root_device.type}. Use accelerator="cuda" or "cpu".')
        check_lightning(self)
        self._runtime.reset()
        super().setup_environment()
        self._runtime.start(self.root_device, self._chosen_backend())
        if self.lightning_module is not None:
            resume_as_rank_zero_does(self.lightning_module.trainer, self._runtime)

    @contextmanager
    @override
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # Tensors are not created on the device, which may not have room for the full model.
        with deferred_init.empty_init() if empty_init else nullcontext(), self.precision_plugin.tensor_init_context():
            yield

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self._runtime.end_load(trainer.lightning_module)
        engine = self._runtime.engine or self._shard()
        engine.broadcast_module_buffers()
        self._broadcast_buffers_next = trainer.state.fn == TrainerFn.FITTING
        self._loop_patches = self._loop_patches or LoopPatches(trainer, self._runtime, engine)
        self._runtime.patches.callback(setattr, self, "_loop_patches", None)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            optimizers_to_device(self.optimizers, self.root_device)  # An earlier run left their state on the CPU.
            recomputed = None if engine.budget else engine.num_recomputed
            rank_zero_info(summary.describe(engine.plan, engine.layers, engine.comm.mesh, engine.num_kept, recomputed))
            if advice := summary.advice(engine.plan, engine.num_kept):
                rank_zero_warn(advice)
        self.setup_precision_plugin()

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        if (engine := self._runtime.engine) is not None:
            for optimizer in self.optimizers:
                engine.optimizer_hooks.register(_unwrapped(optimizer))

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._runtime.fail(exception)

    @override
    def teardown(self) -> None:
        self._runtime.stop(self.barrier)
        # A module whose set-up failed may still be on the meta device, from where Lightning cannot move it.
        module = self.lightning_module
        is_meta = module is not None and any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))
        with self._without_module() if is_meta else nullcontext():
            super().teardown()

    def _shard(self, loaded: Collection[str] = ()) -> Engine:
        """Shard the module at set-up, or before that if a checkpoint is about to be loaded into it."""
        module = self.lightning_module
        assert module is not None
        if training := module.trainer.state.fn == TrainerFn.FITTING:
            self._convert_batch_norms(module)
        dtype = AUTOCAST_DTYPES.get(self.precision_plugin.precision)
        settings = RunSettings(training=training, autocast_dtype=dtype, announce=rank_zero_info)
        engine = self._runtime.shard(module, settings, self.precision_plugin.convert_module, loaded)
        with torch.inference_mode(False):
            self.model_to_device()
        return engine

    def _mesh(self) -> Mesh:
        asked = self._runtime.options.shard_size
        return Mesh(
            world_size=self.world_size, shard_size=self.num_processes if asked == "node" else asked or self.world_size
        )

    def _global_step(self) -> int:
        return 0 if self.lightning_module is None else self.lightning_module.global_step

    # Steps. See Note [One training step].

    @property
    def _engine(self) -> Engine:
        assert self._runtime.engine is not None
        return self._runtime.engine

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self.lightning_module is not None
        # DDP broadcasts the module's buffers before each step that follows an automatic all-reduce of gradients.
        syncs = self._engine.scheduler.all_reduce_grads and self.lightning_module.automatic_optimization
        with self._step((args, kwargs), training=True, broadcast_buffers_next=syncs):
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
    def _step(
        self, batch: Any = None, *, training: bool = False, broadcast_buffers_next: bool = False
    ) -> Iterator[None]:
        assert self._loop_patches is not None and self.lightning_module is not None
        engine, trainer = self._engine, self.lightning_module.trainer
        engine.comm.watchdog.position = f"at step {trainer.global_step} ({trainer.state.stage.value})"  # type: ignore[union-attr]
        broadcast_buffers, self._broadcast_buffers_next = self._broadcast_buffers_next, broadcast_buffers_next
        with engine.step_method(batch, training=training, broadcast_buffers=broadcast_buffers):
            yield
        if not training:
            self._loop_patches.act_on_signals()

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        engine = self._runtime.engine
        with engine.backward.finalizing_after(closure_loss) if engine else nullcontext():
            return super().backward(closure_loss, optimizer, *args, **kwargs)

    @contextmanager
    @override
    def block_backward_sync(self) -> Iterator[None]:
        # Only the all-reduce between replicas is put off. Gradients are kept as shards, so each is reduce-scattered.
        scheduler = self._engine.scheduler
        before, scheduler.all_reduce_grads = scheduler.all_reduce_grads, False
        try:
            yield
        finally:
            scheduler.all_reduce_grads = before

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        hooks = self._engine.optimizer_hooks
        hooks.register(_unwrapped(optimizer))  # A callback may have replaced the optimizers since set-up.
        try:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        finally:
            hooks.clean_up_step()

    # Collectives

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._runtime.barrier(partial(super().barrier, *args, **kwargs))

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._runtime.collective("calling broadcast", partial(super().broadcast, obj, src), fallback=obj)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        label = "calling reduce, as `self.log(sync_dist=True)` does"
        return self._runtime.collective(
            label, partial(super().reduce, tensor, group, reduce_op), fallback=tensor, group=group
        )

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        tensor = tensor.unsharded() if isinstance(tensor, ShardedTensor) else tensor
        all_gather = partial(super().all_gather, tensor, group, sync_grads)
        return self._runtime.collective("calling all_gather", all_gather, fallback=tensor[None], group=group)

    # Checkpoints

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        return super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        DDPStrategy.checkpoint_io.fset(self, io)  # type: ignore[attr-defined]
        self._has_user_checkpoint_io = io is not None

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        if not self._runtime.may_save(filepath):
            return
        if dist.is_initialized() or has_sharded_tensors(checkpoint):
            trainer = self.lightning_module.trainer if self.lightning_module is not None else None
            is_exiting = trainer is not None and (trainer.interrupted or trainer.received_sigterm)
            self._runtime.save(checkpoint, filepath, storage_options, self._users_plugin(), wait=is_exiting)
        # Otherwise this process has no other ranks, like the parent of spawned ones.
        elif self._has_user_checkpoint_io or storage_options is not None:
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif self.is_global_zero:
            self._runtime.checkpoints.save_without_ranks(checkpoint, filepath)

    @override
    def remove_checkpoint(self, filepath: str | Path) -> None:
        if self._runtime.allows_collectives():
            self._runtime.checkpoints.remove(filepath, self._users_plugin(), is_global_zero=self.is_global_zero)

    @override
    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        # Lightning 2.5 trusts every checkpoint, and its plugins, which also read web addresses, lack the argument.
        by_plugin = self._has_user_checkpoint_io or str(checkpoint_path).startswith(("http://", "https://"))
        if not by_plugin and "weights_only" not in inspect.signature(Trainer.fit).parameters:
            weights_only = False
        return self._runtime.checkpoints.load(checkpoint_path, weights_only, self._users_plugin())

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        if self._runtime.comm is not None and self._runtime.engine is None:
            self._shard(loaded=checkpoint["state_dict"])
            self._runtime.begin_load(self.lightning_module)
        self._runtime.checkpoints.load_model(self.lightning_module, checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._runtime.checkpoints.load_optimizers(self.optimizers, checkpoint)

    def _users_plugin(self) -> CheckpointIO | None:
        return self.checkpoint_io if self._has_user_checkpoint_io else None


def runtime_of(strategy: YaFSDPStrategy) -> Runtime:
    """Return the strategy's runtime. This is not a method, because that would be a public name."""
    return strategy._runtime


def _unwrapped(optimizer: Any) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
