"""The 8-bit optimizers of bitsandbytes and torchao, on local shards.

Note [8-bit state]
These optimizers keep one scale for each block of 256 elements, and leave tensors of under 4,096 elements in fp32. The
layout starts larger tensors, and the chunks that cut them, at multiples of 256. So each rank holds whole blocks, and
they are the blocks of one process. The scales are sharded in step with their blocks. State is created from the full
tensor, because a local shard may be too small for 8 bits. A checkpoint then has DDP's contents at any rank count.

Neither library is imported here: an optimizer of theirs is recognized by the names of its classes.
"""

import inspect
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.engine.piecewise_update import Piece, Stepper
from lightning_yafsdp.plan.layout import BLOCK
from lightning_yafsdp.tensor import ShardedTensor


def stepper_for(optimizer: Optimizer) -> Stepper | None:
    """Return None for any other optimizer, including those of the two libraries that cannot step on shards."""
    classes = {f"{cls.__module__}.{cls.__name__}": cls for cls in type(optimizer).__mro__}
    for name, (stepper, methods) in _SUPPORTED.items():
        if name in classes and all(_inherits(optimizer, classes[name], method) for method in methods):
            return stepper(optimizer) if stepper.allows(optimizer) else None
    return None


def _inherits(optimizer: Optimizer, base: type, method: str) -> bool:
    return inspect.unwrap(getattr(type(optimizer), method)) is inspect.unwrap(getattr(base, method))


class _BitsAndBytes(Stepper):
    """bitsandbytes finds a parameter's own settings by its position, so the groups stay as they are."""

    optimizer: Any

    @staticmethod
    def allows(optimizer: Any) -> bool:
        """LAMB and LARS need the norm of a full tensor, as two options of older releases do."""
        settings = vars(optimizer.args)
        is_blockwise = settings.get("block_wise", True) and settings.get("percentile_clipping", 100) == 100
        return is_blockwise and not settings["max_unorm"]

    def bytes_per_element(self, group: dict[str, Any]) -> float:
        moments = 2 if any(cls.__name__ == "Optimizer2State" for cls in type(self.optimizer).__mro__) else 1
        return moments * (1 + 4 / BLOCK if self.optimizer.args.optim_bits == 8 else 4)

    def create_state(self, group: int, position: int, param: ShardedTensor) -> None:
        optimizer = self._initialized()
        # Paged state would be a full tensor. `cpu_offload` serves the same purpose.
        is_paged, optimizer.is_paged = optimizer.is_paged, False
        try:
            optimizer.init_state(optimizer.param_groups[group], param, group, position)
        finally:
            optimizer.is_paged = is_paged

    def step(self, pieces: list[Piece]) -> None:
        optimizer = self._initialized()
        for piece in pieces:
            arguments = optimizer.param_groups[piece.group], piece.tensor, piece.group, piece.position
            if not isinstance(piece.param, ShardedTensor):
                if not piece.state:
                    optimizer.init_state(*arguments)
                optimizer.update_step(*arguments)
            elif piece.elements:
                optimizer.state[piece.tensor] = piece.state
                try:
                    optimizer.update_step(*arguments)
                finally:
                    del optimizer.state[piece.tensor]
            else:
                piece.state["step"] += 1

    def _initialized(self) -> Any:
        """Its own step does this first."""
        if not self.optimizer.initialized:
            self.optimizer.check_overrides()
            self.optimizer.initialized = True
        return self.optimizer


class _TorchAo(Stepper):
    """Each moment is a tensor subclass, whose codes and scales are sharded."""

    @staticmethod
    def allows(optimizer: Any) -> bool:
        return optimizer.block_size == BLOCK

    def bytes_per_element(self, group: dict[str, Any]) -> float:
        return (2 + group["amsgrad"]) * (1 + 4 / BLOCK)

    def create_state(self, group: int, position: int, param: ShardedTensor) -> None:
        is_signed = {"exp_avg": True, "exp_avg_sq": False}
        if self.optimizer.param_groups[group]["amsgrad"]:
            is_signed["max_exp_avg_sq"] = False
        moments = {key: compat.torchao_moment(self.optimizer, param, signed) for key, signed in is_signed.items()}
        self.optimizer.state[param] = {"step": torch.tensor(0.0, device="cpu"), **moments}

    def step(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if not piece.elements:
                piece.state["step"] += 1
        super().step([piece for piece in pieces if piece.elements])


_BITSANDBYTES: tuple[Any, tuple[str, ...]] = _BitsAndBytes, ("step", "init_state", "update_step")
# Each class has its stepper, and the methods that a subclass must not override.
_SUPPORTED = {
    "bitsandbytes.optim.optimizer.Optimizer1State": _BITSANDBYTES,
    "bitsandbytes.optim.optimizer.Optimizer2State": _BITSANDBYTES,
    "torchao.optim.adam.Adam8bit": (_TorchAo, ("step",)),
    "torchao.optim.adam.AdamW8bit": (_TorchAo, ("step",)),
}
