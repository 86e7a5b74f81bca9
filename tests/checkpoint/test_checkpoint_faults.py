"""Saves that fail or are cut short, and checkpoints that are damaged or another model's."""

import errno
import os
import resource
import shutil
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from test_checkpoint import FORMATS, AtEpochEnd, Model, assert_same, fit, resumed, saving, tensors
from test_checkpoint_files import alone

from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.checkpoint import mounts
from lightning_yafsdp.checkpoint.manager import CheckpointManager
from ranks import run_ranks


def limit_file_size(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.mark.any_device
def test_a_failed_save_raises_on_every_rank_and_keeps_the_previous_checkpoint(tmp_path):
    def fail_in_every_way(trainer, path):
        trainer.save_checkpoint(path)
        for full_on in (0, 1):
            limit_file_size(1000 if dist.get_rank() == full_on else resource.RLIM_INFINITY)
            if full_on == 0 or path.name != "streamed":
                with pytest.raises(OSError, match=f"{path}.*rank {full_on}") as caught:
                    trainer.save_checkpoint(path)
                assert caught.value.errno == errno.EFBIG
        limit_file_size(resource.RLIM_INFINITY)
        with pytest.raises(OSError, match=r"no-folder/a\.ckpt"):
            trainer.save_checkpoint(tmp_path / "no-folder" / "a.ckpt")
        module = trainer.lightning_module
        for extra, words in ((threading.Lock, "pickle"), (lambda: module.embed.weight.detach() * 2, "extra")):
            module.on_save_checkpoint = lambda saved, extra=extra: dist.get_rank() or saved.update(extra=extra())
            with pytest.raises(RuntimeError, match=f"{path}.*{words}"):
                trainer.save_checkpoint(path)

    def work():
        straight = fit(epochs=2).lightning_module.state_dict()
        for name, format in (("file", "file"), ("distributed", "distributed"), ("streamed", "file")):
            path = tmp_path / "saved" / name
            mounts.obstacle_to_parallel_writes = lambda temp, name=name: "it is slow" if name == "streamed" else None
            failing = AtEpochEnd(lambda trainer, path=path: fail_in_every_way(trainer, path))
            fit(options={"checkpoint_format": format}, callbacks=[failing])
            assert_same(resumed(path), straight)

    (tmp_path / "no-folder").touch()
    run_ranks(work, 2)
    assert sorted(os.listdir(tmp_path / "saved")) == ["distributed", "file", "streamed"]


@pytest.mark.any_device
def test_a_failed_background_save_ends_the_run_and_spares_the_previous_file(tmp_path):
    def work():
        def fill_the_disk(trainer):
            if trainer.current_epoch == 1:
                trainer.strategy.load_checkpoint(tmp_path / "saved" / "step=3.ckpt")
                limit_file_size(1000)

        keep = ModelCheckpoint(tmp_path / "saved", "{step}")
        with pytest.raises(OSError, match=r"step=6\.ckpt"):
            fit(epochs=2, options={"async_checkpoint": True}, callbacks=[AtEpochEnd(fill_the_disk), keep])
        limit_file_size(resource.RLIM_INFINITY)

    run_ranks(work, 2)
    assert os.listdir(tmp_path / "saved") == ["step=3.ckpt"]
    assert tensors(tmp_path / "saved" / "step=3.ckpt")[-1] == 3


@pytest.mark.parametrize("format", FORMATS)
def test_a_kill_at_any_call_leaves_one_complete_checkpoint_and_no_lasting_temporary_files(tmp_path, format):
    manager, path = (
        CheckpointManager(format=format, asynchronous=False, host_group=alone, stock_plugin=TorchCheckpointIO()),
        tmp_path / "last.ckpt",
    )

    def save(step):
        manager.save({"state_dict": {"a": torch.full((9,), step)}, "step": step}, path, None, None)

    def save_until_killed(calls):
        def dying(call):
            return lambda *args, **kwargs: call(*args, **kwargs) if next(lives, False) else os._exit(1)

        lives = iter([True] * calls)
        for name in ("pwrite", "fsync", "rename", "replace", "unlink", "truncate", "mkdir", "rmdir"):
            setattr(os, name, dying(getattr(os, name)))
        save(2)

    steps, status = [], 1
    while status:
        save(1)
        assert os.listdir(tmp_path) == ["last.ckpt"]
        assert format == "file" or len(os.listdir(path)) == 2
        if not (child := os.fork()):
            try:
                save_until_killed(len(steps))
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        loaded = manager.load(path, None, None)
        assert loaded["state_dict"]["a"].tolist() == [loaded["step"]] * 9
        steps.append(loaded["step"])
    assert steps == sorted(steps) and steps.count(1) > 3 and steps.count(2) > 1


def test_the_parent_of_spawned_ranks_replaces_a_folder_by_a_file(tmp_path):
    path = tmp_path / "last.ckpt"
    CheckpointManager(
        format="distributed", asynchronous=False, host_group=alone, stock_plugin=TorchCheckpointIO()
    ).save({"step": 1}, path, None, None)
    parent = YaFSDPStrategy(start_method="fork", checkpoint_format="distributed")
    parent.save_checkpoint({"step": 2}, path)
    with pytest.raises(TypeError, match="pickle"):
        parent.save_checkpoint({"step": threading.Lock()}, path)
    assert torch.load(path) == {"step": 2} and os.listdir(tmp_path) == ["last.ckpt"]


@pytest.mark.any_device
def test_a_bad_checkpoint_is_refused_on_every_rank_before_any_weight_changes(tmp_path):
    def damage(name, change):
        path = tmp_path / f"{name}-{change.__name__}"
        if dist.get_rank() == 0:
            (shutil.copytree if name == "distributed" else shutil.copy)(tmp_path / name, path)
            change(next(path.glob("__1_*")) if name == "distributed" else path)
        dist.barrier()
        return path

    def flip(file):
        data, weights = bytearray(file.read_bytes()), tensors(tmp_path / "file")[0]["blocks.2.2.weight"]
        data[data.index(weights[-1, -2:].numpy().tobytes())] ^= 1
        file.write_bytes(data)

    def truncate(file):
        os.truncate(file, file.stat().st_size // 2)

    def refusals(trainer):
        strategy, module = trainer.strategy, trainer.lightning_module
        before = {key: value + 0 for key, value in module.state_dict().items()}
        for path, words in cases:
            with pytest.raises(RuntimeError, match=f"(?s){path}.*{words}"):
                strategy.load_model_state_dict(strategy.load_checkpoint(path))
            assert all(torch.equal(value, before[key]) for key, value in module.state_dict().items())

    def work():
        for format in FORMATS:
            fit(options={"checkpoint_format": format}, callbacks=saving(tmp_path / format))
            cases.append((damage(format, flip), r"checksum of state_dict\.blocks\.2\.2\.weight"))
            cases.append((damage(format, truncate), "truncated"))
        for name, other, words in (("wider", Model(hidden=8), "size mismatch"), ("deeper", Model(depth=4), "blocks.3")):
            fit(other, callbacks=saving(tmp_path / name))
            cases.append((tmp_path / name, words))
        fit(Model(seed=1), callbacks=[AtEpochEnd(refusals)])

    cases = []
    run_ranks(work, 2)
