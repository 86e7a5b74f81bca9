"""Unpickle a checkpoint, but leave its weights and optimizer state in the file until they are used."""

import io
import os
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.checkpoint.index import Index
from lightning_yafsdp.checkpoint.metadata_unpickler import (
    MetadataUnpickler,
    TensorMetadata,
    attributes_of_subclass,
    tensor_metadata,
)
from lightning_yafsdp.checkpoint.open_files import corruption_error
from lightning_yafsdp.checkpoint.utils import BLOCK, Keys, leaves, memoryview_of
from lightning_yafsdp.tensor.subclasses import is_wrapper

Read = Callable[[str, int, memoryview], None]  # Fills a buffer from the storage with a key, starting at a byte offset.

IsLazy = Callable[[Keys], bool]  # Says whether to leave the tensor under these keys in the file.


def is_trainers_state(keys: Keys) -> bool:
    """The last two keys are those of the callbacks that average weights."""
    own = keys[2:] if keys[0] == "callbacks" else keys
    return bool(own) and own[0] in ("state_dict", "optimizer_states", "current_model_state", "average_model_state")


class LazyStorage:
    """One storage of a checkpoint, which is read from the file on demand.

    Once it is materialized it stays in memory, and later reads see the changes that were made to it.
    """

    def __init__(self, read: Read, key: str, size: int) -> None:
        self._read, self._key, self.size = read, key, size
        self._data: torch.Tensor | None = None

    def materialize(self) -> torch.Tensor:
        """Read the storage if it is not in memory yet, and return its bytes."""
        if self._data is None:
            with torch.inference_mode(False):
                self._data = self.read_all()
        return self._data

    def read_all(self) -> torch.Tensor:
        """Return a new copy of all bytes."""
        data = torch.empty(self.size, dtype=torch.uint8, device="cpu")
        self.read_into(0, data)
        return data

    def read_into(self, start: int, into: torch.Tensor) -> None:
        target = memoryview_of(into)
        if self._data is not None:
            target[:] = memoryview_of(self._data)[start : start + len(target)]
        elif target:
            self._read(self._key, start, target)


class LazyTensor(torch.Tensor):
    """A tensor that is still in its checkpoint. It knows its metadata, and any other use makes it a plain CPU tensor.

    So hooks can use a checkpoint's tensors freely. Of the tensors that no hook uses, each rank reads only its shard.
    """

    lazy_storage: LazyStorage
    metadata: TensorMetadata

    def __new__(cls, lazy_storage: LazyStorage, metadata: TensorMetadata) -> "LazyTensor":
        self = compat.make_wrapper(
            cls, metadata.shape, metadata.stride, metadata.offset, dtype=metadata.dtype, device=torch.device("cpu")
        )
        self.lazy_storage, self.metadata = lazy_storage, metadata
        return self

    def elements(self, indices: range) -> torch.Tensor:
        """Read a row-major range of the elements into a new vector. Nothing else stays in memory."""
        if (size := len(indices) * self.dtype.itemsize) < BLOCK:
            into = torch.empty(len(indices), dtype=self.dtype, device="cpu")
        else:  # Page faults would take longer than the read. NumPy asks Linux for huge pages, and torch does not.
            into = torch.from_numpy(np.empty(size, np.uint8)).view(self.dtype)
        if self.is_contiguous():
            self.lazy_storage.read_into((self.metadata.offset + indices.start) * self.dtype.itemsize, into)
        elif indices:
            into.copy_(self._view(self.lazy_storage.read_all()).reshape(-1)[indices.start : indices.stop])
        return into

    def read_full(self) -> torch.Tensor:
        """Read all elements into a new contiguous tensor. This tensor stays lazy."""
        return self.elements(range(self.numel())).view(self.shape)

    def _view(self, data: torch.Tensor) -> torch.Tensor:
        metadata = self.metadata
        with torch.inference_mode(False):
            empty = torch.empty(0, dtype=metadata.dtype, device="cpu")
            return empty.set_(data.untyped_storage(), metadata.offset, metadata.shape, metadata.stride)

    def _materialize(self) -> torch.Tensor:
        """Return a plain tensor that shares its memory with all other tensors of the storage."""
        return self._view(self.lazy_storage.materialize())

    def become_plain(self) -> torch.Tensor:
        if type(self) is torch.Tensor:  # It appeared twice among the arguments, and is converted already.
            return self
        plain = self._materialize()
        try:
            torch.utils.swap_tensors(self, plain)
        except RuntimeError:  # Something in torch holds a reference to it. It still shares its memory with `plain`.
            return plain
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with compat.without_torch_function():
            if func in _METADATA_FUNCTIONS:
                return func(*args, **(kwargs or {}))
            args, kwargs = compat.tree_map_only(LazyTensor, LazyTensor.become_plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = compat.tree_map_only(LazyTensor, LazyTensor._materialize, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._materialize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.read_full()


# These properties and methods need only a tensor's metadata, so they do not cause a read.
_PROPERTIES = (
    "device dtype grad_fn is_cpu is_cuda is_leaf is_meta is_quantized is_sparse layout ndim requires_grad shape"
)
_METHODS = "__len__ dim element_size is_complex is_contiguous is_floating_point nelement numel size stride"
_METADATA_FUNCTIONS = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
    torch.is_complex,
    torch.numel,
}


def unpickle(
    index: Index, read: Read, weights_only: bool | None, is_lazy: IsLazy = is_trainers_state
) -> tuple[dict[str, Any], list[LazyStorage]]:
    """Return what torch.load(map_location="cpu") would, but with LazyTensors in it, and the storages of those."""
    lazy = _find_lazy_tensors(MetadataUnpickler(index.pickle), is_lazy)
    storages = {key: LazyStorage(read, key, size) for key, size in index.sizes.items()}
    unread = {metadata.key for metadata in lazy.values()}
    checkpoint = _load(index.pickle, partial(_load_storage, storages, unread), _resolve_weights_only(weights_only))
    if not isinstance(checkpoint, dict):
        raise RuntimeError(f"it holds a {type(checkpoint).__name__}, not a checkpoint dictionary.")
    for keys, leaf in _with_attributes(leaves(checkpoint), lambda leaf: vars(leaf) if is_wrapper(leaf) else {}):
        if keys in lazy and not isinstance(leaf, LazyTensor):
            # Swap in place, because a hook may have put the same object under other keys too.
            torch.utils.swap_tensors(leaf, LazyTensor(storages[lazy[keys].key], lazy[keys]))
    return checkpoint, [storages[key] for key in unread]


def _with_attributes(found: Iterable[tuple[Keys, Any]], attributes: Any) -> Iterator[tuple[Keys, Any]]:
    for keys, leaf in found:
        yield keys, leaf
        yield from (((*keys, name), value) for name, value in attributes(leaf).items())


def _find_lazy_tensors(unpickler: MetadataUnpickler, is_lazy: IsLazy) -> dict[Keys, TensorMetadata]:
    """Find the tensors that can stay unread during unpickling, because no other kind of object uses their storage."""
    needed = unpickler.ids_passed_to_objects()
    found, storage_keys = {}, {}
    candidates = (
        (keys, leaf) for keys, leaf in leaves(unpickler.tree) if keys and is_lazy(keys) and id(leaf) not in needed
    )
    for keys, leaf in _with_attributes(candidates, attributes_of_subclass):
        if (metadata := tensor_metadata(leaf)) and metadata.shape:
            found[keys], storage_keys[id(leaf)] = metadata, metadata.key
    uses, all_uses = Counter(storage_keys.values()), unpickler.storage_uses
    return {keys: metadata for keys, metadata in found.items() if uses[metadata.key] == all_uses[metadata.key]}


def _resolve_weights_only(weights_only: bool | None) -> bool:
    """Apply torch.load's default and environment variables to `weights_only`."""

    def is_set(name: str) -> bool:
        return os.environ.get(name, "").lower() in ("1", "y", "yes", "true")

    if is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD"):
        return True
    return not is_set("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD") if weights_only is None else weights_only


def _load_storage(storages: dict[str, LazyStorage], unread: set[str], pid: tuple[Any, ...]) -> torch.TypedStorage:
    """Return the storage that a pickle refers to. One that is to stay unread is on the meta device."""
    _, kind, key, _, count = pid
    dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
    storage = storages.get(key)
    if storage is None or storage.size != count * dtype.itemsize:
        raise corruption_error(f"record {key} is missing or has the wrong size")
    data = torch.empty(storage.size, dtype=torch.uint8, device="meta") if key in unread else storage.materialize()
    return compat.typed_storage(data.untyped_storage(), dtype)


class _Unpickler(pickle.Unpickler):
    """The unpickler for `weights_only=False`."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.endswith("Storage") and name != "UntypedStorage":
            return torch.serialization.StorageType(name)  # The classes themselves warn that they are deprecated.
        return super().find_class(module, name)


def _load(data: bytes, load_storage: Callable[..., torch.TypedStorage], weights_only: bool) -> Any:
    unpickler: Any = (compat.WeightsOnlyUnpickler if weights_only else _Unpickler)(io.BytesIO(data), encoding="utf-8")
    unpickler.persistent_load = load_storage
    try:
        checkpoint = unpickler.load()
    except pickle.UnpicklingError as error:
        if not weights_only:
            raise
        raise untrusted_error(error) from None
    compat.validate_loaded_sparse_tensors()
    return checkpoint


def untrusted_error(error: pickle.UnpicklingError) -> pickle.UnpicklingError:
    return pickle.UnpicklingError(
        "it holds more than tensors and plain values. If you trust it, pass weights_only=False to the Trainer's "
        f"fit, validate, test or predict. {error}"
    )
