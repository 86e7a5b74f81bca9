"""What autograd saves during a layer's call. A view of a buffer is saved as a handle, which gathers when opened."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lightning_yafsdp.engine.buffers import Window
from lightning_yafsdp.engine.state import Weight
from lightning_yafsdp.tensor import private


class _Handle(NamedTuple):
    weight: Weight
    version: int
    memory: tuple[object, int]
    dtype: torch.dtype
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class SavedTensors(private.PassingPackHook):
    """One call's hooks. Other tensors go to the enclosing hooks, such as the user's checkpointing or offloading."""

    def __init__(
        self,
        windows: dict[int, Window],
        open_window: Callable[[Weight], Window],
        observe: Callable[[torch.Tensor], None] | None,
    ) -> None:
        super().__init__()
        self._windows, self._open_window, self._observe = windows, open_window, observe

    def __call__(self, tensor: torch.Tensor) -> Any:
        try:
            window = self._windows.get(private.storage_id(tensor))
        except RuntimeError:  # Sparse tensors have no storage.
            window = None
        # Any other view of the buffer is saved as it is, and so keeps its memory: Note [Never another layer's bytes].
        if window is not None and tensor.dtype == window.tensor.dtype and not (tensor.is_conj() or tensor.is_neg()):
            param, layout = window.weight.param, (tensor.shape, tensor.stride(), int(tensor.storage_offset()))
            return _Handle(window.weight, private.version(param), _memory(window.weight), tensor.dtype, *layout)
        if self._observe is not None:
            self._observe(tensor)
        if self.enclosing is not None:
            return self.enclosing[0](tensor)
        return tensor.detach(), private.version(tensor)

    def unpack(self, packed: Any) -> torch.Tensor:
        if type(packed) is _Handle:
            return self._open(packed)
        if self.enclosing is not None:
            return self.enclosing[1](packed)
        tensor, version = packed
        if private.version(tensor) != version:  # Autograd leaves this check to whoever installs hooks.
            raise _modified(f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}")
        return tensor

    def _open(self, handle: _Handle) -> torch.Tensor:
        if private.version(handle.weight.param) != handle.version:
            raise _modified(handle.weight.name)
        whole = self._open_window(handle.weight).tensor
        if _memory(handle.weight) != handle.memory:
            raise RuntimeError(
                f"{handle.weight.name}.data was replaced between the forward and the backward pass, and the old values "
                "are gone. Replace it after backward."
            )
        # Under create_graph a new graph saves the result, beyond the reach of these hooks.
        if whole.dtype != handle.dtype or torch.is_grad_enabled():
            whole = whole.to(handle.dtype, copy=True)
        return whole.as_strided(handle.size, handle.stride, handle.offset)


def hooks_are_ours() -> bool:
    hooks = private.enclosing_saved_tensor_hooks()
    return hooks is not None and isinstance(hooks[0], SavedTensors)


def _memory(weight: Weight) -> tuple[object, int]:
    """Changes whenever `.data` is assigned, outside a call or inside."""
    return weakref.ref(weight.param.piece), weight.replacements


def _modified(what: str) -> RuntimeError:
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {what}"
    )
