"""Fabric's `YaFSDPStrategy`, which passes Fabric's calls on to the runtime and its engine."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.accelerators import Accelerator
from lightning.fabric.plugins import BitsandbytesPrecision, CheckpointIO, ClusterEnvironment, Precision
from lightning.fabric.plugins.io import TorchCheckpointIO
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_yafsdp import deferred_init
from lightning_yafsdp.checkpoint.utils import Keys
from lightning_yafsdp.engine.patches import already_sharded
from lightning_yafsdp.fabric._fabric_compat import BackwardSyncControl, StrategyBase, check_fabric, check_requested_keys
from lightning_yafsdp.fabric.launchers import FunctionLauncher, ScriptLauncher
from lightning_yafsdp.fabric.models import ModelWrapper, ShardedModels
from lightning_yafsdp.options import Options, RunSettings, refusing_unknown_options
from lightning_yafsdp.patches import Patch
from lightning_yafsdp.plan.layout import AUTOCAST_DTYPES
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.runtime import Runtime

T = TypeVar("T")


class YaFSDPStrategy(StrategyBase):
    """Shards the models that Fabric sets up, with their gradients and optimizer state, and gives DDP's results.

    The options are those of `lightning_yafsdp.YaFSDPStrategy`. The remaining arguments are the accelerator and the
    plugins, which every strategy of Fabric takes.
    """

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
        precision: Precision | None = None,
    ) -> None:
        options = Options.parse(locals())
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision=precision,
            process_group_backend=process_group_backend,
            timeout=options.timeout,
            start_method=start_method,
        )
        self._use_sync_control(_SyncControl())
        self._runtime = Runtime(
            options, mesh=self._mesh, global_step=self._steps, is_interrupted=bool, stock_plugin=TorchCheckpointIO()
        )
        self._models = ShardedModels(self._runtime)
        self._users_plugin = checkpoint_io
        self._being_set_up: nn.Module | None = None

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name in ("yafsdp", "ddp_yafsdp"):
            strategy_registry.register(name, cls, description="Sharded training with YaFSDP", override=True)

    @override
    def __repr__(self) -> str:
        # The Trainer refuses this object, and quotes this in its error.
        return f"<{type(self).__name__} for Fabric; for the Trainer, import it from lightning_yafsdp>"

    # Set-up and teardown

    @override
    def _own_launcher(self) -> Any:
        if (start_method := self._runtime.options.start_method) == "popen":
            return ScriptLauncher(self._runtime, self.cluster_environment, self.num_processes, self.num_nodes)
        return FunctionLauncher(self._runtime, self, start_method=start_method)

    @override
    def setup_environment(self) -> None:
        if self._runtime.comm is not None:  # `launch` was called before.
            return
        check_fabric()
        assert self.cluster_environment is not None
        rank, size = self.node_rank * self.num_processes + self.local_rank, self.num_nodes * self.num_processes
        cluster = rank, size, self.num_nodes, self.cluster_environment.main_address
        with self._runtime.starting(self.root_device, self._chosen_backend(), *cluster):
            super().setup_environment()
        self._runtime.last_until_exit()
        self._runtime.patches.wrap(Patch.CONVERT_MODULE, self.precision, self._note_set_up)
        self._models = ShardedModels(self._runtime)

    @contextmanager
    @override
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        defers = empty_init and not isinstance(self.precision, BitsandbytesPrecision)  # Its layers need memory.
        with deferred_init.empty_init() if defers else nullcontext(), super().module_init_context(False):
            yield

    def _note_set_up(self, convert: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
        self._being_set_up = convert(module)
        return self._being_set_up

    @override
    def module_to_device(self, module: nn.Module) -> None:
        """`fabric.setup` calls this before `setup_module`, which moves only the shards."""
        is_being_set_up, self._being_set_up = module is self._being_set_up, None
        if not is_being_set_up:
            super().module_to_device(module)

    @override
    def setup_module(self, module: nn.Module) -> ModelWrapper:  # type: ignore[override]
        self._being_set_up = None
        self.setup_environment()  # Another Fabric or Trainer may have ended this one's run.
        dtype = AUTOCAST_DTYPES.get(self.precision.precision)
        wrapper = self._models.add(module, RunSettings(autocast_dtype=dtype, announce=rank_zero_info))
        self._runtime.describe(rank_zero_info, rank_zero_warn)
        return wrapper

    @override
    def teardown(self) -> None:
        self._runtime.end(None)
        super().teardown()

    def _mesh(self) -> Mesh:
        return self._runtime.options.mesh(self.world_size, self.num_processes)

    def _steps(self) -> int:
        return self._models.optimizer_steps

    # Optimizers

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Each step does this too, because a model may be set up after its optimizer."""
        if (engine := self._runtime.engine) is not None and engine.optimizer_hooks.updates_shards(optimizer):
            engine.optimizer_hooks.register(optimizer)
        return optimizer

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        if (engine := self._runtime.engine) is None:
            return super().optimizer_step(optimizer, **kwargs)
        try:
            result = super().optimizer_step(self.setup_optimizer(optimizer), **kwargs)
        finally:
            engine.optimizer_hooks.clean_up_step()
        self._models.end_step()
        self._models.optimizer_steps += 1
        engine.comm.watchdog.position = f"after {self._models.optimizer_steps} optimizer steps"
        if self._runtime.checkpoints.needs_polling:
            self._runtime.checkpoints.poll()
        return result

    # Collectives

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._runtime.barrier(partial(super().barrier, *args, **kwargs))

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._runtime.broadcast(obj, partial(super().broadcast, src=src), is_source=self.global_rank == src)

    @override
    def all_reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        return self._runtime.all_reduce(
            "calling all_reduce", tensor, group, partial(super().all_reduce, reduce_op=reduce_op)
        )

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
        self._users_plugin = io

    @override
    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return _unwrapped(module).state_dict()

    @override
    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        self._runtime.checkpoints.load_model(_unwrapped(module), {"state_dict": state_dict}, strict)

    @override
    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Fabric would leave a ZeroRedundancyOptimizer's state to rank 0, but here each rank has a part of it."""
        if getattr(optimizer, "consolidate_state_dict", None) is already_sharded:
            return optimizer.state_dict()
        return super().get_optimizer_state(optimizer)

    @override
    def save_checkpoint(
        self, path: str | Path, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        if not dist.is_initialized():  # This process has no other ranks, like the parent of spawned ones.
            super().save_checkpoint(path, state, storage_options, filter)
        elif self._runtime.may_save(path):
            checkpoint = self._as_checkpoint(state, filter or {})
            self._runtime.save(checkpoint, path, storage_options, self._users_plugin, wait=False)

    @override
    def load_checkpoint(
        self, path: str | Path, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        # Lightning 2.5 trusts every checkpoint.
        if self._users_plugin is None and "weights_only" not in inspect.signature(Fabric.load).parameters:
            weights_only = False
        is_raw, checkpoints = isinstance(state, nn.Module | Optimizer), self._runtime.checkpoints

        def is_lazy(keys: Keys) -> bool:
            return is_raw or isinstance((state or {}).get(keys[0]), nn.Module | Optimizer)

        checkpoint = checkpoints.load(
            path, weights_only, self._users_plugin, alone=not dist.is_initialized(), is_lazy=is_lazy
        )
        if is_raw:
            self._load_into(state, checkpoint, strict)
            checkpoint = {}
        elif state:
            check_requested_keys(state.keys(), checkpoint.keys(), strict=strict)
            for name in [name for name in state if name in checkpoint]:
                state[name] = self._load_into(state[name], checkpoint.pop(name), strict)
        checkpoints.poll()
        return checkpoint

    def _load_into(self, target: Any, saved: Any, strict: bool) -> Any:
        """Return what takes the target's place in the user's dictionary."""
        if isinstance(target, nn.Module):
            self.load_module_state_dict(target, saved, strict)
        elif isinstance(target, Optimizer):
            self._runtime.checkpoints.load_optimizer(self.setup_optimizer(target), saved)
        elif hasattr(target, "state_dict") and hasattr(target, "load_state_dict"):
            target.load_state_dict(saved)
        else:
            return saved
        return target


class _SyncControl(BackwardSyncControl):
    """Implements `fabric.no_backward_sync`."""

    def no_backward_sync(self, module: ModelWrapper, enabled: bool) -> AbstractContextManager[None]:
        return module.no_sync() if enabled else nullcontext()


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, ModelWrapper) else module
