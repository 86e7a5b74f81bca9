"""Checkpoints through the Trainer, on real ranks and against DDP."""

import inspect
import os
import re
import threading
import zipfile
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils.data import DataLoader

import small_runs
from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.checkpoint import mounts, save, sources
from lightning_yafsdp.checkpoint.lazy import LazyStorage
from lightning_yafsdp.checkpoint.reader import Reader
from ranks import make_trainer, rank, run_ranks

pytestmark = pytest.mark.any_device

DATA = Path(__file__).parents[1] / "data"
HAS_WEIGHTS_ONLY = "weights_only" in inspect.signature(L.Trainer.fit).parameters  # from Lightning 2.6 on
FORMATS = ("file", "distributed")
PRIVATE_DISK = Path("/proc/self/cwd")  # The same path is another folder on each rank, as on nodes that share no disk.


class Model(L.LightningModule):
    """Tied, frozen, unused, scalar and four-dimensional weights and a buffer. All ranks train on the same batches."""

    def __init__(self, seed=0, hidden=7, depth=3):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 5)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, 5)) for _ in range(depth))
        )
        self.mixers = nn.ModuleList([nn.Conv2d(3, 3, (3, 5), padding="same")])
        self.head = nn.Linear(5, 11, bias=False)
        self.head.weight = self.embed.weight
        self.blocks[1][0].requires_grad_(False)
        self.unused = nn.Linear(2, 3)
        self.scale = nn.Parameter(torch.rand(()) + 1)
        self.register_buffer("seen", torch.tensor(seed))

    def training_step(self, ids):
        self.seen += 1
        hidden = self.mixers[0](self.blocks(self.embed(ids))[:, :, None])[:, :, 0]
        return nn.functional.cross_entropy((self.head(hidden) * self.scale).flatten(0, 1), ids.roll(1).flatten())

    def train_dataloader(self):
        return DataLoader(torch.arange(18).view(6, 3) % 11, batch_size=2)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(module=None, epochs=1, *, ddp=False, options=None, ckpt_path=None, weights_only=None, **args):
    strategy = "ddp_find_unused_parameters_true" if ddp else YaFSDPStrategy(**options or {})
    defaults = {"max_epochs": epochs, "use_distributed_sampler": False, "num_sanity_val_steps": 2}
    trainer = make_trainer(strategy, **defaults | args)
    trusting = {} if weights_only is None or not HAS_WEIGHTS_ONLY else {"weights_only": weights_only}
    trainer.fit(module or Model(), ckpt_path=ckpt_path, **trusting)
    return trainer


def resumed(path, module=None, **args):
    """The weights after a second epoch, of a model that starts with others."""
    return fit(module or Model(seed=1), 2, ckpt_path=path, **args).lightning_module.state_dict()


class AtEpochEnd(Callback):
    def __init__(self, action):
        self.action = action

    def on_train_epoch_end(self, trainer, module):
        self.action(trainer)


def saving(path):
    return [AtEpochEnd(lambda trainer: trainer.save_checkpoint(path))]


def tensors(path):
    saved = torch.load(path, map_location="cpu", weights_only=True)
    return saved["state_dict"], saved["optimizer_states"][0]["state"], saved["global_step"]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_device=False)


def enter_own_folder(parent):
    folder = parent / f"node{rank()}"
    folder.mkdir(exist_ok=True)
    os.chdir(folder)


def test_every_way_of_saving_has_ddps_contents_and_resumes_on_any_rank_count(tmp_path):
    def first():
        sources.BLOCK = 24  # Each part then has several blocks.
        fit(ddp=True).save_checkpoint(tmp_path / "ddp")
        for format in FORMATS:
            trainer = fit(options={"checkpoint_format": format})
            trainer.save_checkpoint(tmp_path / format)
        mounts.type_of = lambda path: "nfs4" if dist.get_rank() else "ext4"
        fit().save_checkpoint(tmp_path / "streamed")
        straight = fit(epochs=2).lightning_module.state_dict()
        for format in FORMATS:
            assert_same(resumed(tmp_path / format), straight)
        assert_close(resumed(tmp_path / "file", ddp=True), straight)
        return straight

    straight = run_ranks(first, 2)[0]
    assert_close(tensors(tmp_path / "file"), tensors(tmp_path / "ddp"))
    assert (tmp_path / "streamed").read_bytes() == (tmp_path / "file").read_bytes()
    with zipfile.ZipFile(tmp_path / "file") as archive:
        assert archive.testzip() is None
    state = tensors(tmp_path / "file")[0]
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    dcp_to_torch_save(tmp_path / "distributed", tmp_path / "converted")
    assert_same(tensors(tmp_path / "converted")[0], state)
    wanted = {"state_dict": Model(seed=1).state_dict()}
    dcp.load(wanted, checkpoint_id=tmp_path / "distributed", no_dist=True)
    assert_same(wanted["state_dict"], state)

    def second():
        sizes, materialize = [], LazyStorage.materialize
        LazyStorage.materialize = lambda storage: (sizes.append(storage.size), materialize(storage))[1]
        for name in (*FORMATS, "ddp", "converted"):
            assert_close(resumed(tmp_path / name), straight)
        assert max(sizes) <= 8  # Only scalars were read in full.

    run_ranks(second, 3)


@pytest.mark.slow
def test_shard_groups_share_the_writing_and_all_read(tmp_path):
    def work():
        for format in FORMATS:
            options = {"shard_size": 2, "checkpoint_format": format}
            fit(options=options).save_checkpoint(tmp_path / format)
        straight = fit(epochs=2, ddp=True).lightning_module.state_dict()
        for format in FORMATS:
            assert_close(resumed(tmp_path / format, options={"shard_size": 2}), straight)

    run_ranks(work, 4)
    assert len(list((tmp_path / "distributed").glob("__[0-3]_*.distcp"))) == 4


def test_checkpoints_of_the_first_release_still_resume():
    def work():
        return [resumed(DATA / f"{format}-0.1.ckpt") for format in FORMATS], resumed(DATA / "file-0.1.ckpt", ddp=True)

    (ours, ddps), _ = run_ranks(work, 2)
    assert_close(ours, [ddps, ddps])
    assert ddps["seen"] == 6


@pytest.mark.slow
@pytest.mark.skipif(not PRIVATE_DISK.exists(), reason="needs /proc")
def test_nodes_that_share_no_disk(tmp_path):
    class Keeps(Callback):
        """Reads on one rank, while rank 0 goes on to a barrier. Keeps another tensor beyond the load."""

        def on_load_checkpoint(self, trainer, module, checkpoint):
            state = checkpoint["state_dict"]
            self.total = float(state["blocks.0.0.weight"].sum()) if trainer.global_rank == 1 else None
            self.kept = state["blocks.2.0.weight"]
            dist.barrier()

    def work():
        enter_own_folder(tmp_path)
        straight = fit(epochs=2).lightning_module.state_dict()
        for format in FORMATS:
            if dist.get_rank() == 1:  # A checkpoint of the same name from another run.
                torch.save({"state_dict": Model(seed=2).state_dict()}, format)
            first = fit(options={"checkpoint_format": format}, callbacks=saving(PRIVATE_DISK / format))
            saved, keeps = first.lightning_module.state_dict(), Keeps()
            assert_same(resumed(PRIVATE_DISK / format, callbacks=[keeps]), straight)
            assert_same(keeps.kept, saved["blocks.2.0.weight"])
            assert keeps.total == (float(saved["blocks.0.0.weight"].sum()) if dist.get_rank() == 1 else None)
        assert_same(first.strategy.load_checkpoint(PRIVATE_DISK / "file")["state_dict"], saved)
        fit(callbacks=[ModelCheckpoint(save_last=True)], default_root_dir=os.getcwd())
        assert_same(resumed("last", callbacks=[ModelCheckpoint()], default_root_dir=os.getcwd()), straight)
        assert not [thread for thread in threading.enumerate() if thread.name == "yafsdp-relay"]

    run_ranks(work, 3)
    assert not os.listdir(tmp_path / "node2")


def test_hooks_may_reorder_reshape_wrap_and_edit_tensors(tmp_path):
    class Hooked(Model):
        def on_save_checkpoint(self, checkpoint):
            state = checkpoint["state_dict"]
            weight = state["blocks.0.0.weight"]
            checkpoint["state_dict"] = dict(sorted(state.items(), reverse=self.global_rank == 1))
            del checkpoint["state_dict"]["blocks.2.0.weight"]
            checkpoint["extra"] = [weight.t(), weight.flatten(), weight * 2, weight.bfloat16(), self.scale]
            checkpoint["object"] = nn.ParameterList([self.blocks[2][0].weight])

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["blocks.2.0.weight"] = checkpoint["object"][0].detach()
            checkpoint["state_dict"]["blocks.0.2.weight"].mul_(0.5)
            checkpoint["optimizer_states"][0]["state"][1]["exp_avg"].zero_()

    def work():
        results = []
        for format, ddp in (("file", True), ("file", False), ("distributed", False)):
            path = tmp_path / f"{format}-{ddp}"
            options = None if ddp else {"checkpoint_format": format}
            fit(Hooked(), ddp=ddp, options=options, callbacks=saving(path))
            results.append(resumed(path, Hooked(seed=1), ddp=ddp, weights_only=False))
        assert_close(results[1:], results[:1] * 2)

    run_ranks(work, 2)
    dcp_to_torch_save(tmp_path / "distributed-False", tmp_path / "converted")
    names = ("file-True", "file-False", "converted")
    ddps, *ours = (torch.load(tmp_path / name, map_location="cpu", weights_only=False) for name in names)
    for saved in ours:
        assert_close((saved["extra"], list(saved["object"])), (ddps["extra"], list(ddps["object"])))
        assert type(saved["object"][0]) is nn.Parameter


def test_parameters_that_a_load_adds_or_replaces_train_as_under_ddp(tmp_path):
    class Assigning(small_runs.Model):
        def load_state_dict(self, state, strict=True):
            return super().load_state_dict(state, strict, assign=True)

    def replace(module):
        linears = [block.linear for block in module.blocks]
        linears[0].weight = nn.Parameter(linears[0].weight.detach() * 2)
        linears[1].weight = nn.Parameter(linears[1].weight.detach().t())
        linears[2].bias = nn.Parameter(torch.full((small_runs.WIDTH,), rank() + 1.0))
        linears[3].weight = linears[0].weight

    def add(module):
        module.blocks.append(small_runs.Block(small_runs.WIDTH))

    def alias(module):
        module.blocks[1].linear.weight = nn.Parameter(module.blocks[0].linear.weight.detach())

    def resume(module, change, strategy=None):
        def on_load_checkpoint(trainer, module, checkpoint):
            checkpoint["optimizer_states"] = []
            change(module)

        changing = Callback()
        changing.on_load_checkpoint = on_load_checkpoint
        trainer = make_trainer(strategy, max_epochs=2, callbacks=[changing])
        trainer.fit(module, small_runs.batches(8), ckpt_path=tmp_path / "first")
        assert {type(param) for param in module.parameters()} == {nn.Parameter}
        return module.state_dict()

    def work():
        make_trainer(callbacks=saving(tmp_path / "first")).fit(small_runs.Model(), small_runs.batches(8))
        for kind, change in ((Assigning, id), (small_runs.Model, replace), (small_runs.Model, add)):
            assert_close(resume(kind(), change), resume(kind(), change, "ddp"))
        with pytest.raises(ValueError, match=r"blocks\.1\.linear\.weight share memory with the parameter blocks\.0"):
            resume(small_runs.Model(), alias)

    run_ranks(work, 2)


def test_a_network_among_the_hyper_parameters_is_saved_in_full(tmp_path):
    class Wrapping(Model):
        def __init__(self, blocks):
            super().__init__()
            self.save_hyperparameters()
            self.blocks = blocks

    def work():
        for format in FORMATS:
            module = Wrapping(Model().blocks)
            fit(module, options={"checkpoint_format": format}, callbacks=saving(tmp_path / format))
        return module.blocks(torch.ones(5)).detach()

    expected = run_ranks(work, 2)[0]
    dcp_to_torch_save(tmp_path / "distributed", tmp_path / "converted")
    for name in ("file", "converted"):
        assert not any(
            "yafsdp" in name for name in torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / name)
        )
        assert_same(
            torch.load(tmp_path / name, weights_only=False)["hyper_parameters"]["blocks"](torch.ones(5)), expected
        )


def test_a_users_checkpoint_io_gets_full_plain_tensors(tmp_path):
    class Own(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            assert dist.get_rank() == 0
            assert {type(tensor) for tensor in checkpoint["state_dict"].values()} == {torch.Tensor}
            super().save_checkpoint(checkpoint | {"options": storage_options}, f"{path}.own")

        def load_checkpoint(self, path, **options):
            return super().load_checkpoint(f"{path}.own", **options)

    def work():
        trainer = fit(plugins=[Own()])
        trainer.save_checkpoint(tmp_path / "a", storage_options="tag")
        with pytest.raises(FileExistsError, match=r"a\.own/b"):
            trainer.save_checkpoint(tmp_path / "a.own" / "b")
        fit(plugins=[AsyncCheckpointIO()], callbacks=saving(tmp_path / "threaded"))
        fit(ddp=True).save_checkpoint(tmp_path / "ddp")
        assert_close(resumed(tmp_path / "a", plugins=[Own()]), resumed(tmp_path / "ddp", ddp=True))

    run_ranks(work, 2)
    assert torch.load(tmp_path / "a.own")["options"] == "tag"
    assert_close([tensors(tmp_path / "a.own"), tensors(tmp_path / "threaded")], [tensors(tmp_path / "ddp")] * 2)


def test_background_saves_hold_their_step_and_outlast_the_file_they_replace(tmp_path):
    def work():
        go, write, folder = threading.Event(), save.write, tmp_path / "kept"
        save.write = lambda *args: (go.wait(60), write(*args))
        go.set()

        class Gate(Callback):
            """Holds the saves of step 4 until step 6 is trained."""

            def on_train_batch_end(self, trainer, *args):
                if trainer.global_step == 3:
                    trainer.strategy.load_checkpoint(folder / "step=2.ckpt")  # A load waits for saves.
                    go.clear()
                if trainer.global_step == 6:
                    assert sorted(os.listdir(folder)) == ["last.ckpt", "step=2.ckpt"]
                    dist.barrier()
                    go.set()

        def every(name):
            return ModelCheckpoint(tmp_path / name, "{step}", every_n_train_steps=2, save_top_k=-1, mode="max")

        newest = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_last=True)
        fit(epochs=2, options={"async_checkpoint": True}, callbacks=[Gate(), newest, every("all")])
        assert_same(tensors(folder / "last.ckpt"), tensors(tmp_path / "all" / "step=6.ckpt"))
        assert not [thread for thread in threading.enumerate() if thread.name == "yafsdp-checkpoint"]
        fit(epochs=2, ddp=True, callbacks=[every("ddp")])

        linking = ModelCheckpoint(tmp_path / "linked", every_n_train_steps=1, save_last="link")
        linked = AtEpochEnd(lambda trainer: tensors(tmp_path / "linked" / "last.ckpt"))
        save.write = lambda *args: (threading.Event().wait(0.2), write(*args))
        fit(options={"async_checkpoint": True}, callbacks=[linking, linked])

        repeating = ModelCheckpoint(tmp_path / "repeated", "{epoch}", "step", every_n_train_steps=1, save_top_k=3)
        reading = Callback()
        reading.on_train_end = lambda *_: tensors(repeating.best_model_path)
        fit(options={"async_checkpoint": True}, callbacks=[repeating, reading])
        steps = [tensors(tmp_path / "repeated" / f"epoch=0{version}.ckpt")[-1] for version in ("", "-v1", "-v2")]
        assert steps == [1, 2, 3]

    run_ranks(work, 2)
    assert sorted(os.listdir(tmp_path / "kept")) == ["last.ckpt", "step=6.ckpt"]
    for name in ("step=2.ckpt", "step=4.ckpt", "step=6.ckpt"):
        assert_close(tensors(tmp_path / "all" / name), tensors(tmp_path / "ddp" / name))


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.skipif(not PRIVATE_DISK.exists(), reason="needs /proc")
def test_ranks_read_only_their_ranges_and_need_little_memory(tmp_path):
    def peak_growth(action):
        def megabytes(field):
            return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000

        Path("/proc/self/clear_refs").write_text("5")
        before = megabytes("VmRSS")
        action()
        return megabytes("VmHWM") - before

    def measure(trainer):
        strategy, read, counts = trainer.strategy, Reader.read, []
        Reader.read = lambda *args: (counts.append(len(args[-1])), read(*args))[1]
        for path in (tmp_path / "shared.ckpt", PRIVATE_DISK / "own.ckpt"):
            assert peak_growth(lambda path=path: trainer.save_checkpoint(path)) < 25
            assert peak_growth(lambda path=path: strategy.load_model_state_dict(strategy.load_checkpoint(path))) < 25
            if path.name == "shared.ckpt":
                assert 0.45 < sum(counts) / (4 * sum(p.numel() for p in trainer.model.parameters())) < 0.55

    def work():
        enter_own_folder(tmp_path)
        fit(Model(hidden=150_000, depth=16), limit_train_batches=1, callbacks=[AtEpochEnd(measure)])  # 105 MB

    run_ranks(work, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"checkpoint_format": "distributed"}, {"async_checkpoint": True}], ids=str)
def test_a_save_and_a_load_need_little_device_memory(tmp_path, options):
    def measure(trainer):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        trainer.save_checkpoint(tmp_path / "saved")
        trainer.strategy.load_model_state_dict(trainer.strategy.load_checkpoint(tmp_path / "saved"))
        assert torch.cuda.max_memory_allocated() - before < sum(p.nbytes for p in trainer.model.parameters()) / 8

    def work():
        fit(Model(hidden=5000, depth=16), options=options, limit_train_batches=1, callbacks=[AtEpochEnd(measure)])

    run_ranks(work, 2)


@pytest.mark.slow("simulated")
def test_weights_alone_and_config_objects_in_both_formats(tmp_path):
    omegaconf = pytest.importorskip("omegaconf")

    def work():
        for format in FORMATS:
            module = Model()
            module.hparams["config"] = omegaconf.OmegaConf.create({"betas": [0.9, 0.95]})
            trainer = fit(module, options={"checkpoint_format": format})
            trainer.save_checkpoint(tmp_path / f"{format}-all")
            del module.hparams["config"]
            trainer.save_checkpoint(tmp_path / f"{format}-weights", weights_only=True)
            other = Model(seed=1)
            other.predict_step = lambda ids: ids
            trainer.predict(other, other.train_dataloader(), ckpt_path=tmp_path / f"{format}-weights")
            assert_same(other.state_dict(), module.state_dict())
            assert_same(resumed(tmp_path / f"{format}-all", weights_only=False), fit(epochs=2).model.state_dict())

    run_ranks(work, 2)
    assert "optimizer_states" not in torch.load(tmp_path / "file-weights")
