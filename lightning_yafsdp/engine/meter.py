"""Measure the memory that tensors take, from a starting point."""

import weakref
from typing import Any, Protocol

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_yafsdp.tensor import Sharded


class Meter(Protocol):
    """A context manager. Its figures are bytes above those in use when it was entered."""

    live: Any
    peak: Any

    def reset_peak(self) -> None: ...
    def __enter__(self) -> Any: ...
    def __exit__(self, *exception: Any) -> Any: ...


class OperatorMeter(TorchDispatchMode):
    """For devices whose allocator keeps no count: it follows the storages that operators return."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def reset_peak(self) -> None:
        self.peak = self.live

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        outputs = [storage for storage in storages(result) if storage not in self._counted]
        inputs = storages((args, kwargs)) if outputs else []
        for storage in outputs:
            if storage not in inputs and storage not in self._counted:
                self._counted.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, size: int) -> None:
        self.live -= size


def storages(tree: Any) -> list[torch.UntypedStorage]:
    """Those that the tensors among nested containers have on this rank."""
    tensors = (leaf.piece.local if isinstance(leaf, Sharded) else leaf for leaf in tree_leaves(tree))
    return [t.untyped_storage() for t in tensors if isinstance(t, torch.Tensor) and t.layout == torch.strided]
