"""`activation_checkpointing`, `shard_size` and the number of ranks leave no trace in the numbers."""

import random
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from parity_suite import MIXED, WIDTH, Block, Evaluated, Lit, Manual, Suite, see
from ranks import rank

recomputed = Suite(big=True, options={"activation_checkpointing": "all"}, slow=[])
case = recomputed.case


@case
@case(variant="mixed", trainer=MIXED)
@case(variant="some", options={"activation_checkpointing": 3, "zero_stage": 2})
class DropoutAndBatchNorm(Evaluated):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(6, momentum=None)

        def forward(self, x):
            return F.dropout(super().forward(x), 0.3, self.training)


@case(options={"activation_checkpointing": 3})
def exactly_that_many_layers_run_twice(run):
    calls = []
    module = Lit()
    for block in module.blocks:
        block.norm.register_forward_hook(lambda *_: calls.append(None))
    run.fit(module)
    assert len(calls) == 3 * (4 + 3 * run.sharded)


@case
class KeywordArgumentsOnly(Lit):
    class block(Block):
        def forward(self, *, x, extras, use_reentrant):
            return {"x": super().forward(x) * extras["scale"] + extras["skip"][0] * use_reentrant}

    def trunk(self, x):
        extras = {"scale": 0.9, "skip": [x]}
        for block in self.blocks:
            x = block(x=x, extras=extras, use_reentrant=0.1)["x"]
            extras["scale"] *= 0.9
        return x


@dataclass
class Cache:
    keys: list = field(default_factory=list)


@dataclass(slots=True)
class CacheWithSlots:
    keys: list = field(default_factory=list)


class Caching(Lit):
    class block(Block):
        def forward(self, x, cache):
            cache.keys.append(self.norm(x))
            return super().forward(x) + torch.stack(cache.keys).sin().mean(0)

    def trunk(self, x):
        cache = self.cache()
        for block in self.blocks:
            x = block(x, cache)
        see(len(cache.keys))
        return x


@case
class CacheInAnObject(Caching):
    cache = Cache


@case
class CacheInAnObjectWithSlots(Caching):
    cache = CacheWithSlots


@case
class CacheInAModule(Caching):
    class cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.keys = []


@case
class LossLeftOnTheLayer(Lit):
    class block(Block):
        def forward(self, x):
            self.extra = self.up(x).square().mean()
            return super().forward(x)

    def loss(self, tokens):
        return super().loss(tokens) + sum(block.extra for block in self.blocks)


@case
class ModeSwitchedBeforeBackward(Lit):
    block = DropoutAndBatchNorm.block

    def loss(self, tokens):
        loss = super().loss(tokens)
        self.eval()
        loss = loss + super().loss(tokens.flip(1))
        self.train()
        return loss


@case
class InputChangedInPlace(Lit):
    def build(self):
        self.blocks.insert(1, nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(WIDTH, WIDTH)))


@case
class SpectralNormUsedTwice(Lit):
    def build(self):
        nn.utils.parametrizations.spectral_norm(self.blocks[1].up)

    def trunk(self, x):
        return super().trunk(super().trunk(x))


@case
class InsideTheUsersCheckpointWithAGradientPenalty(Lit):
    def loss(self, tokens):
        x = self.embed(tokens)
        score = self.head(checkpoint(self.trunk, x, use_reentrant=False)).square().mean()
        return score + torch.autograd.grad(score, x, create_graph=True)[0].square().sum()


class AdamW(Evaluated):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4)

    def on_before_optimizer_step(self, optimizer):
        see([self.blocks[1].up.weight.grad, self.head.bias.grad.norm(), self.blocks[2].down.weight[3]])


class TwoBackwardsAndClippingByHand(Manual):
    def differentiate(self, tokens):
        with self.optimizers().toggle_model(sync_grad=False):
            super().differentiate(tokens)
        super().differentiate(tokens.flip(1))
        see(nn.utils.clip_grad_norm_(self.parameters(), 0.1))


@case
class RandomNumbersFromEveryKindOfGenerator(Lit):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.of_torch, self.of_python = torch.Generator().manual_seed(rank()), random.Random(rank())
            self.of_numpy, self.of_old_numpy = np.random.default_rng(rank()), np.random.RandomState(rank())
            self.calls = 0

        def forward(self, x, given):
            self.calls += 1
            draws = [random.random(), np.random.rand(), self.of_python.random(), self.of_numpy.random()]
            draws += [self.of_old_numpy.rand(), *(torch.rand((), generator=g).item() for g in (self.of_torch, given))]
            return x + self.down(torch.tanh(self.up(self.norm(x)) * sum(draws) / self.calls))

    def build(self):
        random.seed(rank())
        np.random.seed(rank())
        self.generator = torch.Generator().manual_seed(7)

    def trunk(self, x):
        for block in self.blocks:
            x = block(x, self.generator)
        return x


@case
class LayerEndsWithRandomizedLeakyRelu(Lit):
    class block(Block):
        def forward(self, x):
            return x + nn.functional.rrelu(self.down(self.up(self.norm(x))), training=True)


@torch.library.custom_op("tests::product", mutates_args=())
def product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x @ y


unchecked = Suite(checked=False)  # The race checker is a dispatch mode, so it would turn autocast off itself.


@unchecked.case(variant="mixed", options={"memory_budget": "1GiB"}, trainer=MIXED, tolerance=2e-2)
class CustomOperatorKeepsAutocastWhileTheBudgetMeasures(Lit):
    def loss(self, tokens):
        see(product(*torch.ones(2, 3, 3, device=self.device)).dtype)
        return super().loss(tokens)


EVERYTHING = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2, "max_epochs": 2}
one_rank, three_ranks, four_ranks = Suite(1), Suite(3), Suite(4, options={"shard_size": 2}, fast="mixed")
for suite in (one_rank, three_ranks, four_ranks):
    suite.add("clipped-and-accumulated", AdamW, trainer=EVERYTHING)
    suite.add("big-and-mixed", AdamW, trainer=EVERYTHING | MIXED, big=True, tolerance=5e-3)
    suite.add("by-hand", TwoBackwardsAndClippingByHand, big=True)
three_ranks.add("groups-of-one", AdamW, trainer=EVERYTHING, options={"shard_size": 1})

test_recomputed = recomputed.as_test()
test_one_rank = one_rank.as_test()
test_three_ranks = three_ranks.as_test()
test_two_groups_of_two = four_ranks.as_test()
test_unchecked = unchecked.as_test()
