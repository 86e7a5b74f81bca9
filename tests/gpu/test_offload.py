"""`cpu_offload`: the numbers are those without it, the device holds only buffers, and no copy races with a kernel."""

import io
import json
from contextlib import contextmanager, nullcontext, redirect_stdout
from unittest import mock

import lightning as L
import pytest
import torch
from torch import nn

import devices
import simulated_gpu
from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.cli.main import main
from lightning_yafsdp.comm.accelerator import AcceleratorStreams
from lightning_yafsdp.comm.streams import Wait
from lightning_yafsdp.trainer.strategy import runtime_of
from parity_suite import MIXED, Evaluated, Lit, Manual, Suite, batches, quiet_trainer, see
from ranks import run_ranks

pytestmark = pytest.mark.gpu

suite = Suite(marker=pytest.mark.gpu, fast="clipped|resumed", slow=[])


class WithAdam(Evaluated):
    make = staticmethod(lambda params: torch.optim.AdamW(params, lr=0.01, eps=1e-3))

    def build(self):
        self.codes = nn.Parameter(torch.ones(3, dtype=torch.uint8), requires_grad=False)
        self.blocks[2].down.requires_grad_(False)
        self.blocks.append(nn.Sequential(nn.Linear(12, 2001), nn.Tanh(), nn.Linear(2001, 12)))

    def configure_optimizers(self):
        return self.make(self.parameters())


def in_small_pieces():
    """The largest weights are then cut into several pieces."""
    return mock.patch("lightning_yafsdp.plan.offload._STAGING_BYTES", 64 << 10)


def trained(make=None):
    def body(run):
        module = WithAdam()
        module.make = make or module.make
        with in_small_pieces():
            trainer = run.fit(module, batches(6))
        see(trainer.optimizers[0].state_dict()["state"])

    return body


CLIPPED = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
for option in ("optimizer", True):
    offloaded = {"cpu_offload": option}
    suite.add(f"clipped-{option}", trained(), options=offloaded, trainer=CLIPPED)
    suite.add(f"mixed-{option}", trained(), options=offloaded, trainer=MIXED, tolerance=1e-2)
offloaded = {"cpu_offload": True}
for name, make in {
    "fused": lambda params: torch.optim.AdamW(params, lr=0.01, eps=1e-3, fused=True),
    "momentum": lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9),
    "nadam": lambda params: torch.optim.NAdam(params, lr=0.01, eps=1e-3),
    "adagrad": lambda params: torch.optim.Adagrad(params, lr=0.01, eps=1e-3),
}.items():
    suite.add(name, trained(make), options=offloaded)
    if name in ("fused", "momentum"):
        suite.add(f"{name}-scaled", trained(make), options=offloaded, trainer={"precision": "16-mixed"}, tolerance=1e-2)
suite.add("replicas", trained(), options=offloaded | {"shard_size": 1}, trainer=CLIPPED)
suite.add("bf16", trained(), options=offloaded, trainer=CLIPPED | {"precision": "bf16-true"}, tolerance=5e-2)
suite.add("auto", trained(), options={"cpu_offload": "auto"})
suite.add("by_value", trained(), options=offloaded, trainer=CLIPPED | {"gradient_clip_algorithm": "value"})


@suite.case(options=offloaded | {"shard_size": 1}, trainer={"accumulate_grad_batches": 2}, unused=True)
class SkipsALayerInTheLastPass(Lit):
    def trunk(self, x):
        for block in self.blocks[: 4 - self.trainer.fit_loop.batch_idx % 2]:
            x = block(x)
        return x


@suite.case(options=offloaded, slow=None)
class ReadsAndWritesEverything(Manual):
    def on_train_batch_end(self, *_):
        weight = self.blocks[1].up.weight
        see([weight, weight.grad, self.optimizers().state[weight]["momentum_buffer"]])
        with torch.no_grad():
            weight.mul_(0.9)
            weight[0].zero_()
            self.optimizers().state[weight]["momentum_buffer"].mul_(0.5)


@suite.case
def resumed_with_and_without(run):
    path = None
    for epochs, (option, format) in enumerate([(True, "file"), (False, "distributed"), ("optimizer", "file")], 1):
        strategy = YaFSDPStrategy(cpu_offload=option, checkpoint_format=format) if run.sharded else "ddp"
        trainer = quiet_trainer(strategy, max_epochs=epochs)
        trainer.fit(module := WithAdam(), batches(), batches(1), ckpt_path=path)
        trainer.save_checkpoint(path := f"{epochs}-{run.sharded}.ckpt")
    see(dict(module.state_dict()))


@suite.case(options=offloaded | {"async_checkpoint": True})
def saved_in_the_background(run):
    class Saves(WithAdam):
        def on_train_batch_end(self, outputs, batch, index):
            if index == 1:
                self.trainer.save_checkpoint("background.ckpt")

    run.fit(Saves())
    saved = torch.load("background.ckpt", map_location="cpu")
    see([dict(saved["state_dict"]), saved["optimizer_states"][0]["state"]])


test_parity = suite.as_test()


# Memory


class Deep(L.LightningModule):
    WIDTH, DEPTH = 256, 32
    WEIGHTS = 4 * WIDTH * WIDTH * DEPTH

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        linears = (nn.Linear(self.WIDTH, self.WIDTH, bias=False) for _ in range(self.DEPTH))
        self.layers = nn.Sequential(*(nn.Sequential(linear, nn.LayerNorm(self.WIDTH), nn.GELU()) for linear in linears))

    def training_step(self, batch):
        return self.layers(batch).square().mean()

    def on_train_batch_start(self, batch, index):
        if index == 2:
            torch.cuda.reset_peak_memory_stats()

    def on_train_end(self):
        self.peak, self.engine = torch.cuda.max_memory_allocated(), runtime_of(self.trainer.strategy).engine

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


def fit_deep(tokens=2, module=None, trainer=None, **options):
    data = torch.utils.data.DataLoader(list(torch.ones(4, tokens, Deep.WIDTH)), batch_size=None)
    quiet_trainer(YaFSDPStrategy(**options), gradient_clip_val=1, **trainer or {}).fit(module := module or Deep(), data)
    return module


def test_each_level_takes_its_shards_off_the_device():
    def work():
        return [fit_deep(cpu_offload=option).peak / Deep.WEIGHTS for option in (False, "optimizer", True)]

    without, state, everything = run_ranks(work)[0]
    assert without > 2 and 1 < state < without - 0.8 and everything < 0.4, (without, state, everything)


@pytest.mark.simulated_gpu
def test_a_model_that_runs_out_of_memory_trains_with_it():
    def work():
        simulated_gpu.set_capacity(int(0.45 * Deep.WEIGHTS))
        fit_deep(cpu_offload=True)
        with pytest.raises(torch.OutOfMemoryError):
            fit_deep()

    run_ranks(work)


def test_the_sums_of_accumulated_bf16_gradients_are_offloaded_and_exact():
    def work():
        arguments = {"precision": "bf16-true", "accumulate_grad_batches": 2}
        once = fit_deep(cpu_offload=True, trainer={"precision": "bf16-true"})
        offloaded, plain = (fit_deep(cpu_offload=option, trainer=arguments) for option in (True, False))
        torch.testing.assert_close(offloaded.state_dict(), plain.state_dict(), rtol=0, atol=0)
        assert offloaded.peak < 1.3 * once.peak

    run_ranks(work)


def test_the_end_of_a_run_does_not_copy_the_host_memory():
    class Notes(Deep):
        def addresses(self):
            state = self.trainer.optimizers[0].state.values()
            return [entries["exp_avg"].local_shard.memory.data_ptr() for entries in state]

        def on_train_end(self):
            self.before = self.addresses()

    def work():
        module = fit_deep(module=Notes(), cpu_offload=True)
        assert module.addresses() == module.before

    run_ranks(work)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["optimizer", "true"])
def test_the_plan_is_near_the_measured_peak(option):
    def plan():
        arguments = "--ranks 2 --tokens 64 --precision 32-true --memory 1GB --json --cpu-offload"
        with redirect_stdout(text := io.StringIO()):
            main(["plan", f"{__file__}:for_planner", *arguments.split(), option])
        return json.loads(text.getvalue())

    (report,) = run_ranks(plan, 1)  # A process that has run backward cannot fork ranks.
    peak = run_ranks(lambda: fit_deep(64, **report["options"]).peak)[0]
    print(f"planned / measured: {report['yafsdp']['peak'] / peak:.3f}")
    assert report["yafsdp"]["peak"] == pytest.approx(peak, rel=0.1)


def for_planner():
    return Deep(), lambda module, tokens: module.training_step(torch.ones(tokens.numel(), Deep.WIDTH))


def test_auto_offloads_only_what_the_budget_demands():
    def work():
        expected, levels = fit_deep().state_dict(), []
        for share in (3, 1.8, 0.8):
            module = fit_deep(cpu_offload="auto", memory_budget=int(share * Deep.WEIGHTS))
            assert module.peak <= share * Deep.WEIGHTS and (share == 3 or module.peak > (share - 0.25) * Deep.WEIGHTS)
            torch.testing.assert_close(module.state_dict(), expected)
            levels.append(module.engine.offload.level / len(module.engine.state.flats))
        return levels

    none, some_state, some_weights = run_ranks(work)[0]
    assert none == 0 < some_state < 1 < some_weights < 2


def test_auto_recomputes_where_that_is_cheaper_than_the_copies():
    def work():
        budget = int(0.9 * fit_deep(64).peak)
        choices = [fit_deep(64, cpu_offload="auto", memory_budget=budget).engine.budget.choice]
        with mock.patch("lightning_yafsdp.plan.offload._FLOPS_PER_BYTE", 1):
            return [*choices, fit_deep(64, cpu_offload="auto", memory_budget=budget).engine.budget.choice]

    slow_link, fast_link = run_ranks(work)[0]
    assert slow_link.recomputed > fast_link.recomputed and slow_link.level < fast_link.level


def test_what_cannot_be_offloaded_is_refused_at_set_up():
    class WithAdafactor(Deep):
        def configure_optimizers(self):
            return torch.optim.Adafactor(self.parameters())

    def work():
        with pytest.raises(ValueError, match="Adafactor is not known to allow that"):
            fit_deep(module=WithAdafactor(), cpu_offload="optimizer")
        with mock.patch("lightning_yafsdp.comm.host_memory.node_memory", return_value=2 * Deep.WEIGHTS):
            for option in ("optimizer", True):
                with pytest.raises(ValueError, match=r"needs \S+ of host memory for each of a node's \d ranks"):
                    fit_deep(cpu_offload=option)
            assert fit_deep(cpu_offload="auto").engine.offload.highest_level < Deep.DEPTH or devices.NAME == "cuda"

    run_ranks(work)


def test_a_steady_step_never_waits_for_the_device():
    class Strict(Deep):
        def on_train_batch_start(self, batch, index):
            torch.cuda.set_sync_debug_mode("error" if index == 3 else 0)

        def on_train_batch_end(self, *_):
            torch.cuda.set_sync_debug_mode(0)

    run_ranks(lambda: fit_deep(module=Strict(), cpu_offload=True) and None)


@pytest.mark.cpu
def test_cpu_ranks_ignore_it():
    def work():
        class Asks(Lit):
            def on_train_start(self):
                assert runtime_of(self.trainer.strategy).engine.offload is None

        quiet_trainer(YaFSDPStrategy(cpu_offload="auto")).fit(Asks(), batches(1))

    run_ranks(work)


# Each wait is needed


@contextmanager
def without_wait(removed):
    submit, wait, wait_on_stream = (getattr(AcceleratorStreams, n) for n in ("_submit", "_wait", "_wait_on_stream"))

    def submit_at_once(streams, job, work, reason):
        alone = mock.patch.multiple(streams, _compute_streams=(), current=lambda: None)
        with alone if reason is removed else nullcontext():
            submit(streams, job, work, reason)

    with mock.patch.multiple(
        AcceleratorStreams,
        _submit=submit_at_once,
        _wait=lambda *args: args[-1] is removed or wait(*args),
        _wait_on_stream=lambda *args: args[-1] is removed or wait_on_stream(*args),
    ):
        yield


@pytest.mark.simulated_gpu
@pytest.mark.slow
def test_a_removed_wait_is_reported():
    def is_reported(reason):
        with without_wait(reason), in_small_pieces():
            trainer = quiet_trainer(YaFSDPStrategy(cpu_offload=True), gradient_clip_val=0.1)
            trainer.fit(WithAdam(), batches(2))
        return bool(simulated_gpu.take_reports())

    names = "HOST_WRITTEN", "STAGING_FREE", "COPIED_IN", "UPDATED", "COPIED_OUT", "SUMMED"
    assert run_ranks(lambda: [name for name in names if not is_reported(Wait[name])]) == [[], []]
