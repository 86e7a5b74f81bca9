"""The table of everything that this package changes in torch, Lightning and torchmetrics, and the way to undo it.

A patch is needed where a library has no hook. Each is applied through `Patches`, which undoes it when it is closed.
The engine also changes the user's own modules, parameters and optimizers during a run. Those changes are not listed.
"""

import functools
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

    The patches of torch and torchmetrics affect the whole process. Those of Lightning affect one Trainer's objects.
    """

    def __init__(self, target: str, undone: Undone) -> None:
        self.target, self.undone = target, undone

    # `torch.func.grad` refuses to run under any saved-tensor hooks, and can do without ours.
    DISABLE_SAVED_TENSOR_HOOKS = "torch.autograd.graph.disable_saved_tensors_hooks", Undone.WITH_RUN
    # Among the `inputs` of a backward pass, an unsharded parameter must stand for the sharded one.
    RUN_BACKWARD = "torch.autograd._engine_run_backward", Undone.WITH_RUN
    # A layer that registers an unsharded parameter under another name must get the sharded one.
    PARAMETER_REGISTRATION = "torch.nn.modules.module.register_module_parameter_registration_hook", Undone.WITH_RUN
    # A sharded tensor has no memory to share, so `param.data = sharded` must assign a full copy.
    PARAMETER_DATA = "torch.nn.Parameter.data", Undone.WITH_TENSORS
    # The same assignment to any other tensor must raise, or that tensor would get a null pointer.
    TENSOR_DATA_CHECK = "aten::_has_compatible_shallow_copy_type", Undone.WITH_TENSORS
    # Optimizers and gradient clipping use their multi-tensor forms only for the listed types.
    FOREACH_TYPES = "torch.optim.optimizer._foreach_supported_types", Undone.WITH_TENSORS
    # `torch.compile` must not trace this package. The entry affects no other code, and Dynamo cannot remove it.
    DYNAMO_SKIP_LIST = "torch._dynamo.trace_rules.add", Undone.NEVER
    # `yafsdp plan` must count what a GPU's fused kernel saves, not what the CPU's fallback does.
    ATTENTION = "torch.nn.functional.scaled_dot_product_attention", Undone.AFTER_USE

    # A rank must serve the other ranks' requests before it blocks in a metric's collective.
    METRIC_SYNC = "torchmetrics.Metric.sync", Undone.WITH_RUN

    # Each rank looks for the checkpoint on its own disk, and all must load the one that rank 0 found.
    RESUME_START = "_CheckpointConnector.resume_start", Undone.AFTER_USE
    # The other ranks must hear of an exception before a callback tries to save.
    RUN_STAGE = "Trainer._run_stage", Undone.WITH_RUN
    # Ranks negotiate after each training batch, which carries signals and starts the next all-gathers.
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


class Patches(ExitStack):
    """Patches that are in force. Closing it undoes them in reverse order."""

    def replace(self, patch: Patch, owner: Any, value: Any) -> None:
        """Set the attribute that the patch's target ends with, on a module, a class or an instance."""
        name = _attribute(patch, owner)
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, patch: Patch, owner: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        """Send the calls of a function or an instance's method to `wrapper(original, ...)`. Return the original."""
        original = getattr(owner, _attribute(patch, owner))
        self.replace(patch, owner, functools.partial(wrapper, original))
        return original

    def add(self, patch: Patch, *, undo: Callable[[], object]) -> None:
        """Take charge of a patch that the caller has applied in another way than by setting an attribute."""
        assert patch.undone is not Undone.NEVER
        self.callback(undo)


def _attribute(patch: Patch, owner: Any) -> str:
    name = patch.target.rpartition(".")[2]
    if not hasattr(owner, name):
        raise unsupported_release([patch.target])
    return name
