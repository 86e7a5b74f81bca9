"""Splits a stream of tokens into samples and batches, in an order that a resumed run continues."""

from collections.abc import Iterator
from functools import lru_cache

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from text_files import TextError


class Samples(Dataset):
    """Samples of `length + 1` consecutive tokens: `length` inputs, and the targets, which are shifted by one."""

    def __init__(self, tokens: Tensor, length: int) -> None:
        self.samples = tokens.unfold(0, length + 1, length)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int | Tensor) -> Tensor:
        return self.samples[index].long()


class TrainingBatches:
    """One rank's batches for the entire run: shuffled epochs over the samples, as many as `max_steps` needs.

    Lightning keeps `state_dict` in its checkpoints. It counts the samples that all ranks together have used, so a run
    that resumes on another number of ranks also continues where it stopped.
    """

    def __init__(self, samples: Samples, batch_size: int, trainer: L.Trainer, seed: int) -> None:
        if trainer.max_steps < 0:
            raise ValueError("The examples count steps, not epochs. Set the Trainer's max_steps.")
        self.samples, self.batch_size, self.seed = samples, batch_size, seed
        self.rank, self.world_size = trainer.global_rank, trainer.world_size
        self.count = trainer.max_steps * trainer.accumulate_grad_batches
        self.used = 0

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Tensor]:
        order = lru_cache(maxsize=1)(self._order)  # The epochs only increase, so one cached order is enough.
        for _ in range(self.count):
            first = self.used + self.rank * self.batch_size
            positions = [divmod(position, len(self.samples)) for position in range(first, first + self.batch_size)]
            self.used += self.batch_size * self.world_size
            yield self.samples[torch.stack([order(epoch)[index] for epoch, index in positions])]

    def _order(self, epoch: int) -> Tensor:
        return torch.randperm(len(self.samples), generator=torch.Generator().manual_seed(self.seed + epoch))

    def state_dict(self) -> dict[str, int]:
        return {"used": self.used}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.used = state["used"]


class TokenData(L.LightningDataModule):
    """Trains on the start of a stream of tokens, and evaluates on its end. `source` names the text in errors."""

    def __init__(
        self, tokens: Tensor, source: str, sequence_length: int, batch_size: int, validation_share: float, seed: int
    ) -> None:
        super().__init__()
        if sequence_length < 1 or batch_size < 1:
            raise ValueError(f"sequence_length={sequence_length} and batch_size={batch_size} must both be 1 or more.")
        if not 0 < validation_share < 1:
            raise ValueError(
                f"validation_share={validation_share} is not a fraction. Give one between 0 and 1, like 0.05."
            )
        sample_length = sequence_length + 1
        if len(tokens) < 2 * sample_length:
            raise TextError(
                f"{source} is too short: it has {len(tokens)} tokens, and sequence_length={sequence_length} needs "
                f"{2 * sample_length}, half to train and half to validate. "
                "Give more text, or a shorter sequence length."
            )
        held_out = min(max(sample_length, round(validation_share * len(tokens))), len(tokens) - sample_length)
        self.training = Samples(tokens[:-held_out], sequence_length)
        self.validation = Samples(tokens[-held_out:], sequence_length)
        self.batch_size, self.seed = batch_size, seed

    def train_dataloader(self) -> TrainingBatches:
        assert self.trainer is not None
        return TrainingBatches(self.training, self.batch_size, self.trainer, self.seed)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation, batch_size=self.batch_size)

    def test_dataloader(self) -> DataLoader:
        return self.val_dataloader()

    def predict_dataloader(self) -> DataLoader:
        return self.val_dataloader()
