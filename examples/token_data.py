"""Cut a stream of tokens into batches, in an order that a resumed run continues."""

from collections.abc import Iterator

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from text_files import TextError


class Windows(Dataset):
    """Runs of `length + 1` tokens: `length` inputs, and as many targets one place later."""

    def __init__(self, tokens: Tensor, length: int) -> None:
        self.windows = tokens.unfold(0, length + 1, length)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int | Tensor) -> Tensor:
        return self.windows[index].long()


class TrainingBatches:
    """One rank's batches for the whole run: shuffled passes over the windows, as many as `max_steps` needs.

    Lightning keeps `state_dict` in its checkpoints. It counts the windows that all ranks together have used, so a run
    that resumes on another number of ranks also goes on where it stopped.
    """

    def __init__(self, windows: Windows, batch_size: int, trainer: L.Trainer, seed: int) -> None:
        if trainer.max_steps < 0:
            raise ValueError("The examples count steps, not epochs. Set the Trainer's max_steps.")
        self.windows, self.batch_size, self.seed = windows, batch_size, seed
        self.rank, self.world_size = trainer.global_rank, trainer.world_size
        self.count = trainer.max_steps * trainer.accumulate_grad_batches
        self.used = 0

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Tensor]:
        orders: dict[int, Tensor] = {}
        for _ in range(self.count):
            first = self.used + self.rank * self.batch_size
            places = [divmod(place, len(self.windows)) for place in range(first, first + self.batch_size)]
            orders = {lap: orders[lap] if lap in orders else self._order(lap) for lap in {lap for lap, _ in places}}
            self.used += self.batch_size * self.world_size
            yield self.windows[torch.stack([orders[lap][index] for lap, index in places])]

    def _order(self, lap: int) -> Tensor:
        return torch.randperm(len(self.windows), generator=torch.Generator().manual_seed(self.seed + lap))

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
                f"validation_share={validation_share} is not a share. Give one between 0 and 1, like 0.05."
            )
        window = sequence_length + 1
        if len(tokens) < 2 * window:
            raise TextError(
                f"{source} is too short: it has {len(tokens)} tokens, and sequence_length={sequence_length} needs "
                f"{2 * window}, half to train and half to validate. Give more text, or a shorter sequence length."
            )
        held_out = min(max(window, round(validation_share * len(tokens))), len(tokens) - window)
        self.training = Windows(tokens[:-held_out], sequence_length)
        self.validation = Windows(tokens[-held_out:], sequence_length)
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
