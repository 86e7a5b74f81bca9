"""Find tensors in safetensors files, and read any range of their elements.

The safetensors library is not used, because it maps entire files and slices along dimensions. A rank needs only its
local shard, which is one range of the flattened tensor.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_yafsdp.checkpoint.dtypes import DTYPES
from lightning_yafsdp.checkpoint.utils import other_kind_of_file
from lightning_yafsdp.deferred_init.stored_tensor import StoredTensor

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


@dataclass(frozen=True, kw_only=True, slots=True)
class FileTensor(StoredTensor):
    """The location, shape and dtype of a tensor in a safetensors file."""

    path: Path
    start: int  # in bytes

    def read(self, elements: range) -> torch.Tensor:
        raw = torch.empty(len(elements) * self.dtype.itemsize, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.start + elements.start * self.dtype.itemsize)
            if file.readinto(raw.numpy().data) != len(raw):
                raise ValueError(f"{self.path} has been truncated since load_pretrained opened it.")
        return raw.view(self.dtype) if elements else raw.to(self.dtype)


def stored_tensors(path: Path) -> dict[str, FileTensor]:
    """Find the tensors in a safetensors file, in the files that an index lists, or in a folder with one of those."""
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist. load_pretrained takes a local file or folder, which every node must have. "
            "For a model on the Hugging Face Hub, pass huggingface_hub.snapshot_download(name)."
        )
    path = _find_file_in(path) if path.is_dir() else path
    files = _files_in_index(path) if path.suffix == ".json" else [path]
    return {key: stored for file in files for key, stored in _read_header(file.absolute()).items()}


def stored_config(path: Path) -> dict[str, Any]:
    """Return the config.json in this folder or beside this file, or nothing. Most files can be loaded without one."""
    try:
        config = json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}


def _find_file_in(folder: Path) -> Path:
    for pattern in ("model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json", "*.safetensors"):
        found = sorted(folder.glob(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            raise ValueError(f"{folder} holds {', '.join(file.name for file in found)}. Pass the file to load.")
    raise FileNotFoundError(
        f"{folder} holds no .safetensors file. Convert other formats first, for example with save_pretrained."
    )


def _files_in_index(index: Path) -> list[Path]:
    try:
        files = [index.parent / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is not a safetensors index with a weight_map: {error!r}.") from error
    if absent := [file.name for file in files if not file.exists()]:
        raise FileNotFoundError(f"{index} lists files that are not there: {', '.join(absent)}. Fetch them again.")
    return files


def _read_header(path: Path) -> dict[str, FileTensor]:
    size = path.stat().st_size
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(size - 8, _MAX_HEADER_BYTES):
                file.seek(0)
                is_pointer = "LFS" in (other_kind_of_file(file.read(64)) or "")
                raise ValueError("it is a Git LFS pointer" if is_pointer else "it does not begin with a header")
            header = json.loads(file.read(length))
        return {key: _parse(path, entry, 8 + length, size) for key, entry in header.items() if key != "__metadata__"}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} can't be read as a safetensors file: {error}. Fetch or write it again.") from error


def _parse(path: Path, entry: dict, data_start: int, size: int) -> FileTensor:
    if entry["dtype"] not in DTYPES:
        raise ValueError(f"its dtype {entry['dtype']} is not supported")
    dtype, (start, stop) = DTYPES[entry["dtype"]], entry["data_offsets"]
    if start < 0 or stop - start != math.prod(entry["shape"]) * dtype.itemsize:
        raise ValueError("a tensor's offsets do not fit its shape")
    if data_start + stop > size:
        raise ValueError(f"it is truncated at {size} bytes")
    return FileTensor(path=path, start=data_start + start, shape=tuple(entry["shape"]), dtype=dtype)
