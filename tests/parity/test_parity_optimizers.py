"""Any optimizer makes DDP's updates."""

import copy
import inspect
from functools import partial

import torch
from lightning.pytorch.utilities import grad_norm
from torch import nn, optim

from parity_suite import MIXED, Lit, Manual, Suite, batches, see

suite = Suite(tolerance=1e-4)
case = suite.case


def train(make, run):
    class Module(Lit):
        def configure_optimizers(self):
            return make(self.parameters())

    see(run.fit(Module()).optimizers[0].state_dict())


def subclassed(cls):
    """An optimizer with a step of its own is not known to be elementwise, so its operators go through the rules."""
    return type(cls.__name__, (cls,), {"step": lambda self, closure=None: cls.step(self, closure)})


# SparseAdam is refused, and the other two have cases of their own.
for name, cls in vars(optim).items():
    if name in optim.__all__ and inspect.isclass(cls) and name not in ("Optimizer", "SparseAdam", "Muon", "LBFGS"):
        make = partial(cls, lr=0.01)
        suite.add(name, partial(train, make))
for name, make in {
    "AdamW-foreach": partial(optim.AdamW, foreach=True, amsgrad=True),
    "AdamW-fused": partial(optim.AdamW, fused=True),
    "AdamW-tensor-lr": lambda params: optim.AdamW(params, lr=torch.tensor(0.01), maximize=True),
    "SGD-fused": partial(optim.SGD, fused=True, momentum=0.9, nesterov=True),
    "Adagrad-fused": partial(optim.Adagrad, fused=True, initial_accumulator_value=0.1),
    "Adafactor-foreach": partial(optim.Adafactor, foreach=True),
    "subclass-of-AdamW-fused": partial(subclassed(optim.AdamW), fused=True),
    "subclass-of-NAdam-foreach": partial(subclassed(optim.NAdam), foreach=True),
    "subclass-of-Rprop": subclassed(optim.Rprop),
}.items():
    suite.add(name, partial(train, make))


@case(tolerance=1e-3)
class LimitedMemoryBfgs(Lit):
    def loss(self, tokens):
        # The line search needs the same loss on all ranks.
        return super().loss(torch.arange(18, device=self.device).view(3, 6))

    def configure_optimizers(self):
        return optim.LBFGS(self.parameters(), lr=0.1, max_iter=2, line_search_fn="strong_wolfe")


if hasattr(optim, "Muon"):

    @case(tolerance=1e-3)
    class MuonForMatricesAndAdamForTheRest(Manual):
        def configure_optimizers(self):
            matrices, vectors = ([p for p in self.parameters() if p.ndim == ndim] for ndim in (2, 1))
            return optim.Muon(matrices, lr=0.01), optim.AdamW(vectors)

        def training_step(self, tokens, index):
            self.differentiate(tokens)
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()


class HomeMade(optim.Optimizer):
    def __init__(self, params, update):
        super().__init__(params, {})
        self.update = update

    def step(self, closure):
        loss = closure()
        with torch.no_grad():
            for param in self.param_groups[0]["params"]:
                self.update(param, self.state[param])
        return loss


def trust_ratio(param, state):
    momentum = state.setdefault("momentum", torch.zeros_like(param)).mul_(0.9).add_(param.grad)
    ratio = torch.where(param.norm() > 0, param.norm() / momentum.norm(), 1.0)
    param.data.add_(momentum * ratio, alpha=-0.01)


def preconditioned(param, state):
    grad = param.grad.view(len(param), -1)
    state["left"] = state.get("left", torch.eye(len(grad), device=grad.device)) + grad @ grad.T
    param -= 0.1 * torch.linalg.solve(state["left"], grad).view_as(param)


def plain_state(param, state):
    if not state:
        state["mean"] = torch.zeros(param.shape, device=param.device)
    state["mean"].lerp_(param.grad, 0.5)
    param.data = param.data - 0.1 * state["mean"]


def noisy(param, state):
    param.add_(param.grad + 0.01 * torch.randn_like(param) + 0.01 * torch.empty_like(param).uniform_(), alpha=-0.1)


for update in (trust_ratio, preconditioned, plain_state, noisy):
    suite.add(f"home-made-{update.__name__}", partial(train, partial(HomeMade, update=update)))


@case
class SharpnessAware(Manual):
    def differentiate(self, tokens):
        super().differentiate(tokens)
        norm = torch.stack([param.grad.norm() for param in self.parameters()]).norm()
        with torch.no_grad():
            before = [param.data.clone() for param in self.parameters()]
            for param in self.parameters():
                param.add_(param.grad * (0.05 / norm))
        self.zero_grad()
        super().differentiate(tokens)
        for param, old in zip(self.parameters(), before, strict=True):
            param.data = old


@case
class GradientSurgery(Manual):
    def differentiate(self, tokens):
        flat = []
        for task in (tokens, tokens.flip(1)):
            self.zero_grad()
            super().differentiate(task)
            flat.append(torch.cat([param.grad.flatten() for param in self.parameters()]))
        merged = flat[0] + flat[1] - flat[0].dot(flat[1]) / flat[1].dot(flat[1]) * flat[1]
        for param, part in zip(self.parameters(), merged.split([p.numel() for p in self.parameters()]), strict=True):
            param.grad = part.view_as(param)


@case(unused=True)
class TwoNetworksToggled(Manual):
    def configure_optimizers(self):
        critic = [*self.blocks[2:].parameters(), *self.head.parameters()]
        return optim.Adam([*self.embed.parameters(), *self.blocks[:2].parameters()]), optim.RMSprop(critic, lr=1e-3)

    def training_step(self, tokens, index):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(sign * see(self.loss(tokens)))
            self.clip_gradients(optimizer, 0.1, "norm")
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)


@case
class UpdatedWithoutAnOptimizer(Manual):
    def configure_optimizers(self):
        return None

    def training_step(self, tokens, index):
        self.differentiate(tokens)
        for param in self.parameters():
            param.data -= 0.1 * param.grad
            param.grad.zero_()


@case
class OptimizerThatLightningNeverSees(UpdatedWithoutAnOptimizer):
    def on_train_start(self):
        self.own = optim.AdamW(self.parameters(), foreach=True)

    def training_step(self, tokens, index):
        self.differentiate(tokens)
        self.own.step()
        self.own.zero_grad()


@case
class GroupAddedLater(Lit):
    def configure_optimizers(self):
        return optim.AdamW(self.blocks[2:].named_parameters(), lr=0.01)

    def on_train_batch_start(self, tokens, index):
        if index == 1:
            self.trainer.optimizers[0].add_param_group({"params": list(self.blocks[:2].named_parameters()), "lr": 0.02})


@case
class StateReadResetAndHooked(Lit):
    def configure_optimizers(self):
        optimizer = optim.AdamW(self.parameters(), lr=0.01)
        optimizer.register_step_post_hook(lambda optimizer, *_: see(optimizer.param_groups[0]["params"][3]))
        return [optimizer], [{"scheduler": optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 9), "interval": "step"}]

    def on_train_batch_end(self, outputs, tokens, index):
        state = self.trainer.optimizers[0].state
        see(copy.deepcopy(state[self.head.weight]))
        state[self.blocks[0].up.weight]["exp_avg"][:4] = 0
        state[self.blocks[1].up.weight]["exp_avg"] = torch.zeros(self.blocks[1].up.weight.shape, device=self.device)
        del state[self.blocks[2].up.weight]


@case
def optimizer_built_before_the_trainer_and_used_by_two(run):
    module = Lit()
    optimizer = optim.Adagrad(module.parameters(), lr=0.01, initial_accumulator_value=0.1)
    module.configure_optimizers = lambda: optimizer
    run.fit(module)
    run.fit(module, batches(2))


@case
@case(variant="mixed", trainer=MIXED, tolerance=2e-3)
class ClippedAndLoggedByHand(Lit):
    def on_before_optimizer_step(self, optimizer):
        see([grad_norm(self, 2), grad_norm(self, "inf")])
        see(nn.utils.clip_grad_norm_(self.parameters(), 2.0, norm_type=1, error_if_nonfinite=True))
        see(nn.utils.clip_grad_norm_(self.blocks.parameters(), 0.001, norm_type="inf", foreach=False))
        nn.utils.clip_grad_value_(self.head.parameters(), 0.001)
        self.log("largest", self.head.weight.grad.abs().max())


@case
class ParameterListedTwice(Lit):
    def configure_optimizers(self):
        return torch.optim.Adam([*self.parameters(), self.blocks[0].up.weight], lr=0.01)


test_like_ddp = suite.as_test()
