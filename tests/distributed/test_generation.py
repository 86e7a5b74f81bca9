"""Passes without gradients keep layers gathered under `memory_budget`, and get one warning without it."""

import gc
from collections import Counter
from unittest import mock

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

import devices
from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.engine.weight_buffers import WeightBuffers
from lightning_yafsdp.plan.budget import least_budget
from lightning_yafsdp.trainer.strategy import runtime_of
from llama import Llama, next_token_loss
from parity_suite import logged_warnings, quiet_trainer
from ranks import rank, run_ranks

STEPS, TOKENS = 4, 10


class Generates(L.LightningModule):
    """Rank 1 generates one token more. `phase` tells what the all-gathers are for."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.llama, self.phase = Llama("tiny"), None

    def training_step(self, tokens):
        self.phase, sample = ("generating", self.global_step), tokens[:1, :2]
        with torch.no_grad():
            for _ in range(TOKENS + rank()):
                sample = torch.cat([sample, self.llama(sample)[:, -1:].argmax(-1)], 1)
        self.phase = "training", self.global_step
        return next_token_loss(self.llama(tokens), tokens) + next_token_loss(self.llama(sample), sample)

    def validation_step(self, tokens):
        self.phase = "validating"
        self.llama(tokens[:1])

    def on_train_end(self):
        if isinstance(strategy := self.trainer.strategy, YaFSDPStrategy):
            self.budget = runtime_of(strategy).engine.budget

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(strategy, steps=STEPS):
    module, counts, all_gather = Generates(), Counter(), WeightBuffers.all_gather
    tokens = torch.randint(256, (steps, 8, 64), generator=torch.Generator().manual_seed(rank()))
    data = DataLoader(list(tokens), batch_size=None)

    def counted(*arguments):
        counts[module.phase] += 1
        all_gather(*arguments)

    with mock.patch.object(WeightBuffers, "all_gather", counted), logged_warnings() as messages:
        quiet_trainer(strategy).fit(module, data, data)
    return module, counts, messages


@pytest.mark.slow
@pytest.mark.any_device
def test_generation_and_validation_use_the_memory_that_activations_leave():
    def work():
        profile = train(YaFSDPStrategy(memory_budget="1GB"), 3)[0].budget.profile
        budget = least_budget(profile.peak(2, 0))
        gc.collect()
        if devices.ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        module, counts, messages = train(YaFSDPStrategy(memory_budget=budget))
        assert not devices.ON_GPU or torch.cuda.max_memory_allocated() <= budget
        assert messages == [] and module.budget.choice.kept < 2
        torch.testing.assert_close(module.state_dict(), train("ddp")[0].state_dict(), rtol=1e-4, atol=1e-5)
        return counts

    counts = run_ranks(work)[0]
    # The first step is measured with every layer resharded. The later ones gather each layer in two passes.
    assert counts["generating", 0] > 3 * TOKENS and counts["generating", STEPS - 1] <= 9
    assert counts["validating"] <= 10  # Its first batch is measured.


def test_without_a_budget_one_warning_names_the_option():
    def work():
        return train(YaFSDPStrategy(), 2)[2], train(YaFSDPStrategy(zero_stage=2), 1)[2]

    ((warning,), in_zero_2), on_rank_1 = run_ranks(work)
    assert 'memory_budget="auto"' in warning and in_zero_2 == [] and on_rank_1 == ([], [])
