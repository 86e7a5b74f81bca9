"""Measure the memory that tensors take, and foresee what they would take in another plan."""

import weakref
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_yafsdp.tensor import Sharded
from lightning_yafsdp.tensor.private import in_backward, tree_leaves


class Meter(Protocol):
    """A context manager. Its figures are bytes above a level that stays the same while it is entered."""

    @property
    def live(self) -> int: ...
    @property
    def peak(self) -> int: ...
    def reset_peak(self) -> None: ...
    def __enter__(self) -> Any: ...
    def __exit__(self, *exception: Any) -> Any: ...


class OperatorMeter(TorchDispatchMode):
    """For devices whose allocator keeps no count: it follows the storages that operators return, until they die."""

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

    def count(self, tree: Any) -> None:
        """Follow these tensors too, wherever they were made."""
        for storage in storages(tree):
            self._follow(storage)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if outputs := [storage for storage in storages(result) if storage not in self._counted]:
            inputs = storages((args, kwargs))
            for storage in outputs:
                if storage not in inputs:
                    self._follow(storage)
        return result

    def __exit__(self, *exception: Any) -> None:  # torch's has no types, so it would not count as a Meter's.
        super().__exit__(*exception)

    def _follow(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._counted:
            self._counted.add(storage)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size: int) -> None:
        self.live -= size


class Timeline:
    """Watches passes in which every layer is recomputed, and tells their peak had only the first few been.

    A layer that is not recomputed holds on to what it saves. So a saved tensor counts as *spared* from the moment it
    dies until the recomputation makes it again, and each stretch between two such moments has its own peak.
    """

    def __init__(self, meter: Meter, layers: int) -> None:
        self._meter = meter
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._deaths: list[weakref.finalize] = []
        # Both by the count of recomputed layers.
        self._spared = np.zeros(layers + 1, dtype=np.int64)
        self._peaks = np.zeros(layers + 1, dtype=np.int64)
        meter.reset_peak()

    def ignore(self, arguments: Any) -> None:
        """A layer's arguments are held whether it is recomputed or not."""
        self._seen.update(storages(arguments))

    def note_saved(self, layer: int, tensor: torch.Tensor) -> None:
        for storage in storages(tensor):
            if storage in self._seen:
                continue
            self._seen.add(storage)
            if in_backward():
                self._spare(layer, -min(storage.nbytes(), self._spared[layer] - self._spared[layer + 1]))
            else:
                self._deaths.append(weakref.finalize(storage, self._note_death, layer, storage.nbytes()))

    def take_peaks(self) -> list[int]:
        """The meter's peak since the last call, for each count of recomputed layers from none to all."""
        self._spare(0, 0)
        peaks, self._peaks = self._peaks, np.zeros_like(self._peaks)
        return peaks.tolist()

    def close(self) -> None:
        for death in self._deaths:
            death.detach()

    def _note_death(self, layer: int, size: int) -> None:
        if not in_backward():  # Else something held it until now, recomputed or not.
            self._spare(layer, size)

    def _spare(self, layer: int, size: int) -> None:
        self._peaks = np.maximum(self._peaks, self._spared + self._meter.peak)
        self._meter.reset_peak()
        self._spared[: layer + 1] += size


def storages(tree: Any) -> list[torch.UntypedStorage]:
    """Those that the tensors among nested containers have on this rank."""
    leaves = (tree,) if isinstance(tree, torch.Tensor) else tree_leaves(tree)
    tensors = (leaf.piece.local if isinstance(leaf, Sharded) else leaf for leaf in leaves)
    return [t.untyped_storage() for t in tensors if isinstance(t, torch.Tensor) and t.layout == torch.strided]
