"""Models built without memory, through the Trainer on real ranks."""

import os
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader

from lightning_yafsdp import YaFSDPStrategy, load_pretrained
from ranks import make_trainer, rank, run_ranks

safetensors = pytest.importorskip("safetensors.torch")


class Net(nn.Module):
    def __init__(self, width=7, depth=3):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
        self.register_buffer("mix", torch.empty(2, 2), persistent=False)
        self.init_weights()

    def init_weights(self):
        self.mix.fill_(0.25)
        with torch.no_grad():
            self.blocks[1].weight.mul_(torch.rand(self.blocks[1].in_features) + 1)
            self.blocks[1].weight[0].zero_()

    def forward(self, x):
        return self.blocks(x) * self.mix.sum()


class Lit(L.LightningModule):
    def __init__(self, net=None):
        super().__init__()
        self.net = net

    def on_fit_start(self):
        self.start = self.weights()

    def on_train_end(self):
        self.end = self.weights()

    def weights(self):
        return {name: torch.tensor(value.tolist()) for name, value in self.state_dict().items()}

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def data():
    return DataLoader(torch.arange(84.0).view(12, 7).sin(), batch_size=2)


def context(trainer, how):
    return torch.device("meta") if how == "meta" else trainer.init_module(empty_init=True)


def equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def initial_weights(how, ranks, **options):
    class Late(Lit):
        def configure_model(self):
            with context(self.trainer, how):
                self.net = Net()

    torch.manual_seed(5 + rank())
    trainer = make_trainer(YaFSDPStrategy(**options), ranks)
    with context(trainer, how):
        module = Late() if ranks == 3 else Lit(Net())
    trainer.fit(module, data())
    assert module.net.mix.sum() == 1
    return module.start


@pytest.mark.any_device
@pytest.mark.parametrize("how", ["init_module", "meta"])
def test_the_weights_are_rank_zeros_at_every_rank_count(how):
    (alone,) = run_ranks(lambda: initial_weights(how, 1), 1)
    assert not alone["net.blocks.1.weight"][0].any() and alone["net.blocks.1.weight"][1:].all()
    sharded = run_ranks(lambda: initial_weights(how, 3), 3)
    replicated = run_ranks(lambda: initial_weights(how, 2, shard_size=1), 2)
    for weights in sharded + replicated:
        equal(weights, alone)


@pytest.mark.any_device
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_pretrained_weights_train_as_under_ddp(precision, tmp_path):
    safetensors.save_model(Net(), tmp_path / "model.safetensors")

    def train(strategy):
        averaging = [callbacks.WeightAveraging()] if hasattr(callbacks, "WeightAveraging") else []  # from 2.6 on
        trainer = make_trainer(strategy, precision=precision, callbacks=averaging)
        with trainer.init_module(empty_init=True):
            module = Lit(Net())
        load_pretrained(module.net, tmp_path)
        trainer.fit(module, data())
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        saved = torch.load(tmp_path / "last.ckpt", weights_only=True)
        return module.start, module.end, saved["state_dict"], saved.get("current_model_state", {})

    ours, theirs = (run_ranks(lambda name=name: train(name))[0] for name in ("yafsdp", "ddp"))
    equal(ours[0], theirs[0])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6 if precision == "32-true" else 0.02)


@pytest.mark.any_device
def test_a_checkpoint_provides_what_it_has_and_the_constructor_the_rest(tmp_path):
    def resume():
        trainer, first = make_trainer(), Lit(Net())
        trainer.fit(first, data())
        trainer.save_checkpoint(tmp_path / "first.ckpt")
        for how in ("init_module", "meta"):
            trainer = make_trainer(max_epochs=2)
            with context(trainer, how):
                second = Lit(Net())
            trainer.fit(second, data(), ckpt_path=tmp_path / "first.ckpt")
            equal(second.start, first.end)
            assert second.net.mix.sum() == 1

    run_ranks(resume)


@pytest.mark.any_device
def test_a_failure_is_raised_on_every_rank(tmp_path):
    def gap():
        net = Net()
        net.blocks[2].weight = nn.Parameter(torch.empty(7, 7))
        net.blocks[2].weight.data[:6].zero_()  # The last row is on the last rank.
        return net

    def meta_on_one_rank():
        with torch.device("meta" if rank() else "cpu"):
            return Net()

    def file_lost_on_one_rank():
        net, file = Net(), tmp_path / f"{rank()}.safetensors"
        safetensors.save_model(Net(), file)
        load_pretrained(net, file)
        if rank():
            file.unlink()
        return net

    def fail():
        for build, message in (
            (gap, r"uninitialized: net\.blocks\.2\.weight"),
            (meta_on_one_rank, r"only one of ranks 0 and 1: net\.blocks\.0\.bias.*load_pretrained"),
            (file_lost_on_one_rank, r"on rank 1.*1\.safetensors"),
        ):
            trainer = make_trainer()
            with trainer.init_module(empty_init=True):
                module = Lit(build())
            with pytest.raises((ValueError, FileNotFoundError), match=message):
                trainer.fit(module, data())

    run_ranks(fail)


def megabytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1000


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.slow
@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's peak memory counter")
@pytest.mark.parametrize("how", ["init_module", "meta", "pretrained"])
def test_no_rank_holds_the_full_model(how, tmp_path):
    width, depth, ranks = 1000, 48, 3
    layer = width * width * 4 / 1e6
    if how == "pretrained":
        run_ranks(lambda: safetensors.save_model(Net(width, depth), tmp_path / "model.safetensors"), 1)

    class Measured(Lit):
        def on_test_start(self):
            self.peak, self.read = megabytes("VmHWM"), bytes_read()

        def test_step(self, batch, batch_idx):
            assert self.net.blocks[-1](batch).std() > 0.1

    def measure():
        for size, layers in ((7, 2), (width, depth)):  # The small run loads the code that the big one needs.
            trainer = make_trainer(count=ranks)
            Path("/proc/self/clear_refs").write_text("5")
            memory, read = megabytes("VmRSS"), bytes_read()
            with context(trainer, how):
                module = Measured(Net(size, layers)).requires_grad_(False)  # so that it has no gradient memory
            if how == "pretrained" and size == width:
                load_pretrained(module.net, tmp_path)
            trainer.test(module, DataLoader(torch.ones(ranks, size)), verbose=False)
        return module.peak - memory, (module.read - read) / 1e6

    for grown, read in run_ranks(measure, ranks, checked=False):
        assert grown < (depth / ranks + 14) * layer
        assert read < (depth / ranks + 1) * layer


@pytest.mark.slow
def test_init_graphs_reach_spawned_ranks_and_the_trained_weights_come_back():
    def launch():
        del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]  # This process is the launcher, not a rank.
        trainer = make_trainer(YaFSDPStrategy(start_method="spawn"), enable_checkpointing=True)
        with trainer.init_module(empty_init=True):
            module = Lit(Net())
        before = module.weights()
        trainer.fit(module, data())
        return before, module.weights(), torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]

    ((before, after, saved),) = run_ranks(launch, 1, checked=False)
    equal(after, saved)
    assert all(0 < (after[name] - before[name]).abs().max() < 0.1 for name in before)
