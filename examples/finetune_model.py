"""A Hugging Face causal language model as a LightningModule, trained in full or through LoRA adapters."""

from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from torchmetrics.text import Perplexity
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations import replace_with_bnb_linear
from transformers.quantizers.base import get_keys_to_not_convert

from lightning_yafsdp import YaFSDPStrategy, load_pretrained
from llama import next_token_loss
from memory import PeakMemory
from recipe import adamw_with_cosine_decay


def load_model(folder: Path, trainer: L.Trainer, lora_rank: int | None, quantize: bool = False) -> nn.Module:
    model: Any
    four_bits = _nf4(torch.float32 if trainer.precision == "32-true" else torch.bfloat16) if quantize else None
    if isinstance(trainer.strategy, YaFSDPStrategy):
        # Nothing is read yet. When the run starts, each rank reads its own ranges of the files.
        with trainer.init_module(empty_init=True):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
            if four_bits:  # Each weight is quantized as it is read.
                replace_with_bnb_linear(model, get_keys_to_not_convert(model), four_bits)
                model.is_loaded_in_4bit = True  # peft asks for this.
            load_pretrained(model, folder)
    else:
        more = {"quantization_config": four_bits, "device_map": "cpu"} if four_bits else {}
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **more)
    if lora_rank:
        # The adapters are small, so they are built unsharded. The seed initializes them equally in all strategies.
        torch.manual_seed(torch.initial_seed())
        config = LoraConfig(task_type="CAUSAL_LM", r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear")
        model = get_peft_model(model, config)
    return model.train()


def _nf4(dtype: torch.dtype) -> BitsAndBytesConfig:
    """The format of the QLoRA paper: NF4, with quantized scales."""
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


class FineTune(L.LightningModule):
    """Trains a causal language model. A run resumes only from a checkpoint with the same `run_settings`."""

    def __init__(
        self, model: nn.Module, learning_rate: float, run_settings: dict[str, Any], memory: PeakMemory
    ) -> None:
        super().__init__()
        self.model, self.learning_rate, self.run_settings, self.memory = model, learning_rate, run_settings, memory
        self.perplexity = Perplexity()
        # An adapter's checkpoint leaves out the frozen weights, which come from the pretrained files again.
        self.strict_loading = not isinstance(model, PeftModel)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, use_cache=False).logits

    def training_step(self, batch: Tensor) -> Tensor:
        loss = next_token_loss(self(batch[:, :-1]), batch[:, 1:])
        self.log("train_loss", loss, prog_bar=True)
        self.log("peak_mb", self.memory.read(self.device) / 1e6, prog_bar=True)
        return loss

    def validation_step(self, batch: Tensor) -> None:
        logits, targets = self(batch[:, :-1]).float(), batch[:, 1:]
        self.perplexity.update(logits, targets)
        self.log("val_loss", next_token_loss(logits, targets), prog_bar=True, sync_dist=True)
        self.log("val_perplexity", self.perplexity, prog_bar=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["recipe"] = self.run_settings
        if isinstance(self.model, PeftModel):
            trained = {name for name, parameter in self.named_parameters() if parameter.requires_grad}
            checkpoint["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if key in trained}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("recipe", {})
        changed = [
            f"{key} was {saved.get(key)}, not {now}" for key, now in self.run_settings.items() if saved.get(key) != now
        ]
        if changed:
            raise ValueError(
                f"{self.trainer.ckpt_path} is from another run: {'; '.join(changed)}. Repeat that run's arguments to "
                "resume it, or give another --output to start a new run."
            )

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return adamw_with_cosine_decay(self, self.learning_rate, weight_decay=0.0)
