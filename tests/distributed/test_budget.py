"""`memory_budget`, and the summary at the start of a fit."""

import gc
import logging
import re
import sys
import warnings
from itertools import accumulate
from unittest import mock

import lightning as L
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import bench_budget
import simulated_gpu
from bench_budget import BATCH_SHAPES, Measured, least_budget
from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.engine import memory_tracker
from lightning_yafsdp.engine.memory_tracker import OperatorTracker, predict_first_step
from lightning_yafsdp.plan import costs, summary
from lightning_yafsdp.plan.budget import HEADROOM, MemoryProfile, choose, format_size, parse_size
from lightning_yafsdp.plan.layers import find_layers
from lightning_yafsdp.plan.layout import make_plan
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.trainer.strategy import runtime_of
from llama import Llama, next_token_loss
from ranks import make_trainer, rank, run_ranks

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory from /proc")


def named_least(error):
    return parse_size(re.search(r"recomputed, is (\S+)\. ", str(error))[1], "")


# The choice


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("70GiB", 70 << 30),
        ("70GB", 70 * 10**9),
        ("70 gib", 70 << 30),
        (" 1.5 MiB ", 3 << 19),
        (7e10, 7 * 10**10),
        (9, 9),
    ],
)
def test_sizes_are_read(text, size):
    assert parse_size(text, "memory_budget") == size


@pytest.mark.parametrize("text", ["", "lots", "70Q", "70,5GB", "-1GB", "70%", 0, 0.8, True, float("inf"), "1e999"])
def test_other_values_are_refused(text):
    with pytest.raises(ValueError, match=r"memory_budget=.* is not a size"):
        YaFSDPStrategy(memory_budget=text)


sizes = st.integers(0, 10**11)
rising = st.lists(sizes, min_size=1, max_size=8).map(lambda steps: list(accumulate(steps)))
demands = st.builds(
    MemoryProfile, persistent=sizes, weight_buffers=rising, passes=rising.map(lambda p: p[::-1]), update=sizes
)


@given(demands, st.integers(1, 10**12))
def test_the_choice_is_the_best_that_fits_or_the_error_names_a_budget_that_does(demand, budget):
    fitting = [
        (recomputed, -kept)
        for recomputed in range(len(demand.passes))
        for kept in range(len(demand.weight_buffers))
        if demand.peak(recomputed, kept) <= budget / HEADROOM
    ]
    if fitting:
        choice = choose(demand, budget)
        assert (choice.recomputed, -choice.kept) == min(fitting)
        return
    with pytest.raises(ValueError, match="too small") as caught:
        choose(demand, budget)
    least = named_least(caught.value)
    choose(demand, least)
    assert least <= demand.peak(-1, 0) * HEADROOM * 1.002 + 2


def test_other_options_fix_their_part_of_the_choice():
    demand = MemoryProfile(persistent=0, weight_buffers=[100, 200, 300], passes=[900, 500, 100], update=0)
    assert choose(demand, 800, recomputed=2).kept == 2
    assert choose(demand, 800, keep_all=True).recomputed == 2
    with pytest.raises(ValueError, match="leave activation_checkpointing and zero_stage unset"):
        choose(demand, 800, recomputed=1, keep_all=True)


# The meters


def test_the_meter_counts_each_storage_once_while_it_lives():
    older = torch.zeros(100)
    with OperatorTracker() as meter:
        first = torch.zeros(1000)
        second = (first.view(10, 100) + older.add_(1)).t()
        del first
    assert (meter.live, meter.peak) == (4000, 8000)
    del second
    assert meter.live == 0


@pytest.mark.parametrize(
    "build",
    [
        torch.optim.SGD,
        torch.optim.RMSprop,
        lambda params: torch.optim.Adam(params, amsgrad=True, foreach=True),
        lambda params: torch.optim.AdamW(params, lr=torch.tensor(0.1), fused=True),
    ],
)
def test_a_step_on_meta_tensors_predicts_the_real_one(build):
    params = [torch.zeros(size, requires_grad=True) for size in (100_000, 0, 30_000, 70_000)]
    for param in params[:-1]:
        param.grad = torch.ones_like(param)
    optimizer = build(params)
    predicted = predict_first_step(optimizer, torch.device("cpu"))
    assert not optimizer.state and not params[0].any()
    with OperatorTracker() as meter:
        optimizer.step()
    assert predicted == pytest.approx((meter.live, meter.peak - meter.live), abs=64)


# The peak, as the operating system sees it


def peak_within(budget, preset, shapes, **trainer_options):
    module = Measured(preset)
    bench_budget.fit(module, shapes, budget, **trainer_options)
    return module.peak_bytes / budget


def warm_up():
    """Code and the kernels' workspaces are loaded at first use, and are no part of a budget."""
    peak_within(1 << 30, "tiny", [(1, 8)])


@pytest.mark.slow
@linux
@pytest.mark.first
@pytest.mark.parametrize(("preset", "factor"), [("deep", 1.25), ("wide", 1), ("wordy", 1)])
def test_the_peak_stays_within_the_budget_and_uses_it(preset, factor):
    def work():
        warm_up()
        shapes = [BATCH_SHAPES[preset]] * 2
        return peak_within(int(factor * least_budget(preset, shapes)), preset, shapes)

    assert 0.88 < run_ranks(work, checked=False)[0] <= 1


@pytest.mark.slow
@linux
@pytest.mark.first
def test_the_peak_stays_within_the_budget_with_accumulation_and_longer_batches_later():
    def work():
        warm_up()
        short, long, options = (1, 32), (2, 128), {"accumulate_grad_batches": 2}
        budget = int(1.1 * least_budget("wordy", [long] * 2, **options))
        return peak_within(budget, "wordy", [short] * 4 + [short, long, long, short], **options)

    assert 0.88 < run_ranks(work, checked=False)[0] <= 1


# What is measured when, and what it leaves behind


class Watched(L.LightningModule):
    """A tiny Llama with dropout. For each batch it notes the plan, and whether the batch was measured."""

    def __init__(self, optimizer=torch.optim.AdamW):
        super().__init__()
        torch.manual_seed(0)
        self.llama, self.build_optimizer = Llama("tiny"), optimizer
        for block in self.llama.blocks:
            block.feed_forward = nn.Sequential(block.feed_forward, nn.Dropout(0.1))
        self.plans, self.measured, self.block_calls = [], [], []
        self.llama.blocks[-1].register_forward_pre_hook(lambda *_: self.block_calls.append(len(self.plans) - 1))

    def training_step(self, batch):
        budget = runtime_of(self.trainer.strategy).engine.budget
        self.plans.append(budget and (budget.choice.recomputed, budget.choice.kept))
        self.measured.append(budget and budget._timeline is not None)
        tokens = torch.tensor([list(batch.encode())], device=self.device) if isinstance(batch, str) else batch
        return next_token_loss(self.llama(tokens), tokens)

    def configure_optimizers(self):
        self.optimizer = self.build_optimizer(self.parameters())
        return self.optimizer


def train(module, batches, options, **trainer_options):
    torch.manual_seed(rank())
    batches = [torch.randint(256, batch) if isinstance(batch, tuple) else batch for batch in batches]
    trainer = make_trainer(YaFSDPStrategy(**options), use_distributed_sampler=False, **trainer_options)
    trainer.fit(module, DataLoader(batches, batch_size=None))
    return module


def refusal(module, batches, budget=1, **trainer_options):
    with pytest.raises(ValueError, match=r"memory_budget=.* is too small") as caught:
        train(module, batches, {"memory_budget": budget}, **trainer_options)
    return named_least(caught.value)


@pytest.mark.slow
@pytest.mark.any_device
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_ranks_take_the_same_plan_and_it_leaves_no_trace_in_the_numbers(precision):
    def work():
        batches = [(1, 16), (1, 16), (1, 16), (1, 16), (1 + 2 * rank(), 64), (1, 16), (3, 64), (1, 16)]
        options = {"precision": precision, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
        budget = int(1.1 * refusal(Watched(), [(3, 64)] * 2, **options))
        plain, fitted = (train(Watched(), batches, given, **options) for given in ({}, {"memory_budget": budget}))
        torch.testing.assert_close(fitted.state_dict(), plain.state_dict(), rtol=0, atol=0)
        return fitted.plans, fitted.measured

    (plans, measured), other = run_ranks(work)
    assert (plans, measured) == other
    # The third batch is measured too if the second was the first to need staging memory.
    assert measured[:2] + measured[3:] == [True, True, False, True, False, False, False]
    assert plans[0] == plans[4] == (4, 0) and plans[3][0] == 0 and 0 < plans[-1][0] < 4


@pytest.mark.any_device
def test_auto_plans_with_the_memory_of_the_rank_that_has_least():
    def work():
        batches = [(3, 64)] * 3
        roomy = train(Watched(), batches, {"memory_budget": "auto"}).plans[-1]
        tight = int(1.1 * refusal(Watched(), batches))
        with mock.patch.object(memory_tracker, "usable_memory", lambda *_: tight << 10 * (1 - rank())):
            return roomy, *(train(Watched(), batches, {"memory_budget": b}).plans[-1] for b in ("auto", tight))

    for roomy, automatic, stated in run_ranks(work):
        assert roomy == (0, 4) != automatic == stated


@pytest.mark.simulated_gpu
def test_auto_counts_what_the_rank_has_allocated_already_as_usable():
    def work():
        simulated_gpu.set_capacity(100 << 20)
        held = torch.empty(30 << 20, dtype=torch.uint8, device="cuda")
        return memory_tracker.usable_memory(held.device, 1)

    assert run_ranks(work, 1) == [int(memory_tracker.GPU_SHARE * (100 << 20))]


@pytest.mark.any_device
def test_a_step_is_measured_again_when_it_may_need_more():
    class Thawing(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            module.llama.blocks.requires_grad_(index >= 2)

    def work():
        roomy = {"memory_budget": "1GB"}
        shapes = train(Watched(), [(8, 4), (1, 16), (2, 8), (2, 16), (4, 4)], roomy)
        text = train(Watched(), ["short", "short", "much longer", "much longer", "much longer"], roomy)
        unfrozen = train(Watched(), [(1, 4)] * 4, roomy, callbacks=[Thawing()])
        return shapes.measured, text.measured, text.block_calls, unfrozen.measured

    shapes, text, block_calls, unfrozen = run_ranks(work)[0]
    assert shapes == [True, True, False, True, False]
    assert text == [True, False, False, True, False]
    assert block_calls == [0, 0, 1, 2, 2, 3, 3, 4]  # Text hides its size, so the layers themselves notice.
    assert unfrozen == [True, False, True, False]


@pytest.mark.slow("simulated")
@pytest.mark.any_device
def test_a_budget_is_refused_before_the_first_update_and_the_least_is_the_least():
    def work():
        module, batches = Watched(), [(2, 32)] * 3
        least = refusal(module, batches)
        assert len(module.plans) == 1 and not any(module.optimizer.state.values())
        assert refusal(Watched(), batches, int(0.99 * least)) == least
        assert train(Watched(), batches, {"memory_budget": least}).plans[-1][0] > 0
        # The state of other optimizers is known only once they have stepped.
        module = Watched(torch.optim.Adafactor)
        least = refusal(module, batches)
        assert len(module.plans) == 1
        train(Watched(torch.optim.Adafactor), batches[:2], {"memory_budget": least})

    run_ranks(work)


# The peak, as a GPU's allocator sees it


def device_peak(batches, options, **trainer_options):
    """Of a whole run, from set-up to teardown."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    plans = train(Watched(), batches, options, **trainer_options).plans
    return torch.cuda.max_memory_allocated(), plans[-1]


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "accumulation"), [("32-true", 1), ("bf16-mixed", 2), ("bf16-true", 2)])
def test_the_devices_peak_stays_within_the_budget_and_uses_it(precision, accumulation):
    def work():
        options = {"precision": precision, "accumulate_grad_batches": accumulation}
        short, long = (1, 32), (4, 64)
        batches = [short] * 4 + [short, long, long, long]
        least = refusal(Watched(), [long] * 4, **options)
        most, _ = device_peak([long] * 4, {"zero_stage": 2}, **options)
        torch.distributed.all_gather_object(peaks := [0, 0], most)  # Padding has no state, so they may differ.
        budgets = (least, (least + max(peaks)) // 2, int(1.2 * max(peaks)))
        return [(budget, *device_peak(batches, {"memory_budget": budget}, **options)) for budget in budgets]

    for results in run_ranks(work):
        assert all(0.8 * budget < peak <= budget for budget, peak, _ in results), results
        lean, middle, roomy = (plan for _, _, plan in results)
        assert lean[0] > middle[0] > 0 and roomy == (0, 4)


@pytest.mark.simulated_gpu
def test_a_run_that_is_out_of_memory_trains_with_the_devices_capacity_as_its_budget():
    def work():
        batches, options = [(4, 64)] * 4, {"precision": "bf16-mixed"}
        capacity = int(1.1 * refusal(Watched(), batches, **options))
        expected = train(Watched(), batches, {}, **options).state_dict()
        gc.collect()
        simulated_gpu.set_capacity(capacity)
        fitted = train(Watched(), batches, {"memory_budget": capacity}, **options).state_dict()
        torch.testing.assert_close(fitted, expected, rtol=0, atol=0)
        gc.collect()
        with pytest.raises(torch.OutOfMemoryError):
            train(Watched(), batches, {}, **options)

    run_ranks(work)


# The summary


def planned(build, shard_size, layers=None):
    with torch.device("meta"):
        model = build()
    found = find_layers(model, layers)
    return make_plan(model, found, shard_size), found


def test_the_summary_gives_the_figures_of_the_plan():
    plan, layers = planned(lambda: Llama("llama2_7b"), 8)
    text = summary.describe(plan, layers, Mesh(world_size=16, shard_size=8), kept=0, recomputed=3)
    shard = 4 * 6_738_415_616 / 8
    assert "32 x Block; sharded alone: embedding, head" in text
    assert f"{format_size(shard)} weights + {format_size(shard)} gradients" in text
    assert f"{format_size(7 * shard)} reduce-scatter + {format_size(shard)} all-reduce" in text
    assert text.endswith("recomputed: 3 layers")


def test_kept_units_take_the_place_of_the_shared_buffers():
    plan, _ = planned(lambda: nn.Sequential(*(nn.Linear(64, width, bias=False) for width in (4, 1, 2, 3))), 2)
    assert [size // 256 for size in costs.weight_buffers(plan)] == [7, 9, 10, 10, 10]


def test_advice_names_the_option_that_helps():
    def llama():
        return Llama("llama_1b")

    assert summary.advice(planned(llama, 8)[0], 0) is None
    assert summary.advice(planned(lambda: Llama("tiny"), 1)[0], 0) is None
    assert "`shard_size`" in summary.advice(planned(llama, 1)[0], 0)
    lumped, _ = planned(lambda: nn.Sequential(nn.ModuleDict({"all": llama()})), 8, ["Llama"])
    assert re.search(r"most weights are in 0\.all.*`layers`", summary.advice(lumped, 0))
    frozen, _ = planned(lambda: llama().requires_grad_(False), 8)
    assert summary.advice(frozen, 0) is None and "`zero_stage=3`" in summary.advice(frozen, 24)


def test_rank_zero_alone_logs_the_summary_the_choice_and_the_warning():
    def work():
        lines, handler = [], logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logger = logging.getLogger("lightning.pytorch")
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        module = Watched(torch.optim.SGD)
        module.table = nn.Parameter(torch.zeros(4096, 4096), requires_grad=False)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(module, [(1, 4), (1, 8)], {"memory_budget": "1GB"})
        return [line for line in [*lines, *(str(w.message) for w in caught)] if line.startswith(("YaFSDP", "Shard"))]

    (overview, choice, warning), silent = run_ranks(work)
    assert "4 x Block" in overview and "to fit memory_budget" in overview
    assert "0 of 4 layers are recomputed and 4 of 4 units stay gathered" in choice
    assert "Sharding saves little" in warning
    assert not silent
