"""Matrix optimizers make DDP's updates, and each matrix is updated by one rank wherever that is safe."""

import copy
import random
from functools import partial

import pytest
import torch
from torch import nn, optim

import devices
from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.plan.layers import find_layers
from lightning_yafsdp.plan.layout import make_plan
from lightning_yafsdp.plan.owners import assign_owners, update_cost
from llama import Llama, shape_of
from parity_suite import Lit, Manual, Suite, batches, quiet_trainer, see
from ranks import RankFailure, rank, run_ranks

pytorch_optimizer = pytest.importorskip("pytorch_optimizer")
suite = Suite(3, tolerance=2e-3, slow=[])  # Two ranks would each hold whole matrices of this model.
more_ranks = Suite(4, tolerance=1e-3, slow=[], fast="^$")


class Trained(Lit):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def configure_optimizers(self):
        return self.make(list(self.parameters()))


class Preconditioned(optim.Optimizer):
    """Its state has a list, a count, and two tensors that swap places. It depends on a parameter's position too."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            self.prepare([param for param in group["params"] if param.grad is not None], group)
            for index, param in enumerate(group["params"]):
                if self.takes(param):
                    self.update(param, self.state[param], group["lr"] * 0.98**index)
        return loss

    def prepare(self, params, group):
        pass

    def takes(self, param):
        return param.grad is not None

    def update(self, param, state, lr):
        if param.ndim == 1:
            return param.sub_(param.grad, alpha=lr)
        grad = param.grad.mul_(0.5)
        if not state:
            state.update(count=0, sides=[torch.eye(n, device=grad.device) for n in grad.shape], new=grad.clone())
        state["count"], state["old"], state["new"] = state["count"] + 1, state["new"], grad + 0.5 * state["new"]
        state["sides"][0] += grad @ grad.T
        state["sides"][1] = state["sides"][1] + grad.T @ grad
        step = torch.linalg.solve(state["sides"][0], state["old"] + state["new"]) @ state["sides"][1].inverse()
        param.data = param.data - lr / max(1, step.norm().item()) * step


def matrices(make, params):
    return make([param for param in params if param.ndim == 2])


SHARED = {
    "Muon": partial(matrices, partial(optim.Muon, lr=0.01)),
    "Adafactor": optim.Adafactor,
    "Adafactor-foreach": partial(optim.Adafactor, foreach=True),
    "home-made": Preconditioned,
    "Shampoo": partial(pytorch_optimizer.Shampoo, lr=0.01, momentum=0.9, matrix_eps=1e-2),
    "AdaFactor": partial(pytorch_optimizer.AdaFactor, lr=0.01, momentum_type=torch.float32),
    # Its eigenvectors are arbitrary unless the gradients have full rank, so it preconditions only the short sides.
    "SOAP": partial(pytorch_optimizer.SOAP, lr=0.001, precondition_frequency=2, max_precondition_dim=12, eps=1e-3),
}


def train(make, run):
    module = Trained(make)
    trainer = run.fit(module, batches(4))
    trainer.save_checkpoint(path := f"{run.case.name}-{run.sharded}.ckpt")
    if make is not SHARED["SOAP"]:  # The signs of its eigenvectors are arbitrary too.
        see(torch.load(path)["optimizer_states"])
    run.trainer(max_epochs=2).fit(module := Trained(make), batches(4), ckpt_path=path)
    see(dict(module.state_dict()))


for name, make in SHARED.items():
    # AdaFactor's own `load_state_dict` copies its momentum to the parameter's device, which on the CPU is a full read.
    reads = name == "AdaFactor" and not devices.ON_GPU
    suite.add(name, partial(train, make), slow=["read in full by _to_copy"] * reads)
more_ranks.add("Muon", partial(train, SHARED["Muon"]))
more_ranks.add("replicas", partial(train, Preconditioned), options={"shard_size": 2})


@suite.case(slow=["read in full"])
def state_and_gradients_are_read_by_one_rank(run):
    class Reads(Trained):
        def on_train_batch_end(self, *_):
            if rank() == self.global_step % 2:
                weights = [block.up.weight for block in self.blocks]
                see(copy.deepcopy([(weight.grad, self.trainer.optimizers[0].state[weight]) for weight in weights]))

    run.fit(Reads(Preconditioned))


@suite.case
def state_is_saved_as_a_folder(run):
    trainer = run.trainer() if not run.sharded else quiet_trainer(YaFSDPStrategy(checkpoint_format="distributed"))
    trainer.fit(Trained(Preconditioned), batches())
    trainer.save_checkpoint(path := f"folder-{run.sharded}.ckpt")
    run.trainer(max_epochs=2).fit(module := Trained(Preconditioned), batches(), ckpt_path=path)
    see(dict(module.state_dict()))


@suite.case
def one_optimizer_serves_two_runs(run):
    module = Lit()
    optimizer = Preconditioned(module.parameters())
    module.configure_optimizers = lambda: optimizer
    run.fit(module)
    run.fit(module)


@suite.case(unused=True)
def a_layer_gets_gradients_only_in_some_steps(run):
    class Skips(Trained):
        def trunk(self, x):
            return nn.Sequential(*self.blocks[: 4 if self.global_step in (1, 2, 4) else 3])(x)

    run.fit(Skips(Preconditioned), batches(6))


class ClearsGradients(Preconditioned):
    def update(self, param, state, lr):
        super().update(param, state, lr)
        if len(param) % 2:
            param.grad = None
        else:
            param.grad.data.zero_()


@suite.case
class NeverCallsZeroGrad(Manual):
    def configure_optimizers(self):
        return ClearsGradients(self.parameters())

    def training_step(self, tokens, index):
        self.differentiate(tokens)
        self.optimizers().step()


class Refreshes(Preconditioned):
    """Its third step loops over its state, reads flags, and runs a foreach operator that starts with a number."""

    def prepare(self, params, group):
        for state in self.state.values() if group["step"] == 3 else ():
            if state and state["sides"][0].isfinite().all():
                state["sides"][0].mul_(torch._foreach_pow(1.1, [state["sides"][0][0, 0].tanh()])[0])


suite.add("refreshes", lambda run: run.fit(Trained(Refreshes), batches(4)))


@pytest.mark.slow
def test_compiled_code_in_an_optimizer_runs_compiled_after_the_first_step():
    def work():
        calls = []
        halve = torch.compile(
            lambda x: x / 2, fullgraph=True, backend=lambda graph, _: lambda *a: calls.append(1) or graph(*a)
        )

        class Compiled(Preconditioned):
            def update(self, param, state, lr):
                param.grad = halve(param.grad) if param.ndim == 2 else param.grad
                super().update(param, state, lr)

        quiet_trainer(YaFSDPStrategy()).fit(Trained(Compiled), batches())
        return len(calls)

    assert sum(run_ranks(work, checked=False)) == 2 * 10


# Optimizers that must not share their work


class ScalesByTheTotalNorm(Preconditioned):
    def prepare(self, params, group):
        total = sum(param.grad.square().sum() for param in params)
        for param in params:
            param.grad.div_(total.sqrt())


class ReadsTheTotalNorm(Preconditioned):
    def prepare(self, params, group):
        total = sum(param.grad.norm().item() for param in params)
        for param in params:
            param.grad.div_(total)


class CountsItsUpdates(Preconditioned):
    count = 0

    def update(self, param, state, lr):
        self.count += 1
        super().update(param, state, lr / self.count**0.5)


class KeepsItsOwnTensors(Preconditioned):
    def update(self, param, state, lr):
        super().update(param, vars(self).setdefault("own", {}).setdefault(id(param), {}), lr)


class NeedsEveryGradient(Preconditioned):
    def takes(self, param):
        return True


class AddsNoise(Preconditioned):
    def update(self, param, state, lr):
        super().update(param.add_(torch.randn(param.shape, device=param.device), alpha=0.01), state, lr)


class DrawsFromPython(Preconditioned):
    def prepare(self, params, group):
        random.seed(group["step"])

    def update(self, param, state, lr):
        super().update(param, state, lr * random.random())


class HasAHelper(Preconditioned):
    def prepare(self, params, group):
        group["lr"] = 0.1 / next(vars(self).setdefault("steps", iter(range(1, 100))))


class UpdatesViewsInItsState(Preconditioned):
    def update(self, param, state, lr):
        super().update(param, state, lr)
        for block in state.setdefault("blocks", list(param.detach().chunk(2))):
            block.mul_(0.9)


class KeepsViewsOutside(Preconditioned):
    def update(self, param, state, lr):
        vars(self).setdefault("views", {}).setdefault(id(param), param.detach()).mul_(0.9)
        super().update(param, state, lr)


for cls, obstacle in {
    DrawsFromPython: "draws random numbers",
    HasAHelper: "holds a range_iterator",
    UpdatesViewsInItsState: "shares memory",
    KeepsViewsOutside: "keeps tensors outside",
    ScalesByTheTotalNorm: "combines several parameters",
    ReadsTheTotalNorm: "reads numbers from several",
    CountsItsUpdates: "keeps numbers",
    KeepsItsOwnTensors: "keeps tensors outside",
    NeedsEveryGradient: "does not simply skip",
    AddsNoise: "draws random numbers",
}.items():
    suite.add(cls.__name__, lambda run, cls=cls: run.fit(Trained(cls)), slow=[f"repeats that work.*{obstacle}"])

test_like_ddp, test_on_four_ranks = suite.as_test(), more_ranks.as_test()


@pytest.mark.any_device
def test_each_matrix_is_updated_by_one_rank_after_the_first_step():
    class Notes(Preconditioned):
        def update(self, param, state, lr):
            if param.ndim == 2:
                updated.append((self.param_groups[0]["step"], param.name_in_test))
            super().update(param, state, lr)

    def work():
        module = Trained(Notes)
        for name, param in module.named_parameters():
            param.name_in_test = name
        quiet_trainer(YaFSDPStrategy()).fit(module, batches())
        return [{name for when, name in updated if when == step} for step in (1, 2, 3)]

    updated = []
    (first, *ours), (same, *theirs) = run_ranks(work)
    assert first == same and len(first) == 10
    assert all(one and other and one ^ other == first for one, other in zip(ours, theirs, strict=True))


def test_an_optimizer_that_combines_parameters_only_later_is_refused():
    class Later(ScalesByTheTotalNorm):
        def prepare(self, params, group):
            super().prepare([param for param in params if param.ndim == 2 and group["step"] == 3], group)

    with pytest.raises(RankFailure, match="Later treated each parameter on its own in its first step"):
        run_ranks(lambda: quiet_trainer(YaFSDPStrategy()).fit(Trained(Later), batches()))


@pytest.mark.parametrize("ranks", [2, 8, 64])
def test_owners_have_equal_work_and_two_ranks_move_few_matrices(ranks):
    with torch.device("meta"):
        model = Llama(shape_of("llama3_8b"))
    plan = make_plan(model, find_layers(model), ranks)
    slots = [slot for flat in plan.flats() for slot in flat.slots if slot.name.startswith("blocks") and slot.shape[1:]]
    owned = list(zip(slots, assign_owners(slots, ranks), strict=True))
    loads = [sum(update_cost(slot.shape) for slot, owner in owned if owner == each) for each in range(ranks)]
    assert max(loads) < 1.15 * sum(loads) / ranks
    assert ranks > 2 or sum(list(slot.span.owners()) == [owner] for slot, owner in owned) > 0.8 * len(slots)
