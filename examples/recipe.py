"""The optimizer, the learning-rate schedule and the final validation that the training examples share."""

import math
from typing import Any

import lightning as L
import torch
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig


def adamw_with_cosine_decay(module: L.LightningModule, rate: float, weight_decay: float) -> OptimizerLRSchedulerConfig:
    """Warm up for a twentieth of the run, then decay to a tenth of `rate`. Norms and biases get no weight decay."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim >= 2], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim < 2], "weight_decay": 0.0},
    ]
    # Lightning refuses to clip for a fused optimizer under mixed precision.
    fused = not (module.trainer.gradient_clip_val and module.trainer.precision.endswith("mixed"))
    optimizer = torch.optim.AdamW(groups, lr=rate, betas=(0.9, 0.95), fused=fused or None)
    steps = max(1, module.trainer.max_steps)

    def rate_factor(step: int) -> float:
        return min(1, 20 * (step + 1) / steps) * (0.55 + 0.45 * math.cos(math.pi * step / steps))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class ValidateAtEnd(L.Callback):
    """Ends the run with a validation, and so with a checkpoint, even if `max_steps` falls between two validations."""

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        # Lightning validates before it honours a request to stop.
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True
