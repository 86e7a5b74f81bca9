"""Build the model that the command line names, on the meta device."""

import importlib
import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from lightning_yafsdp.cli.plan import hugging_face


@dataclass(frozen=True, slots=True)
class Subject:
    module: nn.Module
    loss: Callable[[torch.Tensor], torch.Tensor]  # of a batch of token ids, [sequences, length]


def load(source: str, settings: dict[str, Any]) -> Subject:
    place, _, name = source.rpartition(":")
    if Path(source).expanduser().exists():
        built: Any = hugging_face.build(Path(source).expanduser(), settings)
    elif place and all(part.isidentifier() for part in name.split(".")):
        built = _call(_find_factory(place, name), source, settings)
    else:
        raise ValueError(
            f"There is no file {source}. Give a config.json on this machine, its folder, or a factory as module:name."
        )
    module, loss = built if isinstance(built, tuple) and len(built) == 2 else (built, _usual_loss)
    if not isinstance(module, nn.Module) or not callable(loss):
        raise ValueError(f"{source} returned a {type(built).__name__}. It must return a module, or (module, loss).")
    if not any(param.requires_grad for param in module.parameters()):
        raise ValueError(f"The model of {source} has no parameter to train.")
    return Subject(module.train(), partial(loss, module))


def _find_factory(place: str, name: str) -> Any:
    """As `python file.py` and `python -m module` would find it."""
    is_file = place.endswith(".py")
    sys.path.insert(0, str(Path(place).expanduser().resolve().parent if is_file else Path.cwd()))
    try:
        names = runpy.run_path(str(Path(place).expanduser())) if is_file else vars(importlib.import_module(place))
    except Exception as error:
        raise ValueError(f"Could not import {place}: {type(error).__name__}: {error}") from error
    first, *rest = name.split(".")
    try:
        return reduce(getattr, rest, names[first] if first in names or is_file else getattr(sys.modules[place], first))
    except (KeyError, AttributeError):
        raise ValueError(f"{place} has nothing named {name}.") from None


def _call(factory: Any, source: str, settings: dict[str, Any]) -> Any:
    if isinstance(factory, nn.Module) or not callable(factory):
        raise ValueError(
            f"{source} is a {type(factory).__name__} object. Name a function or class that builds the model."
        )
    try:
        with torch.device("meta"):
            return factory(**settings)
    except Exception as error:
        hint = " Pass its arguments with --set KEY=VALUE." if isinstance(error, TypeError) else ""
        raise ValueError(f"{source} failed on the meta device: {type(error).__name__}: {error}{hint}") from error


def _usual_loss(module: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    """The model's own loss if it returns one, or else the cross-entropy of its logits, in fp32."""
    output = hugging_face.call(module, tokens) if hugging_face.is_model(module) else module(tokens)
    if isinstance(output, Mapping):
        output = output.get("loss") if output.get("loss") is not None else output.get("logits")
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, torch.Tensor) or (output.ndim and output.shape[:-1] != tokens.shape):
        raise ValueError("The model returned neither a loss nor logits of the shape [sequences, length, vocabulary].")
    return F.cross_entropy(output.flatten(0, 1).float(), tokens.flatten()) if output.ndim else output
