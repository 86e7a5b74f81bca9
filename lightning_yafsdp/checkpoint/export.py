"""Copy a checkpoint's weights into safetensors files, in one process and one block at a time.

The safetensors library can write only tensors that are all in memory, so this module writes the header itself.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch

from lightning_yafsdp.checkpoint import disk, filesystem
from lightning_yafsdp.checkpoint.dtypes import DTYPE_NAMES
from lightning_yafsdp.checkpoint.index import Index
from lightning_yafsdp.checkpoint.lazy import LazyStorage, LazyTensor
from lightning_yafsdp.checkpoint.metadata_unpickler import MetadataUnpickler, Stub, TensorMetadata, tensor_metadata
from lightning_yafsdp.checkpoint.open_files import corruption_error
from lightning_yafsdp.checkpoint.reader import Reader
from lightning_yafsdp.checkpoint.utils import BLOCK, memoryview_of

_MODEL_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


@dataclass(frozen=True, slots=True)
class Weight:
    """A tensor that is read only when it is written."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: Callable[[], Iterable[torch.Tensor]]  # its elements in row-major order, as vectors

    def read(self) -> torch.Tensor:
        return torch.cat([torch.empty(0, dtype=self.dtype), *self.blocks()]).view(self.shape)


Weights = dict[str, Weight]


def saved_weights(reader: Reader, prefix: str) -> tuple[dict[str, Weight | None], list[str]]:
    """Return the tensors whose keys start with the prefix, without it, and the other keys. No code from the checkpoint
    is run. A tensor that is not plain and dense is None."""
    state, prefix = _state_dict(reader.index), prefix and prefix.removesuffix(".") + "."
    chosen, left_out = {}, []
    for key, value in state.items():
        if not key.startswith(prefix) or not _is_tensor(value):
            left_out.append(key)
            continue
        metadata = tensor_metadata(value.args[0] if value.name.startswith("_rebuild_parameter") else value)
        weight = Weight(metadata.shape, metadata.dtype, partial(_blocks, reader, key, metadata)) if metadata else None
        chosen[key.removeprefix(prefix)] = weight
    if not chosen:
        starts = ", ".join(dict.fromkeys(key.partition(".")[0] for key in state))
        raise ValueError(f"no tensor's key starts with {prefix!r}. Its keys start with: {starts}.")
    return chosen, left_out


class Writer:
    """Writes safetensors files, each of which appears only when it is complete."""

    def __init__(self, dtype: torch.dtype | None, progress: Callable[[int], object]) -> None:
        """Floating-point tensors are cast to `dtype`. `progress` is called with the number of bytes in each block."""
        self._dtype, self._progress = dtype, progress
        self.overflowed: dict[str, None] = {}  # the names of the tensors in which the cast has made infinities

    def dtype_of(self, weight: Weight) -> torch.dtype:
        return self._dtype if self._dtype and weight.dtype.is_floating_point else weight.dtype

    def size_of(self, *weights: Weight) -> int:
        return sum(math.prod(weight.shape) * self.dtype_of(weight).itemsize for weight in weights)

    def write_file(self, path: Path | str, weights: Weights) -> None:
        # The format allows no gaps. Writing the widest dtypes first keeps every tensor aligned.
        weights = dict(sorted(weights.items(), key=lambda item: -self.dtype_of(item[1]).itemsize))
        header = self._header(weights)
        with create(path, self.size_of(*weights.values())) as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for name, weight in weights.items():
                for block in weight.blocks():
                    cast = block.to(self.dtype_of(weight))
                    if cast.dtype != block.dtype and (cast.isinf() & block.double().isfinite()).any():
                        self.overflowed[name] = None
                    file.write(memoryview_of(cast))
                    self._progress(cast.nbytes)

    def write_model(self, folder: Path | str, weights: Weights, file_size: float) -> None:
        """Write one file, or several with an index, under the names that `from_pretrained` looks for."""
        parts, room = [Weights()], file_size
        for name, weight in weights.items():
            if self.size_of(weight) > room and parts[-1]:
                parts, room = [*parts, {}], file_size
            parts[-1][name], room = weight, room - self.size_of(weight)
        files = {f"model-{number:05}-of-{len(parts):05}.safetensors": part for number, part in enumerate(parts, 1)}
        files = files if len(parts) > 1 else {"model.safetensors": weights}
        for name, part in files.items():
            self.write_file(filesystem.join(folder, name), part)
        if len(parts) > 1:
            weight_map = {key: name for name, part in files.items() for key in part}
            index = {"metadata": {"total_size": self.size_of(*weights.values())}, "weight_map": weight_map}
            write_json(filesystem.join(folder, "model.safetensors.index.json"), index)
            files["model.safetensors.index.json"] = {}
        for name in filesystem.names_in(folder):  # A reader could take an earlier export's files for this one's.
            if _MODEL_FILE.fullmatch(name) and name not in files:
                filesystem.remove_file(filesystem.join(folder, name))

    def _header(self, weights: Weights) -> bytes:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        position = 0
        for name, weight in weights.items():
            dtype, end = self.dtype_of(weight), position + self.size_of(weight)
            if dtype not in DTYPE_NAMES:
                raise ValueError(f"{name} is {dtype}, which safetensors can't hold.")
            header[name] = {"dtype": DTYPE_NAMES[dtype], "shape": weight.shape, "data_offsets": (position, end)}
            position = end
        text = json.dumps(header, separators=(",", ":")).encode()
        return text + b" " * (-len(text) % 8)


def create(path: Path | str, size: int) -> AbstractContextManager[BinaryIO]:
    return disk.replacing(path) if isinstance(path, Path) else filesystem.create(path, size)


def write_json(path: Path | str, value: Any) -> None:
    with create(path, 0) as file:
        file.write(json.dumps(value, indent=2, default=sorted).encode() + b"\n")


def _blocks(reader: Reader, name: str, metadata: TensorMetadata) -> Iterator[torch.Tensor]:
    """Verify a tensor's checksums, and return its elements in blocks."""
    extents = reader.index.extents.get(metadata.key)
    if extents is None:
        raise corruption_error(f"the record of {name} is missing")
    if any(extent.crc not in (None, crc) for extent, crc in zip(extents, reader.checksums(extents), strict=True)):
        raise corruption_error(f"the checksum of {name} is wrong")
    tensor = LazyTensor(LazyStorage(reader.read, metadata.key, reader.index.sizes[metadata.key]), metadata)
    count = tensor.numel()
    step = BLOCK if tensor.is_contiguous() else max(count, 1)
    return (tensor.elements(range(start, min(start + step, count))) for start in range(0, count, step))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Stub) and value.name.startswith("_rebuild")


def _state_dict(index: Index) -> dict[str, Any]:
    """Under Fabric the user names the models. If there are several, their names become prefixes."""
    tree = MetadataUnpickler(index.pickle).tree
    entries = {name: value for name, value in tree.items() if isinstance(value, dict)} if isinstance(tree, dict) else {}
    models = {name: state for name, state in entries.items() if any(map(_is_tensor, state.values()))}
    if "state_dict" in entries or len(models) == 1:
        state = entries.get("state_dict", next(iter(models.values()), {}))
    elif models:
        state = {f"{name}.{key}": value for name, model in models.items() for key, value in model.items()}
    else:
        raise ValueError("it has no 'state_dict', and no model under another key, so Lightning did not write it.")
    # torch.compile wraps a module in another one, which adds a name to the keys that the plain model lacks.
    return {".".join(p for p in str(key).split(".") if p != "_orig_mod"): value for key, value in state.items()}
