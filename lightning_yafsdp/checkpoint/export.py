"""Copy a checkpoint's weights into a safetensors file, in one process and a block at a time.

The safetensors library writes only tensors that are all in memory, so the header is written here.
"""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from lightning_yafsdp.checkpoint import disk
from lightning_yafsdp.checkpoint.dtypes import DTYPE_NAMES
from lightning_yafsdp.checkpoint.index import Index, damaged, read_index
from lightning_yafsdp.checkpoint.memory import BLOCK, window
from lightning_yafsdp.checkpoint.outline import Inert, Outline, Placement, placement_of
from lightning_yafsdp.checkpoint.reader import Reader
from lightning_yafsdp.checkpoint.stored import Shelf, Stored


class Export:
    """The tensors of a checkpoint's `state_dict` that lie under a prefix. No code from the checkpoint is run."""

    def __init__(self, place: Path | str, prefix: str, dtype: torch.dtype | None) -> None:
        self._place, self._dtype = place, dtype
        self._index = read_index(place)
        chosen, self.left_out = _choose(_state_dict(self._index), prefix)
        # Wide elements first, so that every tensor is aligned though the format allows no gaps.
        self.tensors = dict(sorted(chosen.items(), key=lambda item: -self._dtype_of(item[1]).itemsize))
        self.size = sum(map(self._size_of, self.tensors.values()))

    def write(self, output: Path, progress: Callable[[int], object]) -> None:
        header = self._header()
        with disk.replacing(output) as file, contextlib.closing(Reader(self._place, self._index)) as reader:
            file.write(len(header).to_bytes(8, "little") + header)
            for name, placement in self.tensors.items():
                for block in self._blocks(reader, name, placement):
                    progress(file.write(window(block.to(self._dtype_of(placement)))))

    def _blocks(self, reader: Reader, name: str, placement: Placement) -> Iterator[torch.Tensor]:
        extents = self._index.storages.get(placement.key)
        if extents is None:
            raise damaged(f"the record of {name} is missing")
        if any(extent.crc not in (None, crc) for extent, crc in zip(extents, reader.checksums(extents), strict=True)):
            raise damaged(f"the checksum of {name} is wrong")
        tensor = Stored(Shelf(reader.read, placement.key, sum(extent.size for extent in extents)), placement)
        count = tensor.numel()
        step = BLOCK if tensor.is_contiguous() else max(count, 1)
        return (tensor.elements(range(start, min(start + step, count))) for start in range(0, count, step))

    def _header(self) -> bytes:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        position = 0
        for name, placement in self.tensors.items():
            dtype, end = self._dtype_of(placement), position + self._size_of(placement)
            if dtype not in DTYPE_NAMES:
                raise ValueError(f"{name} is {dtype}, which safetensors can't hold.")
            header[name] = {"dtype": DTYPE_NAMES[dtype], "shape": placement.shape, "data_offsets": (position, end)}
            position = end
        text = json.dumps(header, separators=(",", ":")).encode()
        return text + b" " * (-len(text) % 8)

    def _dtype_of(self, placement: Placement) -> torch.dtype:
        return self._dtype if self._dtype and placement.dtype.is_floating_point else placement.dtype

    def _size_of(self, placement: Placement) -> int:
        return math.prod(placement.shape) * self._dtype_of(placement).itemsize


def _state_dict(index: Index) -> dict[str, Any]:
    tree = Outline(index.pickle).tree
    state = tree.get("state_dict") if isinstance(tree, dict) else None
    if not isinstance(state, dict):
        raise ValueError("it has no 'state_dict', so Lightning did not write it.")
    # torch.compile wraps a module in another, whose name the plain model doesn't have.
    return {".".join(part for part in key.split(".") if part != "_orig_mod"): value for key, value in state.items()}


def _choose(state: dict[str, Any], prefix: str) -> tuple[dict[str, Placement], list[str]]:
    prefix = prefix and prefix.removesuffix(".") + "."
    chosen, left_out = {}, []
    for key, value in state.items():
        if isinstance(value, Inert) and value.name.startswith("_rebuild_parameter"):
            value = value.args[0]
        if not key.startswith(prefix) or not (isinstance(value, Inert) and value.name.startswith("_rebuild")):
            left_out.append(key)
        elif placement := placement_of(value):
            chosen[key.removeprefix(prefix)] = placement
        else:
            raise ValueError(f"{key} is not a plain dense tensor. Load the checkpoint with torch.load to convert it.")
    if not chosen:
        starts = ", ".join(dict.fromkeys(key.partition(".")[0] for key in state))
        raise ValueError(f"no tensor's key starts with {prefix!r}. Its keys start with: {starts}.")
    return chosen, left_out
