"""Write the "distributed" format: a torch.distributed.checkpoint folder with one data file per rank.

In that format, a checkpoint is a flat set of *items*. An item is a small torch.save file at some offset of a data file,
and holds a rectangular chunk of a tensor or any other value. One more data file, the *common* file, holds everything
that is not sharded. `.metadata` lists the items, and is written last.
"""

import math
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as dcp

from lightning_yafsdp._torch_compat import dcp_storage_info
from lightning_yafsdp.checkpoint import disk, filesystem, mounts
from lightning_yafsdp.checkpoint.folders import replacing_folder
from lightning_yafsdp.checkpoint.index import Extent, append_index
from lightning_yafsdp.checkpoint.pickling import CheckpointContents, Pickled, pickle_contiguous_tensor
from lightning_yafsdp.checkpoint.sources import Archive, Piece, Sources, stream_archives, warn_of_one_writer
from lightning_yafsdp.checkpoint.task import Task
from lightning_yafsdp.checkpoint.utils import Keys, dotted, leaves, without_garbage_collection
from lightning_yafsdp.tensor import ShardedTensor


class Chunk(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True, kw_only=True, slots=True)
class FlatValue:
    """One value of the flattened checkpoint dictionary."""

    keys: Keys
    content: int | Pickled  # the source of a sharded tensor, or the pickle of any other value
    tensor: tuple[torch.dtype, tuple[int, ...]] | None  # the dtype and the shape, if the value is a dense tensor


class _Item(NamedTuple):
    """Where an item was written, with the sources of its storages, and its chunk if it is part of a sharded tensor."""

    file: str
    offset: int
    size: int
    sources: tuple[int, ...]
    extents: list[Extent]
    chunk: Chunk | None


class _ItemPlan(NamedTuple):
    """An item that is yet to be written."""

    archive: Archive
    sources: tuple[int, ...]
    chunk: Chunk | None = None


def flatten(contents: CheckpointContents, value: Any, keys: Keys = ()) -> Iterator[FlatValue]:
    """Flatten the containers that hold tensors. Others stay one value, so torch's converter returns them unchanged."""
    has_plain_keys = isinstance(value, dict) and all(isinstance(key, str | int) for key in value)
    can_flatten = has_plain_keys or isinstance(value, list)
    if not keys or (can_flatten and any(isinstance(leaf, torch.Tensor) for _, leaf in leaves(value))):
        for key, child in enumerate(value) if isinstance(value, list) else value.items():
            yield from flatten(contents, child, (*keys, key if isinstance(value, list) else str(key)))
        return
    is_tensor = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized
    source = contents.source_of(value) if isinstance(value, ShardedTensor) and not value.is_view else None
    # An alias of a sharded tensor may have another shape. It is then pickled like any other value.
    is_chunked = source is not None and contents.sharded[source].shape == value.shape
    content = source if source is not None and is_chunked else contents.pickle(value)
    yield FlatValue(keys=keys, content=content, tensor=(value.dtype, tuple(value.shape)) if is_tensor else None)


def split_into_chunks(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Chunk]:
    """Split a row-major range of a tensor's elements into rectangular chunks, in order."""
    if not shape:
        yield from [Chunk((), ())][start:stop]
        return
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        offsets = tuple(start // stride % length for stride, length in zip(strides, shape, strict=True))
        axis = next(axis for axis, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        count = min(shape[axis] - offsets[axis], (stop - start) // strides[axis])
        yield Chunk(offsets, (*[1] * axis, count, *shape[axis + 1 :]))
        start += count * strides[axis]


def write_folder(task: Task, sources: Sources, root: Pickled, values: list[FlatValue], target: Path | str) -> None:
    """Write the checkpoint to the folder `target`. `root` is the pickle of its dictionary. This is a collective."""
    with replacing_folder(task, target) as (folder, save_id, check):
        name, planned = disk.data_file_name(None, save_id), _common_items(sources, root, values)
        common = task.run_locally(partial(_write_items, sources, planned, 0, folder, name))
        # A rank that sees the file that rank 0 has just written shares the folder with it.
        if all(task.distinct(lambda: filesystem.exists(filesystem.join(folder, name)))):
            rank = task.host_group.rank
            by_rank = task.gather(partial(_write_shards, sources, rank, rank, folder, save_id))
        else:
            warn_of_one_writer(task.host_group, target, mounts.NOT_SHARED)
            by_rank = task.run_locally(partial(_write_shards_on_rank_zero, sources, folder, save_id))
        task.keep_on_rank_zero(check)
        task.keep_on_rank_zero(lambda: _write_metadata(folder, root, values, common, chain.from_iterable(by_rank)))


def _common_items(sources: Sources, root: Pickled, values: list[FlatValue]) -> list[_ItemPlan]:
    """Plan the items of the common file."""
    pickles = [value.content for value in values if isinstance(value.content, Pickled)]
    # An object that creates tensors while it is pickled gives the root pickle other storages than its own item has. One
    # extra item, which torch's metadata does not list, holds those storages.
    covered = {*range(len(sources.sharded)), *(source for pickled in pickles for source in pickled.sources)}
    pickles.append(Pickled(pickle.dumps(None, protocol=2), tuple(sorted(set(root.sources) - covered))))
    return [_ItemPlan(sources.archive(pickled), pickled.sources) for pickled in pickles]


def _shard_items(sources: Sources, rank: int) -> list[_ItemPlan]:
    """Plan the items of one rank's data file."""
    planned = []
    for source, info in enumerate(sources.sharded):
        for part in sources.parts(sources.whole(source), range(rank, rank + 1)):
            width, start = info.dtype.itemsize, part.offset
            for chunk in split_into_chunks(info.shape, start // width, (start + part.size) // width):
                piece = Piece(source, start, math.prod(chunk.sizes) * width)
                planned.append(
                    _ItemPlan(Archive(pickle_contiguous_tensor(info.dtype, chunk.sizes), [piece]), (source,), chunk)
                )
                start += piece.size
    return planned


def _write_shards(sources: Sources, rank: int, writer: int, folder: Path | str, save_id: str) -> list[_Item]:
    return _write_items(sources, _shard_items(sources, rank), writer, folder, disk.data_file_name(rank, save_id))


def _write_shards_on_rank_zero(sources: Sources, folder: Path | str, save_id: str) -> list[list[_Item]]:
    """Write the data files one after another. The other ranks learn of a failure only after they have sent all."""
    by_rank, errors = [], []
    for rank in sources.host_group.subtree:
        try:
            by_rank.append(_write_shards(sources, rank, 0, folder, save_id))
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return by_rank


def _write_items(sources: Sources, planned: list[_ItemPlan], writer: int, folder: Path | str, name: str) -> list[_Item]:
    """Write one data file on rank `writer`."""
    path = filesystem.join(folder, name)
    all_crcs = stream_archives(sources, [plan.archive for plan in planned], writer, path) if planned else []
    items, offset = [], 0
    # Only the writer has checksums, so only it returns items.
    for plan, crcs in zip(planned, all_crcs, strict=False):
        layout = plan.archive.layout
        records = list(zip(layout.starts, layout.sizes, crcs, strict=True))[len(plan.archive.leading_records) :]
        extents = [Extent(name, offset + start, size, crc) for start, size, crc in records]
        items.append(_Item(name, offset, layout.size, plan.sources, extents, plan.chunk))
        offset += layout.size
    return items


@without_garbage_collection()
def _write_metadata(
    folder: Path | str, root: Pickled, values: list[FlatValue], common: list[_Item], shards: Iterable[_Item]
) -> None:
    """Write `.metadata`: torch's metadata, followed by the index that index.py reads."""
    chunks: dict[int, list[_Item]] = {}
    for item in shards:
        chunks.setdefault(item.sources[0], []).append(item)
    extents = {source: [extent] for item in common for source, extent in zip(item.sources, item.extents, strict=True)}
    extents |= {source: [item.extents[0] for item in items] for source, items in chunks.items()}
    storages = {str(key): extents.get(source, []) for key, source in enumerate(root.sources)}
    data = append_index(pickle.dumps(_dcp_metadata(values, iter(common), chunks)), root.data, storages)
    with filesystem.create(filesystem.join(folder, disk.METADATA), len(data)) as file:
        file.write(data)


def _dcp_metadata(values: list[FlatValue], common: Iterator[_Item], chunks: dict[int, list[_Item]]) -> dcp.Metadata:
    """Build torch's metadata. `chunks` holds the items of each sharded tensor, by source."""
    metadata = dcp.Metadata({}, planner_data={}, storage_data={}, version="1.0.0")
    for value in values:
        name = dotted(value.keys)
        items = chunks.get(value.content, []) if isinstance(value.content, int) else [next(common)]
        metadata.planner_data[name] = value.keys
        if value.tensor is None:
            metadata.state_dict_metadata[name] = dcp.BytesStorageMetadata()
            indices = [dcp.MetadataIndex(name)]
        else:
            dtype, shape = value.tensor
            stored = [item.chunk or Chunk((0,) * len(shape), shape) for item in items]
            # Tied weights have the same items. Each name gets its own copy of their chunks.
            listed = [dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)) for offsets, sizes in stored]
            properties = dcp.TensorProperties(dtype)
            metadata.state_dict_metadata[name] = dcp.TensorStorageMetadata(properties, torch.Size(shape), listed)
            indices = [dcp.MetadataIndex(name, chunk.offsets) for chunk in listed]
        for index, item in zip(indices, items, strict=True):
            metadata.storage_data[index] = dcp_storage_info(item.file, item.offset, item.size)
    return metadata
