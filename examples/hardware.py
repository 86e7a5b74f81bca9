"""Chooses the accelerator and the devices that the examples run on."""

from typing import Any

import torch


def choose_hardware(accelerator: str = "auto", devices: Any = "auto") -> dict[str, Any]:
    """Return Trainer arguments for all GPUs, or for two CPU ranks where there are none.

    Lightning's own "auto" would take one CPU rank, which shards nothing, or Apple's GPU, which has no collectives.
    """
    if accelerator == "auto":
        accelerator = "cuda" if torch.cuda.device_count() else "cpu"
    if devices == "auto" and accelerator == "cpu":
        devices = 2
    return {"accelerator": accelerator, "devices": devices}
