"""The Hugging Face model that an export is meant for: its files, and the check that the weights fit it."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from lightning_yafsdp.checkpoint import filesystem
from lightning_yafsdp.checkpoint.export import Weight, Weights, create, write_json
from lightning_yafsdp.cli import hugging_face
from lightning_yafsdp.deferred_init.module_tensors import format_names, group_ties
from lightning_yafsdp.deferred_init.sources import find_sources
from lightning_yafsdp.deferred_init.stored_tensor import StoredTensor

# The config, the tokenizer, the chat template, and the code of a model that has its own.
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.tiktoken", "*.jinja", "*/*.jinja", "*.py")


class BaseModel:
    """A folder, or a model on the Hub, as `--base` names it. `module` is on the meta device."""

    def __init__(self, name: str) -> None:
        found = hugging_face.find_folder(name, list(_SMALL_FILES))
        self.folder = found if found.is_dir() else found.parent
        self.left_out: list[str] = []  # the saved keys that belong to no part of the model
        self.name = str(self.folder.resolve()) if Path(name).expanduser().exists() else name
        self.module: Any = hugging_face.build(self.folder, {})

    def stored_weights(self, state: Mapping[str, torch.Tensor]) -> dict[str, StoredTensor]:
        """What `load_pretrained` would read for this state. This downloads the files, if the model is on the Hub."""
        folder = hugging_face.find_folder(self.name, ["*.safetensors", "*.safetensors.index.json"])
        return find_sources(self.module, state, folder).found if any(folder.glob("*.safetensors")) else {}

    def fitting(self, saved: Mapping[str, Weight | None]) -> Weights:
        """Return the saved weights under the model's names. Raise if `from_pretrained` would miss any."""
        state = self.module.state_dict(keep_vars=True)
        prefix = find_prefix(saved, state, self.name)
        weights = {key: saved[prefix + key] for key in state if prefix + key in saved}
        if missing := [keys[0] for keys, _ in group_ties(state) if weights.keys().isdisjoint(keys)]:
            raise ValueError(f"it lacks these weights of {self.name}: {format_names(missing, 8)}.")
        if extra := [key for key in saved if key.startswith(prefix) and key.removeprefix(prefix) not in state]:
            raise ValueError(
                f"it has weights that {self.name} lacks: {format_names(extra, 8)}. Give --base a folder with the "
                "config of the model that was trained."
            )
        self.left_out = [key for key in saved if not key.startswith(prefix)]
        return {key: self.checked(key, weight, state[key]) for key, weight in weights.items()}

    def checked(self, key: str, weight: Weight | None, expected: torch.Tensor) -> Weight:
        if weight is None or weight.shape != expected.shape:
            found = "not a plain tensor" if weight is None else f"of shape {weight.shape}"
            raise ValueError(
                f"{key} is {found}, and {self.name} needs the shape {tuple(expected.shape)}. Give --base a folder with "
                "the config of the model that was trained."
            )
        return weight

    def copy_files(self, target: Path | str, dtype: torch.dtype | None) -> None:
        """Without a `dtype`, leave the model's config out, as a folder of adapters does."""
        for path in sorted(path for pattern in _SMALL_FILES for path in self.folder.glob(pattern)):
            if path.name != "config.json" and not path.name.endswith((".index.json", "adapter_config.json")):
                with create(filesystem.join(target, str(path.relative_to(self.folder))), path.stat().st_size) as file:
                    file.write(path.read_bytes())
        if dtype is not None:  # `from_pretrained` casts the weights to the config's dtype.
            config = json.loads((self.folder / "config.json").read_bytes())
            config.pop("torch_dtype", None)
            config.pop("quantization_config", None)
            write_json(filesystem.join(target, "config.json"), config | {"dtype": str(dtype).removeprefix("torch.")})


def find_prefix(keys: Collection[str], wanted: Collection[str], model: str) -> str:
    """Return the prefix behind which most of the wanted names are, such as the LightningModule's name for the model."""
    cuts = ((key, index) for key in keys for index in range(len(key)) if not index or key[index - 1] == ".")
    counts = Counter(key[:index] for key, index in cuts if key[index:] in wanted)
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    if not best:
        raise ValueError(f"none of its weights, such as {next(iter(keys))}, belongs to {model}. Check --base.")
    if len(best) > 1:
        raise ValueError(f"it holds several models like {model}: {', '.join(best)} Choose one with --strip-prefix.")
    return best[0]
