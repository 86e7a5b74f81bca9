"""Several jobs use one path at the same time, and file systems that limit how a checkpoint is written."""

import errno
import logging
import os
import resource
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from safetensors.torch import load_file
from test_checkpoint import FORMATS, PRIVATE_DISK, enter_own_folder, fit
from test_checkpoint_files import alone

from lightning_yafsdp.checkpoint import filesystem, mounts
from lightning_yafsdp.checkpoint.manager import CheckpointManager
from lightning_yafsdp.checkpoint.open_files import OpenFiles
from lightning_yafsdp.cli.main import main
from ranks import rank, run_ranks


def manager(format="file"):
    return CheckpointManager(format=format, asynchronous=False, host_group=alone, stock_plugin=TorchCheckpointIO())


def save(path, format, version):
    state = {name: torch.full((100 + version,), version) for name in "ab"}
    manager(format).save({"state_dict": state, "version": version}, path, None, None)


def version_in(checkpoint):
    version = checkpoint["version"]
    assert [tensor.tolist() for tensor in checkpoint["state_dict"].values()] == [[version] * (100 + version)] * 2
    return version


def interrupt(monkeypatch, names, calls, action):
    """Run `action` once, before the call with this number of any of the functions. Return a list that it is put in."""

    def wrap(function):
        def call(*args, **kwargs):
            if next(countdown, None) == 0:
                done.append(action)
                action()
            return function(*args, **kwargs)

        return call

    countdown, done = iter(range(calls, -1, -1)), []
    for owner, name in names:
        monkeypatch.setattr(owner, name, wrap(getattr(owner, name)))
    return done


FILE_CALLS = [(os, name) for name in ("rename", "replace", "unlink", "fsync", "mkdir")]
FILE_CALLS += [(filesystem, name) for name in ("names_in", "read_bytes", "remove_file", "create", "exists")]


@pytest.mark.parametrize("at_url", [False, True])
@pytest.mark.parametrize("exists", [False, True])
def test_another_jobs_save_at_any_moment_of_a_save_leaves_one_whole_folder(tmp_path, monkeypatch, at_url, exists):
    versions = []
    while True:
        path = f"{'memory://' * at_url}{tmp_path}/{len(versions)}/last.ckpt"
        if exists:
            save(path, "distributed", 0)
        with monkeypatch.context() as patch:
            done = interrupt(patch, FILE_CALLS, len(versions), lambda path=path: save(path, "distributed", 2))
            save(path, "distributed", 1)
        if not done:
            break
        versions.append(version_in(manager().load(path, None, None)))
        assert len(filesystem.names_in(filesystem.locate(path))) == 2
    assert set(versions) == {1, 2} and len(versions) > 10


@pytest.mark.parametrize("format", FORMATS)
def test_jobs_that_keep_saving_and_loading_one_path_always_find_a_whole_checkpoint(tmp_path, format):
    def job(number):
        start.wait()
        for round_ in range(20):
            save(path, format, 20 * number + round_)
            version_in(manager().load(path, None, None, alone=True))

    path, start = tmp_path / "last.ckpt", threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(job, range(3)))
    assert os.listdir(tmp_path) == ["last.ckpt"] and (format == "file" or len(os.listdir(path)) == 2)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("exports", [False, True])
def test_a_save_at_any_moment_of_a_load_or_an_export_leaves_it_one_version(tmp_path, monkeypatch, format, exports):
    def read():
        if not exports:
            return manager().load(path, None, None)
        main(["export", str(path), str(tmp_path / "out.safetensors")])
        state = load_file(tmp_path / "out.safetensors")
        return {"state_dict": state, "version": int(state["a"][0])}

    path, versions = tmp_path / "last.ckpt", []
    while True:
        save(path, format, 0)
        with monkeypatch.context() as patch:
            done = interrupt(patch, [(OpenFiles, "open")], len(versions), lambda: save(path, format, 1))
            versions.append(version_in(read()))
        if not done:
            break
    assert set(versions) == {0, 1} and len(versions) > 5


@pytest.mark.parametrize("format", FORMATS)
def test_ranks_load_one_version_though_it_is_replaced_between_their_reads(tmp_path, format):
    def work():
        trainer = fit(options={"checkpoint_format": format})
        trainer.save_checkpoint(path)
        if rank() == 1:  # Rank 0 has read the index by the time this rank opens a file.
            interrupt(pytest.MonkeyPatch(), [(OpenFiles, "open")], 0, lambda: save(path, format, 1))
        torch.testing.assert_close(trainer.strategy.load_checkpoint(path)["state_dict"], trainer.model.state_dict())

    path = tmp_path / "last.ckpt"
    run_ranks(work)
    assert version_in(manager().load(path, None, None)) == 1


@pytest.mark.parametrize("format", FORMATS)
def test_a_url_that_is_replaced_after_its_verification_is_not_called_damaged(tmp_path, format):
    path = f"memory://{tmp_path}/last.ckpt"
    save(path, format, 0)
    with pytest.MonkeyPatch.context() as patch:  # An open file in fsspec's memory would keep its bytes.
        patch.setattr(OpenFiles, "open", lambda self, name, open=OpenFiles.open: self.close() or open(self, name))
        loaded = manager().load(path, None, None)
        save(path, format, 1)
        with pytest.raises(RuntimeError, match="another job replaced it while it was being read"):
            version_in(loaded)


@pytest.mark.parametrize("format", FORMATS)
def test_a_mount_that_cannot_rename_is_refused_before_anything_is_written(tmp_path, monkeypatch, format):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "fsync", lambda _: pytest.fail("It has written."))
    with pytest.raises(OSError, match=r"last\.ckpt.*cannot rename.*Mountpoint for S3.*s3://"):
        save(tmp_path / "last.ckpt", format, 0)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("hard_limit", [1000, 4000])
def test_more_data_files_than_the_limit_on_open_files_are_read(tmp_path, hard_limit):
    def work():
        resource.setrlimit(resource.RLIMIT_NOFILE, (700, hard_limit))
        others = [os.dup(0) for _ in range(400)]
        (files := OpenFiles(tmp_path)).keep_open(names)
        assert [files.read_all(name).decode() for name in names] == names and os.dup(others[0])

    names = [str(number) for number in range(1200)]
    for name in names:
        (tmp_path / name).write_text(name)
    run_ranks(work, 1)


def test_the_log_says_once_why_one_rank_or_one_stripe_takes_all_writes(tmp_path):
    def work():
        lines, handler = [], logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("lightning_yafsdp").addHandler(handler)
        enter_own_folder(tmp_path)
        trainers = {format: fit(options={"checkpoint_format": format}) for format in FORMATS}
        for format, trainer in trainers.items():
            trainer.save_checkpoint(PRIVATE_DISK / format / "a.ckpt")
        trainers["file"].save_checkpoint("memory://bucket/a.ckpt")
        for kind, stripes in (("ext4", 1), ("wekafs", 1), ("beegfs", 1), ("lustre", 1), ("lustre", 8)):
            mounts.type_of = lambda _, kind=kind: kind
            os.getxattr = lambda *_, stripes=stripes: struct.pack("<II16xIHH", 0x0BD10BD0, 1, 1 << 20, stripes, 0)
            for format in ("file", "file", "distributed"):
                trainers[format].save_checkpoint(Path(tmp_path, f"{kind}{stripes}", format))
        return lines

    first, second = run_ranks(work)
    expected = ["do not share", "do not share", "at a URL", "wekafs is not", "beegfs is not", "lfs setstripe -c -1"]
    assert not second and len(first) == len(expected), first
    assert all(words in line for words, line in zip(expected, first, strict=True)), first
