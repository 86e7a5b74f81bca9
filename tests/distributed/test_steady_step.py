"""What a step costs once the order of the layers is known."""

import sys
import threading
from collections import Counter
from typing import NamedTuple
from unittest import mock

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lightning_yafsdp
import programs
from lightning_yafsdp._torch_compat import storage_id
from lightning_yafsdp.comm import context, shared_memory
from lightning_yafsdp.comm.collectives import Collectives, NativeCollectives
from lightning_yafsdp.comm.streams import Streams
from lightning_yafsdp.plan import costs
from lightning_yafsdp.trainer.strategy import runtime_of
from parity_suite import quiet_trainer
from programs import Model, Program
from ranks import rank, run_ranks

STEPS, STEADY = 5, slice(2, 4)  # The last step prefetches nothing.
PROGRAMS = {
    "shallow": Program(steps=STEPS, hidden=(8, 20, 5)),
    "deep": Program(steps=STEPS, hidden=(8, 20, 5, 12) * 3, optimizer="foreach"),
    "zero 2": Program(steps=STEPS, zero_stage=2, optimizer="fused"),
    "recomputed": Program(steps=STEPS, recomputed=3, direct=True, set_to_none=False),
    "frozen and clipped": Program(steps=STEPS, frozen=(0, 3), clip=0.5),
    "sent directly": Program(steps=STEPS, hidden=(8, 20, 5), set_to_none=False),
    "shared memory": Program(steps=STEPS, hidden=(8, 20, 5)),
    "small layers together": Program(steps=STEPS, hidden=(8, 20, 5, 12) * 6 + (4,)),
    "replicated": Program(steps=STEPS, ranks=4, shard_size=2, hidden=(8, 20, 5)),
}


class Step(NamedTuple):
    sent: Counter  # bytes, by collective
    jobs: Counter
    negotiations: int
    memory: dict  # the storages that jobs touched, which are held so that none can pass for an earlier one
    read_back: list


class Operators(TorchDispatchMode):
    def __init__(self, note):
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        self._note(func, _tensors((args, kwargs)), _tensors(result))
        return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Observed(Model):
    """A step lasts from one batch's start to the next one's."""

    step = None

    def __init__(self, program):
        super().__init__(program)
        self.register_buffer("constant", torch.ones(3))

    def on_train_start(self):
        self.engine, self.steps, self.negotiations = runtime_of(self.trainer.strategy).engine, [], []

    def on_train_batch_start(self, *_):
        self.step = Step(Counter(), Counter(), self.engine.scheduler.negotiations, {}, [])
        self.steps.append(self.step)

    def note_job(self, step, func, tensors, results):
        if func.namespace == "c10d":
            step.sent[func.overloadpacket.__name__] += min(tensor.nbytes for tensor in tensors)
        else:  # Only what it makes or writes counts, since gloo's reduce-scatter reads a temporary of its own.
            tensors = [] if func.is_view else results
        step.memory.update({storage_id(tensor): tensor.untyped_storage() for tensor in tensors})

    def note_compute(self, func, tensors, _):
        if self.step and func.namespace == "c10d" and "broadcast" in func.name():
            self.step.sent["broadcast"] += 1
        # The model is in float64. Optimizers count their steps in float32, on the host.
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(func.tags)
        if self.step and reads and any(tensor.dtype != torch.float32 for tensor in tensors):
            self.step.read_back.append(str(func))


def observe(program, patch, *, transport):
    model, submit = Observed(program), Streams.submit

    def submit_observed(streams, kind, unit, work, *, reason):
        step = model.step
        step.jobs[kind, unit] += 1

        def observed():
            with Operators(lambda *seen: model.note_job(step, *seen)):
                work()

        return submit(streams, kind, unit, observed, reason=reason)

    def noting(name):
        method = getattr(torch.Tensor, name)
        return lambda *args, **kwargs: (model.step and model.step.read_back.append(name), method(*args, **kwargs))[1]

    patch.setattr(Streams, "submit", submit_observed)
    if transport == "sent directly":
        patch.setattr(shared_memory, "connect", lambda *_, **__: None)
    elif transport != "shared memory":
        patch.setattr(context, "collectives_for", lambda *_: NativeCollectives)
    for name in ("tolist", "numpy", "cpu"):  # No operator shows these on the CPU.
        patch.setattr(torch.Tensor, name, noting(name))
    with Operators(model.note_compute):
        programs.train(model)
    steps, engine = model.steps, model.engine
    earlier = {identity for step in steps[: STEADY.start] for identity in step.memory}
    return {
        "plan": engine.plan,
        "predicted": costs.traffic(engine.plan, engine.num_kept, replicas=program.ranks // engine.plan.shard_size),
        "steps": [
            step._replace(memory=set(step.memory) - earlier, negotiations=following.negotiations - step.negotiations)
            for step, following in zip(steps[STEADY], steps[STEADY.start + 1 :], strict=False)
        ],
    }


@pytest.fixture(scope="module")
def runs():
    def work(count):
        found = {}
        for name, program in PROGRAMS.items():
            if program.ranks == count:
                with pytest.MonkeyPatch.context() as patch:
                    found[name] = observe(program, patch, transport=name)
        return found

    return run_ranks(lambda: work(2), 2, checked=False)[1] | run_ranks(lambda: work(4), 4, checked=False)[1]


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_sends_what_the_plan_predicts(name, runs):
    plan, predicted = runs[name]["plan"], runs[name]["predicted"]
    # Between two ranks, each sends one chunk for a gather or reduce, and the tensor's size for an all-reduce.
    expected = Counter(
        _allgather_base_=predicted.all_gather,
        _reduce_scatter_base_=predicted.reduce_scatter,
        allreduce_=predicted.all_reduce,
    )
    if name == "sent directly":
        expected = Counter(send=predicted.total, recv_=predicted.total)
    elif name == "shared memory":
        expected = Counter()
    for step in runs[name]["steps"]:
        assert step.sent == expected
        for unit in plan.units:
            assert step.jobs["reduce-scatter", unit.name] == sum(flat.trainable for flat in unit.flats)
            assert step.jobs["all-gather", unit.name] <= 2 * len(unit.flats)


@pytest.mark.parametrize("name", PROGRAMS)
def test_communication_touches_no_new_memory(name, runs):
    assert [step.memory for step in runs[name]["steps"]] == [set(), set()]


@pytest.mark.parametrize("name", PROGRAMS)
def test_nothing_is_read_back(name, runs):
    assert [step.read_back for step in runs[name]["steps"]] == [[], []]


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_takes_four_negotiations(name, runs):
    writes = not PROGRAMS[name].set_to_none  # Zeroing the gradients is a write, which takes one more.
    assert [step.negotiations for step in runs[name]["steps"]] == [4 + writes] * 2


class CountsCalls(L.LightningModule):
    """Counts the calls of the package's functions in one steady step, on the training thread."""

    def __init__(self, weights_per_layer):
        super().__init__()
        layers = [[nn.Linear(8, 8, bias=False) for _ in range(weights_per_layer)] for _ in range(4)]
        self.blocks, self.calls = nn.Sequential(*(nn.Sequential(*layer) for layer in layers)), 0

    def training_step(self, batch):
        return self.blocks(batch).sum()

    def on_train_batch_start(self, batch, index):
        sys.setprofile(self.note if index == 3 else None)

    def note(self, frame, event, _):
        self.calls += event == "call" and frame.f_code.co_filename.startswith(lightning_yafsdp.__path__[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.parametrize(
    ("precision", "direct", "most"),
    [("32-true", 0, 28), ("32-true", 1, 49), ("bf16-mixed", 0, 45), ("bf16-mixed", 1, 52)],
)
def test_each_weight_costs_few_python_calls(precision, direct, most):
    """Host time follows this count. Raise a limit only for something that cannot be done once, at set-up."""

    def count(weights_per_layer):
        with mock.patch("lightning_yafsdp.engine.direct_grad.MIN_NUMEL", 0 if direct else 1 << 16):
            trainer = quiet_trainer("yafsdp", precision=precision, max_epochs=1)
            trainer.fit(module := CountsCalls(weights_per_layer), torch.utils.data.DataLoader(torch.ones(10, 8)))
        return module.calls

    added = run_ranks(lambda: count(8) - count(4), checked=False)[0]
    assert 0 < added / 16 <= most


def test_all_gathers_go_on_while_an_all_reduce_between_replicas_is_under_way():
    def work():
        first_layer_is_reached, all_reduce = threading.Event(), Collectives.all_reduce_replicas
        model = Model(Program(ranks=4, shard_size=2, steps=1))
        model.blocks[0].register_full_backward_hook(lambda *_: first_layer_is_reached.set())

        def held_up(*arguments):
            assert first_layer_is_reached.wait(30)
            all_reduce(*arguments)

        with mock.patch.object(Collectives, "all_reduce_replicas", held_up):
            programs.assert_trained_as_alone(programs.train(model), rank())

    run_ranks(work, 4)
