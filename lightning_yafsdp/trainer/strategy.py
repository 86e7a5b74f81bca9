"""`YaFSDPStrategy`, which passes the Trainer's hooks on to the runtime and its engine."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins import ClusterEnvironment, Precision
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_yafsdp import deferred_init
from lightning_yafsdp.checkpoint.manager import has_sharded_tensors
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.engine.engine import Engine
from lightning_yafsdp.engine.offload import report_host_as_device
from lightning_yafsdp.engine.patches import already_sharded
from lightning_yafsdp.options import Options, RunSettings, refusing_unknown_options
from lightning_yafsdp.plan.layout import AUTOCAST_DTYPES
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.runtime import Runtime
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.trainer._lightning_compat import StrategyBase, check_lightning, optimizers_to_device
from lightning_yafsdp.trainer.averaging import copy_on_the_host, shard_averages
from lightning_yafsdp.trainer.ddp_wrapper import DDPWrapper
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
        memory_budget: Memory per rank, such as ``"70GiB"``, or ``"auto"``. Layers are recomputed, or kept gathered, to
            fit it.
        cpu_offload: ``"optimizer"`` keeps the optimizer's state in host memory, and ``True`` the weight and gradient
            shards too. ``"auto"`` offloads only what ``memory_budget`` demands. CPU ranks ignore it.
        expert_parallel: In a mixture of experts, keep each expert on one rank of the shard group, and send the tokens.
        param_dtype: ``"bfloat16"`` or ``"float16"``, the dtype in which all layers get their weights and inputs, as
            under FSDP2's ``MixedPrecisionPolicy``. Shards and optimizer state keep their dtype.
        reduce_dtype: ``"bfloat16"`` sums gradients over ranks in that dtype. By default, sums are in fp32.
        shard_size: How many ranks one copy of the model is sharded over, or ``"node"``. By default, all.
        transport: ``"auto"`` lets the CPU ranks of one node share memory. ``"collectives"`` always uses the backend.
        checkpoint_format: ``"file"``, one ordinary .ckpt, or ``"distributed"``, a torch.distributed.checkpoint folder.
        async_checkpoint: Write checkpoints while training goes on.
        timeout: How long a rank waits for the others, in seconds, as a timedelta, or as ``"30m"`` or ``"h:mm:ss"``.
        process_group_backend: By default, NCCL on CUDA and gloo on the CPU.
        start_method: How Lightning starts the ranks, unless torchrun or SLURM did.
        broadcast_buffers: Broadcast rank 0's module buffers before a step, whenever DDP does.
        find_unused_parameters: Accepted as for ``DDPStrategy``. Unused parameters are allowed in either case.

    The remaining arguments are the accelerator and the plugins, which every strategy of Lightning takes.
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
        cpu_offload: bool | Literal["optimizer", "auto"] = False,
        expert_parallel: bool = False,
        param_dtype: str | torch.dtype | None = None,
        reduce_dtype: str | torch.dtype | None = None,
        shard_size: int | Literal["node"] | None = None,
        transport: Literal["auto", "collectives"] = "auto",
        checkpoint_format: Literal["file", "distributed"] = "file",
        async_checkpoint: bool = False,
        timeout: float | timedelta | str = 1800,
        process_group_backend: str | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        broadcast_buffers: bool = True,
        find_unused_parameters: bool = True,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        options = Options.parse(locals())
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            process_group_backend=process_group_backend,
            timeout=options.timeout,
            start_method=start_method,
        )
        self._runtime = Runtime(
            options,
            mesh=self._mesh,
            global_step=self._global_step,
            is_interrupted=self._is_interrupted,
            stock_plugin=TorchCheckpointIO(),
        )
        self._has_user_checkpoint_io = checkpoint_io is not None
        self._loop_patches: LoopPatches | None = None
        self._broadcast_buffers_next = False

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name in (cls.strategy_name, "ddp_yafsdp"):  # Some libraries look for "ddp" in the name.
            strategy_registry.register(name, cls, description="Sharded training with YaFSDP", override=True)

    @override
    def __repr__(self) -> str:
        # The other package's Trainer refuses this object, and quotes this in its error.
        if DDPStrategy.__module__.startswith("pytorch_lightning"):
            return f"<{type(self).__name__} for pytorch_lightning; for lightning, import it from lightning_yafsdp>"
        others = "for pytorch_lightning, import it from lightning_yafsdp.pl; for Fabric, from lightning_yafsdp.fabric"
        return f"<{type(self).__name__} for lightning; {others}>"

    # Set-up and teardown

    @override
    def _own_launcher(self) -> Launcher | None:
        if self._runtime.options.start_method != "popen":
            return None
        return Launcher(self.cluster_environment, self.num_processes, self.num_nodes)

    @override
    def setup_environment(self) -> None:
        check_lightning(self)
        assert self.cluster_environment is not None
        self.set_world_ranks()
        cluster = self.global_rank, self.world_size, self.num_nodes, self.cluster_environment.main_address
        with self._runtime.starting(self.root_device, self._chosen_backend(), *cluster):
            super().setup_environment()
        if self.lightning_module is not None:
            resume_as_rank_zero_does(self.lightning_module.trainer, self._runtime)
            copy_on_the_host(self.lightning_module.trainer, self._runtime.patches)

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
        engine, is_fitting = self._shard(), trainer.state.fn == TrainerFn.FITTING
        if self._runtime.options.broadcast_buffers or not is_fitting:
            engine.broadcast_module_buffers(engine.module_buffers)
        self._broadcast_buffers_next = is_fitting
        self._loop_patches = self._loop_patches or LoopPatches(trainer, self._runtime)
        self._runtime.patches.callback(setattr, self, "_loop_patches", None)
        if is_fitting:
            self.model = DDPWrapper(trainer.lightning_module, self._runtime)
            self.setup_optimizers(trainer)
            optimizers_to_device(self.optimizers, self.root_device)  # An earlier run left their state on the CPU.
            self._runtime.describe(rank_zero_info, rank_zero_warn)
        self.setup_precision_plugin()

    @override
    def configure_ddp(self) -> None:
        """Users call this, or `setup`, after they have added parameters in the middle of a run."""
        assert self.lightning_module is not None
        self.model = self._wrap_model(self.lightning_module)

    @override
    def _wrap_model(self, model: nn.Module) -> nn.Module:
        if model is not self.lightning_module:
            raise ValueError(f"Only the LightningModule is sharded. Make this module a part of it. {SEE_COMPATIBILITY}")
        self._shard()
        return DDPWrapper(model, self._runtime)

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
        module = self.model = self.lightning_module
        can_move = module is None or all(map(_can_move, (*module.parameters(), *module.buffers())))
        if module is not None and can_move and self._runtime.options.cpu_offload:
            report_host_as_device(module, self.optimizers)
        with nullcontext() if can_move else self._without_module():
            super().teardown()

    def _shard(self, loaded: Collection[str] = ()) -> Engine:
        """Shard the module at set-up, or before that if a checkpoint is about to be loaded into it."""
        module = self.lightning_module
        assert module is not None
        training = module.trainer.state.fn == TrainerFn.FITTING
        prepare = self._convert_batch_norms if training else lambda _: None
        dtype = AUTOCAST_DTYPES.get(self.precision_plugin.precision)
        batches = module.trainer.accumulate_grad_batches
        settings = RunSettings(training=training, autocast_dtype=dtype, batches=batches, announce=rank_zero_info)
        convert = self.precision_plugin.convert_module
        previous = self._runtime.engine
        engine = self._runtime.shard(module, settings, loaded, prepare=prepare, convert=convert)
        if engine is not previous:
            shard_averages(module.trainer, engine)
        return engine

    def _mesh(self) -> Mesh:
        return self._runtime.options.mesh(self.world_size, self.num_processes)

    def _global_step(self) -> int:
        return 0 if self.lightning_module is None else self.lightning_module.global_step

    # Steps. See Note [One training step].

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step(self.precision_plugin.train_step_context, (args, kwargs), training=True) as module:
            return module.training_step(*args, **kwargs)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step(self.precision_plugin.val_step_context, (args, kwargs)) as module:
            return module.validation_step(*args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step(self.precision_plugin.test_step_context, (args, kwargs)) as module:
            return module.test_step(*args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step(self.precision_plugin.predict_step_context, (args, kwargs)) as module:
            return module.predict_step(*args, **kwargs)

    @contextmanager
    def _step(
        self, precision: Callable[[], AbstractContextManager[Any]], batch: Any, *, training: bool = False
    ) -> Iterator[Any]:
        """Enclose a step method, and provide the LightningModule to call it on."""
        module, engine = self.lightning_module, self._runtime.engine
        assert module is not None
        if engine is None or self._loop_patches is None:  # No run is under way.
            with precision():
                yield module
            return
        trainer = module.trainer
        engine.comm.watchdog.position = f"at step {trainer.global_step} ({trainer.state.stage.value})"  # type: ignore[union-attr]
        broadcast_buffers = self._broadcast_buffers_next and self._runtime.options.broadcast_buffers
        # DDP broadcasts the module's buffers before each step that follows an automatic all-reduce of gradients.
        self._broadcast_buffers_next = training and engine.scheduler.all_reduce_grads and module.automatic_optimization
        with engine.step_method(batch, training=training, broadcast_buffers=broadcast_buffers), precision():
            yield module
        if not training:
            self._loop_patches.act_on_signals()

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        engine = self._runtime.engine
        averaged = isinstance(self.model, DDPWrapper)  # as under DDP, which wraps the module only for a fit
        with engine.backward.finalizing_after(closure_loss, averaged=averaged) if engine else nullcontext():
            return super().backward(closure_loss, optimizer, *args, **kwargs)

    @contextmanager
    @override
    def block_backward_sync(self) -> Iterator[None]:
        with self._runtime.no_sync():
            yield

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        if self._runtime.engine is None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        hooks = self._runtime.engine.optimizer_hooks
        hooks.register(_unwrapped(optimizer))  # A callback may have replaced the optimizers since set-up.
        hooks.follows_accumulation = self.lightning_module is not None and self.lightning_module.automatic_optimization
        try:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        finally:
            hooks.follows_accumulation = False
            hooks.clean_up_step()

    # Collectives

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._runtime.barrier(partial(super().barrier, *args, **kwargs))

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._runtime.broadcast(obj, partial(super().broadcast, src=src), is_source=self.global_rank == src)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        label = "calling reduce, as `self.log(sync_dist=True)` does"
        return self._runtime.all_reduce(label, tensor, group, partial(super().reduce, reduce_op=reduce_op))

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return self._runtime.all_gather(tensor, group, partial(super().all_gather, sync_grads=sync_grads))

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
        plugin, alone, module = self._users_plugin(), not dist.is_initialized(), self.lightning_module
        return self._runtime.checkpoints.load(checkpoint_path, weights_only, plugin, alone=alone, module=module)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        if self._runtime.comm is not None and self._runtime.engine is None:
            self._shard(loaded=checkpoint["state_dict"])
        self._runtime.checkpoints.load_model(self.lightning_module, checkpoint, strict)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Lightning would leave a ZeroRedundancyOptimizer's state to rank 0, but here each rank has a part of it."""
        if getattr(optimizer, "consolidate_state_dict", None) is already_sharded:
            return optimizer.state_dict()
        return super().optimizer_state(optimizer)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.lightning_module is not None
        self._runtime.checkpoints.load_optimizers(self.lightning_module, self.optimizers, checkpoint)

    def _users_plugin(self) -> CheckpointIO | None:
        return self.checkpoint_io if self._has_user_checkpoint_io else None


def runtime_of(strategy: YaFSDPStrategy) -> Runtime:
    """Return the strategy's runtime. This is not a method, because that would be a public name."""
    return strategy._runtime


def _can_move(tensor: Tensor) -> bool:
    """If set-up has failed, a tensor may still be on the meta device, or belong to another Trainer's run."""
    return not (
        tensor.is_meta or (isinstance(tensor, ShardedTensor) and tensor.local_shard.context.communicator.in_run)
    )


def _unwrapped(optimizer: Any) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
