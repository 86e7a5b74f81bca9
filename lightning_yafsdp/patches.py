"""The table of everything that this package changes in torch, Lightning and other libraries, and the way to undo it.

A patch is needed where a library has no hook. Each is applied through `Patches`, which undoes it when it is closed.
The engine also changes the user's own modules, parameters and optimizers during a run. Those changes are not listed.
"""

import functools
import operator
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum
from typing import Any

from lightning_yafsdp._compat import unsupported_release


class Undone(Enum):
    """When a patch is undone."""

    AFTER_USE = "after its one use"
    WITH_RUN = "when the run ends"
    WITH_TENSORS = "when the last sharded tensor is freed"
    NEVER = "never"


class Patch(Enum):
    """Each row has the reason for a patch, the patched name, and the moment at which it is undone.

    The patches of Lightning affect one Trainer's or Fabric's objects. All others affect the whole process.
    """

    def __init__(self, target: str, undone: Undone) -> None:
        self.target, self.undone = target, undone

    def name_in(self, owner: Any) -> str:
        """Return the patched attribute's name. Raise if the installed release lacks it."""
        name = self.target.rpartition(".")[2]
        if not hasattr(owner, name):
            raise unsupported_release([self.target])
        return name

    # `torch.func.grad` refuses to run under any saved-tensor hooks, and can do without ours.
    DISABLE_SAVED_TENSOR_HOOKS = "torch.autograd.graph.disable_saved_tensors_hooks", Undone.WITH_RUN
    # Among a backward pass's `inputs`, an unsharded parameter must stand for the sharded one. Its loss is compared too.
    RUN_BACKWARD = "torch.autograd._engine_run_backward", Undone.WITH_RUN
    # A layer that checkpoints a part of its own forward needs its weights when that part runs again in backward.
    CHECKPOINT = "torch.utils.checkpoint._checkpoint_without_reentrant_generator*", Undone.WITH_RUN
    # The same holds with `use_reentrant=True`.
    REENTRANT_CHECKPOINT = "torch.utils.checkpoint.CheckpointFunction.apply", Undone.WITH_RUN
    # A custom autograd Function may read attributes of the tensors that it saves, which saved-tensor hooks lose.
    SAVE_FOR_BACKWARD = "torch.autograd.function.BackwardCFunction.save_for_backward", Undone.WITH_RUN
    # This gives those attributes back.
    SAVED_TENSORS = "torch.autograd.function.BackwardCFunction.saved_tensors", Undone.WITH_RUN
    # A rank must serve the other ranks before it blocks in a collective, a send or a receive of the user's.
    COLLECTIVES = "torch.distributed.ProcessGroup.*", Undone.WITH_RUN
    # `batch_isend_irecv` opens an NCCL group here. The rank must serve the others before that.
    START_COALESCING = "torch.distributed.ProcessGroup._start_coalescing", Undone.WITH_RUN
    # After this, calls are served one by one again.
    END_COALESCING = "torch.distributed.ProcessGroup._end_coalescing", Undone.WITH_RUN
    # Creating a process group blocks in the same way.
    NEW_GROUP = "torch.distributed.distributed_c10d._new_group_with_tag", Undone.WITH_RUN
    # A scripted module reads its parameters from C++, so one with sharded parameters is refused.
    SCRIPT_MODULE = "torch.jit._recursive.create_script_module", Undone.WITH_RUN
    # A layer that registers an unsharded parameter under another name must get the sharded one.
    PARAMETER_REGISTRATION = "torch.nn.modules.module.register_module_parameter_registration_hook", Undone.WITH_RUN
    # The state is sharded already, so this constructor must give the plain optimizer that it would wrap.
    ZERO_OPTIMIZER = "torch.distributed.optim.ZeroRedundancyOptimizer.__init__", Undone.WITH_RUN
    # That class may be imported only during the run. To import it for every run would cost time and memory.
    NEW_OPTIMIZER_CLASS = "torch.optim.Optimizer.__init_subclass__", Undone.WITH_RUN
    # A 4-bit layer must save its weight through the saved-tensor hooks, or the weight would stay gathered.
    MATMUL_4BIT_FORWARD = "bitsandbytes.autograd._functions.MatMul4Bit.forward", Undone.WITH_RUN
    # This gets the weight back.
    MATMUL_4BIT_BACKWARD = "bitsandbytes.autograd._functions.MatMul4Bit.backward", Undone.WITH_RUN
    # SIGTERM also reaches a loader's workers, which must live until the ranks have stopped and saved.
    WORKER_INIT = "torch.utils.data.dataloader._BaseDataLoaderIter._worker_init_fn", Undone.WITH_RUN
    # A sharded tensor has no memory to share, so `param.data = sharded` must assign a full copy.
    PARAMETER_DATA = "torch.nn.Parameter.data", Undone.WITH_TENSORS
    # The same assignment to any other tensor must raise, or that tensor would get a null pointer.
    TENSOR_DATA_CHECK = "aten::_has_compatible_shallow_copy_type", Undone.WITH_TENSORS
    # `dcp.async_save` must stage a full copy. From torch 2.16 it would save uninitialized memory instead.
    STAGE_TENSOR = "StateDictStager._offload_tensor", Undone.WITH_TENSORS
    # Optimizers and gradient clipping use their multi-tensor forms only for the listed types.
    FOREACH_TYPES = "torch.optim.optimizer._foreach_supported_types", Undone.WITH_TENSORS
    # `torch.compile` must not trace this package. The entry affects no other code, and Dynamo cannot remove it.
    DYNAMO_SKIP_LIST = "torch._dynamo.trace_rules.add", Undone.NEVER
    # An app may have a plain value called `strategy`, which this package's config group must not hide.
    LOAD_HYDRA_CONFIG = "hydra._internal.config_loader_impl.ConfigLoaderImpl.load_configuration", Undone.NEVER
    # `yafsdp plan` must count what a GPU's fused kernel saves, not what the CPU's fallback does.
    ATTENTION = "torch.nn.functional.scaled_dot_product_attention", Undone.AFTER_USE

    # After a failure the other ranks may be gone, so a metric that a callback computes must not wait for them.
    METRIC_SYNC = "torchmetrics.Metric.sync", Undone.WITH_RUN

    # Each rank looks for the checkpoint on its own disk, and all must load the one that rank 0 found.
    RESUME_START = "_CheckpointConnector.resume_start", Undone.AFTER_USE
    # The other ranks must hear of an exception before a callback tries to save.
    RUN_STAGE = "Trainer._run_stage", Undone.WITH_RUN
    # All ranks must act on a signal after the same training batch, and meet after the last one.
    ADVANCE = "_TrainingEpochLoop.advance", Undone.WITH_RUN
    # This broadcast would make the host wait for the device, and the negotiation replaces it.
    BROADCAST_SIGTERM = "_TrainingEpochLoop._broadcast_sigterm_tensor", Undone.WITH_RUN
    # `on_train_end` hooks often read the last checkpoint, so a background save must finish first.
    END_OF_TRAINING = "_FitLoop.on_run_end", Undone.WITH_RUN
    # A rank that has run out of batches must serve the others before it synchronizes metrics.
    END_OF_EVALUATION = "_EvaluationLoop._store_dataloader_outputs", Undone.WITH_RUN
    # A rank that has run out of batches must serve the others before its hooks run.
    END_OF_PREDICTION = "_PredictionLoop._on_predict_epoch_end", Undone.WITH_RUN
    # A signal reaches each rank at another moment, and all must stop after the same batch.
    SIGTERM_HANDLER = "_SignalConnector._sigterm_notifier_fn", Undone.WITH_RUN
    # The save before SLURM's requeue needs all ranks, so it must wait for the end of the batch.
    REQUEUE_HANDLER = "_SignalConnector._slurm_sigusr_handler_fn", Undone.WITH_RUN
    # last.ckpt must not link to a checkpoint that is unfinished or was never written.
    LINK_CHECKPOINT = "ModelCheckpoint._link_checkpoint", Undone.WITH_RUN
    # The name of a checkpoint that is being saved in the background must count as taken.
    FILE_EXISTS = "ModelCheckpoint.file_exists", Undone.WITH_RUN
    # It refuses to clip for fused optimizers because they unscale, but nothing is scaled in bf16.
    CLIP_GRADIENTS = "MixedPrecision.clip_gradients", Undone.WITH_RUN
    # The Trainer's own clipping is the last thing before the update, so the two can share a negotiation.
    CLIP_BEFORE_UPDATE = "Precision._clip_gradients", Undone.WITH_RUN
    # It would move a full copy of the model to its device, which may have room for only a shard.
    COPY_FOR_AVERAGE = "WeightAveraging.setup", Undone.WITH_RUN
    # The update of a weight average is the same code on all ranks, so it runs on the local shards.
    UPDATE_AVERAGE = "AveragedModel.update_parameters", Undone.WITH_RUN
    # The same holds for this callback, which has no AveragedModel.
    UPDATE_SWA = "StochasticWeightAveraging.update_parameters", Undone.WITH_RUN
    # The same holds for its copy back to the model.
    TRANSFER_SWA = "StochasticWeightAveraging.transfer_weights", Undone.WITH_RUN
    # Each rank must read only its shards of the average from a checkpoint.
    LOAD_AVERAGE = "WeightAveraging.on_load_checkpoint", Undone.WITH_RUN
    # The same holds for this callback.
    LOAD_SWA = "StochasticWeightAveraging.load_state_dict", Undone.WITH_RUN
    # Only this call tells Fabric's `setup`, which must not move the full model, from its `to_device`, which must.
    CONVERT_MODULE = "Precision.convert_module", Undone.WITH_RUN


class Patches(ExitStack):
    """Patches that are in force. Closing it undoes them in reverse order."""

    def replace(self, patch: Patch, owner: Any, value: Any, *, name: str | None = None) -> None:
        """Set the attribute that the patch's target ends with, on a module, a class or an instance.

        `name` is for a target that ends with an asterisk, or that only instances of the class have.
        """
        name = name or patch.name_in(owner)
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(
        self, patch: Patch, owner: Any, wrapper: Callable[..., Any], *, name: str | None = None
    ) -> Callable[..., Any]:
        """Send the calls of a function or an instance's method to `wrapper(original, ...)`. Return the original."""
        original = getattr(owner, name or patch.name_in(owner))
        self.replace(patch, owner, _Wrapped(wrapper, original), name=name)
        return original

    def add(self, patch: Patch, *, undo: Callable[[], object]) -> None:
        """Take charge of a patch that the caller has applied in another way than by setting an attribute."""
        assert patch.undone is not Undone.NEVER
        self.callback(undo)


class _Wrapped(functools.partial[Any]):
    """A patched method. A copy or a pickle of its object is no part of the run, so that gets the original."""

    def __reduce__(self) -> Any:
        return operator.itemgetter(0), (self.args,)
