"""What only a GPU shows: streams of the model's own, the host running ahead, device memory and NCCL's set-up."""

import time
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import programs
from lightning_yafsdp.comm.accelerator import AcceleratorStreams
from lightning_yafsdp.comm.fault import watchdog
from lightning_yafsdp.comm.streams import Wait
from parity_suite import MIXED, WIDTH, Block, Lit, Suite, batches, quiet_trainer
from programs import Model, Program
from ranks import rank, run_ranks

pytestmark = pytest.mark.gpu

# Layers that fork a stream and join it

forks = Suite(marker=pytest.mark.gpu)


def on_side_stream(block, compute, x):
    """Start `compute(x)` on the block's own stream, as PyTorch's notes on CUDA advise. Return the join."""
    main = torch.cuda.current_stream()
    side = block.__dict__.setdefault("side", torch.cuda.Stream())
    side.wait_stream(main)
    x.record_stream(side)
    with torch.cuda.stream(side):
        result = compute(x)

    def join():
        main.wait_stream(side)
        result.record_stream(main)
        return result

    return join


class ForksLast(Block):
    """Backward starts on the side stream."""

    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        routed = super().forward(x)
        return on_side_stream(self, self.shared, x)() + routed


class ForksFirst(ForksLast):
    """Backward ends on the side stream."""

    def forward(self, x):
        join = on_side_stream(self, self.shared, x)
        return Block.forward(self, x) + join()


class UsesAWeightOnBoth(ForksLast):
    def forward(self, x):
        join = on_side_stream(self, self.shared, x)
        return self.shared(Block.forward(self, x)) + join()


class ForksInTheFirstLayerAlone(Lit):
    """Its stream is new to the engine at the very end of the first backward pass."""

    def build(self):
        self.blocks[0] = ForksFirst()


for name, settings in {
    "plain": {},
    "direct": {"big": True},
    "bf16": {"big": True, "trainer": MIXED, "tolerance": 2e-3},
    "zero2": {"big": True, "options": {"zero_stage": 2}},
    "recomputed": {"big": True, "options": {"activation_checkpointing": "all"}},
    "accumulated": {"big": True, "options": {"shard_size": 1}, "trainer": {"accumulate_grad_batches": 2}},
}.items():
    for block in (ForksLast, ForksFirst, UsesAWeightOnBoth):
        forks.case(type(block.__name__, (Lit,), {"block": block}), variant=name, **settings)
forks.case(ForksInTheFirstLayerAlone, big=True)

test_a_layer_with_a_stream_of_its_own = forks.as_test()


def test_a_gradient_buffer_grows_while_two_streams_use_it():
    class Unfreezes(Model):
        def on_train_start(self):
            for block in self.blocks:
                block.requires_grad_()

    def work():
        def forked(up, x):
            return on_side_stream(up, lambda x: nn.Linear.forward(up, x), x)()

        model = Unfreezes(Program(direct=True, optimizer="sgd"))
        model.blocks.requires_grad_(False)
        model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.02, 0.5, weight_decay=0.01)
        for block in model.blocks:
            block.down.forward = forked.__get__(block.down)
        programs.assert_trained_as_alone(programs.train(model), rank())

    run_ranks(work)


# The host and the device


def test_a_model_with_a_one_element_parameter_is_built_empty_and_fitted_twice():
    class Scaled(Lit):
        def build(self):
            self.logit_scale, self.optimizer = nn.Parameter(torch.ones(())), None

        def forward(self, tokens):
            return self.logit_scale * super().forward(tokens)

        def configure_optimizers(self):
            self.optimizer = self.optimizer or torch.optim.AdamW(self.parameters())
            return self.optimizer

    def work():
        scales = []
        with quiet_trainer("yafsdp").init_module(empty_init=True):
            model = Scaled()
        for _ in range(2):
            quiet_trainer("yafsdp").fit(model, batches())
            assert model.logit_scale.is_cpu
            scales.append(model.logit_scale.item())
        return scales

    first, second = run_ranks(work)
    assert first == second and len({1, *first}) == 3


def test_either_stream_may_fall_behind():
    def work():
        for seed in range(4):
            program = replace(programs.draw_program(seed, 2, own=seed % 2 == 1), hidden=(8, 20, 5, 12, 16))
            for stream in ("communication", "compute"):
                with programs.delayed(**{stream: lambda: torch.cuda._sleep(4_000_000)}):
                    programs.check(program, tolerance=1e-7)

    run_ranks(work)


class Steady(Model):
    """From the third step on, a wait of the host between a step's forward and the end of its update is an error."""

    def on_train_start(self):
        self.in_use = []

    def training_step(self, batch):
        torch.cuda.set_sync_debug_mode("error" if self.global_step >= 2 else "default")
        return super().training_step(batch)

    def on_before_optimizer_step(self, optimizer):
        pass

    def on_train_batch_end(self, *_):
        torch.cuda.set_sync_debug_mode("default")
        self.in_use.append(torch.cuda.memory_allocated())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_a_steady_step_neither_waits_for_the_device_nor_grows(precision):
    def work():
        program = Program(steps=6, accumulation=2, direct=True, clip=0.5)
        return programs.train(Steady(program).float(), precision=precision).in_use

    for in_use in run_ranks(work):
        assert len(in_use) == 12 and in_use[4:8] == in_use[8:]


def test_the_whole_model_is_never_on_the_device(monkeypatch):
    monkeypatch.setattr("lightning_yafsdp.plan.layout.MAX_SHARED_NUMEL", 0)  # as with layers of a real size

    class Peaks(Model):
        def on_train_start(self):
            self.peak = torch.cuda.max_memory_allocated()

    def work():
        model = programs.train(Peaks(Program(ranks=4, steps=1, hidden=(2000,) * 40)))
        return model.peak / sum(param.nbytes for param in model.parameters())

    # A quarter of the weights, a quarter of the gradients, and buffers for four of the forty layers.
    assert max(run_ranks(work, 4)) < 0.75


def test_the_callers_dispatch_modes_do_not_see_a_job():
    def work():
        matrix = torch.ones(2, 2, device="cuda")
        with FlopCounterMode(display=False) as counter:
            AcceleratorStreams(matrix.device).submit(
                "all-gather", "a unit", lambda: matrix @ matrix, reason=Wait.GRADIENT_WRITTEN
            )
            assert counter.get_total_flops() == 0
            matrix.mm(matrix)
            assert counter.get_total_flops() > 0
        torch.cuda.synchronize()

    run_ranks(work, 1)


# NCCL's set-up and the watchdog


def test_the_groups_are_made_without_a_warning():
    def work():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            programs.train(Model(Program(steps=1, shard_size=1)))
        return [str(warning.message) for warning in caught if "distributed" in warning.filename]

    assert run_ranks(work) == [[], []]


def test_the_watchdog_leaves_the_capture_of_a_cuda_graph_alone():
    class Captures(Model):
        def on_train_batch_start(self, *_):
            count, graph = torch.zeros((), device=self.device), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                count.add_(1)
                time.sleep(4 * watchdog.TICK_SECONDS)
            graph.replay()
            assert count.item() == 1

    run_ranks(lambda: programs.assert_trained_as_alone(programs.train(Captures(Program(steps=2))), rank()))
