"""The Llama as an ordinary LightningModule that predicts bytes."""

import time
from contextlib import nullcontext

import lightning as L
import torch
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor
from torchmetrics.text import Perplexity

from lightning_yafsdp import YaFSDPStrategy
from llama import Llama, next_token_loss, shape_of
from recipe import ValidateAtEnd, adamw_with_cosine_decay

# A model with more parameters than this is built in `configure_model`, so that no rank needs a full copy of it.
DEFERRED_INIT_THRESHOLD = 500_000_000


class LanguageModel(L.LightningModule):
    """A Llama that learns to predict the next byte.

    Args:
        preset: The model's shape, from `llama.PRESETS`.
        depth: The number of transformer blocks. The default is the preset's.
        learning_rate: The peak learning rate of the schedule.
        weight_decay: AdamW's weight decay, which applies only to matrices.
        prompt: The start of the sample that is printed after training.
        sample_bytes: The number of bytes to generate. With 0, no sample is printed.
    """

    def __init__(
        self,
        preset: str = "tiny",
        depth: int | None = None,
        learning_rate: float = 3e-3,
        weight_decay: float = 0.1,
        prompt: str = "The ",
        sample_bytes: int = 120,
    ) -> None:
        super().__init__()
        if sample_bytes and not prompt:
            raise ValueError("The prompt is empty. Give at least one character, or sample_bytes=0 for no sample.")
        self.save_hyperparameters()
        if shape_of(preset, depth).parameter_count <= DEFERRED_INIT_THRESHOLD:
            self.llama = Llama(preset, depth)
        self.perplexity = Perplexity()
        self.last_step_began: float | None = None
        self.build_empty = False

    def setup(self, stage: str) -> None:
        # YaFSDP supports deferred initialization. DDP and `load_from_checkpoint` need materialized weights.
        self.build_empty = isinstance(self.trainer.strategy, YaFSDPStrategy)

    def configure_model(self) -> None:
        if not hasattr(self, "llama"):
            with self.trainer.init_module(empty_init=True) if self.build_empty else nullcontext():
                self.llama = Llama(self.hparams["preset"], self.hparams["depth"])

    def forward(self, tokens: Tensor) -> Tensor:
        return self.llama(tokens)

    def training_step(self, batch: Tensor) -> Tensor:
        now = time.perf_counter()
        if self.last_step_began is not None:
            tokens = batch[:, 1:].numel() * self.trainer.world_size
            self.log("tokens_per_second", tokens / (now - self.last_step_began), prog_bar=True)
        self.last_step_began = now
        loss = next_token_loss(self(batch[:, :-1]), batch[:, 1:])
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Tensor) -> None:
        self.last_step_began = None
        self.evaluate(batch, "val")

    def test_step(self, batch: Tensor) -> None:
        self.evaluate(batch, "test")

    def predict_step(self, batch: Tensor) -> Tensor:
        """Return the likeliest byte after each position."""
        return self(batch[:, :-1])[..., :256].argmax(-1)

    def evaluate(self, batch: Tensor, stage: str) -> None:
        logits, targets = self(batch[:, :-1]).float(), batch[:, 1:]
        self.perplexity.update(logits, targets)
        self.log(f"{stage}_loss", next_token_loss(logits, targets), prog_bar=True, sync_dist=True)
        self.log(f"{stage}_perplexity", self.perplexity, prog_bar=True)

    def on_train_end(self) -> None:
        if self.hparams["sample_bytes"]:
            # Every rank generates, because each holds a shard of every layer.
            with self.trainer.precision_plugin.forward_context():
                sample = self.generate(self.hparams["prompt"], self.hparams["sample_bytes"])
            self.trainer.print(f"\nSample: {sample!r}")

    @torch.no_grad()
    def generate(self, prompt: str, count: int, temperature: float = 0.7) -> str:
        generator = torch.Generator(self.device).manual_seed(0)
        tokens = torch.tensor([list(prompt.encode())], device=self.device)
        for _ in range(count):
            probabilities = (self(tokens)[:, -1, :256].float() / temperature).softmax(-1)
            tokens = torch.cat([tokens, torch.multinomial(probabilities, 1, generator=generator)], dim=1)
        return bytes(tokens[0].tolist()).decode(errors="replace")

    def configure_callbacks(self) -> L.Callback:
        return ValidateAtEnd()

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return adamw_with_cosine_decay(self, self.hparams["learning_rate"], self.hparams["weight_decay"])
