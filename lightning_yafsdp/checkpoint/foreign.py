"""Read a folder that Lightning's FSDPStrategy or ModelParallelStrategy has written.

Those save the weights and the optimizers with torch.distributed.checkpoint, and everything else in `meta.pt`. Their
chunks may be cut along any dimension, so torch's own reader puts the rows together that hold a rank's shard.
"""

import io
import math
import pickle
import zipfile
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint import FileSystemReader, LoadPlan
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.optim import Optimizer

from lightning_yafsdp.checkpoint import disk, filesystem
from lightning_yafsdp.checkpoint.index import has_index
from lightning_yafsdp.checkpoint.lazy import LazyStorage, LazyTensor, Read, untrusted_error
from lightning_yafsdp.checkpoint.metadata_unpickler import TensorMetadata
from lightning_yafsdp.checkpoint.open_files import OpenFiles, corruption_error, replaced_error
from lightning_yafsdp.checkpoint.utils import Keys, memoryview_of

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}  # Those strategies drop these names.


def is_foreign(files: OpenFiles) -> bool:
    names = disk.FOREIGN_REST, disk.METADATA
    return all(filesystem.exists(filesystem.join(files.path, name)) for name in names) and not has_index(files)


def rename_weights(checkpoint: dict[str, Any], module: nn.Module) -> None:
    """Give the saved weights the names that they have in a module with compiled or checkpointed parts."""
    tensors = chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    # torch's wrapper for activation checkpointing leaves its own name out of a state dict.
    own = {_without_wrappers(name): name.replace("_checkpoint_wrapped_module.", "") for name, _ in tensors}
    checkpoint["state_dict"] = {own.get(_without_wrappers(key), key): t for key, t in checkpoint["state_dict"].items()}


def in_optimizers_order(saved: dict[str, Any], optimizer: Optimizer, module: nn.Module) -> dict[str, Any]:
    """Those strategies list each group's parameters by name, in an order of their own. torch goes by position."""
    groups = saved.get("param_groups", [])
    if not any(isinstance(name, str) for group in groups for name in group["params"]):
        return saved
    by_name = {_without_wrappers(name): param for name, param in module.named_parameters(remove_duplicate=False)}
    ordered = []
    for number, (group, own) in enumerate(zip(groups, optimizer.param_groups, strict=False)):
        names = {id(by_name.get(_without_wrappers(name))): name for name in group["params"]}
        if names.keys() != set(map(id, own["params"])):
            raise ValueError(f"its parameter group {number} holds other parameters.")
        ordered.append(group | {"params": [names[id(param)] for param in own["params"]]})
    return saved | {"param_groups": ordered + groups[len(ordered) :]}


class ForeignFolder:
    """Every rank must see the folder, as under the strategy that wrote it."""

    def __init__(self, files: OpenFiles) -> None:
        if not isinstance(files.path, Path):
            raise RuntimeError("another strategy's folder cannot be read at a URL. Copy it to a shared disk.")
        self._files, self._reader = files, FileSystemReader(files.path)
        self._metadata: dcp.Metadata = _MetadataUnpickler(io.BytesIO(files.read_all(disk.METADATA))).load()
        self._reader.set_up_storage_reader(self._metadata, False)
        self._changed_at = {path.name: path.stat().st_mtime_ns for path in files.path.glob(f"*{disk.DATA_SUFFIX}")}

    def verify(self, rank: int, size: int) -> None:
        """Check this rank's share of the items. Each is a zip file with checksums, which torch's reader ignores."""
        for index in list(self._metadata.storage_data)[rank::size]:
            try:
                with zipfile.ZipFile(self._item(index)) as item:
                    is_whole = not any(member.CRC for member in item.infolist()) or item.testzip() is None
            except zipfile.BadZipFile:
                is_whole = False
            if not is_whole:
                raise corruption_error(f"the checksum of {index.fqn} is wrong")

    def read(self, name: str, start: int, into: memoryview) -> None:
        """Fill `into` from the row-major bytes of a tensor, beginning at its byte `start`."""
        saved: Any = self._metadata.state_dict_metadata[name]
        shape, dtype = tuple(saved.size), saved.properties.dtype
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        first, stop = start // row_bytes, -(-(start + len(into)) // row_bytes)
        offsets, sizes = ((first, *[0] * len(shape[1:])), (stop - first, *shape[1:])) if shape else ((), ())
        rows = torch.empty(sizes, dtype=dtype, device="cpu")
        items = create_read_items_for_chunk_list(
            name, saved, [dcp.ChunkStorageMetadata(torch.Size(offsets), rows.shape)]
        )
        if sum(item.lengths.numel() for item in items) != rows.numel():
            raise corruption_error(f"a part of {name} is missing")
        planner: Any = _RowsPlanner(rows)
        self._reader.read_data(LoadPlan(items), planner).wait()
        for item in items:
            self._check_unchanged(self._metadata.storage_data[item.storage_index].relative_path)
        into[:] = memoryview_of(rows)[start - first * row_bytes :][: len(into)]

    def unpickle(self, read: Read, weights_only: bool | None) -> tuple[dict[str, Any], list[LazyStorage]]:
        """Return the dictionary that the Trainer had passed to that strategy, and the storages of its lazy tensors."""
        tree: dict[Any, Any] = {}
        storages = []
        for name, saved in self._metadata.state_dict_metadata.items():
            if isinstance(saved, dcp.BytesStorageMetadata):
                value = _load(self._item(dcp.MetadataIndex(name)), weights_only)
            else:
                shape, dtype = tuple(saved.size), saved.properties.dtype
                stride = torch.empty(shape, device="meta").stride()
                storages.append(LazyStorage(read, name, math.prod(shape) * dtype.itemsize))
                value = LazyTensor(
                    storages[-1], TensorMetadata(key=name, dtype=dtype, offset=0, shape=shape, stride=stride)
                )
                value = value if shape else value.read_full()
            _insert(tree, self._metadata.planner_data[name], value)
        tree = _with_lists(tree)
        checkpoint = _load(io.BytesIO(self._files.read_all(disk.FOREIGN_REST)), weights_only)
        checkpoint["state_dict"] = tree.pop("state_dict" if "state_dict" in tree else "model", {})
        optimizers = [
            {"state": {}} | tree[key] for number in range(len(tree)) if (key := f"optimizer_{number}") in tree
        ]
        return checkpoint | ({"optimizer_states": optimizers} if optimizers else {}), storages

    def _item(self, index: dcp.MetadataIndex) -> io.BytesIO:
        place = self._metadata.storage_data[index]
        self._check_unchanged(place.relative_path)
        return io.BytesIO(self._files.read(place.relative_path, place.offset, place.length))

    def _check_unchanged(self, name: str) -> None:
        """Those strategies overwrite their files in place."""
        if Path(self._files.path, name).stat().st_mtime_ns != self._changed_at.get(name):
            raise replaced_error()


@dataclass(frozen=True, slots=True)
class _RowsPlanner:
    """The two methods of a `LoadPlanner` that torch's reader calls for a tensor."""

    rows: torch.Tensor

    def resolve_tensor(self, item: Any) -> torch.Tensor:
        return self.rows[tuple(slice(at, at + n) for at, n in zip(item.dest_offsets, item.lengths, strict=True))]

    def commit_tensor(self, item: Any, tensor: torch.Tensor) -> None:
        pass


class _MetadataUnpickler(pickle.Unpickler):
    """torch's reader would run any code that `.metadata` names, whatever `weights_only` says."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # Python 3.11.3 and older pickle a member of an enum so.
            return lambda members, member: members[member]
        is_torchs = module == dcp.__name__ and getattr(vars(dcp).get(name), "__module__", None) == module
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        is_plain = (module.partition(".")[0], name) in {
            *(("torch", known) for known in ("Size", "_StorageInfo", "_get_layout")),
            ("pathlib", "PosixPath"),
        }
        if not (is_torchs or is_dtype or is_plain):
            raise pickle.UnpicklingError(f"its {disk.METADATA} names {module}.{name}, which torch does not put there.")
        return super().find_class(module, name)


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _load(data: io.BytesIO, weights_only: bool | None) -> Any:
    try:
        return torch.load(data, map_location="cpu", weights_only=weights_only)  # type: ignore[arg-type]
    except pickle.UnpicklingError as error:
        raise untrusted_error(error) from None


def _insert(tree: dict[Any, Any], keys: Keys, value: Any) -> None:
    for key in keys[:-1]:
        tree = tree.setdefault(key, _Branch())
    tree[keys[-1]] = value


class _Branch(dict[Any, Any]):
    """A container that torch has flattened. It was a list if its keys are integers."""


def _with_lists(branch: dict[Any, Any]) -> Any:
    values = {key: _with_lists(value) if isinstance(value, _Branch) else value for key, value in branch.items()}
    is_list = values and all(isinstance(key, int) for key in values)
    return [values.get(number) for number in range(max(values) + 1)] if is_list else values
