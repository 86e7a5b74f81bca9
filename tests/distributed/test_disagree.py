"""Ranks that do different things are served with DDP's numbers, or told what each side was doing."""

import contextlib
import os

import pytest
import torch
import torchmetrics
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_yafsdp import YaFSDPStrategy
from ranks import make_trainer, rank, run_ranks
from small_runs import WIDTH, Model, SameBatch, Uneven, batches, rows, weights_after

pytestmark = pytest.mark.any_device


def both_ways(program, count):
    """`program(make)` gives the same under DDP, where `make(**args)` builds a Trainer."""

    def work():
        strategies = YaFSDPStrategy, lambda: DDPStrategy(find_unused_parameters=True)
        return [program(lambda make=make, **args: make_trainer(make(), **args)) for make in strategies]

    results = run_ranks(work, count)
    for ours, ddps in results:
        torch.testing.assert_close(ours, ddps)
    return [ours for ours, _ in results]


def message_of(action):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        action()
    return str(caught.value)


class Measured(Model):
    def __init__(self):
        super().__init__()
        self.logged, self.by_hand = torchmetrics.MeanMetric(), torchmetrics.SumMetric()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        for _ in range(1 + (rank() + batch_idx) % 3):  # like generation that stops at different lengths
            batch = self(batch)
        self.logged.update(batch.mean())
        self.by_hand.update(batch.sum())
        self.log("metric", self.logged, add_dataloader_idx=True, batch_size=1)
        self.log("plain", batch.mean(), sync_dist=True, batch_size=1)

    def on_validation_epoch_end(self):
        self.seen.append(self.by_hand.compute())
        self.by_hand.reset()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch, batch_idx):
        return self(batch)


@pytest.mark.slow("simulated")
@pytest.mark.parametrize("count", [2, 3])
def test_uneven_evaluation_with_metrics(count):
    def program(make):
        model, trainer = Measured(), make(max_epochs=2)
        loader = Uneven([3, 1, 5][rank()], seed=rank())
        trainer.fit(model, batches(12), loader)
        tested = trainer.test(model, [loader, Uneven(1 + rank())], verbose=False)
        predicted = trainer.predict(model, DataLoader(rows(7)))
        return model.seen, trainer.validate(model, loader, verbose=False), tested, predicted, model.state_dict()

    assert len({len(predicted) for _, _, _, predicted, _ in both_ways(program, count)}) == 2


class Nosy(Model):
    def __init__(self, reader):
        super().__init__()
        self.reader = reader

    def on_before_optimizer_step(self, optimizer):
        if rank() == self.reader:
            self.seen += [param.grad.abs().max() for param in self.parameters()]
            self.seen.append(sum((param.grad**2).sum() for param in self.parameters()))

    def sample(self):
        if rank() == self.reader:
            with torch.no_grad():
                self.seen += [self(rows(2).to(self.device)), self.blocks[2].linear.weight[3].clone()]

    on_train_start = on_train_epoch_end = on_validation_epoch_end = on_validation_end = on_train_end = sample
    on_fit_end = sample


@pytest.mark.slow("simulated")
@pytest.mark.parametrize("count, reader", [(2, 0), (3, 2)])
def test_one_rank_alone_reads_gradients_and_samples(count, reader):
    def program(make):
        model = Nosy(reader)
        make(max_epochs=2).fit(model, batches(12), batches(6))
        return model.seen, model.state_dict()

    assert [bool(seen) for seen, _ in both_ways(program, count)] == [index == reader for index in range(count)]


class Towers(Model):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        for index, block in enumerate(self.blocks):
            x = x if (index + rank() + self.global_step) % 3 == 0 else block(x)
        return self.experts[rank()](x)  # No rank uses the last.


def test_layers_that_only_some_ranks_run():
    def program(make):
        model = Towers()
        make(max_epochs=2).fit(model, batches())
        return model.state_dict()

    weights = both_ways(program, 3)[0]
    assert torch.equal(weights["experts.3.weight"], Towers().experts[3].weight)


class Retrying(Model):
    """Runs out of memory once in the third layer, and repeats the step."""

    def __init__(self, where, culprits):
        super().__init__()
        self.automatic_optimization = False
        self.armed, self.where, self.culprits = False, where, culprits
        self.blocks[1].linear.register_forward_hook(self.trap)

    def trap(self, module, args, output):
        if self.armed and self.where == "forward":
            self.run_out()
        elif self.armed:
            output.register_hook(self.run_out)

    def run_out(self, *_):
        raise torch.OutOfMemoryError("out of memory")

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        for armed in (batch_idx == 2 and rank() in self.culprits, False):
            self.armed = armed
            with contextlib.suppress(torch.OutOfMemoryError):
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                break
            self.seen.append("retried")
        optimizer.step()


def retry(count, where, culprits):
    model = Retrying(where, culprits)
    make_trainer(max_steps=5).fit(model, SameBatch())
    return model.seen, model.state_dict()


def test_the_step_after_a_caught_exception_is_right():
    count, everyone = 3, range(3)
    cases = [("forward", [0]), ("forward", [count - 1]), ("forward", everyone), ("backward", everyone)]
    for index, results in enumerate(run_ranks(lambda: [retry(count, *case) for case in cases], count)):
        for (_, culprits), (seen, weights) in zip(cases, results, strict=True):
            assert seen == ["retried"] * (index in culprits)
            torch.testing.assert_close(weights, weights_after(5))


@pytest.mark.parametrize("count, culprit", [(2, 0), (3, 1)])
def test_an_exception_caught_in_one_ranks_backward_stops_the_run(count, culprit):
    # Unchecked, since a failed run cuts its connections under the collectives that are still pending.
    for message in run_ranks(lambda: message_of(lambda: retry(count, "backward", [culprit])), count, checked=False):
        assert f"An exception was caught in the middle of rank {culprit}'s backward pass" in message


LONE_CALLS = {
    "calling save_checkpoint": lambda model: model.trainer.save_checkpoint("lone.ckpt"),
    "calling reduce, as `self.log(sync_dist=True)` does": lambda model: model.log("lone", 1.0, sync_dist=True),
    "calling all_gather": lambda model: model.all_gather(torch.ones(1)),
    "at a barrier": lambda model: model.trainer.strategy.barrier(),
    "writing to blocks.1.linear.weight": lambda model: model.blocks[1].linear.weight.data.mul_(2),
}


def test_a_call_that_needs_all_ranks_names_both_sides():
    def attempt(call):
        model = Model()
        model.on_train_batch_end = lambda *_: call(model) if rank() == 0 else None
        return message_of(lambda: make_trainer().fit(model, batches()))

    for messages, files in run_ranks(lambda: ([attempt(call) for call in LONE_CALLS.values()], os.listdir()), 3):
        for label, message in zip(LONE_CALLS, messages, strict=True):
            assert f"rank 0 is {label}" in message and "is starting a training step" in message
            assert "every rank must call it" in message
        assert not any("lone" in name for name in files)


def test_uneven_training_is_refused():
    messages = run_ranks(lambda: message_of(lambda: make_trainer().fit(Model(), Uneven(2 + rank()))))
    sides = "rank 0 is ending the last training batch, while rank 1 is starting a training step"
    assert all(sides in message for message in messages), messages


def tie(model):
    model.blocks[3].linear.weight = model.blocks[0].linear.weight


DIFFERENCES = {
    "blocks.2.linear.weight ((13, 5)": lambda model: setattr(model.blocks[2], "linear", nn.Linear(5, WIDTH)),
    "blocks.1.norm.weight ((13,), torch.float64": lambda model: model.blocks[1].double(),
    "blocks.0.linear.bias ((13,), torch.float32, frozen": lambda model: model.blocks[0].linear.bias.requires_grad_(
        False
    ),
    "blocks.3.linear.weight tied to blocks.0.linear.weight": tie,
    "blocks.4.weight": lambda model: model.blocks.append(nn.Linear(WIDTH, WIDTH)),
}


def test_models_that_differ_are_refused_by_their_first_difference():
    def attempt(change):
        model = Model()
        if rank() == 2:
            change(model)
        return message_of(lambda: make_trainer().fit(model, batches())), type(model.blocks[0].linear.weight)

    for results in run_ranks(lambda: [attempt(change) for change in DIFFERENCES.values()], 3):
        for difference, (message, kind) in zip(DIFFERENCES, results, strict=True):
            assert "The model differs between ranks" in message and f"rank 2 has {difference}" in message
            assert kind is nn.Parameter
