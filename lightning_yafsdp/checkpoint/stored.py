"""A tensor that is still in its checkpoint."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_yafsdp.checkpoint.memory import window
from lightning_yafsdp.checkpoint.outline import Placement
from lightning_yafsdp.tensor.private import make_wrapper, tree_map_only

Read = Callable[[str, int, memoryview], None]


class Shelf:
    """One storage of a checkpoint. Once someone has asked for all of it, it stays in memory, with their edits."""

    def __init__(self, read: Read, key: str, size: int) -> None:
        self._read, self._key, self.size = read, key, size
        self._kept: torch.Tensor | None = None

    def keep(self) -> torch.Tensor:
        if self._kept is None:
            with torch.inference_mode(False):
                self._kept = self.bytes(0, self.size)
        return self._kept

    def bytes(self, start: int, stop: int) -> torch.Tensor:
        data = torch.empty(stop - start, dtype=torch.uint8, device="cpu")
        self.read_into(start, data)
        return data

    def read_into(self, start: int, into: torch.Tensor) -> None:
        target = window(into)
        if self._kept is not None:
            target[:] = window(self._kept)[start : start + len(target)]
        elif target:
            self._read(self._key, start, target)


class Stored(torch.Tensor):
    """Knows its shape and dtype, and turns into a plain CPU tensor when asked for anything else.

    So hooks can do what they like with a checkpoint, and of the rest each rank reads only its own range.
    """

    shelf: Shelf
    placed: Placement

    def __new__(cls, shelf: Shelf, placed: Placement) -> "Stored":
        self = make_wrapper(
            cls, placed.shape, placed.stride, placed.offset, dtype=placed.dtype, device=torch.device("cpu")
        )
        self.shelf, self.placed = shelf, placed
        return self

    def elements(self, held: range) -> torch.Tensor:
        """A fresh vector with a row-major range of the elements. Nothing else stays in memory."""
        into = torch.empty(len(held), dtype=self.dtype, device="cpu")
        if self.is_contiguous():
            self.shelf.read_into((self.placed.offset + held.start) * self.dtype.itemsize, into)
        elif held:
            into.copy_(self._view(self.shelf.bytes(0, self.shelf.size)).reshape(-1)[held.start : held.stop])
        return into

    def _view(self, data: torch.Tensor) -> torch.Tensor:
        placed = self.placed
        with torch.inference_mode(False):
            empty = torch.empty(0, dtype=placed.dtype, device="cpu")
            return empty.set_(data.untyped_storage(), placed.offset, placed.shape, placed.stride)

    def _read_whole(self) -> torch.Tensor:
        return self._view(self.shelf.keep())

    def _become_plain(self) -> torch.Tensor:
        if type(self) is torch.Tensor:  # It was twice among the arguments.
            return self
        plain = self._read_whole()
        try:
            torch.utils.swap_tensors(self, plain)
        except RuntimeError:  # Something in torch holds on to it. It still shares its memory with `plain`.
            return plain
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func in _DESCRIBING:
                return func(*args, **(kwargs or {}))
            args, kwargs = tree_map_only(Stored, Stored._become_plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Stored, Stored._read_whole, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read_whole().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.elements(range(self.numel())).view(self.shape)


_PROPERTIES = (
    "device dtype grad_fn is_cpu is_cuda is_leaf is_meta is_quantized is_sparse layout ndim requires_grad shape"
)
_METHODS = "__len__ dim element_size is_complex is_contiguous is_floating_point nelement numel size stride"
_DESCRIBING = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
    torch.is_complex,
    torch.numel,
}
