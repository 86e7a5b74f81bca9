"""Point a module's weights at safetensors files."""

import os
import warnings
from collections.abc import Collection
from pathlib import Path

import torch
from torch import nn

from lightning_yafsdp.checkpoint.fill.deferred import Deferred, dress
from lightning_yafsdp.checkpoint.fill.files import FileTensor, stored_tensors
from lightning_yafsdp.checkpoint.fill.holdings import exchange, group_ties, listing
from lightning_yafsdp.checkpoint.fill.recipe import for_real, read_from


def load_pretrained(module: nn.Module, path: str | os.PathLike[str], *, strict: bool = True) -> None:
    """Load safetensors weights into a module, without a full copy on any rank.

    For a module built under `trainer.init_module(empty_init=True)` or on the meta device, only the files' headers are
    read now, and each rank reads its own ranges when the run starts. Tensors that have memory are loaded at once, so
    the same code works under any strategy. Values are converted to the module's dtypes.

    Args:
        module: The module whose `state_dict` keys the files use. It may be wrapped or edited afterwards.
        path: A `.safetensors` file, a `.safetensors.index.json` file, or a folder that holds one of those.
        strict: Whether a key that the files lack is an error. If not, that tensor keeps its own initial value.
    """
    files = stored_tensors(Path(path).expanduser())
    state = {key: value for key, value in module.state_dict(keep_vars=True).items() if isinstance(value, torch.Tensor)}
    stored = _under_module_keys(files, state, getattr(module, "base_model_prefix", ""))
    matches, missing = [], []
    for keys, tensor in group_ties(state):
        if key := next((key for key in keys if key in stored), None):
            matches.append((key, tensor, stored[key]))
        else:
            missing.append(keys[0])
    unused = [key for key in stored if key not in state]
    if missing and (strict or not matches):
        raise ValueError(_lacking(path, missing, unused))
    _check_fit(path, matches)
    if missing:
        warnings.warn(f"{path} lacks these, which keep their initial values: {listing(missing)}.", stacklevel=2)
    if unused:
        warnings.warn(f"{type(module).__name__} has no place for these in {path}: {listing(unused)}.", stacklevel=2)
    _load(matches)


def _under_module_keys(files: dict[str, FileTensor], keys: Collection[str], base: str) -> dict[str, FileTensor]:
    """transformers saves a model with a head under its base model's prefix, and one without a head under none."""
    spellings = [files]
    if base:
        spellings.append({f"{base}.{key}": stored for key, stored in files.items()})
        spellings.append({key.removeprefix(f"{base}."): stored for key, stored in files.items()})
    return max(spellings, key=lambda spelling: sum(key in spelling for key in keys))


def _lacking(path: object, missing: list[str], unused: list[str]) -> str:
    return (
        f"{path} lacks {listing(missing)}. "
        + (f"It holds these, which the module lacks: {listing(unused)}. " if unused else "")
        + "Call load_pretrained on the submodule that the files describe, before wrapping it. "
        "To let new layers keep their initial values, pass strict=False. If transformers renames this model's weights "
        "as it loads them, save them once with save_pretrained(folder, save_original_format=False)."
    )


def _check_fit(path: object, matches: list[tuple[str, torch.Tensor, FileTensor]]) -> None:
    misshapen = [
        f"{key} is {stored.shape} there and {tuple(tensor.shape)} here"
        for key, tensor, stored in matches
        if stored.shape != tensor.shape
    ]
    if misshapen:
        raise ValueError(
            f"{path} holds another model: {listing(misshapen)}. "
            "Build the module with the sizes in the files, and resize it after load_pretrained."
        )
    quantized = [
        key
        for key, tensor, stored in matches
        if tensor.is_floating_point() and stored.dtype.itemsize == 1 < tensor.itemsize
    ]
    if quantized:
        raise ValueError(f"{path} holds quantized values for {listing(quantized)}. Load an unquantized copy.")


def _load(matches: list[tuple[str, torch.Tensor, FileTensor]]) -> None:
    for _, tensor, stored in matches:
        if tensor.is_meta:
            deferred = Deferred.following(read_from(stored, tensor.dtype), torch.device("cpu"))
            exchange(tensor, dress(deferred, like=tensor))
        elif isinstance(tensor, Deferred) and tensor.recipe():
            tensor.assign(read_from(stored, tensor.dtype))
        else:
            with for_real(), torch.no_grad():
                tensor.copy_(stored.read_all())
