"""Folders that Lightning's FSDPStrategy and ModelParallelStrategy have written."""

import os
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from test_checkpoint import AtEpochEnd, assert_close, saving
from test_checkpoint_sharing import manager
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Shard

from lightning_yafsdp import YaFSDPStrategy
from ranks import make_trainer, run_ranks
from small_runs import Block, SameBatch

WIDTH = 12


class Model(L.LightningModule):
    """Its optimizer has two groups, whose parameters have equal shapes and are not in the order of their names."""

    def __init__(self, seed=0, compiled=False, groups=2):
        super().__init__()
        torch.manual_seed(seed)
        self.groups, self.blocks = groups, nn.Sequential(*(Block(WIDTH) for _ in range(4)))
        self.register_buffer("scale", torch.rand(()) + 1)
        if compiled:
            self.blocks[1] = torch.compile(self.blocks[1], backend="eager")

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            mesh = self.trainer.strategy.device_mesh["data_parallel"]
            for number, block in enumerate(self.blocks):  # Matrices are cut into rows or into columns.
                fully_shard(block, mesh=mesh, shard_placement_fn=lambda param, n=number: Shard(n % param.ndim))

    def training_step(self, batch):
        return (self.scale * self.blocks(batch)).square().mean()

    def configure_optimizers(self):
        params = list(self.parameters())[::-1]
        groups = [{"params": params[n :: self.groups], "lr": 0.01 * (n + 1)} for n in range(self.groups)]
        optimizer = torch.optim.AdamW(groups, eps=1e-3)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}]


class FSDPOnTheCPU(FSDPStrategy):
    """The Trainer refuses the CPU only for the class itself."""

    def _setup_model(self, model):
        policy = ModuleWrapPolicy({Block})
        return FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=self.root_device, use_orig_params=True
        )


def fit(strategy, model, epochs, path=None, **args):
    trainer = make_trainer(strategy, max_epochs=epochs, limit_train_batches=2, **args)
    trainer.fit(model, SameBatch(WIDTH), ckpt_path=path)
    return trainer


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    def work():
        fit(ModelParallelStrategy(2, 1), Model(), 1, callbacks=saving(folder / "fsdp2"))
        fit(FSDPOnTheCPU(state_dict_type="sharded"), Model(), 1, callbacks=saving(folder / "fsdp1"))
        return list(fit("ddp", Model(), 2).lightning_module.state_dict().values())

    folder = tmp_path_factory.mktemp("foreign")
    return folder, run_ranks(work, checked=False)[0]


def test_it_resumes_with_its_optimizer_state_on_other_ranks(written):
    def work():
        for name, compiled in (("fsdp1", False), ("fsdp2", False), ("fsdp2", True)):
            trainer = fit(None, Model(seed=1, compiled=compiled), 2, folder / name)
            assert trainer.global_step == 4
            assert_close(list(trainer.lightning_module.state_dict().values()), expected)
        with pytest.raises(RuntimeError, match="does not fit the optimizer AdamW: its parameter group 0 holds other"):
            fit(None, Model(groups=1), 2, folder / "fsdp2")

    folder, expected = written
    run_ranks(work, 3)


def copy_of(folder, tmp_path):
    (copy := tmp_path / "last.ckpt").mkdir()
    for file in folder.iterdir():
        (copy / file.name).write_bytes(file.read_bytes())
    return copy


def test_a_save_replaces_it(written, tmp_path):
    def work():
        again = AtEpochEnd(lambda trainer: trainer.save_checkpoint(path))
        fit(YaFSDPStrategy(checkpoint_format="distributed"), Model(seed=1), 2, path, callbacks=[again])

    path = copy_of(written[0] / "fsdp2", tmp_path)
    run_ranks(work)
    assert len(os.listdir(path)) == 4  # the metadata, the common file, and a file for each rank
    assert_close(list(manager().load(path, None, None, alone=True)["state_dict"].values()), written[1])


def test_a_folder_that_is_overwritten_during_a_load_is_not_mixed(written, tmp_path):
    path = copy_of(written[0] / "fsdp2", tmp_path)
    loaded = manager().load(path, None, None)
    os.utime(path / "__1_0.distcp", (0, 0))
    with pytest.raises(RuntimeError, match="another job replaced it"):
        loaded["state_dict"]["blocks.0.linear.weight"].sum()


def test_damage_and_code_in_it_are_refused(written, tmp_path):
    path = copy_of(written[0] / "fsdp2", tmp_path)
    row = manager().load(path, None, None, alone=True)["state_dict"]["blocks.0.linear.weight"][0].numpy().tobytes()
    (path / "__0_0.distcp").write_bytes((path / "__0_0.distcp").read_bytes().replace(row, row[::-1]))
    with pytest.raises(RuntimeError, match=r"damaged: the checksum of state_dict\.blocks\.0\.linear\.weight"):
        manager().load(path, None, None)
    (path / ".metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(pickle.UnpicklingError, match=r"names builtins\.print"):
        manager().load(path, None, None)
