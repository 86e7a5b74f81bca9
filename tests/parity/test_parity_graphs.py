"""Whatever graph autograd is given, the gradients are DDP's."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from parity_suite import MIXED, WIDTH, Block, Lit, Manual, Suite, see

suite = Suite(big=True)
case = suite.case


@case(unused=True)
class BlocksSkippedRepeatedAndOutOfOrder(Lit):
    def trunk(self, x):
        for index in [(3, 1, 1, 0), (0, 2, 0, 2, 3), (2,)][self.global_step]:
            x = self.blocks[index](x)
        return x


@case
@case(variant="mixed", trainer=MIXED, tolerance=1e-2)
class SeveralForwardsPerBackward(Lit):
    def loss(self, tokens):
        with torch.no_grad():
            target = self(tokens.flip(0))
        return super().loss(tokens) + super().loss(tokens.flip(1)) + F.mse_loss(self(tokens), target)


@case
class ParallelBranches(Lit):
    def trunk(self, x):
        a, b, c, d = self.blocks
        return a(x) * c(x) + d(b(x))


@case
class SecondBackward(Manual):
    def differentiate(self, tokens):
        logits = self(tokens)
        self.manual_backward(logits.square().mean(), retain_graph=True)
        self.trainer.strategy.pre_backward(logits)
        self.manual_backward(logits.sin().mean())


@case
class BackwardToSomeInputs(Manual):
    def configure_optimizers(self):
        return torch.optim.SGD([self.blocks[1].up.weight, self.head.bias], lr=0.1)

    def differentiate(self, tokens):
        # The same batch everywhere, as DDP shares nothing after a backward pass that reaches only some parameters.
        loss = self.loss(torch.arange(18, device=self.device).view(3, 6))
        loss.backward(inputs=[self.blocks[1].up.weight, self.head.bias])
        see([name for name, param in self.named_parameters() if param.grad is not None])


@case
@case(variant="mixed", trainer=MIXED, tolerance=2e-2)
class PenaltyOnInputGradients(Lit):
    def loss(self, tokens):
        x = self.embed(tokens)
        score = self.head(self.trunk(x)).float().square().mean()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return score + 10 * slope.square().sum()


@case
@case(variant="mixed", trainer=MIXED)
class GradOfParametersIsLocal(Lit):
    def loss(self, tokens):
        loss = super().loss(tokens)
        see(torch.autograd.grad(loss, list(self.parameters()), retain_graph=True))
        see([param.grad is None for param in self.parameters()])
        return loss


@case
class PenaltyOnParameterGradients(Lit):
    def loss(self, tokens):
        loss = super().loss(tokens)
        slopes = torch.autograd.grad(loss, list(self.parameters()), create_graph=True)
        return loss + 0.1 * sum(slope.square().sum() for slope in slopes)


@case
class MetaLearningThroughFunctionalCall(Lit):
    def trunk(self, x):
        for block in self.blocks:
            params = dict(block.named_parameters())
            slopes = torch.autograd.grad(block(x).square().mean(), list(params.values()), create_graph=True)
            adapted = {name: param - 0.1 * slope for (name, param), slope in zip(params.items(), slopes, strict=True)}
            x = torch.func.functional_call(block, adapted, (x,))
        return x


@case
class ForcesInsideABlock(Lit):
    class block(Block):
        def forward(self, x):
            (force,) = torch.autograd.grad(super().forward(x).sin().sum(), x, create_graph=True)
            return x + 0.1 * force


@case
class FunctionTransformsOverBlocks(Lit):
    def trunk(self, x):
        x = torch.vmap(self.blocks[0])(x)
        x, tangent = torch.func.jvp(self.blocks[1], (x,), (torch.ones_like(x),))
        slope = torch.func.grad(lambda x: self.blocks[2](x).sin().sum())(x)
        return self.blocks[3](x + 0.1 * tangent + 0.1 * slope)


@case
class FunctionTransformInsideABlock(Lit):
    class block(Block):
        def forward(self, x):
            return torch.vmap(super().forward)(x)


@case
class PerSampleGradients(Lit):
    def loss(self, tokens):
        block = self.blocks[1]
        params = {name: param.detach() for name, param in block.named_parameters()}
        score = torch.func.grad(lambda params, x: torch.func.functional_call(block, params, (x,)).square().mean())
        see(torch.vmap(score, in_dims=(None, 0))(params, self.embed(tokens).detach()))
        return super().loss(tokens)


@case
class BatchedGradients(Lit):
    def loss(self, tokens):
        x = self.embed(tokens).detach()[0, 0]
        see(torch.autograd.functional.jacobian(self.trunk, x, vectorize=True))
        return super().loss(tokens)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, keep_on_context):
        ctx.save_for_backward(x, None if keep_on_context else weight)
        ctx.weight = weight if keep_on_context else None
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        weight = ctx.weight if weight is None else weight
        return grad @ weight, grad.flatten(0, 1).t() @ x.flatten(0, 1), None


@case(slow=[])
class CustomFunctionSavesAWeight(Lit):
    class block(Block):
        keep_on_context = False

        def forward(self, x):
            return x + Product.apply(self.up(self.norm(x)).tanh(), self.down.weight, self.keep_on_context)


@case
class CustomFunctionKeepsAWeightOnItsContext(Lit):
    class block(CustomFunctionSavesAWeight.block):
        keep_on_context = True


@case
class CustomFunctionOnAWeightAtRest(Lit):
    def forward(self, tokens):
        return Product.apply(self.trunk(self.embed(tokens)), self.head.weight, False) + self.head.bias


@case
class StraightThroughEstimator(Lit):
    class block(Block):
        def forward(self, x):
            weight = self.down.weight
            rounded = weight + (weight.sign() * weight.abs().mean() - weight).detach()
            return x + F.linear(self.up(self.norm(x)).tanh(), rounded)


def checkpointing_cases(reentrant):
    class AroundTwoBlocks(Lit):
        def trunk(self, x):
            for one, other in (self.blocks[:2], self.blocks[2:]):
                x = checkpoint(lambda x, one=one, other=other: other(one(x)), x, use_reentrant=reentrant)
            return x

    class InsideABlock(Lit):
        class block(Block):
            def forward(self, x):
                return checkpoint(super().forward, x, use_reentrant=reentrant)

    class AroundAPartOfABlock(Lit):
        class block(Block):
            def forward(self, x):
                return x + self.down(checkpoint(self.up, self.norm(x), use_reentrant=reentrant).tanh())

    class WithAWeightAsArgument(Lit):
        class block(Block):
            def forward(self, x):
                return x + checkpoint(F.linear, self.up(self.norm(x)).tanh(), self.down.weight, use_reentrant=reentrant)

    kind = "reentrant" if reentrant else "checkpoint"
    for module in (AroundTwoBlocks, InsideABlock, AroundAPartOfABlock, WithAWeightAsArgument):
        slow = None if module is WithAWeightAsArgument else []
        case(module, variant=kind, slow=slow)
        case(module, variant=f"{kind}-mixed", trainer=MIXED, slow=slow)


checkpointing_cases(reentrant=False)
checkpointing_cases(reentrant=True)


def keeping_products(function, x):
    def contexts():
        return torch.utils.checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

    return checkpoint(function, x, use_reentrant=False, context_fn=contexts)


@case(slow=[])
class SelectiveCheckpointing(Lit):
    def trunk(self, x):
        for block in self.blocks:
            x = keeping_products(block, x)
        return x


@case(slow=[])
class SelectiveCheckpointingInsideABlock(Lit):
    class block(Block):
        def forward(self, x):
            return keeping_products(super().forward, x)


@case(slow=[])
class ActivationsOffloaded(Lit):
    def trunk(self, x):
        with torch.autograd.graph.save_on_cpu():
            return super().trunk(x)


@dataclass
class Hidden:
    value: torch.Tensor


@case(slow=[])
class OutputsHiddenInObjectsAndOnSelf(Lit):
    class block(Block):
        def forward(self, hidden):
            self.extra = self.up(hidden.value).square().mean()
            hidden.value = super().forward(hidden.value)

    def trunk(self, x):
        hidden = Hidden(x)
        for block in self.blocks:
            block(hidden)
        return hidden.value

    def loss(self, tokens):
        return super().loss(tokens) + sum(block.extra for block in self.blocks)


@case(slow=[])
class OutputsChangedInPlace(Lit):
    class block(Block):
        def forward(self, x):
            return self.down(self.up(self.norm(x)).relu_()).transpose(0, 1)

    def trunk(self, x):
        for block in self.blocks:
            x = block(x).mul_(0.5).add_(1)
        return x


@case
@case(variant="mixed", trainer=MIXED, tolerance=1e-2)
class BlocksReturnViewsOfWeights(Lit):
    class block(Block):
        def forward(self, x):
            return super().forward(x), self.up.weight[:WIDTH].t()

    def trunk(self, x):
        views = []
        for block in self.blocks:
            x, view = block(x)
            views.append(view)
        return x + x @ sum(views)


@case
class ViewsKeptAcrossSteps(Lit):
    class block(Block):
        kept = None

        def forward(self, x):
            if self.kept is None:
                self.kept = self.up.weight.detach()[3]
            return super().forward(x) + self.kept

    def on_train_batch_end(self, *_):
        see([block.kept for block in self.blocks])


@case
def kept_view_follows_its_weight_into_the_next_run(run):
    module = ViewsKeptAcrossSteps()
    run.fit(module)
    see([block.kept for block in module.blocks])


@case
class ParameterKeptInAList(Lit):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.matrices = [self.down.weight]

        def forward(self, x):
            return x + F.linear(self.up(self.norm(x)).tanh(), self.matrices[0])


@case(unused=True)
class UnusedParametersKeepNoGradient(Lit):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.never, self.sometimes, self.calls = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), 0

        def forward(self, x):
            self.calls += 1
            return super().forward(self.sometimes(x) if self.calls == 2 else x)

    def on_before_optimizer_step(self, optimizer):
        see([param.grad is None for param in self.parameters()])


@case(unused=True)
class FrozenAndThawedDuringTheRun(Lit):
    def on_train_batch_start(self, tokens, index):
        self.blocks[1].requires_grad_(index != 1)
        self.blocks[2].up.weight.requires_grad_(index != 0)
        self.embed.requires_grad_(index == 2)


@case(unused=True)
class FrozenForOneForward(Lit):
    def loss(self, tokens):
        self.blocks[2].requires_grad_(False)
        first = super().loss(tokens)
        self.blocks[2].requires_grad_(True)
        return first + super().loss(tokens.flip(1))


@case(unused=True)
class DetachedInTheMiddle(Lit):
    def trunk(self, x):
        a, b, c, d = self.blocks
        return d(c(b(a(x)).detach()))


@case
class ModuleHooks(Lit):
    def build(self):
        block = self.blocks[1]
        block.register_forward_pre_hook(lambda module, args: args[0] + module.up.weight[0])
        block.register_forward_hook(lambda module, args, output: output * module.down.weight[:, 0].cos())
        block.register_full_backward_hook(lambda module, inputs, outputs: see([inputs, module.up.weight]) and None)
        self.blocks[2].up.register_forward_hook(lambda module, args, output: output + module.weight.mean())


@case
class HookOnAWeightInsideItsCall(Lit):
    class block(Block):
        def forward(self, x):
            if not hasattr(self, "handle"):
                self.handle = self.down.weight.register_hook(lambda grad: grad * 0.5)
            return super().forward(x)


@case
class GraphKeptIntoTheNextStep(Lit):
    def loss(self, tokens):
        self.last = super().loss(tokens)
        return self.last


@case
def saved_tensor_changed_in_place_is_still_an_error(run):
    class Module(Lit):
        class block(Block):
            def forward(self, x):
                return super().forward(x).exp().add_(1)

        def loss(self, tokens):
            try:
                torch.autograd.grad(super().loss(tokens), self.embed.weight)
            except RuntimeError as error:
                see("modified by an inplace operation" in str(error))
            return sum(param.sum() for param in self.parameters())

    run.fit(Module())


test_like_ddp = suite.as_test()
