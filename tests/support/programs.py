"""Seeded training programs, and the comparison of their sharded runs with one process on the whole batch."""

import random
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import lightning as L
import torch
from torch import nn

from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.comm.streams import Streams
from lightning_yafsdp.engine import direct_grad
from lightning_yafsdp.tensor import ShardedTensor
from ranks import make_trainer

WIDTH, ROWS = 8, 3


@dataclass(frozen=True, kw_only=True)
class Program:
    seed: int = 0
    ranks: int = 2
    hidden: tuple = (8, 20, 5, 12, 16)  # one layer for each
    frozen: tuple = ()  # layers with a frozen matrix
    order: str = "straight"  # or drawn: "fixed" once, "changing" for each batch, "own" for each batch and rank
    steps: int = 3
    accumulation: int = 1
    zero_stage: int = 3
    recomputed: int = 0
    shard_size: int | None = None
    transport: str = "auto"
    direct: bool = False  # Linear writes its gradient straight into the buffer
    optimizer: str = "sgd"
    set_to_none: bool = True
    clip: float | None = None
    validates: bool = False

    @property
    def batches(self):
        return self.steps * self.accumulation

    def calls(self, batch, rank):
        """The layers that a rank calls for a batch: any may be skipped, repeated or out of order."""
        layers = list(range(len(self.hidden)))
        if self.order == "straight":
            return layers
        key = {"fixed": (), "changing": (batch,), "own": (batch, rank)}[self.order]
        draw = random.Random(repr((self.seed, key)))
        return draw.choice(
            [
                [layer for layer in layers if draw.random() < 0.6],
                draw.sample(layers, len(layers)),
                draw.choices(layers, k=draw.randint(0, len(layers) + 2)),
                layers * draw.randint(1, 2),
            ]
        )

    def data(self, batch, rank):
        generator = torch.Generator().manual_seed(hash((self.seed, batch, rank)) % 2**31)
        return torch.randn(2, ROWS, WIDTH, dtype=torch.float64, generator=generator)

    def validation_batches(self, rank):
        """Those with negative numbers. Ranks with programs of their own also have different counts."""
        return range(-2 - (rank % 3 if self.order == "own" else 0), 0)


def draw_program(seed, ranks, *, own):
    draw = random.Random(repr((seed, ranks, own)))
    depth = draw.randint(2 if own else 1, 6)
    return Program(
        seed=seed,
        ranks=ranks,
        hidden=tuple(draw.randint(1, 24) for _ in range(depth)),
        frozen=tuple(layer for layer in range(depth) if draw.random() < 0.15),
        order="own" if own else draw.choice(["straight", "fixed", "changing", "changing"]),
        accumulation=draw.choice([1, 1, 2, 3]),
        zero_stage=draw.choice([2, 3, 3]),
        recomputed=draw.choice([0, draw.randint(0, depth), depth]),
        shard_size=draw.choice([None, draw.choice([size for size in range(1, ranks + 1) if ranks % size == 0])]),
        direct=draw.random() < 0.5,
        optimizer=draw.choice(["sgd", "sgd", "foreach", "fused", "by the rules"]),
        set_to_none=draw.random() < 0.7,
        clip=draw.choice([None, None, 0.5]),
        validates=draw.random() < 0.4,
        transport=draw.choice(["auto", "collectives"]),
    )


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH, False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class PlainDescent(torch.optim.Optimizer):
    """Unknown to the engine, so that its step goes through the rules of sharded tensors."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        loss = closure and closure()
        with torch.no_grad():
            for param in self.param_groups[0]["params"]:
                if param.grad is not None:
                    param.sub_(param.grad, alpha=self.defaults["lr"])
        return loss


class Model(L.LightningModule):
    """In float64, so that a comparison can be tight."""

    def __init__(self, program):
        super().__init__()
        torch.manual_seed(program.seed)
        self.program = program
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(hidden) for hidden in program.hidden)
        for layer in program.frozen:
            self.blocks[layer].up.weight.requires_grad_(False)
        self.double()
        self.gradients, self.validation_losses = [], []

    def loss(self, data, batch, rank):
        x = self.stem(data[0].to(self.stem.weight.dtype))
        for layer in self.program.calls(batch, rank):
            x = self.blocks[layer](x)
        return (x - data[1]).square().mean()

    def training_step(self, batch):
        return self.loss(*batch, self.global_rank)

    def validation_step(self, batch):
        self.validation_losses.append(self.loss(*batch, self.global_rank))

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append({name: _own_part(param.grad) for name, param in self.named_parameters()})

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=self.program.set_to_none)

    def configure_optimizers(self):
        params = [param for param in self.parameters() if param.requires_grad]
        if self.program.optimizer in ("foreach", "fused"):
            return torch.optim.AdamW(params, lr=0.01, eps=1e-3, **{self.program.optimizer: True})
        if self.program.optimizer == "sgd":
            return torch.optim.SGD(params, lr=0.02, momentum=0.5, weight_decay=0.01)
        return PlainDescent(params, lr=0.02)


def _own_part(gradient):
    """Taken without a collective, whose waits could make up for a missing one."""
    if isinstance(gradient, ShardedTensor):
        return gradient.local_shard.held, gradient.local_shard.tensor.clone()
    return None if gradient is None else (range(gradient.numel()), gradient.flatten().clone())


def trainer_for(program, *, strategy=None, **options):
    strategy = strategy or YaFSDPStrategy(
        zero_stage=program.zero_stage,
        activation_checkpointing=program.recomputed,
        shard_size=program.shard_size,
        transport=program.transport,
        timeout=120,
    )
    defaults = {
        "accumulate_grad_batches": program.accumulation,
        "gradient_clip_val": program.clip,
        "val_check_interval": min(2 * program.accumulation, program.batches),
        "limit_val_batches": 1.0 if program.validates else 0,
        "use_distributed_sampler": False,
    }
    return make_trainer(strategy, program.ranks, **defaults | options)


def loader(program, batches, rank):
    return torch.utils.data.DataLoader([(program.data(batch, rank), batch) for batch in batches], batch_size=None)


def train(model, **options):
    """On one of the program's ranks. `options` go to the Trainer."""
    program = model.program
    trainer = trainer_for(program, **options)
    rank = trainer.global_rank
    with ExitStack() as stack:
        if program.direct:
            stack.enter_context(mock.patch.object(direct_grad, "MIN_NUMEL", 0))
        validation = loader(program, program.validation_batches(rank), rank)
        trainer.fit(model, loader(program, range(program.batches), rank), validation)
    return model


def train_alone(program, rank):
    """Every rank's batches in one process, with neither Lightning's loop nor the engine. It validates as `rank`."""
    model = Model(program)
    optimizer = model.configure_optimizers()
    for step in range(program.steps):
        optimizer.zero_grad(set_to_none=program.set_to_none)
        batches = range(step * program.accumulation, (step + 1) * program.accumulation)
        losses = [model.loss(program.data(batch, r), batch, r) for batch in batches for r in range(program.ranks)]
        torch.stack(losses).mean().backward()
        model.on_before_optimizer_step(optimizer)
        if program.clip:
            nn.utils.clip_grad_norm_(model.parameters(), program.clip)
        optimizer.step()
        if program.validates and step % 2:
            model.zero_grad()  # as Lightning does before it validates
            with torch.no_grad():
                model.validation_losses += [
                    model.loss(program.data(batch, rank), batch, rank) for batch in program.validation_batches(rank)
                ]
    return model


def assert_trained_as_alone(model, rank, tolerance=1e-9):
    """Each step's gradients, down to which are None, the validation losses, and the last weights."""
    alone = train_alone(model.program, rank)

    def assert_close(actual, expected, what):
        torch.testing.assert_close(
            actual,
            expected,
            rtol=tolerance,
            atol=tolerance,
            check_device=False,
            check_dtype=False,
            msg=lambda text: f"{what} on rank {rank}, in {model.program}\n{text}",
        )

    for step, (actual, expected) in enumerate(zip(model.gradients, alone.gradients, strict=True)):
        for name, part in actual.items():
            assert (part is None) == (expected[name] is None), f"{name}.grad in step {step} of {model.program}"
        held = {name: part for name, part in actual.items() if part is not None}
        assert_close(
            torch.cat([values for _, values in held.values()]),
            torch.cat([expected[name][1][span.start : span.stop] for name, (span, _) in held.items()]),
            f"the gradients of step {step}",
        )
    assert_close(model.validation_losses, alone.validation_losses, "the validation losses")
    assert_close(*(nn.utils.parameters_to_vector(each.parameters()) for each in (model, alone)), "the weights")


@contextmanager
def delayed(*, communication=lambda: None, compute=lambda: None):
    """Call `communication` on that stream before each job, and `compute` on the other after each submit and wait."""
    submit, wait = Streams.submit, Streams.wait

    def submit_late(streams, kind, unit, work, *, reason):
        job = submit(streams, kind, unit, lambda: (communication(), work()), reason=reason)
        compute()
        return job

    def wait_longer(streams, job, reason):
        wait(streams, job, reason)
        compute()

    with mock.patch.multiple(Streams, submit=submit_late, wait=wait_longer):
        yield


def check(program, tolerance=1e-9, **options):
    model = train(Model(program), **options)
    assert_trained_as_alone(model, model.trainer.global_rank, tolerance)
