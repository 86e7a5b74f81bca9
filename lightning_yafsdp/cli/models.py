"""Builds the model that `yafsdp plan` is given, on the meta device, from a config.json or a factory function."""

import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from lightning_yafsdp.cli import hugging_face, limits
from lightning_yafsdp.cli.fine_tuning import FineTuning


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """A model on the meta device, and the function that runs its forward pass and returns the loss."""

    module: nn.Module
    loss: Callable[[torch.Tensor], torch.Tensor]  # It takes token ids of the shape [sequences, length].
    architecture: str = ""


def load(source: str, overrides: dict[str, Any], changes: FineTuning | None = None) -> ModelSpec:
    """`overrides` are the values of `--set`: entries of the config, or keyword arguments of the factory."""
    origin, _, name = source.rpartition(":")
    if origin and all(part.isidentifier() for part in name.split(".")) and not Path(source).expanduser().exists():
        limits.check_entries(overrides)
        built: Any = _call_factory(_find_factory(origin, name), source, overrides)
    else:
        built = hugging_face.build(hugging_face.find_folder(source, ["config.json"]), overrides)
        hugging_face.check_takes_tokens(built)
    module, loss = built if isinstance(built, tuple) and len(built) == 2 else (built, _default_loss)
    if not isinstance(module, nn.Module) or not callable(loss):
        raise ValueError(f"{source} returned a {type(built).__name__}. It must return a module, or (module, loss).")
    if not any(param.requires_grad for param in module.parameters()):
        raise ValueError(f"The model of {source} has no parameter to train.")
    architecture = type(module).__name__
    module, loss = (changes or FineTuning()).apply(module.train(), loss)
    return ModelSpec(module, partial(loss, module), architecture)


def _find_factory(origin: str, name: str) -> Any:
    """Import the file or module with the `sys.path` that `python file.py` or `python -m module` would have."""
    is_file = origin.endswith(".py")
    sys.path.insert(0, str(Path(origin).expanduser().resolve().parent if is_file else Path.cwd()))
    try:
        owner = SimpleNamespace(**runpy.run_path(str(Path(origin).expanduser()))) if is_file else import_module(origin)
    except Exception as error:
        raise ValueError(f"Could not import {origin}: {type(error).__name__}: {error}") from error
    try:
        return attrgetter(name)(owner)
    except AttributeError:
        raise ValueError(f"{origin} has no attribute named {name}.") from None


def _call_factory(factory: Any, source: str, overrides: dict[str, Any]) -> Any:
    if isinstance(factory, nn.Module) or not callable(factory):
        raise ValueError(
            f"{source} is a {type(factory).__name__} object. Name a function or class that builds the model."
        )
    try:
        with torch.device("meta"), limits.counting_modules():
            return factory(**overrides)
    except Exception as error:
        hint = " Pass its arguments with --set KEY=VALUE." if isinstance(error, TypeError) else ""
        raise ValueError(f"{source} failed on the meta device: {type(error).__name__}: {error}{hint}") from error


def _default_loss(module: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    """Return the model's own loss if it computes one, and otherwise the fp32 cross-entropy of its logits."""
    output = hugging_face.call(module, tokens) if hugging_face.is_model(module) else module(tokens)
    if isinstance(output, Mapping):
        output = output.get("loss") if output.get("loss") is not None else output.get("logits")
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, torch.Tensor) or (output.ndim and output.shape[:-1] != tokens.shape):
        raise ValueError("The model returned neither a loss nor logits of the shape [sequences, length, vocabulary].")
    return F.cross_entropy(output.flatten(0, 1).float(), tokens.flatten()) if output.ndim else output
