"""Copy a checkpoint's weights into a safetensors file, in one process and one block at a time.

The safetensors library can write only tensors that are all in memory, so this module writes the header itself.
"""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from lightning_yafsdp.checkpoint import disk
from lightning_yafsdp.checkpoint.dtypes import DTYPE_NAMES
from lightning_yafsdp.checkpoint.index import Index
from lightning_yafsdp.checkpoint.lazy import LazyStorage, LazyTensor
from lightning_yafsdp.checkpoint.metadata_unpickler import MetadataUnpickler, Stub, TensorMetadata, tensor_metadata
from lightning_yafsdp.checkpoint.open_files import corruption_error
from lightning_yafsdp.checkpoint.reader import Reader
from lightning_yafsdp.checkpoint.utils import BLOCK, memoryview_of


class Export:
    """Exports the `state_dict` tensors whose keys start with a prefix. No code from the checkpoint is run."""

    def __init__(self, reader: Reader, prefix: str, dtype: torch.dtype | None) -> None:
        self._reader, self._dtype = reader, dtype
        chosen, self.left_out = _choose(_state_dict(reader.index), prefix)
        # The format allows no gaps. Writing the widest dtypes first keeps every tensor aligned.
        self.tensors = dict(sorted(chosen.items(), key=lambda item: -self._dtype_of(item[1]).itemsize))
        self.size = sum(map(self._size_of, self.tensors.values()))

    def write(self, output: Path, progress: Callable[[int], object]) -> None:
        """Write the safetensors file. `progress` is called with the number of bytes in each block."""
        header = self._header()
        with disk.replacing(output) as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for name, metadata in self.tensors.items():
                for block in self._blocks(name, metadata):
                    progress(file.write(memoryview_of(block.to(self._dtype_of(metadata)))))

    def _blocks(self, name: str, metadata: TensorMetadata) -> Iterator[torch.Tensor]:
        """Verify a tensor's checksums, and return its elements in blocks."""
        reader = self._reader
        extents = reader.index.extents.get(metadata.key)
        if extents is None:
            raise corruption_error(f"the record of {name} is missing")
        if any(extent.crc not in (None, crc) for extent, crc in zip(extents, reader.checksums(extents), strict=True)):
            raise corruption_error(f"the checksum of {name} is wrong")
        tensor = LazyTensor(LazyStorage(reader.read, metadata.key, reader.index.sizes[metadata.key]), metadata)
        count = tensor.numel()
        step = BLOCK if tensor.is_contiguous() else max(count, 1)
        return (tensor.elements(range(start, min(start + step, count))) for start in range(0, count, step))

    def _header(self) -> bytes:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        position = 0
        for name, metadata in self.tensors.items():
            dtype, end = self._dtype_of(metadata), position + self._size_of(metadata)
            if dtype not in DTYPE_NAMES:
                raise ValueError(f"{name} is {dtype}, which safetensors can't hold.")
            header[name] = {"dtype": DTYPE_NAMES[dtype], "shape": metadata.shape, "data_offsets": (position, end)}
            position = end
        text = json.dumps(header, separators=(",", ":")).encode()
        return text + b" " * (-len(text) % 8)

    def _dtype_of(self, metadata: TensorMetadata) -> torch.dtype:
        return self._dtype if self._dtype and metadata.dtype.is_floating_point else metadata.dtype

    def _size_of(self, metadata: TensorMetadata) -> int:
        return math.prod(metadata.shape) * self._dtype_of(metadata).itemsize


def _state_dict(index: Index) -> dict[str, Any]:
    tree = MetadataUnpickler(index.pickle).tree
    state = tree.get("state_dict") if isinstance(tree, dict) else None
    if not isinstance(state, dict):
        raise ValueError("it has no 'state_dict', so Lightning did not write it.")
    # torch.compile wraps a module in another one, which adds a name to the keys that the plain model lacks.
    return {".".join(part for part in key.split(".") if part != "_orig_mod"): value for key, value in state.items()}


def _choose(state: dict[str, Any], prefix: str) -> tuple[dict[str, TensorMetadata], list[str]]:
    """Return the tensors to export, by their keys without the prefix, and the keys that are left out."""
    prefix = prefix and prefix.removesuffix(".") + "."
    chosen, left_out = {}, []
    for key, value in state.items():
        if isinstance(value, Stub) and value.name.startswith("_rebuild_parameter"):
            value = value.args[0]
        if not key.startswith(prefix) or not (isinstance(value, Stub) and value.name.startswith("_rebuild")):
            left_out.append(key)
        elif metadata := tensor_metadata(value):
            chosen[key.removeprefix(prefix)] = metadata
        else:
            raise ValueError(f"{key} is not a plain dense tensor. Load the checkpoint with torch.load to convert it.")
    if not chosen:
        starts = ", ".join(dict.fromkeys(key.partition(".")[0] for key in state))
        raise ValueError(f"no tensor's key starts with {prefix!r}. Its keys start with: {starts}.")
    return chosen, left_out
