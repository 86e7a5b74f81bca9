"""Builds and calls Hugging Face models for the `yafsdp` command. The optional transformers is imported on demand."""

import inspect
import json
import sys
from difflib import get_close_matches
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_yafsdp.cli import limits
from lightning_yafsdp.deferred_init.dequantize import can_dequantize

_MAX_CONFIG_SIZE = 16 << 20  # bytes
_SDPA_WITHOUT_MASK = "fused_kernel"


def find_folder(name: str, patterns: list[str]) -> Path:
    """Return a path that exists as it is. For a name on the Hub, download the files that match."""
    if (path := Path(name).expanduser()).exists():
        return path
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # Its errors have no common base.
        cause = " ".join(str(error).split())[:300]
        raise ValueError(f"There is no file {name}, and the Hugging Face Hub gives no such model: {cause}") from None


def build(path: Path, overrides: dict[str, Any]) -> nn.Module:
    """Build the model that a config.json describes, dequantized and in fp32 on the meta device."""
    path = path / "config.json" if path.is_dir() else path
    entries = _read_config(path)
    try:
        import transformers
    except ImportError:
        raise ValueError("Reading a config.json needs transformers. Run: pip install 'transformers>=5'") from None
    model_type = entries.get("model_type")
    if not isinstance(model_type, str):
        raise ValueError(f'{path} has no "model_type", so it is not the config.json of a transformers model.')
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path} has the model_type {model_type!r}, which transformers {transformers.__version__} does not know. "
            "Upgrade it, or name a factory that builds the model."
            + _did_you_mean(model_type.lower(), list(transformers.CONFIG_MAPPING.keys()))
        )
    if entries.get("quantization_config") and not can_dequantize(entries):
        raise ValueError(
            f"{path} has a quantization_config that is neither FP8 in blocks nor MXFP4. Name the unquantized model. "
            "A plan takes --quantize."
        )
    entries.pop("quantization_config", None)
    config_class = transformers.CONFIG_MAPPING[model_type]
    _check_keys(overrides, entries, config_class)
    limits.check_entries(entries | overrides)
    try:
        if "num_hidden_layers" in overrides and (types := entries.get("layer_types")):
            entries["layer_types"] = list(islice(cycle(types), overrides["num_hidden_layers"]))
        config = config_class.from_dict(entries | overrides)
        config.dtype = torch.float32
        with torch.device("meta"), limits.counting_modules():
            return _architecture(config)(config)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"Could not build a model from {path}: {type(error).__name__}: {cause}") from error


def is_model(module: nn.Module) -> bool:
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(module, transformers.PreTrainedModel)


def call(model: Any, tokens: torch.Tensor) -> Any:
    """Run the forward pass as in training, without a key-value cache. Only a language model gets labels."""
    options = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    if model.can_generate() or type(model).__name__ in _language_models(model.config):
        return model(input_ids=tokens, labels=tokens, **options)
    return model(input_ids=tokens, **options)[0].float().mean()


def check_takes_tokens(model: Any) -> None:
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"{type(model).__name__} takes {model.main_input_name}, and not token ids. Name a factory that returns "
            "(module, loss)."
        )


def use_fused_attention(root: nn.Module) -> None:
    """Stop transformers from building an attention mask that a real run would not have.

    On fake tensors, transformers cannot check that nothing is padded. It would build a mask of length x length, and
    repeat the key-value heads because of that mask. It builds no mask for an attention function that has no registered
    mask function, so SDPA is registered again under another name.
    """
    for model in filter(is_model, root.modules()):
        from transformers import AttentionInterface

        config: Any = model.config
        if config._attn_implementation == "sdpa" and getattr(model, "_supports_attention_backend", False):
            AttentionInterface.register(_SDPA_WITHOUT_MASK, AttentionInterface()["sdpa"])
            config._attn_implementation = _SDPA_WITHOUT_MASK


def _read_config(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_CONFIG_SIZE or path.suffix == ".py":
            raise ValueError(f"{path} is not a config.json. To use a factory in a Python file, write file.py:name.")
        entries = json.loads(path.read_bytes())  # Given bytes, json detects UTF-8, UTF-16 and UTF-32.
    except OSError as error:
        raise ValueError(f"Could not read {path}: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}."
        ) from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text in UTF-8. Save it as UTF-8.") from None
    if not isinstance(entries, dict):
        raise ValueError(f"{path} holds a JSON {type(entries).__name__}, but a config.json must hold an object.")
    return entries


def _check_keys(overrides: dict[str, Any], entries: dict[str, Any], config_class: type) -> None:
    """Reject unknown keys. transformers accepts any key, so a typo would go unnoticed."""
    known = [*entries, *inspect.signature(config_class).parameters]
    for key in overrides:
        if key not in known:
            raise ValueError(f"--set {key}: a {config_class.__name__} has no such entry.{_did_you_mean(key, known)}")


def _did_you_mean(word: str, known: list[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, known, n=1))


def _architecture(config: Any) -> Any:
    """Return the class that the config names. Without one, or with an outdated name, it is the language model."""
    import transformers

    candidates = _language_models(config)
    for name in config.architectures or ():
        if (own := candidates.get(name) or getattr(transformers, name, None)) is not None:
            return own
        if not name.endswith(("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration")):
            raise ValueError(f"transformers has no class {name}. Name a factory that builds it.")
    # The causal language model of an encoder-decoder is its decoder alone.
    if config.is_encoder_decoder and type(config) not in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        candidates = {}
    if not candidates:
        raise ValueError(f"{config.model_type} is not a language model. Name a factory that returns (module, loss).")
    return next(iter(candidates.values()))


def _language_models(config: Any) -> dict[str, Any]:
    import transformers as hf

    mappings = hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, hf.MODEL_FOR_MASKED_LM_MAPPING, hf.MODEL_FOR_CAUSAL_LM_MAPPING
    classes: Any = (mapping[type(config)] for mapping in mappings if type(config) in mapping)
    return {cls.__name__: cls for cls in classes}
