"""Lightning's callbacks that average weights keep a shard of the average on each rank, with DDP's numbers."""

import copy

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

import devices
from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.checkpoint.lazy import LazyTensor
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.trainer._lightning_compat import average_of
from lightning_yafsdp.trainer.strategy import runtime_of
from parity_suite import WIDTH, Evaluated, Suite, batches, quiet_trainer, see
from ranks import rank, run_ranks

pytest.importorskip("lightning", minversion="2.6")
EMAWeightAveraging, WeightAveraging = L.pytorch.callbacks.EMAWeightAveraging, L.pytorch.callbacks.WeightAveraging

suite = Suite(3, fast="ema|swa-resumed", slow=[])

CALLBACKS = {
    "mean": WeightAveraging,
    "ema": lambda: EMAWeightAveraging(decay=0.7),
    "foreach": lambda: WeightAveraging(devices.TYPE, multi_avg_fn=get_ema_multi_avg_fn(0.7)),
    "swa": lambda: StochasticWeightAveraging(0.05, swa_epoch_start=1),
    "swa_on_device": lambda: StochasticWeightAveraging(0.05, swa_epoch_start=2, device=None),
}


class Averaged(Evaluated):
    def build(self):
        self.blocks[1].up.requires_grad_(False)
        self.head.weight = self.embed.weight


for name, make in CALLBACKS.items():

    def fitted(run, make=make):
        run.fit(Averaged(), callbacks=[callback := make()], max_epochs=3, num_sanity_val_steps=1)
        see(dict(average_of(callback).state_dict()))

    def resumed(run, make=make):
        class Saves(Averaged):
            def on_train_epoch_end(self):
                if self.current_epoch == 1:
                    self.trainer.save_checkpoint("averaged.ckpt")

        run.fit(Saves(), callbacks=[make()], max_epochs=3)
        saved = torch.load("averaged.ckpt", map_location="cpu", weights_only=False)
        see([dict(saved.get(key, {})) for key in ("state_dict", "current_model_state")])
        run.trainer(callbacks=[make()], max_epochs=4).fit(
            module := Averaged(), batches(), batches(2), ckpt_path="averaged.ckpt", weights_only=False
        )
        see(dict(module.state_dict()))

    suite.add(name, fitted)
    if name in ("ema", "swa"):
        suite.add(f"{name}-resumed", resumed)
        suite.add(f"{name}-offloaded", fitted, options={"cpu_offload": True})


@suite.case(slow=None)
def read_and_called_by_one_rank(run):
    class Reads(Averaged):
        def on_train_epoch_end(self):
            if rank() == 1:
                with torch.no_grad():
                    see(average_of(callback)(torch.zeros(1, 2, dtype=torch.long, device=self.device)))

    callback = EMAWeightAveraging(devices.TYPE, decay=0.5)
    run.fit(Reads(), callbacks=[callback])


@suite.case(slow=None)
class FollowedByATeacherAndPushedByOneRank(Evaluated):
    """The two recipes of docs/post-training.md."""

    def build(self):
        self.teacher = copy.deepcopy(self.blocks).requires_grad_(False)

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        torch._foreach_lerp_(list(self.teacher.parameters()), list(self.blocks.parameters()), 0.1)
        if self.trainer.is_global_zero:
            for param in self.teacher.parameters():
                assert type(see(copy.deepcopy(param.detach()))) is torch.Tensor
        self.trainer.strategy.barrier()


@suite.case
def evaluated_after_the_fit(run):
    trainer = run.fit(module := Averaged(), callbacks=[EMAWeightAveraging(decay=0.5)])
    trainer.validate(module, batches(2), verbose=False)


@suite.case
def with_batch_norm(run):
    class Normalized(Averaged):
        def build(self):
            self.blocks.append(nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(WIDTH), nn.Unflatten(0, (3, 6))))

    run.fit(Normalized(), callbacks=[StochasticWeightAveraging(0.05, swa_epoch_start=1)], max_epochs=2)


test_parity = suite.as_test()


@pytest.mark.any_device
def test_an_update_sends_no_weights_and_a_load_reads_only_shards():
    class Watches(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            collectives, average = runtime_of(trainer.strategy).comm.collectives, average_of(trainer.callbacks[0])
            collectives.gather_tensor = None
            average.update_parameters(module)
            del collectives.gather_tensor
            for ours, theirs in zip(average.parameters(), module.parameters(), strict=True):
                assert isinstance(ours, ShardedTensor) and ours.local_shard.held == theirs.local_shard.held
            trainer.save_checkpoint("averaged.ckpt")

        def on_load_checkpoint(self, trainer, module, checkpoint):
            self.kinds = {type(t) for key in ("state_dict", "current_model_state") for t in checkpoint[key].values()}

    def work():
        for epochs, path in ((1, None), (2, "averaged.ckpt")):
            callbacks = [EMAWeightAveraging(), Watches()]
            trainer = quiet_trainer(YaFSDPStrategy(), callbacks=callbacks, max_epochs=epochs)
            with trainer.init_module(empty_init=True):
                module = Averaged()
            trainer.fit(module, batches(2), ckpt_path=path)
        assert callbacks[1].kinds == {LazyTensor}

    run_ranks(work)


def test_a_decay_that_differs_between_ranks_is_refused():
    def work():
        trainer = quiet_trainer(YaFSDPStrategy(), callbacks=[EMAWeightAveraging(decay=0.5 + rank() / 4)])
        with pytest.raises(RuntimeError, match="the weight average uses a number that differs between ranks"):
            trainer.fit(Averaged(), batches())

    run_ranks(work)
