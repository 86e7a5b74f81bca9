"""Exports the adapters of a peft run, as a peft folder or merged into their base.

A checkpoint has the adapters' weights, but not their settings. With those, peft builds the adapted model on the meta
device. That model knows which weights belong in the folder, and each of its layers can merge itself.
"""

import copy
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_yafsdp.checkpoint.export import Weight, Weights
from lightning_yafsdp.cli.base_model import BaseModel, find_prefix
from lightning_yafsdp.deferred_init.module_tensors import format_names, group_ties
from lightning_yafsdp.deferred_init.sources import is_quantized, quantized_error
from lightning_yafsdp.deferred_init.stored_tensor import JoinedTensor, StoredTensor

_WRAPPED = "base_model.model."  # A PeftModel puts this before the names of its model.
_LORA = re.compile(r"(?P<layer>.*)\.lora_(?:embedding_)?A\.(?P<adapter>[^.]+)(?:\.weight)?")
_OTHER_ADAPTER = re.compile(r"\.base_model\..*\.(base_layer|default)\.|\.prompt_encoder\.default\.")
_TRAINED_COPY = re.compile(r"(?P<layer>.*)\.modules_to_save\.")


def has_adapters(keys: Mapping[str, Any]) -> bool:
    return any(_LORA.fullmatch(key) or _OTHER_ADAPTER.search(f".{key}.") for key in keys)


class Adapters:
    """The adapters among the saved weights. It changes the base's module."""

    def __init__(
        self, saved: Mapping[str, Weight | None], base: BaseModel, *, alpha: float | None, config: Path | None
    ) -> None:
        import peft

        self._base, self._plain, own = base, base.module.state_dict(keep_vars=True), type(base.module)
        if any(".prompt_encoder." in f".{key}" for key in saved):
            raise ValueError("peft computes a learned prompt as it saves it. Load the checkpoint, and save with peft.")
        names = {match["adapter"] for key in saved if (match := _LORA.fullmatch(key))} or {"default"}
        if len(names) > 1:
            raise ValueError(f"it has several adapters, {', '.join(sorted(names))}, and only one can be exported.")
        (self._name,) = names
        self.config: Any = _lora_config(saved, base, alpha) if config is None else _read_config(config)
        if base.module.can_generate() and self.config.task_type is None:  # AutoPeftModel finds the class by it.
            self.config.task_type = "SEQ_2_SEQ_LM" if base.module.config.is_encoder_decoder else "CAUSAL_LM"
        try:
            with torch.device("meta"):
                self._model: Any = peft.get_peft_model(base.module, self.config, self._name)
        except (TypeError, ValueError) as error:
            raise ValueError(f"peft cannot adapt {base.name} with these settings: {error}") from error
        self.config.base_model_name_or_path, self.config.inference_mode = base.name, True
        if self.config.task_type is None:
            self.config.auto_mapping = {"base_model_class": own.__name__, "parent_library": own.__module__}

        self._state = {k.removeprefix(_WRAPPED): t for k, t in self._model.state_dict(keep_vars=True).items()}
        trained = {key for key, tensor in self._state.items() if tensor.requires_grad}
        prefix = find_prefix(saved, trained, f"the adapters of {base.name}")
        self._saved = {key.removeprefix(prefix): weight for key, weight in saved.items() if key.startswith(prefix)}
        base.left_out = [key for key in saved if not key.startswith(prefix)]
        found = {key for key in self._saved if f".{self._name}." in f"{key}."}
        if differing := sorted((trained - self._saved.keys()) | (found - self._state.keys())):
            raise ValueError(
                f"its adapters differ from those that the settings give, in {format_names(differing, 8)}. Pass the "
                "run's own settings with --adapter-config."
            )
        for key in trained:
            base.checked(key, self._saved[key], self._state[key])

    def weights(self) -> Weights:
        """The contents of adapter_model.safetensors."""
        from peft import get_peft_model_state_dict

        state = {_WRAPPED + key: self._state[key] for key in self._saved if key in self._state}
        keys = {tensor: key.removeprefix(_WRAPPED) for key, tensor in state.items()}
        chosen = get_peft_model_state_dict(self._model, state, self._name, save_embedding_layers=False)
        self._check_base_is_unchanged(set(chosen.values()))
        return {name: self._base.checked(name, self._saved[keys[tensor]], tensor) for name, tensor in chosen.items()}

    def _check_base_is_unchanged(self, exported: set[torch.Tensor]) -> None:
        """A user may have trained some of the base's weights too, such as its norms."""
        saved = {tensor: self._plain_saved(keys) for keys, tensor in group_ties(self._state) if tensor not in exported}
        changed = []
        for key, tensor in self._plain.items():
            if (weight := saved.get(tensor)) is not None and key in self._files:
                ours, theirs = weight.read(), self._files[key].read_all()
                if not torch.equal(ours, theirs.to(ours.dtype)):
                    changed.append(key)
        if changed:
            raise ValueError(
                f"these weights differ from those of {self._base.name}, and adapters would leave them out: "
                f"{format_names(changed, 8)}. Use --merge. If peft has trained them as biases, use --adapter-config."
            )

    @cached_property
    def _files(self) -> dict[str, StoredTensor]:
        files = self._base.stored_weights(self._plain)
        if quantized := [key for key, stored in files.items() if is_quantized(stored, self._plain[key])]:
            raise quantized_error(f"{self._base.name} holds", quantized)
        return files

    def _plain_saved(self, keys: list[str]) -> Weight | None:
        """The saved tensor that has one of these names, unless it is quantized."""
        plain = (key for key in keys if self._saved.keys().isdisjoint((f"{key}.absmax", f"{key}_scale_inv")))
        return next(filter(None, map(self._saved.get, plain)), None)

    def merged(self) -> Weights:
        """The weights of the plain model. Those that the checkpoint lacks, or has quantized, come from the base."""
        from peft.tuners.tuners_utils import BaseTunerLayer

        sources = {tensor: self._source(keys, tensor) for keys, tensor in group_ties(self._state)}
        layers = (module for module in self._model.modules() if isinstance(module, BaseTunerLayer))
        merging: Any = {p: (layer, key) for layer in layers for key, p in _adapted_parameters(layer).items()}
        weights = {}
        for keys, tensor in group_ties(self._plain):
            if tensor in merging and len(keys) > 1:
                raise ValueError(f"{' and '.join(keys)} are tied, so an adapter cannot be merged into one of them.")
            weight = sources[tensor]
            if tensor in merging:
                weight = Weight(weight.shape, weight.dtype, partial(_merge, sources, *merging[tensor]))
            for key in keys:  # The original of a module in `modules_to_save` is not used.
                layer, _, name = key.rpartition(".")
                trained = self._state.get(f"{layer}.modules_to_save.{self._name}.{name}")
                weights[key] = weight if trained is None else sources[trained]
        return weights

    def _source(self, keys: list[str], tensor: torch.Tensor) -> Weight:
        if (weight := self._plain_saved(keys)) is not None:
            return self._base.checked(keys[0], weight, tensor)
        for key, plain in self._plain.items():
            if plain is tensor and (stored := self._files.get(key)):
                return self._base.checked(key, _as_weight(stored), tensor)
        raise ValueError(f"neither it nor the safetensors files of {self._base.name} have {keys[0]}.")


def _as_weight(stored: StoredTensor) -> Weight:
    """Stacked experts are read one matrix at a time, and keep the dtype of the files, as the other weights do."""
    parts = stored.parts if isinstance(stored, JoinedTensor) else (stored,)
    dtype = reduce(torch.promote_types, (part.dtype for part in parts))
    return Weight(stored.shape, dtype, lambda: (part.read_all().flatten().to(dtype) for part in parts))


def _adapted_parameters(layer: Any) -> dict[str, torch.Tensor]:
    """peft wraps stacked experts once for each parameter, and each of those layers merges only its own."""
    own = getattr(layer, "parameter_name", None)
    return {key: param for key, param in layer.get_base_layer().named_parameters() if own in (None, key)}


def _merge(sources: dict[torch.Tensor, Weight], layer: Any, key: str) -> Iterator[torch.Tensor]:
    """Merge a copy of one layer, in fp32."""
    values = {name: sources[tensor].read().float() for name, tensor in layer.state_dict(keep_vars=True).items()}
    layer = copy.deepcopy(layer)
    layer.load_state_dict(values, assign=True)
    with torch.no_grad():
        layer.merge()
    yield layer.get_base_layer().get_parameter(key).detach().flatten()


def _is_stacked(module: nn.Module) -> bool:
    return not isinstance(module, nn.Conv1d) and any(param.ndim == 3 for param in module.parameters(recurse=False))


def _read_config(path: Path) -> Any:
    from peft import PeftConfig

    path = path / "adapter_config.json" if path.is_dir() else path
    try:
        config = PeftConfig.from_peft_type(**PeftConfig.from_json_file(str(path)))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{path} is not an adapter_config.json as peft saves it: {error}") from None
    config.inference_mode = False
    if (initializer := getattr(config, "init_lora_weights", True)) not in (True, False, "gaussian"):
        raise ValueError(
            f"init_lora_weights={initializer!r} may have changed the base's weights, so the adapters do not fit the "
            "published ones. Load the checkpoint into the model, and save that with peft."
        )
    return config


def _lora_config(saved: Mapping[str, Weight | None], base: BaseModel, alpha: float | None) -> Any:
    """The shapes tell all of a plain LoRA run's settings but one."""
    from peft import LoraConfig

    ranks = {m["layer"]: weight.shape[0] for key, weight in saved.items() if weight and (m := _LORA.fullmatch(key))}
    if alpha is None or not ranks:
        raise ValueError(
            "it has the adapters' weights, but no checkpoint has their settings. For plain LoRA, pass --lora-alpha. "
            "Otherwise pass --adapter-config, with the folder that `peft_config.save_pretrained` writes."
        )
    prefix = find_prefix(ranks, dict(base.module.named_modules()), base.name)
    ranks = {layer.removeprefix(prefix): rank for layer, rank in ranks.items() if layer.startswith(prefix)}
    if stacked := [name for name, module in base.module.named_modules() if name in ranks and _is_stacked(module)]:
        raise ValueError(
            f"it adapts the stacked experts in {format_names(stacked)}, whose settings the shapes do not tell. Pass "
            "--adapter-config, with the folder that `peft_config.save_pretrained` writes."
        )
    ((rank, _),) = Counter(ranks.values()).most_common(1)
    copies = {m["layer"].removeprefix(prefix) for key in saved if (m := _TRAINED_COPY.match(key))}
    return LoraConfig(
        r=rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,  # type: ignore[arg-type]
        target_modules=sorted(ranks),
        rank_pattern={layer: own for layer, own in ranks.items() if own != rank},
        modules_to_save=sorted(copies) or None,
        use_dora=any(".lora_magnitude_vector." in key for key in saved),
    )
