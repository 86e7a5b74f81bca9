"""Run cases under DDP and under YaFSDP in the same ranks, and compare what they saw.

A case is a LightningModule class, which is fitted, or a function of a `Run`. Whatever it passes to `see` is compared,
and so are the weights after each `Run.fit`. All selected cases of a `Suite` share one launch. A case that raises or
hangs ends the launch, and a new one takes the cases after it.
"""

import gc
import inspect
import logging
import pickle
import re
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torch._dynamo  # Optimizers import it on first use, which would cost every rank of every launch seconds.
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves_with_path, tree_map

import devices
from lightning_yafsdp import YaFSDPStrategy
from ranks import RankFailure, make_trainer, rank, run_ranks

WIDTH, VOCABULARY = 12, 19
MIXED = {"precision": "bf16-mixed"}
# For `Trainer.fit`. Lightning 2.5 has no such argument, and trusts every checkpoint.
TRUSTING = {"weights_only": False} if "weights_only" in inspect.signature(L.Trainer.fit).parameters else {}
_TIMEOUT = timedelta(seconds=60)
_seen = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH + 1)
        self.down = nn.Linear(2 * WIDTH + 1, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Lit(L.LightningModule):
    """A language model with enough blocks that each buffer serves two. Cases override one part of it."""

    block = Block

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(self.block() for _ in range(4))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.build()

    def build(self):
        pass

    def trunk(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, tokens):
        return self.head(self.trunk(self.embed(tokens)))

    def loss(self, tokens):
        return F.cross_entropy(self(tokens).flatten(0, 1).float(), tokens.roll(1, 1).flatten())

    def training_step(self, tokens, index):
        return see(self.loss(tokens))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


class Evaluated(Lit):
    def validation_step(self, tokens, index):
        self.log("loss", see(self.loss(tokens)), sync_dist=True)

    test_step = validation_step

    def predict_step(self, tokens, index):
        return self(tokens)


class Manual(Lit):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, tokens, index):
        self.optimizers().zero_grad()
        self.differentiate(tokens)
        self.optimizers().step()

    def differentiate(self, tokens):
        self.manual_backward(see(self.loss(tokens)))


def batches(count=3):
    """Other tokens on each rank."""
    generator = torch.Generator().manual_seed(100 + rank())
    tokens = torch.randint(VOCABULARY, (count, 3, 6), generator=generator)
    return torch.utils.data.DataLoader(list(tokens), batch_size=None)


def see(value):
    """Record a value for the comparison, and pass it on."""
    with torch.no_grad():
        _seen.append(tree_map(_plain, value))
    return value


def _plain(value):
    if not isinstance(value, torch.Tensor):
        return value
    with torch.inference_mode(False):
        return torch.empty(value.shape, dtype=value.dtype).copy_(value.detach().to_dense())


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    body: Callable
    trainer: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)  # of YaFSDPStrategy
    unused: bool = False  # DDP needs find_unused_parameters
    big: bool = False  # take the paths of big layers
    tolerance: float = 2e-5
    slow: list | None = None  # exactly the slow-path warnings that rank 0 must log
    not_simulated: str = ""  # what it needs that the simulated GPU lacks

    @property
    def is_skipped(self):
        return devices.IS_SIMULATED and bool(self.not_simulated)


@dataclass(frozen=True)
class Run:
    case: Case
    sharded: bool

    def trainer(self, **arguments):
        if self.sharded:
            strategy = YaFSDPStrategy(timeout=_TIMEOUT, **self.case.options)
        else:
            strategy = DDPStrategy(timeout=_TIMEOUT, find_unused_parameters=self.case.unused)
        return quiet_trainer(strategy, **self.case.trainer | arguments)

    def fit(self, module, train=None, validation=None, **arguments):
        trainer = self.trainer(**arguments)
        if validation is None and isinstance(module, Evaluated):
            validation = batches(2)
        trainer.fit(module, batches() if train is None else train, validation)
        see(dict(module.state_dict()))
        return trainer


def quiet_trainer(strategy, **arguments):
    """`batches` gives each rank its own data, so no sampler is needed."""
    return make_trainer(strategy, **{"use_distributed_sampler": False} | arguments)


class Suite:
    def __init__(self, ranks=2, *, checked=True, marker=pytest.mark.any_device, fast=None, **defaults):
        """`fast` is a pattern of the cases that `--fast` keeps. By default it keeps every fourth case on the CPU, and
        the variants in mixed precision on the simulated GPU."""
        self.fast = fast or ("mixed" if devices.IS_SIMULATED else None)
        self.ranks, self.checked, self.marker, self.defaults = ranks, checked, marker, defaults
        self.cases = {}
        self._outcomes = {}

    def add(self, name, body, **settings):
        assert name not in self.cases
        self.cases[name] = Case(name=name, body=body, **self.defaults | settings)

    def case(self, body=None, /, *, variant="", **settings):
        """A decorator, with or without settings. Stack it to run a case again as a `variant`."""
        if body is None:
            return lambda body: self.case(body, variant=variant, **settings)
        name = re.sub(r"(?<=[^_])(?=[A-Z])", "_", body.__name__).lower()
        self.add(f"{name}-{variant}" if variant else name, body, **settings)
        return body

    def as_test(self):
        @self.marker
        @pytest.mark.parametrize("name", [pytest.param(name, marks=self._marks(name)) for name in self.cases])
        def test(name, request):
            if self.cases[name].is_skipped:
                pytest.skip(f"The simulated GPU lacks {self.cases[name].not_simulated}.")
            selected = [item.callspec.params["name"] for item in request.session.items if item.obj is test]
            selected = [other for other in selected if not self.cases[other].is_skipped]
            while name not in self._outcomes:
                self._launch([other for other in selected[selected.index(name) :] if other not in self._outcomes])
            outcome = self._outcomes[name]
            if isinstance(outcome, RankFailure):
                pytest.fail(str(outcome), pytrace=False)
            _compare(self.cases[name], outcome)

        return test

    def _marks(self, name):
        is_fast = re.search(self.fast, name) if self.fast else list(self.cases).index(name) % 4 == 0
        return () if is_fast else pytest.mark.slow

    def _launch(self, names):
        with tempfile.TemporaryDirectory() as folder:

            def work():
                gc.freeze()  # Lightning collects garbage in each run, which would go through all that was imported.
                for index, name in enumerate(names):
                    outcome = [_observe(Run(self.cases[name], sharded)) for sharded in (False, True)]
                    Path(folder, f"{index}-{rank()}").write_bytes(pickle.dumps(outcome))
                    torch.distributed.barrier()

            failure = None
            try:
                run_ranks(work, self.ranks, checked=self.checked, timeout=500)
            except RankFailure as error:
                failure = error
            for index, name in enumerate(names):
                paths = [Path(folder, f"{index}-{each}") for each in range(self.ranks)]
                if not all(path.exists() for path in paths) or (failure and name == names[-1]):
                    self._outcomes[name] = failure
                    return
                self._outcomes[name] = [pickle.loads(path.read_bytes()) for path in paths]


def sampled(values):
    """Parameters for a test that starts ranks for each one. `--fast` keeps every fourth, on the CPU."""
    marks = pytest.mark.slow("simulated"), pytest.mark.slow
    return [pytest.param(value, marks=marks[index % 4 > 0]) for index, value in enumerate(values)]


@contextmanager
def logged_warnings():
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    with mock.patch.multiple(logging.getLogger("lightning_yafsdp"), handlers=[handler], propagate=False):
        yield messages


def _observe(run):
    case = run.case
    print(f"== {case.name} under {'YaFSDP' if run.sharded else 'DDP'}")
    _seen.clear()
    torch.manual_seed(0)
    with ExitStack() as stack:
        messages = stack.enter_context(logged_warnings())
        # Each Trainer would search all installed packages for callbacks.
        stack.enter_context(mock.patch("lightning.fabric.utilities.registry.entry_points", return_value=[]))
        if case.big:
            stack.enter_context(mock.patch("lightning_yafsdp.engine.direct_grad.MIN_NUMEL", 0))
            stack.enter_context(mock.patch("lightning_yafsdp.plan.layout.MIN_UNIT_NUMEL", 1))
        run.fit(case.body()) if isinstance(case.body, type) else case.body(run)
    devices.check()
    return list(_seen), messages


def _compare(case, outcomes):
    for each, ((expected, _), (actual, _)) in enumerate(outcomes):
        assert len(actual) == len(expected) > 0
        for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            place = f"rank {each}, value {index} of {len(expected)}"
            assert tree_flatten(ours)[1] == tree_flatten(theirs)[1], place
            leaves = tree_leaves_with_path(ours)
            for (path, one), other in zip(leaves, tree_flatten(theirs)[0], strict=True):
                _compare_leaf(one, other, case.tolerance, f"{place}{''.join(map(str, path))}")
    if case.slow is not None:
        messages = outcomes[0][1][1]
        assert len(messages) == len(case.slow), messages
        for message, pattern in zip(messages, case.slow, strict=True):
            assert re.search(pattern, message), message
        assert not any(sharded[1] for _, sharded in outcomes[1:])


def _compare_leaf(ours, theirs, tolerance, place):
    if isinstance(theirs, torch.Tensor | float):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, msg=lambda text: f"{place}: {text}")
    else:
        assert ours == theirs, place
