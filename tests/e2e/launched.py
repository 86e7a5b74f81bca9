"""A user's script: `launched.py PACKAGE START_METHOD`. It trains, saves, validates, then fails on rank 1."""

import importlib
import sys

import torch
from torch import nn

import lightning_yafsdp

package, start_method = sys.argv[1:]
L = importlib.import_module(package)
Strategy = lightning_yafsdp.pl.YaFSDPStrategy if package == "pytorch_lightning" else lightning_yafsdp.YaFSDPStrategy
DATA = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))


class Model(L.LightningModule):
    def __init__(self, fails=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.fails = nn.Sequential(*(nn.Linear(5, 5) for _ in range(3))), fails

    def training_step(self, batch, batch_idx):
        if self.fails and self.global_rank == 1 and batch_idx == 1:
            raise ArithmeticError("the first cause")
        return self.layers(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.layers(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def make_trainer(strategy):
    quiet = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    return L.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **quiet)


class Shares:
    """Each of two ranks gets half of every batch."""

    def __iter__(self):
        return iter(DATA[:, torch.distributed.get_rank() :: 2])


def main():
    trainer = make_trainer("yafsdp" if start_method == "popen" else Strategy(start_method=start_method))
    model = Model()
    trainer.fit(model, Shares())
    trainer.save_checkpoint("after.ckpt")
    if start_method != "spawn":  # Each launch costs the imports again.
        assert trainer.validate(model, Shares(), ckpt_path="best", verbose=False)[0]["loss"] > 0
    if trainer.is_global_zero:
        torch.save(model.state_dict(), "weights.pt")
    if start_method != "spawn":
        make_trainer(Strategy(start_method=start_method)).fit(Model(fails=True), Shares())


if __name__ == "__main__":
    main()
