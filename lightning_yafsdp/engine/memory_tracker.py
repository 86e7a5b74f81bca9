"""Measure the memory that tensors take, and predict what they would take in another plan."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from lightning_yafsdp._torch_compat import TorchDispatchMode, in_backward, tree_leaves
from lightning_yafsdp.comm.host_memory import node_memory
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.subclasses import inner_tensors, is_wrapper

# The share of a device's memory that `memory_budget="auto"` plans with. On a GPU the rest is for the allocator's
# fragmentation and for communicators that connect later. On the CPU it is for Python, the libraries and the data.
GPU_SHARE, CPU_SHARE = 0.92, 0.7


def usable_memory(device: torch.device, node_size: int) -> int:
    """The bytes that this rank's tensors may take. What the driver, NCCL and other processes hold is not free."""
    if device.type != "cpu":
        allocator = torch.get_device_module(device)
        return int(GPU_SHARE * (allocator.mem_get_info(device)[0] + allocator.memory_reserved(device)))
    return int(CPU_SHARE * node_memory() / node_size)


class AllocatorTracker:
    """For GPUs: it reads the counts that the caching allocator keeps on the host, and resets the allocator's peak."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._allocator = device, torch.get_device_module(device)
        self.in_use_before = 0
        # cuBLAS takes persistent workspaces at the first products of forward and of backward. If that happened in a
        # measured step, they would count twice: in its peak, and in the memory that outlives it.
        with torch.inference_mode(False), torch.enable_grad():
            matrix = torch.ones(16, 16, device=device, requires_grad=True)
            torch.autograd.grad(torch.nn.functional.linear(matrix, matrix, matrix[0]).sum(), matrix)

    def __enter__(self) -> None:
        self.in_use_before = self._allocator.memory_allocated(self._device)
        self.reset_peak()

    def __exit__(self, *exception: Any) -> None:
        pass

    def reset_peak(self) -> None:
        self._allocator.reset_peak_memory_stats(self._device)

    @property
    def live(self) -> int:
        return self._allocator.memory_allocated(self._device) - self.in_use_before

    @property
    def peak(self) -> int:
        return self._allocator.max_memory_allocated(self._device) - self.in_use_before


class OperatorTracker(TorchDispatchMode):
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
        with nullcontext() if func.namespace == "aten" else _callers_autocast():
            result = func(*args, **kwargs or {})
        if outputs := [storage for storage in storages(result) if storage not in self._counted]:
            inputs = storages((args, kwargs))
            for storage in outputs:
                if storage not in inputs:
                    self._follow(storage)
        return result

    def _follow(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._counted:
            self._counted.add(storage)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size: int) -> None:
        self.live -= size


@contextmanager
def _callers_autocast() -> Iterator[None]:
    """A dispatch mode runs with autocast off, but the body of a custom operator relies on its caller's."""
    with torch.overrides.enable_reentrant_dispatch():
        is_enabled = torch.is_autocast_enabled("cpu")
    was_enabled = torch.is_autocast_enabled("cpu")
    torch.set_autocast_enabled("cpu", is_enabled)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", was_enabled)


# Both are context managers. `live` and `peak` are bytes above a level that stays the same while they are entered.
MemoryTracker = AllocatorTracker | OperatorTracker


class Timeline:
    """Observes passes in which every layer is recomputed, and predicts their peak if only the first few were.

    A layer that is not recomputed holds on to what it saves. So a saved tensor counts as *spared* from the moment it
    dies until the recomputation makes it again, and each stretch between two such moments has its own peak.
    """

    def __init__(self, tracker: MemoryTracker, layers: int) -> None:
        self._tracker = tracker
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._deaths: list[weakref.finalize] = []
        # Both are indexed by the number of recomputed layers.
        self._spared = np.zeros(layers + 1, dtype=np.int64)
        self._peaks = np.zeros(layers + 1, dtype=np.int64)
        tracker.reset_peak()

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
        """The tracker's peak since the last call, for each count of recomputed layers from none to all."""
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
        self._peaks = np.maximum(self._peaks, self._spared + self._tracker.peak)
        self._tracker.reset_peak()
        self._spared[: layer + 1] += size


def storages(tree: Any) -> list[torch.UntypedStorage]:
    """Return the storages that the tensors in a nested container have on this rank, unless they are offloaded."""
    found = []
    for leaf in (tree,) if isinstance(tree, torch.Tensor) else tree_leaves(tree):
        if isinstance(leaf, ShardedTensor):
            found += [] if leaf.local_shard.is_offloaded else [leaf.local_shard.memory.untyped_storage()]
        elif isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            found += storages(list(inner_tensors(leaf))) if is_wrapper(leaf) else [leaf.untyped_storage()]
    return found


def predict_first_step(optimizer: Optimizer, device: torch.device) -> tuple[int, int]:
    """Bytes of state and of temporaries that an elementwise optimizer is about to allocate, found on meta tensors."""
    groups = [_meta_group(group, device) for group in optimizer.param_groups]
    probe = type(optimizer).__new__(type(optimizer))
    probe.__setstate__({"defaults": dict(optimizer.defaults), "state": defaultdict(dict), "param_groups": groups})
    with OperatorTracker() as tracker:
        probe.step()
        tracker.count(list(probe.state.values()))
    state, temporaries = tracker.live, tracker.peak - tracker.live
    probe.state.clear()
    fused = all(group.get("fused") for group in optimizer.param_groups)
    return state, 0 if fused else temporaries


def _meta_group(group: dict[str, Any], device: torch.device) -> dict[str, Any]:
    shards = [
        p.local_shard.tensor if isinstance(p, ShardedTensor) else p for p in group["params"] if p.grad is not None
    ]
    # With many ranks most shards are empty, and operators are much faster on the CPU than on the meta device.
    params = [torch.empty_like(local, device="meta" if local.numel() else "cpu") for local in shards]
    for param in params:
        param.grad = torch.empty_like(param)
    # torch picks its multi-tensor forms by the device, and has no fused ones for meta tensors.
    foreach = device.type == "cuda" if group.get("foreach") is None else group["foreach"]
    return group | {"params": params, "lr": float(group["lr"]), "foreach": foreach, "fused": False, "capturable": False}
