"""Rebuild a checkpoint dictionary, leaving weights and optimizer state in the file until they are needed."""

import io
import os
import pickle
from collections import Counter
from typing import Any

import torch
from torch import _weights_only_unpickler

from lightning_yafsdp.checkpoint.index import Index, damaged
from lightning_yafsdp.checkpoint.outline import Outline, Placement, placement_of
from lightning_yafsdp.checkpoint.stored import Read, Shelf, Stored
from lightning_yafsdp.checkpoint.tree import Keys, leaves

_LARGE = ("state_dict", "optimizer_states")


def unpickle(index: Index, read: Read, weights_only: bool | None) -> tuple[dict[str, Any], list[Shelf]]:
    """What torch.load(map_location="cpu") returns, with `Stored` tensors in it, and the storages behind those."""
    deferred = _deferrable(Outline(index.pickle))
    shelves = {key: Shelf(read, key, sum(extent.size for extent in found)) for key, found in index.storages.items()}
    unread = {placement.key for placement in deferred.values()}
    checkpoint = _load(index.pickle, _Storages(shelves, unread), _is_restricted(weights_only))
    if not isinstance(checkpoint, dict):
        raise RuntimeError(f"it holds a {type(checkpoint).__name__}, not a checkpoint dictionary.")
    for keys, leaf in leaves(checkpoint):
        if keys in deferred and not isinstance(leaf, Stored):
            # In place, since a hook may have put the same object elsewhere too.
            torch.utils.swap_tensors(leaf, Stored(shelves[deferred[keys].key], deferred[keys]))
    return checkpoint, [shelves[key] for key in unread]


def _deferrable(outline: Outline) -> dict[Keys, Placement]:
    """Tensors whose bytes nothing can want during unpickling, because no other kind of object uses their storage."""
    wanted = outline.inside_objects()
    found = {keys: leaf for keys, leaf in leaves(outline.tree) if keys and keys[0] in _LARGE and id(leaf) not in wanted}
    placements = {
        keys: placement for keys, leaf in found.items() if (placement := placement_of(leaf)) and placement.shape
    }
    users = Counter({id(found[keys]): placement.key for keys, placement in placements.items()}.values())
    return {
        keys: placement
        for keys, placement in placements.items()
        if users[placement.key] == outline.mentions[placement.key]
    }


def _is_restricted(weights_only: bool | None) -> bool:
    """torch.load's rule."""

    def is_set(name: str) -> bool:
        return os.environ.get(name, "").lower() in ("1", "y", "yes", "true")

    if is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD"):
        return True
    return not is_set("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD") if weights_only is None else weights_only


class _Storages:
    def __init__(self, shelves: dict[str, Shelf], unread: set[str]) -> None:
        self._shelves, self._unread = shelves, unread

    def __call__(self, pid: tuple[Any, ...]) -> torch.TypedStorage:
        _, kind, key, _, count = pid
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        shelf = self._shelves.get(key)
        if shelf is None or shelf.size != count * dtype.itemsize:
            raise damaged(f"record {key} is missing or has the wrong size")
        data = torch.empty(shelf.size, dtype=torch.uint8, device="meta") if key in self._unread else shelf.keep()
        return torch.TypedStorage(wrap_storage=data.untyped_storage(), dtype=dtype, _internal=True)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.endswith("Storage") and name != "UntypedStorage":
            return torch.serialization.StorageType(name)  # The classes themselves warn that they are deprecated.
        return super().find_class(module, name)


def _load(data: bytes, storages: _Storages, restricted: bool) -> Any:
    unpickler: Any = (_weights_only_unpickler.Unpickler if restricted else _Unpickler)(
        io.BytesIO(data), encoding="utf-8"
    )
    unpickler.persistent_load = storages
    try:
        checkpoint = unpickler.load()
    except pickle.UnpicklingError as error:
        if not restricted:
            raise
        raise pickle.UnpicklingError(
            "it holds more than tensors and plain values. If you trust it, pass weights_only=False to the Trainer's "
            f"fit, validate, test or predict. {error}"
        ) from None
    torch._utils._validate_loaded_sparse_tensors()
    return checkpoint
