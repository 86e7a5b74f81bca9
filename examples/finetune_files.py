"""The inputs and outputs of finetune.py: finding the model, tokenizing the text, and exporting the result."""

import shutil
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from torch import Tensor, nn
from transformers import AutoConfig

from lightning_yafsdp.cli.main import main as yafsdp_command
from text_files import read_documents


def find_model(name: str) -> Path:
    """Return the folder with a model's config, tokenizer and safetensors files, and download it if necessary."""
    folder = Path(name).expanduser()
    if not folder.exists():
        try:
            patterns = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
            folder = Path(snapshot_download(name, allow_patterns=patterns))
        except (OSError, ValueError) as error:
            raise ValueError(f"{name} is neither a folder nor a model on the Hugging Face Hub: {error}") from None
    if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
        raise ValueError(f"{folder} lacks config.json or .safetensors files. Give a folder that save_pretrained wrote.")
    return folder


def read_tokens(path: str, tokenizer: Any, field: str, encoding: str) -> Tensor:
    """Return the documents as one stream, each between the model's start token (if it uses one) and its end token."""
    documents = read_documents(
        path,
        field=field,
        encoding=encoding,
        render_chat=lambda chat: tokenizer.apply_chat_template(chat, tokenize=False),
    )
    start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def add_start_and_end(tokens: list[int]) -> list[int]:
        # A chat template writes these tokens itself.
        return (start if tokens[:1] != start else []) + tokens + (end if tokens[-1:] != end else [])

    pieces = []
    for first in range(0, len(documents), 1000):
        batch = tokenizer(documents[first : first + 1000], add_special_tokens=False, verbose=False).input_ids
        pieces.append(torch.tensor(list(chain.from_iterable(map(add_start_and_end, batch))), dtype=torch.int32))
    return torch.cat(pieces)


def export(model: nn.Module, name: str, source: Path, checkpoint: Path, folder: Path) -> None:
    """Write the checkpoint's weights as a folder that `from_pretrained` opens. The model's own shards are not read.

    `name` is the pretrained model as the user gave it, and `source` the folder with its files.
    """
    if isinstance(model, PeftModel):
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)["state_dict"]
        model.peft_config["default"].base_model_name_or_path = name
        adapters = {key.removeprefix("model."): value for key, value in saved.items()}
        model.save_pretrained(str(folder), state_dict=adapters, save_embedding_layers=False)
        return
    # The weights were trained in fp32, and `from_pretrained` would round them to the dtype in the config.
    AutoConfig.from_pretrained(source, dtype=torch.float32).save_pretrained(folder)
    if (source / "generation_config.json").exists():
        shutil.copyfile(source / "generation_config.json", folder / "generation_config.json")
    yafsdp_command(["export", str(checkpoint), str(folder), "--strip-prefix", "model"])
