"""Loops that run under Fabric's DDP run unedited, with its numbers."""

import copy
import gc
import weakref
from contextlib import contextmanager
from datetime import timedelta

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.fabric.strategies import DDPStrategy
from torch import nn

import devices
from lightning_yafsdp.checkpoint.lazy import LazyTensor
from lightning_yafsdp.fabric import YaFSDPStrategy
from lightning_yafsdp.tensor import ShardedTensor
from mixtures import MixtureBlock
from parity_suite import MIXED, VOCABULARY, WIDTH, Block, Lit, Suite, batches, quiet_trainer, see
from ranks import rank, run_ranks, world_size

suite = Suite(slow=["is read in full by copy_"])  # That is the comparison's own read.


class Net(nn.Module):
    def __init__(self, depth=4, *more):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)), *more)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def with_buffers():
    return Net(3, nn.BatchNorm1d(6))


@contextmanager
def launched(strategy, **arguments):
    fabric = L.Fabric(strategy=strategy, **devices.placement(world_size()), **arguments)
    fabric.launch()
    yield fabric
    if isinstance(strategy, YaFSDPStrategy):
        strategy.teardown()


def loop(body):
    """Make a case of a function of a Fabric."""

    def case(run):
        timeout = timedelta(seconds=60)
        if run.sharded:
            strategy = YaFSDPStrategy(timeout=timeout, **run.case.options)
        else:
            strategy = DDPStrategy(timeout=timeout, find_unused_parameters=run.case.unused)
        with launched(strategy, **run.case.trainer) as fabric:
            body(fabric)

    case.__name__ = body.__name__
    return case


def sgd(*models):
    return torch.optim.SGD([param for model in models for param in model.parameters()], lr=0.1, momentum=0.9)


def loss_of(model, tokens):
    return F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.roll(1, 1).flatten())


def data(fabric, count=4):
    return fabric.setup_dataloaders(batches(count), use_distributed_sampler=False)


def train(fabric, model, optimizer, accumulate=1):
    for index, tokens in enumerate(data(fabric), 1):
        with fabric.no_backward_sync(model, enabled=bool(index % accumulate)):
            fabric.backward(see(loss_of(model, tokens)))
        if index % accumulate == 0:
            see(fabric.clip_gradients(model, optimizer, max_norm=0.5))
            optimizer.step()
            optimizer.zero_grad()
    see(dict(model.state_dict()))


@suite.case(variant="64", trainer={"precision": "64-true"})
@suite.case(variant="bf16", trainer={"precision": "bf16-true"}, tolerance=5e-2)
@suite.case(variant="scaled", trainer={"precision": "16-mixed"}, tolerance=1e-2)
@suite.case(variant="mixed", trainer=MIXED, tolerance=1e-2, big=True)
@suite.case(variant="offloaded", options={"cpu_offload": True})
@suite.case(variant="budget", options={"memory_budget": "1GiB"})
@suite.case(variant="replicas", options={"shard_size": 1, "layers": "blocks.*"})
@suite.case
@loop
def accumulated_and_clipped(fabric):
    net = Net()
    train(fabric, *fabric.setup(net, sgd(net)), accumulate=2)


@suite.case
@loop
def optimizer_first_and_buffers(fabric):
    optimizer = fabric.setup_optimizers(sgd(net := with_buffers()))
    train(fabric, model := fabric.setup_module(net), optimizer)
    with torch.no_grad():
        see([model.eval()(tokens) for tokens in data(fabric, 1 + rank())])


@suite.case(options={"expert_parallel": True}, slow=None, tolerance=1e-4)
@loop
def experts_beside_a_frozen_copy(fabric):
    net = Net(1, MixtureBlock(), MixtureBlock())
    frozen = copy.deepcopy(net).requires_grad_(False)
    model, optimizer = fabric.setup(net, sgd(net))
    reference = fabric.setup_module(frozen) if isinstance(fabric.strategy, YaFSDPStrategy) else fabric.to_device(frozen)
    train(fabric, model, optimizer, accumulate=2)
    see([loss_of(reference, tokens) for tokens in data(fabric, 1 + rank())])


@suite.case
@loop
def plain_backward_and_a_raw_optimizer(fabric):
    model = fabric.setup_module(Net())
    optimizer = sgd(model)
    for tokens in data(fabric):
        optimizer.zero_grad()
        see(loss_of(model, tokens)).backward()
        optimizer.step()
    see(dict(model.state_dict()))


@suite.case
@loop
def with_a_closure(fabric):
    model, optimizer = fabric.setup(net := Net(), torch.optim.Adam(net.parameters(), eps=1e-3))
    for tokens in data(fabric):

        def closure(tokens=tokens):
            optimizer.zero_grad()
            fabric.backward(see(loss_of(model, tokens)))

        optimizer.step(closure)
    see(dict(model.state_dict()))


@suite.case(variant="replicas", options={"shard_size": 1})
@suite.case
@loop
def adversaries_with_a_gradient_penalty(fabric):
    generator, of_generator = fabric.setup(net := Net(), sgd(net))
    critic, of_critic = fabric.setup(net := nn.Sequential(nn.Linear(VOCABULARY, WIDTH), Block(), Block()), sgd(net))
    for tokens in data(fabric):
        fake = generator(tokens)
        of_critic.zero_grad()
        score = critic(sample := fake.detach().requires_grad_()).mean()
        (slope,) = torch.autograd.grad(score, sample, create_graph=True)
        fabric.backward(see(score + slope.square().sum()))
        of_critic.step()
        of_generator.zero_grad()
        with fabric.no_backward_sync(critic):
            fabric.backward(-see(critic(fake).mean()))
        of_generator.step()
    see([dict(model.state_dict()) for model in (generator, critic)])


@suite.case(slow=None)
@loop
def a_model_is_added_in_the_middle(fabric):
    first, optimizer = fabric.setup(net := Net(), sgd(net))
    train(fabric, first, optimizer)
    second, other = fabric.setup(net := Net(2), sgd(net))
    teacher = fabric.to_device(Net(1))
    for tokens in data(fabric):
        losses = [loss_of(model, tokens) for model in (first, second)]
        for loss, each in zip(losses, (optimizer, other), strict=True):
            fabric.backward(see(loss))
            each.step()
            each.zero_grad()
    see([dict(first.state_dict()), dict(second.state_dict()), teacher(tokens)])


@suite.case
@loop
def an_actor_that_returns_a_distribution(fabric):
    class Actor(Net):
        def forward(self, tokens):
            return torch.distributions.Independent(torch.distributions.Normal(super().forward(tokens), 1.0), 1)

    actor, of_actor = fabric.setup(net := Actor(), sgd(net))
    critic, of_critic = fabric.setup(net := Net(2), sgd(net))
    with fabric.init_module():
        teacher = Net(1).requires_grad_(False)
    with fabric.init_module(empty_init=True):
        other = nn.Linear(VOCABULARY, VOCABULARY).requires_grad_(False)
    other.load_state_dict({"weight": torch.eye(VOCABULARY), "bias": torch.zeros(VOCABULARY)})
    for tokens in data(fabric):
        policy = actor(tokens)
        fabric.backward(see(loss_of(critic, tokens)))
        fabric.backward(see(-policy.log_prob(other(teacher(tokens))).mean() / 99))
        for optimizer in (of_actor, of_critic):
            optimizer.step()
            optimizer.zero_grad()
    see(dict(actor.state_dict()))


@suite.case(slow=None)
@loop
def ranks_that_differ(fabric):
    model, optimizer = fabric.setup(net := Net(), sgd(net))
    for tokens in data(fabric):
        fabric.backward(sum(loss_of(model, tokens + 0 * count) for count in range(1 + rank())))
        optimizer.step()
        optimizer.zero_grad()
        if rank() == 0:
            with torch.no_grad():
                see([model(tokens), copy.deepcopy(model.module)(tokens)])
        see(fabric.all_gather(fabric.broadcast(model.head.bias.detach())))
        with fabric.rank_zero_first():
            see(model.head.weight.tolist())


@suite.case(variant="mixed", trainer=MIXED, tolerance=1e-2)
@suite.case
@loop
def compiled_before_set_up(fabric):
    torch.compiler.reset()
    model = fabric.setup(torch.compile(Net(), backend="aot_eager"))
    train(fabric, model, fabric.setup_optimizers(sgd(model)))


@suite.case(variant="folder", options={"checkpoint_format": "distributed", "async_checkpoint": True}, slow=None)
@suite.case(slow=None)
@loop
def saved_with_a_filter_and_loaded(fabric):
    def build():
        with fabric.init_module(empty_init=True):
            net = with_buffers()
        model, optimizer = fabric.setup(net, sgd(net))
        return {"net": model, "optimizer": optimizer, "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 1)}

    name = type(fabric.strategy).__name__
    if fabric.is_global_zero:
        torch.save(with_buffers().state_dict(), "raw.pth")
    torch.manual_seed(1)
    fabric.barrier()
    state = build()
    fabric.load_raw("raw.pth", state["net"])
    train(fabric, state["net"], state["optimizer"])
    state["schedule"].step()
    fabric.save(f"{name}.ckpt", state | {"step": 4, "more": torch.ones(2)})
    fabric.save(f"{name}-head.ckpt", {"net": state["net"]}, filter={"net": lambda key, _: "head" in key})
    see(fabric.load(f"{name}-head.ckpt"))

    state = build() | {"step": 0}
    rest = fabric.load(f"{name}.ckpt", state)
    see([rest, type(rest["more"]) is torch.Tensor, state["step"], state["schedule"].last_epoch])
    train(fabric, state["net"], state["optimizer"])
    with pytest.raises(KeyError, match="absent"):
        fabric.load(f"{name}.ckpt", {"absent": 0})


@suite.case
@loop
def a_lightning_module(fabric):
    model, optimizer = fabric.setup(module := Lit(), module.configure_optimizers())
    for index, tokens in enumerate(data(fabric)):
        fabric.backward(model.training_step(tokens, index))
        optimizer.step()
    see(dict(model.state_dict()))


test_parity = suite.as_test()


@pytest.mark.any_device
def test_a_steady_step_takes_as_many_negotiations_as_under_the_trainer_and_prefetches():
    def work():
        strategy, counts = YaFSDPStrategy(), []
        with launched(strategy) as fabric:
            model, optimizer = fabric.setup(net := Net(), sgd(net))
            engine = strategy._runtime.engine
            for tokens in data(fabric, 5):
                fabric.backward(loss_of(model, tokens))
                optimizer.step()
                optimizer.zero_grad()
                counts.append(engine.scheduler.negotiations)
            assert engine.state.root.is_gathered and engine.state.units[1].is_gathered
        return counts[-1] - counts[-2]

    assert run_ranks(work) == [4, 4]


@pytest.mark.any_device
def test_a_checkpoint_resumes_on_other_ranks_which_read_only_their_shards(tmp_path):
    class Watched(Net):
        def load_state_dict(self, state, strict):
            assert {type(value) for value in state.values()} == {LazyTensor}
            return super().load_state_dict(state, strict)

    def work(source, target):
        with launched(YaFSDPStrategy(checkpoint_format="file" if source else "distributed")) as fabric:
            state = dict(zip("mo", fabric.setup(net := Watched(), sgd(net)), strict=True))
            fabric.load(source, state) if source else train(fabric, *state.values())
            fabric.save(target, state)

    run_ranks(lambda: work(None, tmp_path / "a"), 3)
    run_ranks(lambda: work(tmp_path / "a", tmp_path / "b"), 2)
    first, second = (YaFSDPStrategy().load_checkpoint(tmp_path / name) for name in "ab")
    torch.testing.assert_close((first["m"], first["o"]["state"]), (second["m"], second["o"]["state"]), rtol=0, atol=0)


def test_a_model_that_nothing_refers_to_is_freed():
    def work():
        with launched(YaFSDPStrategy()) as fabric:
            nets = []
            for _ in range(3):
                model, optimizer = fabric.setup(net := Net(), sgd(net))
                train(fabric, model, optimizer)
                nets.append(weakref.ref(net))
            gc.collect()
            return [net() is not None for net in nets]

    assert run_ranks(work) == [[False, True, True]] * 2


def test_another_run_ends_this_one_and_its_models_then_refuse_to_train():
    def work():
        fabric = L.Fabric(strategy="yafsdp", **devices.placement(2))
        fabric.launch()
        model = fabric.setup(net := Net())
        quiet_trainer(None).fit(Lit(), batches(1))
        with pytest.raises(RuntimeError, match="its run has ended"):
            model(torch.ones(1, 1, dtype=torch.long))
        assert isinstance(net.head.weight, ShardedTensor)
        train(fabric, *fabric.setup(net, sgd(net)))
        fabric.strategy.teardown()

    run_ranks(work)
