"""Warnings about the differences from DDP that can change a run's numbers, and that can be detected."""

import warnings
import weakref

import torch

from lightning_yafsdp._torch_compat import base_of, version
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY

UNSYNCHRONIZED_READ = (
    "The gradient of {name} is read after a backward pass that DDP does not synchronize, as under accumulation or "
    "`no_sync`. DDP would show this rank's own gradient, and this is the mean over ranks. For this rank's own, use "
    "`torch.autograd.grad`."
)
UNFROZEN = (
    "{name} was frozen when the run began, and now has a gradient. That is averaged over the ranks, while DDP would "
    "leave it unsynchronized, so the two give different weights."
)
SOURCE_CHANGED = (
    "A tensor that was assigned to {name}.data has been changed in place since. The assignment copied its values, so "
    "the parameter does not follow it, as it would under DDP. Assign it again after each change."
)
GRADIENT_IS_A_VIEW = (
    "{name}.grad is a view of a larger tensor. Backward starts from its values, but does not add to that tensor, as it "
    "would under DDP. Read and clear the gradients through `.grad`."
)
CHANGED_BEFORE_BACKWARD = (
    "{name}, or another weight of its layer, was changed between the forward and the backward pass. Backward uses the "
    "new values, while DDP would use autocast's copy of the old ones. Change weights after backward."
)
RUNNING_STATISTIC = (
    "{name} is a parameter, so updates that `F.batch_norm` makes to it are lost. If it is not fixed, register it as a "
    "buffer."
)


class Differences:
    """Gives each kind of warning once in a run."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self.sources: dict[str, tuple[weakref.ref[torch.Tensor], int]] = {}  # of assignments to `.data`

    def warn_once(self, message: str, name: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warnings.warn(f"YaFSDP differs from DDP: {message.format(name=name)} {SEE_COMPATIBILITY}", stacklevel=2)

    def note_assignment(self, name: str, source: torch.Tensor) -> None:
        """Under DDP, the parameter would now share its memory with `source`."""
        source = base_of(source)
        if not source.is_inference():
            self.sources[name] = weakref.ref(source), version(source)

    def check_assignments(self) -> None:
        for name, (reference, assigned_at) in list(self.sources.items()):
            if (source := reference()) is None:
                del self.sources[name]
            elif version(source) != assigned_at:
                self.warn_once(SOURCE_CHANGED, name)
