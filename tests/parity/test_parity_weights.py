"""Weights that are read or written outside their layer's call, or written inside it."""

import copy
import io
import pickle

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import devices
from parity_suite import MIXED, VOCABULARY, WIDTH, Block, Evaluated, Lit, Suite, batches, see
from ranks import rank

suite = Suite(big=True)
case = suite.case
TOKENS = torch.arange(12).view(2, 6)


def also_mixed(body):
    return case(case(body), variant="mixed", trainer=MIXED, tolerance=2e-3)


# Reads


@also_mixed
class ModelCalledFromHooks(Evaluated):
    def look(self, *_, **__):
        with torch.no_grad():
            see(self(TOKENS.to(self.device)))

    on_fit_start = on_train_start = on_train_batch_start = on_before_backward = on_after_backward = look
    on_before_optimizer_step = on_before_zero_grad = on_train_batch_end = on_validation_epoch_end = look
    on_train_end = on_fit_end = look


@also_mixed
class PenaltiesOverAllParameters(Lit):
    def loss(self, tokens):
        penalty = sum(p.square().sum() + p.norm(1) + (p * tokens[0, 0]).mean() for p in self.parameters())
        return super().loss(tokens) + 1e-3 * (penalty + parameters_to_vector(self.parameters()).norm())


@also_mixed
class WeightsUsedWithoutCallingTheirModule(Lit):
    def forward(self, tokens):
        x = self.trunk(self.embed.weight[tokens])
        x = x + torch.einsum("btw,hw,vh->btv", x, self.blocks[0].up.weight, self.blocks[3].down.weight)
        return F.linear(x, self.head.weight, self.head.bias)


@also_mixed
class BlocksEnteredThroughForward(Lit):
    def trunk(self, x):
        for block in self.blocks:
            x = block.forward(x)
        return x


@also_mixed
class MatricesAndModulesSharedBetweenBlocks(Lit):
    def build(self):
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.blocks[3].down = self.blocks[1].down
        self.blocks.append(self.blocks[1])


@also_mixed
class WeightsPassedToAnotherBlock(Lit):
    class block(Block):
        def forward(self, x, foreign):
            return super().forward(x) + F.linear(self.up(x), foreign)

    def trunk(self, x):
        for index, block in enumerate(self.blocks):
            x = block(x, self.blocks[index - 2].down.weight)
        return x


@case
class BlockCallsAnotherBlock(Lit):
    def build(self):
        self.blocks[0].up.register_forward_pre_hook(lambda _, args: self.blocks[2](args[0]))


@case
class ReadInEveryWay(Lit):
    def on_train_batch_end(self, *_):
        weight, bias = self.blocks[1].up.weight, self.head.bias
        see([weight.tolist(), bias[3].item(), float(weight.detach()[1, 2]), f"{weight.norm():.3f}", len(weight)])
        see([torch.tensor(array) for array in (weight.detach().cpu().numpy(), np.asarray(bias.data.cpu()))])
        see([float(np.linalg.norm(weight.grad.cpu().numpy()))])
        see([weight.shape, weight.numel(), weight.stride(), weight.nbytes])
        see([weight.std(), weight.grad.abs().max(), weight.median(), weight.argmax(), torch.histc(weight.detach())])
        see([weight.T, weight.sum(0), weight.flatten()[5:200:7], list(bias), weight[weight > 0], weight.half()])
        see([torch.equal(weight, weight.clone()), torch.allclose(bias, bias + 1), bool(weight.isfinite().all())])
        see([torch.linalg.svdvals(weight), weight.topk(2).values, torch.cat([weight, weight.grad]), weight.var()])
        see([(weight == 0).sum(), torch.count_nonzero(weight), weight.view(torch.int32) * 0])
        see((weight.grad.cpu() if devices.IS_SIMULATED else weight.grad).to_sparse())
        see([torch.tensor(weight.data), torch.as_tensor(bias, dtype=torch.float64), nn.Parameter(bias.data.clone())])
        see([isinstance(weight, nn.Parameter), weight.is_leaf, weight.is_contiguous(), weight.type()])


@case
class RankZeroAloneLogs(Lit):
    def on_before_optimizer_step(self, optimizer):
        if self.trainer.is_global_zero:
            for param in self.blocks[2].parameters():
                see([param, param.grad, param.grad.abs().max(), (param.grad / param).norm(), param.data.float().mean()])
                see([param.grad.detach().cpu().flatten().double().histc(), (param.grad**2).sum().sqrt()])


@case
class ChangeSinceTheLastStep(Lit):
    def on_train_batch_start(self, *_):
        self.before = {name: param.detach().clone() for name, param in self.named_parameters()}

    def on_train_batch_end(self, *_):
        see([(param - self.before[name]).norm() for name, param in self.named_parameters()])


@case
class RankZeroAloneKeepsAndReadsACopy(Lit):
    def on_train_batch_end(self, tokens, outputs, index):
        if self.trainer.is_global_zero and index == 0:
            self.best = copy.deepcopy(self.state_dict())

    def on_train_end(self):
        if self.trainer.is_global_zero:
            see(self.best)


@case
class BestWeightsKeptAndRestored(Lit):
    def on_train_batch_end(self, tokens, outputs, index):
        if index == 0:
            self.best = {name: value.cpu().clone() for name, value in self.state_dict().items()}

    def on_train_end(self):
        self.load_state_dict(self.best)


@case
def copies_are_read_after_the_run(run):
    module = BestWeightsKeptAndRestored()
    run.fit(module)
    module.load_state_dict(module.best)
    see(module.best)


@case
class ProximalTerm(Lit):
    def on_train_start(self):
        self.anchors = [param.detach().clone() for param in self.parameters()]

    def loss(self, tokens):
        distance = sum((p - anchor).square().sum() for p, anchor in zip(self.parameters(), self.anchors, strict=True))
        return super().loss(tokens) + distance


@case
class CopiedAndPickled(Lit):
    def on_train_batch_end(self, *_):
        twin, pickled = copy.deepcopy(self.blocks), pickle.loads(pickle.dumps(self.blocks[1]))
        nn.init.zeros_(twin[0].up.weight)
        x = torch.ones(WIDTH, device=self.device)
        see([twin[0](x), twin[3](x), pickled.to(self.device)(x), self.blocks[0](x), copy.copy(self.blocks[2])(x)])


@also_mixed
class StateDictSavedAndReloaded(Lit):
    def on_train_batch_end(self, tokens, outputs, index):
        optimizer = self.trainer.optimizers[0]
        if index == 0:
            torch.save([self.state_dict(), optimizer.state_dict()], file := io.BytesIO())
            self.saved = file.getvalue()
        elif index == 1:
            weights, state = see(torch.load(io.BytesIO(self.saved), weights_only=True))
            self.load_state_dict(weights)
            optimizer.load_state_dict(state)


@case
class AttributesAndHooksOnParameters(Lit):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.up.weight.scale = 0.5
            self.down.weight.register_post_accumulate_grad_hook(self.count)
            self.up.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))

        def count(self, param):
            see(param.grad is not None)

        def forward(self, x):
            see([isinstance(self.up.weight, nn.Parameter), self.up.weight.requires_grad])
            return super().forward(x) * self.up.weight.scale

    def on_fit_end(self):
        see(self.blocks[0].up.weight.scale)


# Writes outside the layer


@also_mixed
class WrittenInEveryWay(Lit):
    @torch.no_grad()
    def on_train_batch_end(self, *_):
        a, b, c, d = self.blocks
        a.up.weight.clamp_(-0.2, 0.2)
        a.down.weight[2:5, 1] = 0.3
        b.up.weight.data[torch.tensor([1, 7])] *= 0.5
        b.down.weight.t()[3].zero_()
        b.down.weight.data = F.normalize(b.down.weight.data)
        c.up.weight[c.up.weight.abs() < 0.05] = 0
        c.down.weight.fill_diagonal_(0.1).triu_(-3)
        d.up.weight.copy_(a.up.weight)
        torch.mul(a.down.weight, 0.9, out=d.down.weight)
        self.embed.weight.div_(self.embed.weight.norm(dim=1, keepdim=True))
        self.head.bias.data.view(-1).add_(torch.linspace(0, 0.1, VOCABULARY, device=self.device))


@case
class Reinitialised(Lit):
    def on_train_batch_end(self, *_):
        torch.manual_seed(self.global_step)
        self.blocks[0].up.reset_parameters()
        nn.init.orthogonal_(self.blocks[1].up.weight)
        nn.init.trunc_normal_(self.blocks[2].up.weight, std=0.1)
        nn.init.eye_(self.blocks[3].up.weight)
        self.head.weight.data.add_(torch.randn_like(self.head.weight), alpha=0.01)
        see(torch.rand(2))


@case
class ThroughOneVector(Lit):
    def on_train_batch_end(self, *_):
        vector_to_parameters(0.9 * parameters_to_vector(self.parameters()).detach(), self.parameters())


@case
class AveragesSwappedInForValidation(Evaluated):
    def on_train_start(self):
        self.averages = [param.detach().clone() for param in self.parameters()]

    def on_train_batch_end(self, *_):
        torch._foreach_lerp_(self.averages, [param.data for param in self.parameters()], 0.5)

    def swap(self):
        for param, average in zip(self.parameters(), self.averages, strict=True):
            param.data, average.data = average.data, param.data

    on_validation_start = on_validation_end = swap


@also_mixed
class MomentumTeacher(Lit):
    def build(self):
        self.teacher = copy.deepcopy(self.blocks[1:]).requires_grad_(False)

    def loss(self, tokens):
        with torch.no_grad():
            for ours, theirs in zip(self.blocks[1:].parameters(), self.teacher.parameters(), strict=True):
                theirs.data = theirs.data * 0.9 + ours.data * 0.1
            target = nn.Sequential(*self.teacher)(self.embed(tokens))
        return super().loss(tokens) + F.mse_loss(self.trunk(self.embed(tokens)), target)


@case
class AdversarialWeightPerturbation(Lit):
    def loss(self, tokens):
        weight = self.blocks[1].up.weight
        backup = weight.data.clone()
        weight.data.add_(0.1 * weight.data.sign())
        with torch.no_grad():
            see(super().loss(tokens))
        weight.data = backup
        return super().loss(tokens)


@case
class AssignsToTheDataOfAliases(Lit):
    """That replaces the alias's values, and leaves the parameter or the gradient alone."""

    def on_train_batch_end(self, *_):
        weight = self.blocks[1].up.weight
        for alias in (weight.detach(), weight.data, nn.Parameter(weight.data), self.state_dict()["blocks.1.up.weight"]):
            alias.data = weight.data * 0.5
            see(alias.sum())
        see(getattr(self, "kept", weight).sum())
        self.kept = weight.grad.detach()
        self.kept.data = weight.data * 2


@also_mixed
class EnablesGradientsInInferenceMode(Lit):
    def loss(self, tokens):
        with torch.inference_mode(), torch.enable_grad():
            see(self.trunk(self.embed(tokens)).sum().clone())
        return super().loss(tokens)


@case
class RawCollectivesOnWeightsAndGradients(Lit):
    def on_before_optimizer_step(self, optimizer):
        dist.broadcast(self.blocks[0].up.weight.data, 0)
        dist.all_reduce(self.blocks[1].up.weight.grad)
        see(self.all_gather(self.head.weight))


@case
class GradientsEditedAndReplaced(Lit):
    def on_before_optimizer_step(self, optimizer):
        a, b, c, d = (block.up.weight for block in self.blocks)
        a.grad[:3] = 0
        b.grad = b.grad - b.grad.mean(dim=1, keepdim=True)
        c.grad = None
        d.grad.data = a.grad.data.sign() * 0.01
        self.head.weight.grad = torch.full((VOCABULARY, WIDTH), 0.01, device=self.device)
        self.embed.weight.grad.nan_to_num_().mul_(torch.arange(WIDTH, device=self.device) % 2)


@case
class ModuleMovedWhereItAlreadyIs(Lit):
    def on_train_batch_end(self, *_):
        getattr(self.to(self.device).float(), devices.TYPE)()
        self.blocks.zero_grad(set_to_none=False)


@case
def weights_changed_between_runs(run):
    module = Lit()
    run.fit(module)
    module.head = nn.Linear(WIDTH, VOCABULARY)
    module.blocks[0].up.weight.data.mul_(0.5)
    run.fit(module.double())


# Writes inside the layer


@also_mixed
class MaxNormEmbedding(Lit):
    def build(self):
        self.embed.max_norm = 1.0

    def forward(self, tokens):
        # Otherwise each rank renormalises other rows, and DDP's ranks drift.
        self.embed(torch.arange(VOCABULARY, device=self.device))
        return super().forward(tokens)


@also_mixed
class BlockWritesItsOwnWeights(Lit):
    class block(Block):
        def forward(self, x):
            self.up.weight.data.clamp_(-0.2, 0.2)
            self.down.weight.data = torch.renorm(self.down.weight.data, 2, 0, 0.5)
            with torch.no_grad():
                self.norm.weight.mul_(0.99)
            return super().forward(x)


@also_mixed
class MaskedThroughDataOnEveryCall(Lit):
    class block(Block):
        def forward(self, x):
            self.up.weight.data *= torch.arange(WIDTH, device=x.device) % 3 > 0
            return super().forward(x)

    def loss(self, tokens):
        return super().loss(tokens) + super().loss(tokens.flip(1))


@case
def block_writes_its_weights_under_inference_mode(run):
    class Module(Evaluated):
        block = BlockWritesItsOwnWeights.block

    module = Module()
    run.trainer().validate(module, batches(2), verbose=False)
    run.fit(module)


@case
class InitialisedFromTheFirstBatch(Lit):
    class block(Block):
        is_initialised = False

        def forward(self, x):
            if not self.is_initialised:
                scale = x.detach().std((0, 1))
                dist.broadcast(scale, 0)
                self.norm.weight.data.copy_(1 / scale)
                self.is_initialised = True
            return super().forward(x)


@case
def rank_zero_alone_uses_the_module_afterwards(run):
    module = Lit()
    run.fit(module)
    if rank() == 0:
        see([module(TOKENS), [type(param).__name__ for param in module.parameters()], sorted(vars(module.blocks[0]))])


test_like_ddp = suite.as_test()
