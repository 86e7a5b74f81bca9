"""What `expert_parallel` recognizes, and what a steady step of it sends, waits for and keeps."""

import gc
import weakref
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import devices
from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.streams import Streams
from lightning_yafsdp.engine.local_experts import LocalExperts
from lightning_yafsdp.trainer.strategy import runtime_of
from mixtures import EXPERTS, Experts, Mixture, MixtureBlock, mixture_of
from parity_suite import WIDTH, Lit, batches, quiet_trainer
from ranks import RankFailure, rank, run_ranks

LAYERS = 4


def fit(module, count=2, precision="32-true", **options):
    torch.manual_seed(0)
    trainer = quiet_trainer(YaFSDPStrategy(**{"expert_parallel": True} | options), precision=precision)
    trainer.fit(module := module(), batches(count))
    devices.check()
    return module


class Normalizes(Experts):
    def forward(self, x, index, weights):
        return super().forward(x, index, weights / weights.sum(1, keepdim=True))


class DropsOut(Experts):
    def forward(self, x, index, weights):
        return super().forward(F.dropout(x, 0.1, self.training), index, weights)


class DropsOutRarely(Experts):
    def forward(self, x, index, weights):
        return super().forward(F.dropout(x, 1e-6, self.training), index, weights)


class HasACapacity(Experts):
    def forward(self, x, index, weights):
        chosen = F.one_hot(index.flatten(), self.num_experts)
        place = (chosen.cumsum(0) * chosen).sum(1).view(index.shape)
        return super().forward(x, index, weights * (place <= 2 * index.numel() / self.num_experts))


class KnowsItsTopK(Experts):
    def forward(self, x, index, weights):
        return super().forward(x, index.view(len(x), 2), weights)


class HasABuffer(Experts):
    def __init__(self):
        super().__init__()
        self.register_buffer("scales", torch.arange(1.0, 1 + EXPERTS))

    def forward(self, x, index, weights):
        return super().forward(x, index, weights * self.scales[index])


class HasASharedWeight(Experts):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)


class OneByOne(nn.ModuleList):
    num_experts = EXPERTS

    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS))

    def forward(self, x, index, weights):
        return sum(expert(x) * (weights * (index == n)).sum(1, keepdim=True) for n, expert in enumerate(self))


REASONS = {
    Normalizes: "is not the weighted sum",
    HasACapacity: "is not the weighted sum",
    DropsOut: "draws random numbers",
    DropsOutRarely: "draws random numbers",
    KnowsItsTopK: "a test call raised RuntimeError",
    HasABuffer: "an entry for each expert",
    HasASharedWeight: "it lacks the interface",
    OneByOne: "it lacks the interface",
    lambda: Experts(3): "2 ranks do not divide its 3 experts",
}


def test_other_experts_are_gathered_and_the_log_says_why():
    def work():
        found = []
        for experts in REASONS:
            with mock.patch("lightning_yafsdp.trainer.strategy.rank_zero_warn") as warn:
                on = fit(mixture_of(experts))
            off = fit(mixture_of(experts), expert_parallel=False)
            torch.testing.assert_close(on.state_dict(), off.state_dict(), rtol=0, atol=0)
            found.append([call.args[0] for call in warn.call_args_list])
        return found

    for (message,), reason in zip(run_ranks(work, checked=False)[0], REASONS.values(), strict=True):
        assert "blocks.0.experts, and 3 more like it, are all-gathered" in message and reason in message


def test_a_model_without_experts_is_refused_on_every_rank_and_stays_whole():
    def work():
        with pytest.raises(ValueError, match=r"has no experts\. It looks for a module with an integer `num_experts`"):
            quiet_trainer(YaFSDPStrategy(expert_parallel=True)).fit(module := Lit(), batches())
        return {type(param) for param in module.parameters()}

    assert run_ranks(work) == [{nn.Parameter}] * 2


def test_an_index_out_of_range_ends_the_run():
    class Module(Mixture):
        class block(MixtureBlock):
            def route(self, tokens):
                index, weights = super().route(tokens)
                return index - 4 * rank(), weights

    with pytest.raises(RankFailure, match=r"blocks\.0\.experts has 4 experts, but was given an index below 0"):
        run_ranks(lambda: fit(Module))


class Counted(Mixture):
    """Counts what the fourth step does. On a GPU, any other wait of the host is an error in that step."""

    def on_train_start(self):
        self.counts, self.engine = Counter(), runtime_of(self.trainer.strategy).engine

    def training_step(self, tokens, index):
        if index == 3:
            self.counts.clear()
            self.negotiations = self.engine.scheduler.negotiations
            forbid_host_waits(True)
        return self.loss(tokens)

    def on_train_batch_end(self, *_):
        forbid_host_waits(False)
        if self.global_step == 4:
            self.steady = self.counts + Counter(negotiations=self.engine.scheduler.negotiations - self.negotiations)


def forbid_host_waits(forbidden):
    if devices.ON_GPU:
        torch.cuda.set_sync_debug_mode("error" if forbidden else "default")


@contextmanager
def counting(module):
    submit, read, run = Streams.submit, CommContext.read, LocalExperts.run_with_graph

    def note(key):
        getattr(module, "counts", Counter())[key] += 1

    def counted_submit(streams, kind, unit, work, *, reason):
        note((kind, "experts" in unit))
        return submit(streams, kind, unit, work, reason=reason)

    def counted_read(comm, tensor, label):
        note("host waits")
        forbid_host_waits(False)
        values = read(comm, tensor, label)
        forbid_host_waits(hasattr(module, "negotiations") and module.global_step == 3)
        return values

    with (
        mock.patch.object(Streams, "submit", counted_submit),
        mock.patch.object(CommContext, "read", counted_read),
        mock.patch.object(LocalExperts, "run_with_graph", lambda *args: note("runs") or run(*args)),
    ):
        yield


@pytest.mark.any_device
@pytest.mark.parametrize("recomputed", [0, 3])
def test_a_steady_step_waits_once_for_each_forward_of_a_layer_and_never_gathers_experts(recomputed):
    def work():
        with counting(module := Counted()):
            fit(lambda: module, 5, "bf16-mixed", activation_checkpointing=recomputed, param_dtype="bfloat16")
        return module.steady

    for counts in run_ranks(work):
        calls = LAYERS + recomputed
        assert counts["host waits"] == counts["runs"] == calls
        assert counts["all-to-all", True] == 3 * calls + 2 * LAYERS
        assert counts["all-gather", True] == 0 < counts["all-gather", False] <= 2 * LAYERS
        assert counts["negotiations"] == 3 + LAYERS  # The step's first came before the count began.


@pytest.mark.any_device
@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", "bfloat16"), ("16-mixed", "float16")])
def test_param_dtype_gives_the_numbers_of_gathered_experts(precision, dtype):
    if dtype == "float16" and not devices.ON_GPU:
        pytest.skip("Lightning has no 16-mixed on the CPU.")

    def work():
        return [fit(Mixture, 3, precision, param_dtype=dtype, expert_parallel=on).state_dict() for on in (True, False)]

    for on, off in run_ranks(work):
        torch.testing.assert_close(on, off, rtol=0, atol=5e-3)


@pytest.mark.parametrize("options", [{}, {"activation_checkpointing": "all"}, {"param_dtype": "bfloat16"}], ids=str)
def test_forward_keeps_no_rows_of_a_recomputed_layer_and_no_cast_of_the_weights(options):
    seen = {"rows": [], "weights": []}

    class Watched(Experts):
        def forward(self, x, index, weights):
            seen["weights"].append(weakref.ref(self.up.untyped_storage()))
            hidden = torch.tanh(torch.einsum("tw,ewh->teh", x, self.up))
            seen["rows"].append(weakref.ref(hidden.untyped_storage()))
            each = torch.einsum("teh,ehw->tew", hidden, self.down).gather(1, index[..., None].expand(-1, -1, WIDTH))
            return (each * weights[..., None]).sum(1).to(x.dtype)

    def alive():
        return {kind: sum(ref() is not None for ref in refs) for kind, refs in seen.items()}

    class Module(mixture_of(Watched)):
        def on_before_backward(self, loss):
            self.before = alive()

        def on_after_backward(self):
            self.after = alive()

    def work():
        gc.disable()
        module = fit(Module, 1, "bf16-mixed" if "param_dtype" in options else "32-true", **options)
        return module.before, module.after

    for before, after in run_ranks(work, checked=False):
        assert before["rows"] == (0 if "activation_checkpointing" in options else LAYERS) and after["rows"] == 0
        assert before["weights"] == (0 if "param_dtype" in options else LAYERS)


def test_a_kept_loss_does_not_keep_the_module_alive():
    class Module(Mixture):
        def training_step(self, tokens, index):
            self.kept = self.loss(tokens)
            return self.loss(tokens)

    def work():
        experts = weakref.ref(fit(Module).blocks[0].experts)
        gc.collect()
        return experts() is None

    assert run_ranks(work, checked=False) == [True, True]
