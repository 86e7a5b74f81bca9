"""Find what the files hold for each tensor of a module, where the two differ in names, stacking or quantization.

transformers keeps a layer's experts in two parameters: `gate_up_proj` of shape (experts, 2 * width, hidden), and
`down_proj` of shape (experts, hidden, width). Most published files hold three matrices for each expert instead. In
row-major order a parameter is those matrices end to end: gate 0, up 0, gate 1, up 1, and so on.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_yafsdp.deferred_init.dequantize import fp8_matrix, mxfp4_experts
from lightning_yafsdp.deferred_init.module_tensors import format_names
from lightning_yafsdp.deferred_init.safetensors_reader import FileTensor, stored_config, stored_tensors
from lightning_yafsdp.deferred_init.stored_tensor import JoinedTensor, StoredTensor

# For each stacked parameter, the ways in which files name the matrices that one expert has in it.
_EXPERT_MATRICES = {"gate_up_proj": [["gate_proj", "up_proj"], ["w1", "w3"]], "down_proj": [["down_proj"], ["w2"]]}


class Sources:
    """`found` holds a stored tensor for each key of the module's state that the files provide."""

    def __init__(
        self,
        module: nn.Module,
        state: Mapping[str, torch.Tensor],
        files: Mapping[str, StoredTensor],
        config: dict[str, Any],
    ) -> None:
        self._state, self._files, self._config = state, files, config
        self._used: set[str] = set()
        self._in_other_layout = {id(p) for m in module.modules() if _has_other_layout(m) for p in m.parameters()}
        self.found = {key: stored for key, tensor in state.items() if (stored := self._find(key, tensor))}

    def unused(self) -> list[str]:
        """Return the files' other keys, without the layers for multi-token prediction, which transformers omits."""
        skipped = tuple(f".layers.{index}." for index in _prediction_layers(self._config))
        return [key for key in self._files if key not in self._used and not any(s in f".{key}" for s in skipped)]

    def _find(self, key: str, tensor: torch.Tensor) -> StoredTensor | None:
        mixtral = re.sub(r"\bmlp\.", "block_sparse_moe.", key)
        for name in [key] if mixtral in self._state else [key, mixtral]:
            if stored := self._single(name, tensor) or self._stacked(name, tensor):
                return stored
        return None

    def _take(self, key: str) -> StoredTensor:
        self._used.add(key)
        return self._files[key]

    def _single(self, key: str, tensor: torch.Tensor) -> StoredTensor | None:
        """Return what is stored under this key. It is dequantized, unless the module holds it quantized too."""

        def can_apply(scales: str) -> bool:
            return scales in self._files and scales not in self._state and _is_unquantized(tensor)

        if key not in self._files:
            if f"{key}_blocks" in self._files and can_apply(f"{key}_scales"):
                return mxfp4_experts(key, self._take(f"{key}_blocks"), self._take(f"{key}_scales"))
            return None
        stored, scales = self._take(key), f"{key}_scale_inv"
        is_fp8_matrix = stored.dtype == torch.float8_e4m3fn and len(stored.shape) == 2
        if is_fp8_matrix and can_apply(scales) and self._files[scales].dtype.is_floating_point:
            return fp8_matrix(key, stored, self._take(scales), self._config)
        return stored

    def _stacked(self, key: str, tensor: torch.Tensor) -> StoredTensor | None:
        """Return the stack of the experts that are stored one by one, if the files hold any of them."""
        name = key.rpartition(".")[2]
        if name not in _EXPERT_MATRICES or tensor.ndim != 3:
            return None
        for matrices in _EXPERT_MATRICES[name]:
            # One expert more than the module has shows whether the files hold too many.
            keys = [f"{key.removesuffix(name)}{i}.{m}.weight" for i in range(len(tensor) + 1) for m in matrices]
            if parts := {part: stored for part in keys if (stored := self._single(part, tensor))}:
                if id(tensor) in self._in_other_layout:
                    raise ValueError(
                        f"The files hold experts one by one, such as {next(iter(parts))}, and the module keeps {key} "
                        "transposed or interleaved. Load files in which the experts are stacked as in the module."
                    )
                _check_experts(key, tensor, parts, keys[: -len(matrices)])
                return JoinedTensor(shape=tuple(tensor.shape), dtype=tensor.dtype, parts=tuple(parts.values()))
        return None


def find_sources(module: nn.Module, state: Mapping[str, torch.Tensor], path: Path) -> Sources:
    """Look the module's state up in a safetensors file, an index or a folder. No tensor is read yet."""
    files = _match_key_prefix(stored_tensors(path), state, getattr(module, "base_model_prefix", ""))
    return Sources(module, state, files, stored_config(path))


def is_quantized(stored: StoredTensor, tensor: torch.Tensor) -> bool:
    """Whether a mere conversion to the tensor's dtype would give it codes in place of values."""
    return stored.dtype.itemsize == 1 and _is_unquantized(tensor)


def quantized_error(holder: str, keys: list[str]) -> ValueError:
    return ValueError(
        f"{holder} quantized values for {format_names(keys)}. Only FP8 with a weight_scale_inv for each block, and "
        "gpt-oss's MXFP4, can be dequantized. Load an unquantized copy."
    )


def _match_key_prefix(files: dict[str, FileTensor], keys: Collection[str], base: str) -> dict[str, FileTensor]:
    """Add or remove the base model's prefix if more keys then match.

    transformers saves the base model's weights under that prefix only if the model has a head.
    """
    candidates = [files]
    if base:
        candidates.append({f"{base}.{key}": stored for key, stored in files.items()})
        candidates.append({key.removeprefix(f"{base}."): stored for key, stored in files.items()})
    return max(candidates, key=lambda candidate: sum(key in candidate for key in keys))


def _is_unquantized(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _has_other_layout(module: nn.Module) -> bool:
    """transformers' experts declare their layout. The shapes do not show that gate and up are interleaved."""
    return getattr(module, "is_transposed", False) is True or getattr(module, "is_concatenated", True) is False


def _check_experts(key: str, tensor: torch.Tensor, parts: dict[str, StoredTensor], wanted: list[str]) -> None:
    experts, rows, columns = tensor.shape
    if missing := [part for part in wanted if part not in parts]:
        raise ValueError(
            f"{key} stacks {experts} experts, and the files lack {format_names(missing)}. "
            "Pass the folder or the index of all files, and build the module with the sizes in them."
        )
    if len(parts) > len(wanted):
        raise ValueError(
            f"{key} stacks {experts} experts, and the files hold more, such as {list(parts)[-1]}. "
            "Build the module with the sizes in the files."
        )
    if quantized := [part for part, stored in parts.items() if is_quantized(stored, tensor)]:
        raise quantized_error("The files hold", quantized)
    height = rows * experts / len(parts)
    if wrong := [f"{part} is {stored.shape}" for part, stored in parts.items() if stored.shape != (height, columns)]:
        raise ValueError(
            f"{key} is {tuple(tensor.shape)}, so it stacks matrices of ({height:g}, {columns}), but "
            f"{format_names(wrong)}. Build the module with the sizes in the files."
        )


def _prediction_layers(config: dict[str, Any]) -> range:
    first, count = config.get("num_hidden_layers"), config.get("num_nextn_predict_layers")
    return range(first, first + count) if isinstance(first, int) and isinstance(count, int) else range(0)
