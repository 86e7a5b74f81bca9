"""Load safetensors weights into a module, by recording reads from the files. See Note [Deferred init]."""

import os
import warnings
from pathlib import Path

import torch
from torch import nn

from lightning_yafsdp.deferred_init.graph import InitGraph, pause_recording
from lightning_yafsdp.deferred_init.module_tensors import format_names, group_ties
from lightning_yafsdp.deferred_init.sources import find_sources, is_quantized, quantized_error
from lightning_yafsdp.deferred_init.stored_tensor import StoredTensor
from lightning_yafsdp.deferred_init.tensor import DeferredTensor, replace_in_place


def load_pretrained(module: nn.Module, path: str | os.PathLike[str], *, strict: bool = True) -> None:
    """Load safetensors weights into a module, without a full copy on any rank.

    For a module built under `trainer.init_module(empty_init=True)` or on the meta device, only the files' headers are
    read now, and each rank reads its own shards when the run starts. Tensors that have memory are loaded at once, so
    the same code works under any strategy. Values are converted to the module's dtypes.

    Experts that are stored one by one, as those of Mixtral, Qwen3-MoE and DeepSeek-V3 are, go into transformers'
    stacked parameters. DeepSeek-V3's FP8 and gpt-oss's MXFP4 are dequantized as they are read.

    Args:
        module: The module whose `state_dict` keys the files use. It may be wrapped or edited afterwards.
        path: A `.safetensors` file, a `.safetensors.index.json` file, or a folder that holds one of those.
        strict: Whether a key that the files lack is an error. If not, that tensor keeps its own initial value.
    """
    state = {key: value for key, value in module.state_dict(keep_vars=True).items() if isinstance(value, torch.Tensor)}
    sources = find_sources(module, state, Path(path).expanduser())
    stored, unused = sources.found, sources.unused()
    matches, missing = [], []
    for keys, tensor in group_ties(state):
        if key := next((key for key in keys if key in stored), None):
            matches.append((key, tensor, stored[key]))
        else:
            missing.append(keys[0])
    if missing and (strict or not matches):
        raise ValueError(
            f"{path} lacks {format_names(missing)}. "
            + (f"It holds these, which the module lacks: {format_names(unused)}. " if unused else "")
            + "Call load_pretrained on the submodule that the files describe, before wrapping it. "
            "To let new layers keep their initial values, pass strict=False. If transformers gives these weights other "
            "names as it loads them, save them once with save_pretrained(folder, save_original_format=False)."
        )
    _check_shapes_and_dtypes(path, matches)
    if missing:
        warnings.warn(f"{path} lacks these, which keep their initial values: {format_names(missing)}.", stacklevel=2)
    if unused:
        warnings.warn(f"{type(module).__name__} does not use these in {path}: {format_names(unused)}.", stacklevel=2)
    for _, tensor, source in matches:
        _load(tensor, source)


def _check_shapes_and_dtypes(path: object, matches: list[tuple[str, torch.Tensor, StoredTensor]]) -> None:
    mismatched = [
        f"{key} is {stored.shape} there and {tuple(tensor.shape)} here"
        for key, tensor, stored in matches
        if stored.shape != tensor.shape
    ]
    if mismatched:
        raise ValueError(
            f"{path} holds another model: {format_names(mismatched)}. "
            "Build the module with the sizes in the files, and resize it after load_pretrained."
        )
    if quantized := [key for key, tensor, stored in matches if is_quantized(stored, tensor)]:
        raise quantized_error(f"{path} holds", quantized)


def _load(tensor: torch.Tensor, stored: StoredTensor) -> None:
    if tensor.is_meta:
        graph = InitGraph.from_file(stored, tensor.dtype)
        replace_in_place(tensor, DeferredTensor.from_graph(graph, torch.device("cpu")))
    elif isinstance(tensor, DeferredTensor) and tensor.init_graph():
        tensor.assign(InitGraph.from_file(stored, tensor.dtype))
    else:
        with pause_recording(), torch.no_grad():
            tensor.copy_(stored.read_all())
