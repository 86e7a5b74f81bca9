"""With 16-bit weights, a gradient is summed in fp32 over ranks, groups and batches, and rounded once."""

from unittest import mock

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.plan import costs
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.trainer.strategy import runtime_of
from parity_suite import quiet_trainer
from ranks import rank, run_ranks, world_size

pytestmark = pytest.mark.any_device

SHAPE, LAYERS, STEPS = (7, 43), 3, 3


class Weighs(nn.Module):
    """The gradient of its weight is its input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(SHAPE))

    def forward(self, x):
        return (self.weight * x).sum()


def local_gradient(batch, of_rank):
    """Integers that bf16 holds exactly, and whose sums fp32 does."""
    generator = torch.Generator().manual_seed(100 * batch + of_rank)
    return torch.randint(-255, 256, SHAPE, generator=generator).float()


def mean_over_ranks(batch):
    return sum(local_gradient(batch, each) for each in range(world_size())) / world_size()


class Summing(L.LightningModule):
    def __init__(self, set_to_none=True):
        super().__init__()
        self.layers, self.set_to_none, self.gradients = nn.ModuleList(Weighs() for _ in range(LAYERS)), set_to_none, []

    def training_step(self, batch):
        return sum(layer(batch) for layer in self.layers)

    def on_before_optimizer_step(self, optimizer):
        self.note_gradients()

    def note_gradients(self):
        self.gradients.append([torch.tensor(layer.weight.grad.tolist(), dtype=torch.float32) for layer in self.layers])

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=self.set_to_none)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def check(module, batches, expected, *, shard_size=None, precision="bf16-true", **arguments):
    """`expected` is given a step's means over ranks, one for each of its batches."""
    trainer = quiet_trainer(YaFSDPStrategy(shard_size=shard_size), precision=precision, **arguments)
    data = [local_gradient(batch, rank()) for batch in range(STEPS * batches)]
    trainer.fit(module, DataLoader(data, batch_size=None))
    dtype = module.layers[0].weight.dtype
    assert dtype.itemsize == 2 and len(module.gradients) == STEPS
    for step, gradients in enumerate(module.gradients):
        exact = expected(torch.stack([mean_over_ranks(step * batches + batch) for batch in range(batches)]))
        torch.testing.assert_close(gradients, [exact.to(dtype).float()] * LAYERS, rtol=0, atol=0)
    return module


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "shard_size"), [(2, 2), (4, 2), (4, 1)])
def test_the_mean_over_ranks_and_batches_is_rounded_once(ranks, shard_size):
    def work():
        for batches in (1, 4):
            for set_to_none in (True, False):
                arguments = {"shard_size": shard_size, "accumulate_grad_batches": batches}
                check(Summing(set_to_none), batches, lambda means: means.mean(0), **arguments)
        check(Summing(), 4, lambda means: means.mean(0), **arguments, precision="16-true")

    run_ranks(work, ranks)


@pytest.mark.parametrize("within_node", [True, False])
def test_a_gradient_that_moves_in_parts_has_the_same_sum(within_node):
    def work():
        with (
            mock.patch.object(costs, "staging_limit", lambda _: 1),
            mock.patch.object(Mesh, "shards_within_node", within_node),
            mock.patch("lightning_yafsdp.plan.layout._with_fp32_gradients", lambda units, **_: units),
        ):
            for batches in (1, 2):
                check(Summing(), batches, lambda means: means.mean(0), accumulate_grad_batches=batches)

    run_ranks(work)


class CallsTwice(Summing):
    """The sum of the two gradients has more digits than a 16-bit buffer holds."""

    def training_step(self, batch):
        return sum(layer(x) for layer in self.layers for x in (batch, torch.full_like(batch, 0.25 * rank())))

    def on_train_end(self):
        self.dtypes = {flat.grad_dtype for flat in runtime_of(self.trainer.strategy).engine.state.flats}


def test_a_buffer_is_widened_before_a_second_gradient_is_added_to_it():
    def work():
        return check(CallsTwice(), 1, lambda means: means[0] + 0.125).dtypes

    assert run_ranks(work) == [{torch.float32}] * 2


def test_nothing_is_rounded_if_one_rank_alone_has_a_second_gradient():
    class OnOneRank(Summing):
        def training_step(self, batch):
            inputs = (batch, torch.full_like(batch, 0.25))[: 1 + rank()]
            return sum(layer(x) for layer in self.layers for x in inputs)

    def work():
        module, data = OnOneRank(), DataLoader([local_gradient(0, rank())] * STEPS, batch_size=None)
        quiet_trainer(YaFSDPStrategy(param_dtype="bfloat16")).fit(module, data)
        torch.testing.assert_close(module.gradients, [[mean_over_ranks(0) + 0.125] * LAYERS] * STEPS, rtol=0, atol=0)

    run_ranks(work)


class ClearsBetweenBatches(Summing):
    def on_train_batch_end(self, outputs, batch, index):
        if index % 4 == 1:
            for layer in self.layers:
                layer.weight.grad.zero_()


class SkipsTheLastBatch(Summing):
    """So the average across groups comes after the layers' last reduces."""

    def __init__(self):
        super().__init__()
        self.other = nn.Parameter(torch.zeros(1))

    def training_step(self, batch, index):
        return self.other.sum() if index % 4 == 3 else super().training_step(batch)


class AccumulatesByHand(Summing):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def on_before_optimizer_step(self, optimizer):
        pass

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch))
        if index % 4 == 3:
            self.note_gradients()
            self.optimizers().step()
            self.optimizers().zero_grad()


@pytest.mark.parametrize("shard_size", [1, 2])
def test_other_ways_to_accumulate(shard_size):
    def work():
        options = {"shard_size": shard_size, "accumulate_grad_batches": 4}
        check(ClearsBetweenBatches(), 4, lambda means: means[2:].sum(0) / 4, **options)
        check(SkipsTheLastBatch(), 4, lambda means: means[:3].sum(0) / 4, **options)
        # Nothing tells the first pass that more will follow, so it is rounded by itself.
        check(AccumulatesByHand(), 4, lambda means: means[0].bfloat16() + means[1:].sum(0), shard_size=shard_size)

    run_ranks(work)


class StartsFromItsOwnGradient(Summing):
    """Each rank assigns another one after the optimizer's step, and backward adds to it."""

    def on_before_backward(self, loss):
        for layer in self.layers:
            layer.weight.grad = torch.full(SHAPE, 8 * rank(), dtype=layer.weight.dtype, device=self.device)


def test_an_assigned_gradient_is_averaged_across_groups_too():
    run_ranks(lambda: check(StartsFromItsOwnGradient(), 1, lambda means: 4 + means[0], shard_size=1) and None)


def test_a_run_that_does_not_accumulate_keeps_no_fp32_sums():
    class Looks(Summing):
        def on_train_end(self):
            self.sums = runtime_of(self.trainer.strategy).engine.grads.fp32_sums()

    def work():
        assert not check(Looks(set_to_none=False), 1, sum, shard_size=1).sums
        assert len(check(Looks(), 2, lambda means: means.mean(0), accumulate_grad_batches=2).sums) == LAYERS

    run_ranks(work)
