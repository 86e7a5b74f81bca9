"""Models of transformers, which is imported only for them."""

import inspect
import json
import sys
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from torch import nn

_LARGEST_CONFIG = 16 << 20  # bytes
_ATTENTION = "fused_kernel"


def build(path: Path, changes: dict[str, Any]) -> nn.Module:
    path = path / "config.json" if path.is_dir() else path
    entries = _read(path)
    try:
        import transformers
    except ImportError:
        raise ValueError("Reading a config.json needs transformers. Run: pip install 'transformers>=5'") from None
    kind = entries.get("model_type")
    if not isinstance(kind, str):
        raise ValueError(f'{path} has no "model_type", so it is not the config.json of a transformers model.')
    if kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path} has the model_type {kind!r}, which transformers {transformers.__version__} does not know. "
            "Upgrade it, or name a factory that builds the model."
            + _did_you_mean(kind.lower(), list(transformers.CONFIG_MAPPING.keys()))
        )
    if entries.get("quantization_config"):
        raise ValueError(f"{path} has a quantization_config, and quantized weights cannot be sharded. Remove it.")
    config_class = transformers.CONFIG_MAPPING[kind]
    _check_keys(changes, entries, config_class)
    try:
        config = config_class.from_dict(entries | changes)
        with torch.device("meta"):
            return _auto_class(config).from_config(config, dtype=torch.float32)
    except Exception as error:
        raise ValueError(f"Could not build a model from {path}: {type(error).__name__}: {error}") from error


def is_model(module: nn.Module) -> bool:
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(module, transformers.PreTrainedModel)


def call(model: Any, tokens: torch.Tensor) -> Any:
    takes_cache = "use_cache" in inspect.signature(model.forward).parameters
    return model(input_ids=tokens, labels=tokens, **{"use_cache": False} if takes_cache else {})


def use_fused_attention(root: nn.Module) -> None:
    """On fake tensors transformers cannot see that nothing is padded. It would build a mask of length x length, and
    repeat the key-value heads to go with it. An attention function without a mask function of its own gets no mask."""
    for model in filter(is_model, root.modules()):
        from transformers import AttentionInterface

        config: Any = model.config
        if config._attn_implementation == "sdpa" and getattr(model, "_supports_attention_backend", False):
            AttentionInterface.register(_ATTENTION, AttentionInterface()["sdpa"])
            config._attn_implementation = _ATTENTION


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _LARGEST_CONFIG or path.suffix == ".py":
            raise ValueError(f"{path} is not a config.json. To use a factory in a Python file, write file.py:name.")
        entries = json.loads(path.read_bytes())  # From bytes, json tells the Unicode encodings apart.
    except OSError as error:
        raise ValueError(f"Could not read {path}: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}."
        ) from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text in UTF-8, as a config.json is.") from None
    if not isinstance(entries, dict):
        raise ValueError(f"{path} holds a JSON {type(entries).__name__}, where a config.json holds an object.")
    return entries


def _check_keys(changes: dict[str, Any], entries: dict[str, Any], config_class: type) -> None:
    """transformers accepts any key, so a slip would go unnoticed."""
    known = [*entries, *inspect.signature(config_class).parameters]
    for key in changes:
        if key not in known:
            raise ValueError(f"--set {key}: a {config_class.__name__} has no such entry.{_did_you_mean(key, known)}")


def _did_you_mean(word: str, known: list[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, known, n=1))


def _auto_class(config: Any) -> Any:
    """The kind of language model that the config names among its architectures, or else the first that it can be."""
    import transformers as hf

    kinds = [
        (auto, getattr(mapping[type(config)], "__name__", None))
        for auto, mapping in (
            (hf.AutoModelForSeq2SeqLM, hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),
            (hf.AutoModelForMaskedLM, hf.MODEL_FOR_MASKED_LM_MAPPING),
            (hf.AutoModelForCausalLM, hf.MODEL_FOR_CAUSAL_LM_MAPPING),
        )
        if type(config) in mapping
    ]
    if not kinds:
        raise ValueError(f"{config.model_type} is not a language model. Name a factory that returns (module, loss).")
    return next((auto for auto, name in kinds if name in (config.architectures or ())), kinds[0][0])
