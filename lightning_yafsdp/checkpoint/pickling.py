"""Split a checkpoint dictionary into pickles and the tensor bytes that they refer to.

Note [Sources]
A *source* is the number of one sequence of bytes that a checkpoint stores. The sharded tensors come first, and their
bytes are spread over the ranks. The storages of plain tensors follow, and only rank 0's are saved. A pickle refers to
its storages by source, so rank 0 can pickle the checkpoint without gathering any sharded tensor.
"""

import functools
import io
import pickle
import types
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from lightning_yafsdp._torch_compat import unwrap_storage
from lightning_yafsdp.checkpoint.utils import Keys, leaves
from lightning_yafsdp.plan.span import Span
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.provenance import Provenance, Summary
from lightning_yafsdp.tensor.subclasses import inner_tensors, is_wrapper


@dataclass(frozen=True, slots=True)
class ShardedTensorInfo:
    """The description of a sharded tensor, which is the same on every rank."""

    names: tuple[Keys, ...]  # all keys under which the checkpoint holds it
    dtype: torch.dtype
    shape: tuple[int, ...]
    span: Span
    provenance: Summary


@dataclass(frozen=True, slots=True)
class Pickled:
    """The data.pkl of a torch.save file. Its storage with key `str(n)` holds the bytes of `sources[n]`."""

    data: bytes
    sources: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class _TensorPlaceholder:
    """An object that is pickled as a contiguous tensor, whose bytes will be taken from a source."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    source: int


class CheckpointContents:
    """The tensors in one rank's checkpoint dictionary, numbered as sources. See Note [Sources].

    `sharded` and `local_shards` have one element for each sharded tensor. `plain_storages` grows as values are pickled.
    """

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        finder = _TensorFinder()
        finder.dump(checkpoint)
        self.checkpoint = checkpoint
        self.tensors = list(finder.tensors.values())
        all_sharded = [tensor for tensor in self.tensors if isinstance(tensor, ShardedTensor)]
        self.views = [tensor for tensor in all_sharded if tensor.is_view]
        self.gathered: dict[int, torch.Tensor] = {}  # the full tensor of each view, by the id of the view
        distinct = {id(tensor.local_shard): tensor for tensor in all_sharded if not tensor.is_view}
        self._sharded_sources = {shard_id: source for source, shard_id in enumerate(distinct)}
        self.sharded = _describe_sharded(checkpoint, distinct)
        self.local_shards = [tensor.local_shard.tensor for tensor in distinct.values()]
        self.plain_storages: list[torch.Tensor] = []
        self._plain_sources: dict[tuple[torch.device, int, int], int] = {}

    def gather_views(self) -> None:
        """Gather the views of sharded tensors. This is a collective.

        A view's elements are not one contiguous range per rank, so it is saved as a plain tensor.
        """
        with torch.no_grad():
            self.gathered = {id(view): view.unsharded() for view in self.views}

    def source_of(self, tensor: ShardedTensor) -> int:
        if tensor.is_view or id(tensor.local_shard) not in self._sharded_sources:
            raise pickle.PicklingError(
                f"an object computes a sharded tensor of shape {tuple(tensor.shape)} while it is being pickled. "
                "Put that tensor into the checkpoint in on_save_checkpoint instead."
            )
        return self._sharded_sources[id(tensor.local_shard)]

    def source_of_storage(self, storage: torch.UntypedStorage) -> int:
        identity = (storage.device, storage.data_ptr(), storage.nbytes())
        if identity not in self._plain_sources or not storage.nbytes():
            self._plain_sources[identity] = len(self.sharded) + len(self.plain_storages)
            self.plain_storages.append(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
        return self._plain_sources[identity]

    def pickle(self, value: Any) -> Pickled:
        return _Pickler(self).run(value)


@functools.lru_cache(maxsize=1024)
def pickle_contiguous_tensor(dtype: torch.dtype, shape: tuple[int, ...]) -> bytes:
    """Return the data.pkl of a torch.save file that holds just one tensor."""
    return CheckpointContents({}).pickle(_TensorPlaceholder(dtype, shape, 0)).data


def _describe_sharded(checkpoint: dict[str, Any], distinct: dict[int, ShardedTensor]) -> list[ShardedTensorInfo]:
    """Describe the tensors in `distinct`, which maps the id of each LocalShard to one tensor that uses it."""
    # Tensors are matched across ranks by their keys. Nothing else is safe: layers have equal shapes and spans, and a
    # hook may order them differently on each rank.
    names: dict[int, list[Keys]] = defaultdict(list)
    for keys, leaf in leaves(checkpoint):
        if isinstance(leaf, ShardedTensor) and not leaf.is_view:
            names[id(leaf.local_shard)].append(keys)
    for number, shard_id in enumerate([shard_id for shard_id in distinct if shard_id not in names]):
        names[shard_id].append(("tensor inside an object", number))
    return [
        ShardedTensorInfo(
            tuple(names[shard_id]),
            tensor.dtype,
            tuple(tensor.shape),
            tensor.local_shard.span,
            (tensor.local_shard.provenance or Provenance()).summary(),
        )
        for shard_id, tensor in distinct.items()
    ]


class _TensorFinder(pickle.Pickler):
    """Visits every object that pickling would visit, and collects the tensors without reading them."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.tensors: dict[int, torch.Tensor] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, torch.Tensor):
            self.tensors[id(obj)] = obj
        if is_wrapper(obj):
            self.tensors |= {id(inner): inner for _, inner in inner_tensors(obj)}
        # A CheckpointIO may know how to save lambdas and local classes, so they must not fail here.
        return 0 if isinstance(obj, torch.Tensor | types.FunctionType | type) else None


class _Pickler(pickle.Pickler):
    """Writes the pickle that torch.save would write if each sharded tensor were a plain full tensor."""

    def __init__(self, contents: CheckpointContents) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, protocol=torch.serialization.DEFAULT_PROTOCOL)
        self._contents = contents
        self._keys: dict[int, str] = {}
        self._dtypes: dict[int, torch.dtype] = {}

    def run(self, value: Any) -> Pickled:
        self.dump(value)
        return Pickled(self._buffer.getvalue(), tuple(self._keys))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, _TensorPlaceholder):
            # Let torch choose the rebuild function and the storage class for this dtype, then set shape and strides.
            rebuild, (storage, _, _, _, *rest) = torch.empty(0, dtype=obj.dtype, device="cpu").__reduce_ex__(2)
            stride = torch.empty(obj.shape, device="meta").stride()
            return rebuild, (_StoragePlaceholder(obj, storage), 0, obj.shape, stride, *rest)
        if not isinstance(obj, ShardedTensor):
            return NotImplemented
        if id(obj) in self._contents.gathered:
            return self._contents.gathered[id(obj)].__reduce_ex__(2)
        placeholder = _TensorPlaceholder(obj.dtype, tuple(obj.shape), self._contents.source_of(obj))
        if isinstance(obj, torch.nn.Parameter):
            rebuild, (_, *rest) = torch.nn.Parameter(torch.empty(0), obj.requires_grad).__reduce_ex__(2)
            return rebuild, (placeholder, *rest)
        return self.reducer_override(placeholder)

    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        if isinstance(obj, _StoragePlaceholder):
            nbytes = torch.Size(obj.placeholder.shape).numel() * obj.placeholder.dtype.itemsize
            return self._reference(obj.like, obj.placeholder.source, nbytes)
        if isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            untyped = unwrap_storage(obj)[0]
            return self._reference(obj, self._contents.source_of_storage(untyped), untyped.nbytes())
        return None

    def _reference(self, storage: Any, source: int, nbytes: int) -> tuple[Any, ...]:
        _, kind, dtype = unwrap_storage(storage)
        if self._dtypes.setdefault(source, dtype) != dtype:
            raise pickle.PicklingError("two tensors view the same memory as different dtypes. Clone one of them.")
        key = self._keys.setdefault(source, str(len(self._keys)))
        return "storage", kind, key, "cpu", nbytes // dtype.itemsize


@dataclass(frozen=True, slots=True)
class _StoragePlaceholder:
    """The storage of a `_TensorPlaceholder`."""

    placeholder: _TensorPlaceholder
    like: torch.TypedStorage | torch.UntypedStorage  # an empty storage of the class that torch uses for the dtype
