"""Idioms that slip past the fast paths, or past what torch lets a tensor subclass see."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import devices
from parity_suite import MIXED, WIDTH, Block, Evaluated, Lit, Manual, Suite, batches, see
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
        see(normed(recurrent(torch.ones(2, WIDTH, device=self.device))[0]))


@case
class WholeCopyTakesTheData(Lit):
    def on_train_batch_end(self, *_):
        target = copy.deepcopy(self.blocks[0])
        for slow, fast in zip(target.parameters(), self.blocks[1].parameters(), strict=True):
            slow.data = fast.data.clone()
        see(target(torch.arange(float(WIDTH), device=self.device)))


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


class RunAgain(torch.autograd.Function):
    """Checkpointing by hand, as diffusion models and ODE solvers do it."""

    @staticmethod
    def forward(ctx, function, x, *params):
        ctx.function, ctx.kept, ctx.autocast = function, params[::2], torch.is_autocast_enabled(devices.TYPE)
        ctx.save_for_backward(x, *params[1::2])
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x, *saved = ctx.saved_tensors
        params = [None] * (len(ctx.kept) + len(saved))
        params[::2], params[1::2] = ctx.kept, saved
        with torch.enable_grad(), torch.autocast(devices.TYPE, enabled=ctx.autocast):
            y = ctx.function(x := x.detach().requires_grad_())
        return None, *torch.autograd.grad(y, [x, *params], gradient, allow_unused=True)


@case
@case(variant="mixed", trainer=MIXED, tolerance=2e-3)
class CheckpointingByHand(Lit):
    class block(Block):
        def forward(self, x):
            return RunAgain.apply(super().forward, x, *self.parameters())


def halved(linear, x):
    return F.linear(x, linear.weight / 2, linear.bias)


@case
@case(variant="mixed", trainer=MIXED, tolerance=2e-3)
class ForwardReplacedDuringTheRun(Lit):
    class block(Block):
        def forward(self, x):
            if not hasattr(self, "twin"):
                self.twin = [copy.deepcopy(self.down).requires_grad_(False)]
                inner = self.down.forward
                self.down.forward = lambda x: inner(x) / 2 + self.twin[0](x)
            return super().forward(x)

    def on_train_start(self):
        self.blocks[1].up.__class__ = type("Halved", (nn.Linear,), {"forward": halved})


@case
def torchs_own_code_replaced(run):
    linear = F.linear

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return squashed(*args) if function is linear else function(*args, **kwargs or {})

    class UnderAMode(Lit):
        def loss(self, tokens):
            with Mode():
                return super().loss(tokens)

    def squashed(x, weight, bias):
        return linear(x, (3 * weight).tanh(), bias)

    for patch in (mock.patch.object(nn.Linear, "forward", halved), mock.patch.object(F, "linear", squashed)):
        with patch:
            run.fit(Lit(), batches(2))
    run.fit(UnderAMode(), batches(2))


@case(trainer=MIXED, tolerance=2e-3)
class ConvolutionThatStandardizesItsWeight(Lit):
    class block(nn.Conv1d):
        def __init__(self):
            super().__init__(6, 6, 3, padding=1)

        def _conv_forward(self, x, weight, bias):
            see(str(weight.dtype))
            return super()._conv_forward(x, weight / weight.std() / 5, bias)


@case(trainer=MIXED, tolerance=2e-3)
class ConvolutionPatchedOnTheInstance(Lit):
    class block(nn.Conv1d):
        def __init__(self):
            super().__init__(6, 6, 3, padding=1)
            self._conv_forward = self.with_circular_padding

        def with_circular_padding(self, x, weight, bias):
            see(str(weight.dtype))
            return F.conv1d(F.pad(x, (1, 1), mode="circular"), weight, bias)


@case
@case(variant="mixed", trainer=MIXED, tolerance=2e-2)
class LayerFreezesThawsAndRegistersItsWeights(Lit):
    class block(Block):
        def forward(self, x):
            self.up.bias = self.up.bias.to(x.device)
            self.alias = self.norm.weight
            self.requires_grad_(False)
            x = super().forward(x)
            for param in self.parameters():
                param.requires_grad = True
            return super().forward(x) * self.alias


@case
class CacheKeyedByVersion(Lit):
    class block(Block):
        key = None

        def forward(self, x):
            if self.key != self.down.weight._version:
                self.key, self.scale = self.down.weight._version, self.down.weight.detach().norm()
            return super().forward(x) / self.scale


@case
class WritesThatCountNoVersion(Lit):
    class block(Block):
        def forward(self, x):
            if rank() == 0:
                self.down.weight.data[0] = x.mean()
            dist.broadcast(self.down.weight.data, 0)
            if not devices.ON_GPU:
                self.up.weight.data.numpy()[:3] *= 0.5
            return super().forward(x)


@case
class BinarizedWithTheOldDataKept(Lit):
    class block(Block):
        def forward(self, x):
            self.exact = self.up.weight.data
            self.up.weight.data = self.exact.sign() / 10
            return super().forward(x)

    def on_before_optimizer_step(self, optimizer):
        for block in self.blocks:
            block.up.weight.data = block.exact


@case
class PrunedByAHookThatHoldsTheParameter(Lit):
    def build(self):
        for block in self.blocks:

            def prune(*_, weight=block.up.weight):
                weight.data.tril_()

            block.register_forward_pre_hook(prune)


@case
class WeightsMeetABatchInAHook(Lit):
    @torch.no_grad()
    def on_train_batch_end(self, outputs, tokens, index):
        see(self.head.weight * self.embed(tokens).std())
        if rank() == 0:  # as for a picture of filters
            picture = self.blocks[0].up.weight.detach().clone()
            picture -= picture.min()
            see(picture.div_(picture.max()))


@case(unused=True)
class MoreBackwardPassesOnOneRank(Manual):
    def differentiate(self, tokens):
        if rank() == 1:
            with self.trainer.strategy.block_backward_sync():
                self.manual_backward(self.loss(tokens.flip(1)))
        super().differentiate(tokens)


@case
def copies_made_in_the_run_are_put_to_use_after_it(run):
    class Module(Lit):
        def on_train_start(self):
            self.first = [param.data.clone() for param in self.parameters()]
            self.head.anchor = nn.Parameter(self.head.weight.detach().clone(), requires_grad=False)

    run.fit(module := Module())
    for param, first in zip(module.parameters(), module.first, strict=False):
        param.data = first
    see([type(module.head.anchor).__name__, module.to(first.device)(torch.arange(6, device=first.device)[None])])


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


@compiled.case
@compiled.case(variant="mixed", trainer=MIXED, tolerance=2e-3)
class LentWeightPassedToACompiledFunction(Lit):
    class block(Block):
        project = staticmethod(torch.compile(lambda x, weight: F.linear(x, weight).tanh(), backend="aot_eager"))

        def forward(self, x):
            return x + self.down(self.project(self.norm(x), self.up.weight) + self.up.bias)


test_like_ddp = suite.as_test()
test_compiled_like_ddp = compiled.as_test()
