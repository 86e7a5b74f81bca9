"""The distributed format: a torch.distributed.checkpoint folder, with a data file for each rank.

There, a checkpoint is a flat set of *items*, each a small torch.save file at some offset of a data file: a box cut
from a tensor, or any other value. `.metadata` lists them, and is written last.
"""

import contextlib
import itertools
import math
import pickle
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from lightning_yafsdp.checkpoint import disk, places
from lightning_yafsdp.checkpoint.agree import Task
from lightning_yafsdp.checkpoint.contents import Blank, Contents, Pickled, pickle_blank
from lightning_yafsdp.checkpoint.index import Extent, append_index
from lightning_yafsdp.checkpoint.sources import Archive, Sources
from lightning_yafsdp.checkpoint.stream import stream
from lightning_yafsdp.checkpoint.tree import Keys, dotted, leaves
from lightning_yafsdp.checkpoint.write_file import drafting
from lightning_yafsdp.tensor import Sharded

Box = tuple[tuple[int, ...], tuple[int, ...]]  # a corner, and the lengths from there


@dataclass(frozen=True, kw_only=True, slots=True)
class Value:
    """A value of the flattened checkpoint: the source of a sharded tensor, or anything else, pickled."""

    keys: Keys
    content: int | Pickled
    tensor: tuple[torch.dtype, tuple[int, ...]] | None


@dataclass(frozen=True, kw_only=True, slots=True)
class _Item:
    """An archive in a data file, with the sources of its storages and the box that it holds of a sharded tensor."""

    file: str
    offset: int
    size: int
    sources: tuple[int, ...]
    extents: list[Extent]
    box: Box | None


@dataclass(frozen=True, slots=True)
class _Planned:
    archive: Archive
    sources: tuple[int, ...]
    box: Box | None = None


def flatten(contents: Contents, value: Any, keys: Keys = ()) -> Iterator[Value]:
    """Open containers only as far as they hold tensors, so that the rest comes out of torch's converter unchanged."""
    opens = isinstance(value, list) or (isinstance(value, dict) and all(isinstance(key, str | int) for key in value))
    if not keys or (opens and any(isinstance(leaf, torch.Tensor) for _, leaf in leaves(value))):
        for key, child in enumerate(value) if isinstance(value, list) else value.items():
            yield from flatten(contents, child, (*keys, key if isinstance(value, list) else str(key)))
        return
    is_tensor = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized
    source = contents.source_of(value) if isinstance(value, Sharded) and not value.is_view else None
    in_boxes = source is not None and contents.entries[source].shape == value.shape  # An alias may be reshaped.
    content = source if source is not None and in_boxes else contents.pickle(value)
    yield Value(keys=keys, content=content, tensor=(value.dtype, tuple(value.shape)) if is_tensor else None)


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """Cut a row-major range of a tensor's elements into boxes, in order."""
    if not shape:
        yield from [((), ())][start:stop]
        return
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        corner = tuple(start // stride % length for stride, length in zip(strides, shape, strict=True))
        axis = next(axis for axis, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        count = min(shape[axis] - corner[axis], (stop - start) // strides[axis])
        yield corner, (*[1] * axis, count, *shape[axis + 1 :])
        start += count * strides[axis]


def write_folder(task: Task, sources: Sources, root: Pickled, values: list[Value], target: Path | str) -> None:
    stamp = task.on_first(lambda: secrets.token_hex(6))
    with _drafting_folder(task, target, stamp) as folder:
        name, planned = f"__common_{stamp}{disk.DATA_SUFFIX}", _common_items(sources, root, values)
        try:
            common = task.everywhere(partial(_write_items, sources, planned, 0, folder, name))[0]
            # Whoever sees that first file shares the folder with rank 0.
            shared = all(task.everywhere(lambda: places.exists(places.inside(folder, name))))
            shards = _write_shards(task, sources, folder, stamp, shared)
        except Exception:
            if task.team.rank == 0 and isinstance(folder, str):
                with contextlib.suppress(Exception):
                    places.remove_data_files(folder, keep=lambda name: stamp not in name)
            raise
        task.on_first(lambda: _write_metadata(folder, root, values, common, shards))


@contextlib.contextmanager
def _drafting_folder(task: Task, target: Path | str, stamp: str) -> Iterator[Path | str]:
    if isinstance(target, Path):
        with drafting(task, target) as draft:
            task.on_first(draft.mkdir)
            yield draft
        return
    # Object stores can't rename. New data files go beside the old ones, and the metadata switches between them.
    task.on_first(lambda: _clear_failed_uploads(target))
    yield target
    task.on_first(lambda: places.remove_data_files(target, keep=lambda name: stamp in name))


def _clear_failed_uploads(url: str) -> None:
    fs, path = places.reach(url)
    if fs.isfile(path):
        raise FileExistsError("a checkpoint file is there. Remove it, or save under another name.")
    metadata = f"{path}/{disk.METADATA}"
    listed = fs.cat_file(metadata) if fs.exists(metadata) else b""
    places.remove_data_files(url, keep=lambda name: name.encode() in listed)


def _common_items(sources: Sources, root: Pickled, values: list[Value]) -> list[_Planned]:
    pickles = [value.content for value in values if isinstance(value.content, Pickled)]
    # An object that makes tensors as it is pickled gave the root other storages than its own item.
    covered = {*range(len(sources.entries)), *(source for pickled in pickles for source in pickled.sources)}
    pickles.append(Pickled(pickle.dumps(None, protocol=2), tuple(sorted(set(root.sources) - covered))))
    return [_Planned(sources.archive(pickled), pickled.sources) for pickled in pickles]


def _shard_items(sources: Sources, rank: int) -> list[_Planned]:
    planned = []
    for source, entry in enumerate(sources.entries):
        for part in (part for part in sources.parts(source) if part.rank == rank):
            held, start = entry.span.of(rank % sources.team.shard_size), 0
            for box in boxes(entry.shape, held.start, held.stop):
                piece = replace(part, start=start, size=math.prod(box[1]) * entry.dtype.itemsize)
                archive = Archive(pickle_blank(Blank(entry.dtype, box[1], source)).data, [[piece]])
                planned.append(_Planned(archive, (source,), box))
                start += piece.size
    return planned


def _write_shards(task: Task, sources: Sources, folder: Path | str, stamp: str, shared: bool) -> list[_Item]:
    def write(rank: int, writer: int) -> list[_Item]:
        if task.team.rank not in (rank, writer):
            return []
        name = f"__{rank}_{stamp}{disk.DATA_SUFFIX}"
        return _write_items(sources, _shard_items(sources, rank), writer, folder, name)

    if shared:
        by_rank = task.everywhere(partial(write, task.team.rank, task.team.rank))
    else:
        by_rank = [task.everywhere(partial(write, rank, 0))[0] for rank in range(task.team.size)]
    return list(itertools.chain.from_iterable(by_rank))


def _write_items(sources: Sources, planned: list[_Planned], writer: int, folder: Path | str, name: str) -> list[_Item]:
    create = partial(places.create, places.inside(folder, name))
    all_crcs = stream(sources, [plan.archive for plan in planned], writer, create) if planned else []
    items, offset = [], 0
    for plan, crcs in zip(planned, all_crcs, strict=False):  # Only the writer has checksums, and reports.
        frame = plan.archive.frame
        records = list(zip(frame.starts, frame.sizes, crcs, strict=True))[Archive.FIRST_STORAGE :]
        extents = [Extent(name, offset + start, size, crc) for start, size, crc in records]
        items.append(
            _Item(file=name, offset=offset, size=frame.size, sources=plan.sources, extents=extents, box=plan.box)
        )
        offset += frame.size
    return items


def _write_metadata(
    folder: Path | str, root: Pickled, values: list[Value], common: list[_Item], shards: list[_Item]
) -> None:
    chunks: dict[int, list[_Item]] = {}
    for item in shards:
        chunks.setdefault(item.sources[0], []).append(item)
    extents = {source: [extent] for item in common for source, extent in zip(item.sources, item.extents, strict=True)}
    extents |= {source: [item.extents[0] for item in items] for source, items in chunks.items()}
    storages = {str(key): extents.get(source, []) for key, source in enumerate(root.sources)}
    data = append_index(pickle.dumps(_metadata(values, iter(common), chunks)), root.data, storages)
    with places.create(places.inside(folder, disk.METADATA), len(data)) as file:
        file.write(data)


def _metadata(values: list[Value], common: Iterator[_Item], chunks: dict[int, list[_Item]]) -> dcp.Metadata:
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
            held = [item.box or ((0,) * len(shape), shape) for item in items]
            listed = [dcp.ChunkStorageMetadata(torch.Size(corner), torch.Size(lengths)) for corner, lengths in held]
            properties = dcp.TensorProperties(dtype)
            metadata.state_dict_metadata[name] = dcp.TensorStorageMetadata(properties, torch.Size(shape), listed)
            indices = [dcp.MetadataIndex(name, corner) for corner, _ in held]
        for index, item in zip(indices, items, strict=True):
            metadata.storage_data[index] = _StorageInfo(item.file, item.offset, item.size)
    return metadata
