"""Read the structure of a checkpoint without importing or calling anything that its pickle names."""

import io
import pickle
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import Any

import torch

from lightning_yafsdp.checkpoint.utils import dotted, leaves


@dataclass(frozen=True, kw_only=True, slots=True)
class TensorMetadata:
    """The storage key, dtype and geometry of a plain tensor. The offset and the strides count elements."""

    key: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Stub:
    """Replaces every class and function that a pickle names. It only records the arguments that it receives."""

    name: str  # of the class or function that the pickle asked for
    module: str
    received: list[Any]  # one list for all stubs of an unpickler
    args: tuple[Any, ...] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> "Stub":
        self = super().__new__(cls)
        self.args = args
        self._record(*args, **kwargs)
        return self

    def _record(self, *args: Any, **kwargs: Any) -> None:
        self.received.extend((*args, *kwargs.values()))

    __setstate__ = __setitem__ = append = extend = add = _record

    def __call__(self, *args: Any) -> "Stub":
        return type(self)(*args)


class MetadataUnpickler(pickle.Unpickler):
    """Unpickles a checkpoint's dictionaries, sequences and numbers into `tree`, with a `Stub` for any other object."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self.storage_uses: Counter[str] = Counter()  # how many objects use each storage
        self._received: list[Any] = []
        self.tree = self.load()

    def ids_passed_to_objects(self) -> set[int]:
        """Return the ids of all values that the code of some object would see during real unpickling."""
        seen, stack = set(), list(self._received)
        while stack:
            value = stack.pop()
            if id(value) not in seen:
                seen.add(id(value))
                if isinstance(value, dict | list | tuple | set | frozenset):
                    stack += [*value, *value.values()] if isinstance(value, dict) else value
        return seen

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type("Stub", (Stub,), {"name": name, "module": module, "received": self._received})

    def persistent_load(self, pid: Any) -> Any:
        _, kind, key, _, _ = pid
        self.storage_uses[key] += 1
        return _StorageRef(key, kind.name)


@dataclass(frozen=True, slots=True)
class _StorageRef:
    """A pickle's reference to a storage: its key, and the name of its class."""

    key: str
    kind: str


def tensor_metadata(value: Any) -> TensorMetadata | None:
    """Return the metadata of a value in `tree`, if it is a dense tensor with no flags and no class of its own."""
    if not isinstance(value, Stub):
        return None
    # With one more argument, these functions would set flags such as the conjugate bit. Version 3 takes a dtype.
    if (value.name, len(value.args)) not in (("_rebuild_tensor_v2", 6), ("_rebuild_tensor_v3", 7)):
        return None
    storage, offset, shape, stride, requires_grad, _, *named = value.args
    dtype = vars(torch)[named[0].name] if named else torch.serialization.StorageType(storage.kind).dtype
    metadata = TensorMetadata(key=storage.key, dtype=dtype, offset=offset, shape=tuple(shape), stride=tuple(stride))
    return None if requires_grad else metadata


def attributes_of_subclass(value: Any) -> dict[str, Any]:
    """Return the attributes of a value in `tree`, if it is a tensor of torchao's. Unpickling one only assigns them."""
    is_subclass = isinstance(value, Stub) and (value.name, len(value.args)) == ("_rebuild_from_type_v2", 4)
    is_known = is_subclass and getattr(value.args[1], "module", "").startswith("torchao.")
    return value.args[3] if is_known and isinstance(value.args[3], dict) else {}


def storage_name(data: bytes, key: str) -> str:
    """Return a name for a storage in an error message: the keys of a tensor that uses it, if there is one."""
    for keys, leaf in leaves(MetadataUnpickler(data).tree):
        if (metadata := tensor_metadata(leaf)) and metadata.key == key:
            return dotted(keys)
    return f"record {key}"
