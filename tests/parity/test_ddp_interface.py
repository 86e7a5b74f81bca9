"""Code that takes the strategy for a DDPStrategy, and `trainer.model` for DistributedDataParallel."""

import contextlib

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lightning_yafsdp import YaFSDPStrategy
from parity_suite import WIDTH, Block, Evaluated, Lit, Manual, Suite, batches, quiet_trainer, see
from ranks import rank, run_ranks

suite = Suite(unused=True)
case = suite.case


@case
class AccumulatesUnderNoSync(Manual):
    def training_step(self, tokens, index):
        assert self.trainer.model.module is self and "module.head.bias" in self.trainer.model.state_dict()
        with self.trainer.model.no_sync() if index == 0 else contextlib.nullcontext():
            self.manual_backward(see(self.loss(tokens)))
        if index:
            self.optimizers().step()
            self.optimizers().zero_grad()


def growing(set_up_again):
    class Module(Lit):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                torch.manual_seed(rank())
                self.blocks.append(Block().to(self.device))
                self.trainer.strategy.model = self
                set_up_again(self, self.trainer.strategy)

    return lambda run: run.fit(Module(), max_epochs=3)


def wrap_and_keep_the_optimizer(module, strategy):
    strategy.configure_ddp()
    module.optimizers().add_param_group({"params": module.blocks[-1].parameters()})


suite.add("layer_is_added_and_set_up", growing(lambda module, strategy: strategy.setup(module.trainer)))
suite.add("layer_is_added_and_wrapped", growing(wrap_and_keep_the_optimizer))


@case
def only_rank_zero_has_validation_data(run):
    class Module(Lit):
        def build(self):
            self.allow_zero_length_dataloader_with_multiple_devices = True

        def validation_step(self, tokens, index):
            see(self.loss(tokens))

    run.fit(Module(), batches(4), batches(0 if rank() else 2), max_epochs=2, val_check_interval=2)


@case
class OneRankComputesALocalMetric(Lit):
    def on_train_batch_start(self, tokens, index):
        if rank() == 0:
            metric = torchmetrics.MeanMetric(sync_on_compute=False).to(self.device)
            metric.update(self.loss(tokens).detach())
            metric.sync(distributed_available=lambda: False)
            see(metric.compute())


@case
def steps_work_after_the_run(run):
    strategy = run.fit(Evaluated()).strategy
    with strategy.block_backward_sync():
        see(strategy.predict_step(next(iter(batches())), 0))


@case
def buffers_are_not_broadcast_on_request(run):
    class Module(Lit):
        def build(self):
            self.blocks.append(nn.Sequential(nn.BatchNorm1d(6), nn.Linear(WIDTH, WIDTH)))

    strategy = (YaFSDPStrategy if run.sharded else DDPStrategy)(broadcast_buffers=False, find_unused_parameters=True)
    quiet_trainer(strategy).fit(module := Module(), batches())
    see(dict(module.state_dict()))


test_like_ddp = suite.as_test()


def test_the_plugins_may_be_given_to_the_strategy():
    environment, io = LightningEnvironment(), TorchCheckpointIO()
    strategy = YaFSDPStrategy(
        cluster_environment=environment, checkpoint_io=io, parallel_devices=[torch.device("cpu")] * 3
    )
    trainer = L.Trainer(strategy=strategy)
    assert (trainer.num_devices, strategy.cluster_environment, strategy._users_plugin()) == (3, environment, io)


@pytest.mark.parametrize("format", ["file", "distributed"])
def test_a_checkpoint_loads_in_a_process_without_ranks(format, tmp_path):
    def work():
        trainer = quiet_trainer(YaFSDPStrategy(checkpoint_format=format))
        trainer.fit(module := Lit(), batches())
        trainer.save_checkpoint(tmp_path / "saved")
        return module.state_dict()

    expected = run_ranks(work)[0]
    loaded = YaFSDPStrategy().load_checkpoint(tmp_path / "saved")
    torch.testing.assert_close(loaded["state_dict"], expected, rtol=0, atol=0)
    assert type(loaded["optimizer_states"][0]["state"][0]["momentum_buffer"]) is torch.Tensor
    with pytest.raises(FileNotFoundError, match="missing"):
        YaFSDPStrategy().load_checkpoint(tmp_path / "missing")
