"""Take a checkpoint dictionary apart, into pickles and the tensor bytes that they refer to."""

import io
import pickle
import types
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from lightning_yafsdp.checkpoint.tree import Keys, dotted, leaves
from lightning_yafsdp.plan.span import Span
from lightning_yafsdp.tensor import Sharded


@dataclass(frozen=True, kw_only=True, slots=True)
class Entry:
    """A sharded tensor, in terms that mean the same on every rank."""

    names: tuple[Keys, ...]
    dtype: torch.dtype
    shape: tuple[int, ...]
    span: Span

    @property
    def label(self) -> str:
        return dotted(self.names[0])


@dataclass(frozen=True, slots=True)
class Pickled:
    """The data.pkl of a torch.save file. Its storage with key `str(n)` holds the bytes of `sources[n]`."""

    data: bytes
    sources: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Blank:
    """Pickles as a contiguous tensor whose bytes will come from a source."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    source: int


class Contents:
    """The tensors of one rank's checkpoint.

    A *source* numbers a run of bytes: first the sharded tensors in `entries`, then the storages in `plain`.
    """

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        finder = _Finder()
        finder.dump(checkpoint)
        self.checkpoint = checkpoint
        self.tensors = list(finder.tensors.values())
        sharded = [tensor for tensor in self.tensors if isinstance(tensor, Sharded)]
        self.views = [tensor for tensor in sharded if tensor.is_view]
        self.gathered: dict[int, torch.Tensor] = {}
        distinct = {id(tensor.piece): tensor for tensor in sharded if not tensor.is_view}
        self._sharded_sources = {piece: source for source, piece in enumerate(distinct)}
        self.entries = _entries(checkpoint, distinct)
        self.locals = [tensor.piece.local for tensor in distinct.values()]
        self.plain: list[torch.Tensor] = []
        self._plain_sources: dict[tuple[torch.device, int, int], int] = {}

    def gather_views(self) -> None:
        """A view's elements are not one range per rank, so it is saved as a plain tensor. This is a collective."""
        with torch.no_grad():
            self.gathered = {id(view): view.whole() for view in self.views}

    def source_of(self, tensor: Sharded) -> int:
        if tensor.is_view or id(tensor.piece) not in self._sharded_sources:
            raise pickle.PicklingError(
                f"an object computes a sharded tensor of shape {tuple(tensor.shape)} while it is being pickled. "
                "Put that tensor into the checkpoint in on_save_checkpoint instead."
            )
        return self._sharded_sources[id(tensor.piece)]

    def source_of_storage(self, storage: torch.UntypedStorage) -> int:
        identity = (storage.device, storage.data_ptr(), storage.nbytes())
        if identity not in self._plain_sources or not storage.nbytes():
            self._plain_sources[identity] = len(self.entries) + len(self.plain)
            self.plain.append(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
        return self._plain_sources[identity]

    def pickle(self, value: Any) -> Pickled:
        return _Pickler(self).run(value)


def pickle_blank(blank: Blank) -> Pickled:
    return _Pickler(Contents({})).run(blank)


def _entries(checkpoint: dict[str, Any], distinct: dict[int, Sharded]) -> list[Entry]:
    # Layers are alike in shape and span, and a hook may order them differently on each rank: only names are safe.
    names: dict[int, list[Keys]] = defaultdict(list)
    for keys, leaf in leaves(checkpoint):
        if isinstance(leaf, Sharded) and not leaf.is_view:
            names[id(leaf.piece)].append(keys)
    for number, piece in enumerate([piece for piece in distinct if piece not in names]):
        names[piece].append(("tensor inside an object", number))
    return [
        Entry(names=tuple(names[piece]), dtype=tensor.dtype, shape=tuple(tensor.shape), span=tensor.piece.span)
        for piece, tensor in distinct.items()
    ]


class _Finder(pickle.Pickler):
    """Visits all that pickling would, and collects the tensors without reading them."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.tensors: dict[int, torch.Tensor] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, torch.Tensor):
            self.tensors[id(obj)] = obj
        # A CheckpointIO may know how to save lambdas and local classes, so they must not fail here.
        return 0 if isinstance(obj, torch.Tensor | types.FunctionType | type) else None


class _Pickler(pickle.Pickler):
    """Writes what torch.save writes, with a plain whole tensor in the place of each sharded one."""

    def __init__(self, contents: Contents) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, protocol=torch.serialization.DEFAULT_PROTOCOL)
        self._contents = contents
        self._keys: dict[int, str] = {}
        self._dtypes: dict[int, torch.dtype] = {}

    def run(self, value: Any) -> Pickled:
        self.dump(value)
        return Pickled(self._buffer.getvalue(), tuple(self._keys))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Blank):
            # Let torch choose the function and the storage class for this dtype, then fill in the geometry.
            rebuild, (storage, _, _, _, *rest) = torch.empty(0, dtype=obj.dtype, device="cpu").__reduce_ex__(2)
            stride = torch.empty(obj.shape, device="meta").stride()
            return rebuild, (_BlankStorage(obj, storage), 0, obj.shape, stride, *rest)
        if not isinstance(obj, Sharded):
            return NotImplemented
        if id(obj) in self._contents.gathered:
            return self._contents.gathered[id(obj)].__reduce_ex__(2)
        blank = Blank(obj.dtype, tuple(obj.shape), self._contents.source_of(obj))
        if isinstance(obj, torch.nn.Parameter):
            rebuild, (_, *rest) = torch.nn.Parameter(torch.empty(0), obj.requires_grad).__reduce_ex__(2)
            return rebuild, (blank, *rest)
        return self.reducer_override(blank)

    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        if isinstance(obj, _BlankStorage):
            nbytes = torch.Size(obj.blank.shape).numel() * obj.blank.dtype.itemsize
            return self._reference(obj.like, obj.blank.source, nbytes)
        if isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            untyped = _unwrap(obj)[0]
            return self._reference(obj, self._contents.source_of_storage(untyped), untyped.nbytes())
        return None

    def _reference(self, storage: Any, source: int, nbytes: int) -> tuple[Any, ...]:
        _, kind, dtype = _unwrap(storage)
        if self._dtypes.setdefault(source, dtype) != dtype:
            raise pickle.PicklingError("two tensors view the same memory as different dtypes. Clone one of them.")
        key = self._keys.setdefault(source, str(len(self._keys)))
        return "storage", kind, key, "cpu", nbytes // dtype.itemsize


@dataclass(frozen=True, slots=True)
class _BlankStorage:
    blank: Blank
    like: torch.TypedStorage | torch.UntypedStorage


def _unwrap(storage: torch.TypedStorage | torch.UntypedStorage) -> tuple[torch.UntypedStorage, type, torch.dtype]:
    """A storage's bytes, the class that stands for it in a file, and the dtype in which the file counts its size."""
    if isinstance(storage, torch.UntypedStorage):
        return storage, torch.UntypedStorage, torch.uint8
    # The public twins of these two warn that typed storages are deprecated, though the file format consists of them.
    return storage._untyped_storage, getattr(torch, storage._pickle_storage_type()), storage.dtype
