"""The race checker can fail: it notices the removal of each wait in the engine, and the faults that it is made for."""

import ast
import threading
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lightning_yafsdp
import programs
import race_checker
from lightning_yafsdp.comm.streams import ThreadStreams, Wait
from lightning_yafsdp.plan.layers import MIN_UNIT_NUMEL
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.local_shard import LocalShard, ShardContext
from mixtures import Mixture
from parity_suite import batches, quiet_trainer
from programs import Model, Program
from ranks import RankFailure, run_ranks

SHORT = Program(hidden=(8, 20, 5, 12), steps=3)  # The second update is the first that a prefetch follows.
ZERO_2 = Program(hidden=(8, 20, 5), steps=1, zero_stage=2)
OWN_ORDERS = Program(seed=47, hidden=(8, 20, 5, 12, 16, 4), order="own")  # Rank 0 sends zeros twice in a row.
NEEDS_STAGING = replace(SHORT, steps=1, accumulation=2, transport="collectives")
REPLICATED = Program(hidden=(8, 20), steps=2, shard_size=1, set_to_none=False)


class AveragesLate(Model):
    """Groups average their gradients only as the optimizer steps, after a hook has read them."""

    def backward(self, loss):
        with self.trainer.strategy.block_backward_sync():
            loss.backward()


class RunsALayerBeforeTheStep(Model):
    @torch.no_grad()
    def on_before_optimizer_step(self, optimizer):
        self.blocks[0](torch.zeros(programs.WIDTH, dtype=torch.float64))


class WritesBetweenBatches(Model):
    @torch.no_grad()
    def on_train_batch_start(self, _, index):
        if index == 2:
            self.blocks[0].up.weight.mul_(0.9)


class ReadsBetweenBatches(Model):
    def on_train_batch_start(self, *_):
        self.blocks[0].up.weight.tolist()


class ReducesBetweenBatches(Model):
    def on_train_batch_start(self, *_):
        self.trainer.strategy.reduce(torch.ones(()))


class ReducesFromCppAfterASave(Model):
    def on_train_batch_start(self, *_, all_reduce=torch.distributed.ProcessGroup.allreduce):
        self.trainer.strategy.save_checkpoint({}, "between.ckpt")
        all_reduce(torch.distributed.group.WORLD, [torch.ones(1)]).wait()


class GrowsBetweenBatches(Model):
    def on_train_batch_start(self, _, index):
        if index == 2:
            self.added = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
            self.trainer.strategy.configure_ddp()


class KeepsAView(Model):
    view = None

    def on_train_start(self):
        self.blocks[0].up.register_forward_hook(lambda up, *_: setattr(self, "view", up.weight.detach()))

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        self.blocks[0].up.weight.mul_(0.9)

    def on_train_batch_start(self, *_):
        if self.view is not None:
            self.view.sum()


class ReadsInFullPrecision(Model):
    """Its first layer's buffer must grow at the start of the third step, while the prefetch is under way."""

    def __init__(self, program):
        super().__init__(program)
        self.float()

    def on_train_batch_start(self, _, index):
        if index == 1:
            self.blocks[0].up.register_forward_hook(lambda up, _, output: output + up.weight[0, 0])


class SkipsItsHead(Model):
    """The head's all-gather is under way, into the gradient buffers, when backward starts."""

    def __init__(self, program):
        super().__init__(program)
        self.head = torch.nn.Linear(programs.WIDTH, MIN_UNIT_NUMEL // programs.WIDTH, dtype=torch.float64)

    def loss(self, data, batch, rank):
        loss = super().loss(data, batch, rank)
        return loss if batch else loss + self.head(data[0]).mean()


class Unfreezes(Model):
    def on_train_batch_start(self, _, index):
        self.blocks[1].up.weight.requires_grad_(index > 0)


class MeddlesBetweenTwoReduces(Model):
    """Reentrant checkpoints reduce a layer once for each call, and the average across groups follows each reduce."""

    def loss(self, data, batch, rank):
        x = checkpoint(self.blocks[0], self.stem(data[0]), use_reentrant=True)
        if batch:
            x.register_hook(lambda _: self.meddle(self.blocks[0]))
        return checkpoint(self.blocks[0], x, use_reentrant=True).square().mean()

    def meddle(self, block):
        pass


class ClearsOneGradient(MeddlesBetweenTwoReduces):
    def meddle(self, block):
        block.up.weight.grad = None


class KeepsAnOldGradient(MeddlesBetweenTwoReduces):
    def meddle(self, block):
        self.old, block.up.weight.grad, block.down.weight.grad = block.up.weight.grad, None, None


class AssignsAGradient(MeddlesBetweenTwoReduces):
    def meddle(self, block):
        block.up.weight.grad = torch.ones(block.up.weight.shape, dtype=torch.float64)


class Removal(NamedTuple):
    reason: Wait
    site: str  # the function that names the reason
    expected: str  # in a report
    model: type = Model
    program: Program = SHORT
    caller: str | None = None  # of the site, where it has several

    def __str__(self):
        return "-".join(filter(None, [self.reason.name, self.site, self.caller, self.model.__name__]))

    def applies(self, reason, frame):
        while frame.f_code.co_qualname.startswith(("Streams.wait", "Streams.join", "Streams.submit", *_FORWARDING)):
            frame = frame.f_back
        is_site = (reason, frame.f_code.co_qualname) == (self.reason, self.site)
        return is_site and self.caller in (None, frame.f_back.f_code.co_name)


_FORWARDING = ("CommContext.wait", "CommContext.join")
_SHARD_WAIT = Wait.REDUCED, "GradShard._wait"
REMOVALS = [
    Removal(
        Wait.WEIGHT_BUFFER_FREE, "WeightBuffers.all_gather", "addmm.default reads what is written by the all-gather"
    ),
    Removal(
        Wait.GRADIENT_WRITTEN, "GradBuffers._submit_sum", "copy_.default writes what is read by the reduce-scatter"
    ),
    Removal(Wait.GRADIENT_WRITTEN, "GradBuffers._all_reduce", "written by the all-reduce", AveragesLate, REPLICATED),
    Removal(
        Wait.GATHERED, "WeightBuffers.wait_for_all_gather", "reads what is written by the all-gather", caller="unshard"
    ),
    Removal(Wait.GATHERED, "WeightBuffers.wait_for_all_gather", "sum.default reads", KeepsAView, caller="all_gather"),
    # In a straight ZeRO-3 pass, a layer's gather is queued behind that reduce, and so its wait covers this one.
    Removal(
        Wait.GRADIENT_BUFFER_FREE, "GradBuffers._prepare_for_write", "is read by the reduce-scatter", program=ZERO_2
    ),
    Removal(Wait.GRADIENT_BUFFER_FREE, "GradBuffers._complete_gradient", "zero_.default writes", program=OWN_ORDERS),
    Removal(Wait.SCATTERED, "GradBuffers._all_reduce", "div.out writes what is read by", program=REPLICATED),
    Removal(Wait.ALL_REDUCED, "GradBuffers._submit_sum", "by the all-reduce", MeddlesBetweenTwoReduces, REPLICATED),
    Removal(Wait.BORROWED_MEMORY_FREE, "WeightBuffers._wait_for_borrower", "by the all-gather of head", SkipsItsHead),
    Removal(Wait.MEMORY_IDLE, "GradBuffers.lay_out", "was given up", Unfreezes, replace(SHORT, frozen=(1,))),
    Removal(Wait.MEMORY_IDLE, "_Scratch.take", "was given up", program=NEEDS_STAGING),
    Removal(Wait.REDUCED, "GradBuffers.finalize_backward", "reads what is written by the reduce-scatter"),
    Removal(*_SHARD_WAIT, "zero_.default writes", ClearsOneGradient, REPLICATED, caller="begin_reduction"),
    Removal(*_SHARD_WAIT, "clone.default reads", KeepsAnOldGradient, REPLICATED, caller="_take_over_users_changes"),
    Removal(*_SHARD_WAIT, "copy_.default writes", AssignsAGradient, REPLICATED, caller="_take_over_users_changes"),
    Removal(
        Wait.SHARD_SENT,
        "OptimizerHooks._begin_update",
        "writes what is read by the all-gather",
        RunsALayerBeforeTheStep,
    ),
    Removal(
        Wait.SHARD_SENT, "RunCommunicator.before_write", "mul_.Tensor writes what is read by", WritesBetweenBatches
    ),
    Removal(Wait.MEMORY_IDLE, "WeightBuffers._reallocate", "was given up", ReadsInFullPrecision),
    Removal(Wait.COMMUNICATOR_IDLE, "CommContext.collective", "communicates beside", ReadsBetweenBatches),
    Removal(Wait.COMMUNICATOR_IDLE, "UserCollectives._rendezvous", "communicates beside", ReducesBetweenBatches),
    Removal(Wait.COMMUNICATOR_IDLE, "Engine.drain", "communicates beside", ReducesFromCppAfterASave),
    Removal(Wait.MEMORY_IDLE, "Runtime._close_if_changed", "was given up", GrowsBetweenBatches),
    Removal(Wait.ROWS_WRITTEN, "_all_to_all", "writes what is read by the all-to-all", Mixture),
    Removal(Wait.ROWS_RECEIVED, "_all_to_all", "reads what is written by the all-to-all", Mixture),
]


def reports_of(model, program, is_removed=None):
    checker = race_checker.current()
    checker.is_removed, checker.guards_default_group = is_removed, True
    if model is Mixture:
        quiet_trainer(lightning_yafsdp.YaFSDPStrategy(expert_parallel=True)).fit(Mixture(), batches(1))
    else:
        programs.train(model(program), precision="bf16-mixed" if model is ReadsInFullPrecision else "32-true")
    return checker.take_reports()


class ReadsAStaleView(KeepsAView):
    def on_before_backward(self, loss):
        self.view.sum()


@pytest.fixture(scope="module")
def reports():
    def work():
        found = {run: reports_of(*run) for run in dict.fromkeys((each.model, each.program) for each in REMOVALS)}
        found |= {str(each): reports_of(each.model, each.program, each.applies) for each in REMOVALS}
        with mock.patch("lightning_yafsdp.engine.weight_buffers._in_use", lambda _: []):
            found["unnoticed view"] = reports_of(ReadsAStaleView, SHORT)
        return found

    ranks = run_ranks(work)
    return {key: [report for found in ranks for report in found[key]] for key in ranks[0]}


@pytest.mark.parametrize("removal", REMOVALS, ids=str)
def test_a_removed_wait_is_reported(removal, reports):
    assert reports[removal.model, removal.program] == []
    assert any(removal.expected in report.text for report in reports[str(removal)]), reports[str(removal)]


def test_every_wait_is_removed_by_some_test():
    sites = set()
    for path in Path(lightning_yafsdp.__file__).parent.rglob("*.py"):
        for outer in ast.parse(path.read_text()).body:
            for inner in outer.body if isinstance(outer, ast.ClassDef) else [outer]:
                for node in ast.walk(inner):
                    if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "Wait":
                        names = dict.fromkeys(getattr(each, "name", path.name) for each in (outer, inner))
                        sites.add((Wait[node.attr], ".".join(names)))
    tested = {(removal.reason, removal.site) for removal in REMOVALS}
    # CPU ranks do not offload. gpu/test_offload.py removes the waits of the copy streams.
    offload = "PiecewiseUpdate.", "Offload.", "GradBuffers._copy_out", "GradBuffers._all_reduce_offloaded"
    on_cpu = {(reason, site) for reason, site in sites if not site.startswith(offload)}
    assert on_cpu == tested | {(Wait.COMMUNICATOR_IDLE, "Streams.stop_recording")}
    assert {reason for reason, _ in sites} == set(Wait)


def test_a_recording_waits_for_its_last_job():
    """This wait guards no memory, so its removal would show in the recording and not in a report."""
    awaited = threading.Event()

    class Gated(ThreadStreams):
        def _wait(self, job, reason):
            awaited.set()  # The job ends only if someone waits for it.
            super()._wait(job, reason)

    streams = Gated()
    streams.start_recording()
    streams.submit("reduce-scatter", "a unit", awaited.wait, reason=Wait.GRADIENT_WRITTEN)
    _, intervals = streams.stop_recording()
    awaited.set()
    streams.close()
    assert [interval.kind for interval in intervals if not interval.is_wait] == ["reduce-scatter"]


def test_reading_another_layers_bytes_is_reported_though_all_is_in_order(reports):
    assert (
        "stale view",
        "aten.sum.default uses blocks.0.up.weight, whose buffer holds the all-gather of blocks.2",
    ) in (reports["unnoticed view"])


def test_a_report_fails_the_launch():
    def work():
        race_checker.current().is_removed = REMOVALS[0].applies
        programs.train(Model(Program(ranks=1, steps=1)))

    with pytest.raises(RankFailure, match="The race checker reports"):
        run_ranks(work, 1)


def test_a_run_that_fails_during_a_prefetch_is_no_race():
    class Raises(Model):
        def on_train_batch_start(self, batch, index):
            if index:
                raise ValueError("planned")

    def work():
        with pytest.raises(ValueError, match="planned"):
            programs.train(Raises(SHORT))
        return race_checker.current().take_reports(), torch._C._len_torch_dispatch_stack()

    assert run_ranks(work) == [([], 0)] * 2


def test_ddp_runs_outside_the_checker():
    class Probe(Model):
        def on_train_start(self):
            self.modes = torch._C._len_torch_dispatch_stack()

    def work():
        program = Program(ranks=1, steps=1)
        return [programs.train(Probe(program), strategy=name).modes for name in ("ddp", "yafsdp", "ddp")]

    assert run_ranks(work, 1) == [[0, 1, 0]]


def _own_storage(memory, start, stop):
    return torch.empty(0).set_(memory.untyped_storage()[4 * start : 4 * stop])


def _sharded(local):
    span = mock.Mock(numel=local.numel())
    return ShardedTensor(
        LocalShard(local, span, ShardContext(0, 1, mock.Mock(current_version=lambda: None)), "weight"), local.shape
    )


@pytest.mark.parametrize(
    ("touch", "races"),
    [
        pytest.param(lambda memory: memory[7:12].sum(), True, id="overlap at another offset"),
        pytest.param(lambda memory: memory[8:].add_(memory[:4].sum()), False, id="neighbours"),
        pytest.param(lambda memory: _own_storage(memory, 6, 10).sum(), True, id="another storage"),
        pytest.param(lambda memory: memory[::5].sum(), True, id="strides"),
        pytest.param(lambda memory: torch.zeros_like(memory.view(4, 4).t()), False, id="only its shape"),
        pytest.param(lambda memory: torch.ones(16, out=memory), True, id="out"),
        pytest.param(lambda memory: torch._foreach_mul_([memory[:2], memory[4:5]], 2), True, id="list"),
        pytest.param(lambda memory: _sharded(memory[4:6]).mul_(2), True, id="a sharded tensor's range"),
        pytest.param(torch.inference_mode()(lambda memory: memory.to(torch.float64)), True, id="a view that copies"),
    ],
)
@pytest.mark.parametrize("job_is_first", [True, False])
def test_what_counts_as_a_race_whoever_comes_first(touch, races, job_is_first):
    memory, go = torch.zeros(16), threading.Event()
    checker = race_checker.Checker()
    streams = race_checker.CheckedStreams(checker)
    try:
        job = streams.submit(
            "all-gather", "a unit", lambda: (go.wait(), memory[4:8].fill_(1)), reason=Wait.WEIGHT_BUFFER_FREE
        )
        if job_is_first:
            go.set()
            job.event.wait()
        touch(memory)
        go.set()
        streams.wait(job, Wait.GATHERED)
        assert bool(checker.take_reports()) == races
        touch(memory)
    finally:
        go.set()
        streams.close()
    assert checker.take_reports() == []
