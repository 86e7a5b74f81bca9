"""The structure of a checkpoint, read without importing or calling anything that its pickle names."""

import io
import pickle
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import Any

import torch

from lightning_yafsdp.checkpoint.tree import dotted, leaves


@dataclass(frozen=True, kw_only=True, slots=True)
class Placement:
    """How a plain tensor lies in a storage, in elements."""

    key: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Inert:
    """Stands for any object. It does nothing but note what it is handed."""

    name: str
    handed: list[Any]
    args: tuple[Any, ...] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        self = super().__new__(cls)
        self.args = args
        self._note(*args, **kwargs)
        return self

    def _note(self, *args: Any, **kwargs: Any) -> None:
        self.handed.extend((*args, *kwargs.values()))

    __setstate__ = __setitem__ = append = extend = add = _note

    def __call__(self, *args: Any) -> "Inert":
        return type(self)(*args)


class Outline(pickle.Unpickler):
    """A checkpoint's dictionaries, sequences and numbers in `tree`, with an `Inert` for everything else."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self.mentions: Counter[str] = Counter()  # how many objects use each storage
        self._handed: list[Any] = []
        self.tree = self.load()

    def inside_objects(self) -> set[int]:
        """The ids of all that some object's own code gets to see while it is unpickled."""
        seen, waiting = set(), list(self._handed)
        while waiting:
            value = waiting.pop()
            if id(value) not in seen:
                seen.add(id(value))
                if isinstance(value, dict | list | tuple | set | frozenset):
                    waiting += [*value, *value.values()] if isinstance(value, dict) else value
        return seen

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type("Inert", (Inert,), {"name": name, "handed": self._handed})

    def persistent_load(self, pid: Any) -> Any:
        _, kind, key, _, _ = pid
        self.mentions[key] += 1
        return _Storage(key, kind.name)


@dataclass(frozen=True, slots=True)
class _Storage:
    key: str
    kind: str


def placement_of(value: Any) -> Placement | None:
    """The placement of an outlined value, if it is a dense tensor with no flags and no class of its own."""
    if not isinstance(value, Inert):
        return None
    if (value.name, len(value.args)) not in (("_rebuild_tensor_v2", 6), ("_rebuild_tensor_v3", 7)):
        return None
    storage, offset, shape, stride, requires_grad, _, *named = value.args
    dtype = vars(torch)[named[0].name] if named else torch.serialization.StorageType(storage.kind).dtype
    placement = Placement(key=storage.key, dtype=dtype, offset=offset, shape=tuple(shape), stride=tuple(stride))
    return None if requires_grad else placement


def label_of_storage(data: bytes, key: str) -> str:
    """What to call a storage in a message."""
    for keys, leaf in leaves(Outline(data).tree):
        if (placement := placement_of(leaf)) and placement.key == key:
            return dotted(keys)
    return f"record {key}"
