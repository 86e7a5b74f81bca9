"""Each patch lasts as long as its table says, and a release that lacks a private name is refused at set-up."""

import gc
import re
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.strategies import DDPStrategy

from lightning_yafsdp import YaFSDPStrategy, _torch_compat
from lightning_yafsdp.patches import Patch, Patches, Undone
from lightning_yafsdp.trainer import _lightning_compat
from ranks import make_trainer, run_ranks
from small_runs import Model, batches

NEVER_UNDONE = [Patch.DYNAMO_SKIP_LIST, Patch.LOAD_HYDRA_CONFIG]


def patched_attributes(trainer):
    """The attributes of everything that a patch may touch, by identity."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    epoch_loop = trainer.fit_loop.epoch_loop
    instances = [trainer, trainer.fit_loop, epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]
    instances += [trainer.predict_loop, trainer._signal_connector, trainer._checkpoint_connector]
    instances += [trainer.precision_plugin, *trainer.callbacks]
    names = {patch.target.rpartition(".")[2] for patch in Patch}
    return {
        "run": [
            torch.autograd.graph.disable_saved_tensors_hooks,
            torch.autograd._engine_run_backward,
            torch.utils.checkpoint.CheckpointFunction.apply,
            torch.distributed.ProcessGroup._start_coalescing,
            torchmetrics.Metric.sync,
            ZeroRedundancyOptimizer.__init__,
            vars(torch.optim.Optimizer).get("__init_subclass__"),
            _torch_compat.bitsandbytes_matmul().backward,
            len(torch.nn.modules.module._global_parameter_registration_hooks),
            *(name for instance in instances for name in vars(instance) if name in names),
        ],
        "tensors": [
            vars(torch.nn.Parameter).get("data"),
            torch._C._dispatch_has_kernel_for_dispatch_key(Patch.TENSOR_DATA_CHECK.target, "PythonTLSSnapshot"),
            *map(len, _torch_compat.foreach_type_lists),
        ],
    }


@pytest.mark.parametrize("raises", [False, True])
def test_every_patch_is_applied_and_undone_in_time(raises):
    averaging = pytest.importorskip("lightning", minversion="2.6").pytorch.callbacks.WeightAveraging

    class Observed(Model):
        def on_train_batch_end(self, *_):
            self.during = patched_attributes(self.trainer)
            if raises:
                raise ArithmeticError

    def work():
        from bitsandbytes.nn import Linear4bit

        callbacks = [ModelCheckpoint(".", save_last="link"), averaging(), StochasticWeightAveraging(0.1, 9)]
        trainer = make_trainer(YaFSDPStrategy(async_checkpoint=True), precision="bf16-mixed", callbacks=callbacks)
        before, module = patched_attributes(trainer), Observed()
        module.unused = Linear4bit(8, 8)
        callbacks[1].should_update = lambda **_: False
        with (
            mock.patch.object(Patches, "replace", autospec=True, side_effect=Patches.replace) as replace,
            mock.patch.object(Patches, "add", autospec=True, side_effect=Patches.add) as add,
        ):
            try:
                trainer.fit(module, batches(4))
            except ArithmeticError:
                assert raises
        applied = {call.args[1] for call in replace.call_args_list + add.call_args_list}
        assert set(Patch) - applied == {Patch.ATTENTION, Patch.CONVERT_MODULE, *NEVER_UNDONE}
        assert "resume_start" not in module.during["run"] and "advance" in module.during["run"]
        assert all(now != then for now, then in zip(module.during["tensors"], before["tensors"], strict=True))
        assert patched_attributes(trainer)["run"] == before["run"]
        assert patched_attributes(trainer)["tensors"] == module.during["tensors"]  # The optimizer's state is sharded.
        return before["tensors"]

    def work_and_free():
        before = work()
        gc.collect()
        assert patched_attributes(make_trainer("ddp"))["tensors"] == before

    run_ranks(work_and_free, checked=False)


def test_the_manual_has_the_same_table():
    text = (
        (Path(__file__).parents[2] / "docs/architecture.md")
        .read_text()
        .partition("## Patches")[2]
        .partition("\n## ")[0]
    )
    rows = re.findall(r"^\| `([^`]*)` \|.*\| ([^|]*) \|$", text, re.MULTILINE)
    assert rows == [(patch.target, patch.undone.value) for patch in Patch]
    assert [patch for patch in Patch if patch.undone is Undone.NEVER] == NEVER_UNDONE


def lose_a_name_of_torch():
    _torch_compat._names.expect(torch, "_C._renamed")
    _torch_compat.check.cache_clear()


def lose_a_name_of_lightning():
    _lightning_compat._names.expect(DDPStrategy, "_renamed")


def lose_a_patched_method():
    del _TrainingEpochLoop._broadcast_sigterm_tensor


@pytest.mark.parametrize(
    ("lose", "name"),
    [
        (lose_a_name_of_torch, "torch._C._renamed"),
        (lose_a_name_of_lightning, "DDPStrategy._renamed"),
        (lose_a_patched_method, "_TrainingEpochLoop._broadcast_sigterm_tensor"),
    ],
)
def test_a_release_that_lacks_a_name_is_refused_at_set_up(lose, name):
    def work():
        lose()
        module, sync = Model(), torchmetrics.Metric.sync
        with pytest.raises(RuntimeError, match="which the installed libraries lack") as caught:
            make_trainer().fit(module, batches())
        assert module.global_step == 0 and torchmetrics.Metric.sync is sync
        return str(caught.value)

    for message in run_ranks(work, checked=False):
        assert name in message and f"torch {version('torch')}" in message and f"lightning {L.__version__}" in message
