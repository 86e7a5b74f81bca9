"""Idioms that slip past the fast paths, or past what torch lets a tensor subclass see."""

import copy

import torch
from torch import nn
from torch.func import functional_call

from parity import MIXED, WIDTH, Block, Evaluated, Lit, Suite, batches, see
from ranks import rank

suite = Suite(big=True)
case = suite.case


@case
class WeightSubstitutedInsideItsLayer(Lit):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.tensor(0.5))

        def forward(self, x):
            return x + self.down(
                functional_call(self.up, {"weight": self.up.weight * self.gate}, (self.norm(x),)).tanh()
            )


@case
class EmbeddingWithPaddingUsedTwice(Lit):
    def build(self):
        self.embed.padding_idx = 3

    def loss(self, tokens):
        early = self.embed(tokens.flip(0)).mul_(2).square().mean()
        (slope,) = torch.autograd.grad(early, self.embed.weight, create_graph=True)
        return super().loss(tokens) + early + slope.square().sum()


@case
class GradientTransformInsideALayer(Lit):
    class block(Block):
        def forward(self, x):
            return super().forward(x) + torch.func.grad(lambda y: self.up(y).tanh().sum())(x) / 8


@case
def buffer_computed_from_a_weight(run):
    class Anchored(Evaluated):
        def build(self):
            self.register_buffer("anchor", torch.zeros_like(self.head.weight))

        def on_train_start(self):
            self.anchor = self.head.weight.detach().clone()

        def loss(self, tokens):
            return super().loss(tokens) + (self.head.weight - self.anchor).square().sum()

    module = Anchored()
    run.fit(module)
    assert type(module.anchor) is torch.Tensor
    with torch.inference_mode():
        see(run.trainer().predict(module, batches()))


@case(unused=True)
class CopiesOfRecurrentAndParametrizedLayers(Lit):
    def build(self):
        self.extras = nn.ModuleList([nn.GRU(WIDTH, WIDTH), nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, 3))])

    def on_train_epoch_end(self):
        recurrent, normed = copy.deepcopy(self.extras)
        see(normed(recurrent(torch.ones(2, WIDTH))[0]))


@case
class WholeCopyTakesTheData(Lit):
    def on_train_batch_end(self, *_):
        target = copy.deepcopy(self.blocks[0])
        for slow, fast in zip(target.parameters(), self.blocks[1].parameters(), strict=True):
            slow.data = fast.data.clone()
        see(target(torch.arange(float(WIDTH))))


@case
def parameters_in_another_order_on_each_rank(run):
    class Shuffled(Lit):
        def configure_optimizers(self):
            return torch.optim.Adafactor(list(self.parameters())[:: -1 if rank() else 1])

    run.fit(Shuffled(), gradient_clip_val=0.1)


@case(unused=True)
class ScalarKeptForRankZeroToReadLater(Lit):
    def build(self):
        self.temperature = nn.Parameter(torch.tensor(0.3))

    def on_before_optimizer_step(self, optimizer):
        self.logged = self.temperature.detach().exp()

    def on_train_batch_end(self, *_):
        see(self.logged.item() if rank() == 0 else 0.0)


@case
class RankZeroReadsBetweenWrites(Lit):
    def on_before_optimizer_step(self, optimizer):
        for param in self.blocks[1].parameters():
            see(param.grad.norm() if rank() == 0 else 0.0)
            param.grad.mul_(0.5)


@case
class BatchSkippedAfterANaN(Lit):
    def loss(self, tokens):
        loss = super().loss(tokens)
        if self.global_step == 1 and rank() == 1:
            loss.register_hook(lambda grad: grad * torch.nan)
        return loss

    def on_before_optimizer_step(self, optimizer):
        if not see(all(bool(param.grad.isfinite().all()) for param in self.parameters())):
            optimizer.zero_grad()


def compiled_block_writes_only_in_training(run):
    class Clamping(Block):
        def forward(self, x):
            if self.training:
                with torch.no_grad():
                    self.up.weight.clamp_(-0.25, 0.25)
            return super().forward(x)

    class Module(Evaluated):
        block = Clamping

    torch.compiler.reset()
    module = Module()
    for block in module.blocks:
        block.compile(backend="eager")
    run.fit(module, batches(), batches(1), num_sanity_val_steps=1, **MIXED)


compiled = Suite(checked=False, big=True)
compiled.case(compiled_block_writes_only_in_training)

test_like_ddp = suite.as_test()
test_compiled_like_ddp = compiled.as_test()
