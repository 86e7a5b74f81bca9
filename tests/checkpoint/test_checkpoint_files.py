"""Both formats in one process: torch reads our files, and we read torch's files and refuse damaged ones."""

import contextlib
import copy
import gc
import io
import math
import os
import pickle
import subprocess
import sys
import time
import zipfile
from collections import OrderedDict
from pathlib import Path

import fsspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save, torch_save_to_dcp

from lightning_yafsdp.checkpoint import disk, mounts
from lightning_yafsdp.checkpoint.dcp_format import split_into_chunks
from lightning_yafsdp.checkpoint.lazy import LazyTensor
from lightning_yafsdp.checkpoint.manager import CheckpointManager
from lightning_yafsdp.checkpoint.reader import Reader
from lightning_yafsdp.checkpoint.zip_layout import ZipLayout
from lightning_yafsdp.comm.host_group import HostGroup
from lightning_yafsdp.plan.mesh import Mesh

both_formats = pytest.mark.parametrize("format", ["file", "distributed"])


def alone(label):
    return contextlib.nullcontext(HostGroup(rank=0, mesh=Mesh(world_size=1, shard_size=1)))


@pytest.fixture
def make():
    made = []

    def make(format="file", asynchronous=False):
        made.append(
            CheckpointManager(
                format=format, asynchronous=asynchronous, host_group=alone, stock_plugin=TorchCheckpointIO()
            )
        )
        return made[-1]

    yield make
    for manager in made:
        manager.finish()


class Holder:
    """Reads its tensor while it is unpickled, and makes a new one while it is pickled."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __getstate__(self):
        return self.tensor, self.tensor * 2

    def __setstate__(self, state):
        self.tensor, self.total = state[0], float(state[0].sum() + state[1].sum())


def varied():
    base = torch.arange(24.0).view(4, 6)
    state = OrderedDict(
        weight=base,
        tied=base,
        transposed=base.t(),
        row=base[2],
        channels_last=torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        half=torch.rand(7).bfloat16(),
        eight=torch.rand(5).to(torch.float8_e4m3fn),
        mask=torch.rand(3) > 0.5,
        empty=torch.empty(0, 3),
        count=torch.tensor(7),
        parameter=torch.nn.Parameter(torch.rand(2)),
    )
    state._metadata = {"": {"version": 2}}
    optimizer = {"state": {0: {"step": torch.tensor(3.0), "moment": torch.rand(4, 6)}}, "param_groups": [{"lr": 0.1}]}
    return {"state_dict": state, "optimizer_states": [optimizer], "again": base, "loops": {"a": {}, 1: (2, 3)}}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"mmap": True}])
def test_torch_reads_the_file_as_it_reads_its_own(make, tmp_path, options):
    saved = varied()
    make().save(saved, tmp_path / "a.ckpt", None, None)
    with zipfile.ZipFile(tmp_path / "a.ckpt") as archive:
        assert archive.testzip() is None
    loaded = torch.load(tmp_path / "a.ckpt", weights_only=True, **options)
    assert_same(loaded, saved)
    state = loaded["state_dict"]
    assert state["row"].data_ptr() == state["weight"][2].data_ptr()
    assert state._metadata == {"": {"version": 2}}
    assert isinstance(state["parameter"], torch.nn.Parameter)
    assert os.listdir(tmp_path) == ["a.ckpt"]


def test_a_record_beyond_four_gigabytes_is_found(tmp_path):
    layout = ZipLayout(["version", "data/0", "data/1"], [2, 5 << 30, 4])
    with (tmp_path / "sparse.zip").open("wb") as file:
        for number, data in enumerate([b"3\n", b"", b"tail"]):
            file.seek(layout.header_starts[number])
            file.write(layout.header(number) + data)
        file.seek(layout.directory_start)
        file.write(layout.directory([zipfile.crc32(b"3\n"), 0, zipfile.crc32(b"tail")]))
    with zipfile.ZipFile(tmp_path / "sparse.zip") as archive:
        assert archive.read("archive/data/1") == b"tail"
    assert torch._C.PyTorchFileReader(str(tmp_path / "sparse.zip")).get_record("data/1") == b"tail"


@pytest.mark.parametrize("writer", ["file", "distributed", "torch"])
@pytest.mark.parametrize("at_url", [False, True])
def test_everything_comes_back(make, tmp_path, writer, at_url):
    saved, path = varied(), f"memory://{tmp_path}/a.ckpt" if at_url else tmp_path / "a.ckpt"
    if writer == "torch":
        with fsspec.open(str(path), "wb") as file:
            torch.save(saved, file)
    else:
        make(writer).save(saved, path, None, None)
    manager = make()
    loaded = manager.load(path, None, None)
    assert isinstance(loaded["state_dict"]["half"], LazyTensor)
    manager.poll()
    manager.remove(path, None, is_global_zero=True)
    assert not fsspec.core.url_to_fs(str(path))[0].exists(str(path))
    assert_same(loaded, saved)
    assert loaded["state_dict"]._metadata == {"": {"version": 2}}


def test_a_dropped_checkpoint_is_freed_without_a_garbage_collection(make, tmp_path, monkeypatch):
    torch.save(varied(), tmp_path / "a.ckpt")
    manager, collections = make(), []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(1))
    manager.load(tmp_path / "a.ckpt", None, None)
    manager.poll()
    assert not collections


def test_torchs_converter_reads_the_folder(make, tmp_path):
    saved = varied()
    make("distributed").save(saved, tmp_path / "a.ckpt", None, None)
    dcp_to_torch_save(tmp_path / "a.ckpt", tmp_path / "b.ckpt")
    converted = torch.load(tmp_path / "b.ckpt")
    assert_same(converted["state_dict"], saved["state_dict"])
    assert_same(converted["optimizer_states"][0]["state"]["0"], saved["optimizer_states"][0]["state"][0])
    assert converted["loops"] == saved["loops"]


@given(st.lists(st.integers(1, 4), max_size=4).map(tuple), st.data())
def test_chunks_tile_a_range_in_order(shape, data):
    start = data.draw(st.integers(0, math.prod(shape)))
    stop = data.draw(st.integers(start, math.prod(shape)))
    numbers, found = torch.arange(math.prod(shape)).view(shape), list(split_into_chunks(shape, start, stop))
    slices = [
        numbers[tuple(slice(c, c + n) for c, n in zip(chunk.offsets, chunk.sizes, strict=True))] for chunk in found
    ]
    assert [number for chunk in slices for number in chunk.flatten().tolist()] == list(range(start, stop))
    assert len(found) <= max(2 * len(shape) - 1, 1)


def test_lazy_tensors_are_read_only_when_used_and_then_act_like_plain_ones(make, tmp_path, monkeypatch):
    saved, reads, read = varied(), [], Reader.read
    torch.save(saved, tmp_path / "a.ckpt")
    monkeypatch.setattr(Reader, "read", lambda *args: (reads.append(len(args[-1])), read(*args))[1])
    state = make().load(tmp_path / "a.ckpt", None, None)["state_dict"]
    weight = state["weight"]
    assert (weight.shape, weight.dtype, weight.numel(), len(weight)) == ((4, 6), torch.float32, 24, 4)
    assert max(reads) <= 8  # The scalars and the Parameter.
    assert type(copy.deepcopy(weight)) is type(pickle.loads(pickle.dumps(weight))) is torch.Tensor
    assert_same(torch.cat([weight, weight]), saved["again"].repeat(2, 1))
    assert type(weight) is torch.Tensor
    assert weight.tolist() == weight.numpy().tolist() == saved["again"].tolist()
    assert_same(torch.nn.Parameter(state["half"]) * 1, saved["state_dict"]["half"])
    weight[2] = 0
    state["row"].data += 1
    assert state["transposed"].elements(range(2, 3)).tolist() == [1]
    assert state["transposed"][:, 2].tolist() == weight[2].tolist() == [1] * 6


def test_a_plain_module_can_take_lazy_tensors_as_its_own(make, tmp_path):
    source, target = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    torch.save({"state_dict": source.state_dict()}, tmp_path / "a.ckpt")
    target.load_state_dict(make().load(tmp_path / "a.ckpt", None, None)["state_dict"], assign=True)
    for module in (source, target):
        module(torch.ones(3)).sum().backward()
        torch.optim.SGD(module.parameters(), lr=1).step()
    assert_same(target.state_dict(), source.state_dict())


@both_formats
def test_objects_get_real_bytes_while_they_are_unpickled_if_the_user_allows_objects(make, tmp_path, format):
    weight, path = torch.ones(5), tmp_path / "a.ckpt"
    saved = {"state_dict": {"weight": weight, "sparse": torch.eye(3).to_sparse()}, "holder": Holder(weight)}
    make(format).save(saved, path, None, None)
    for weights_only in (None, True):
        with pytest.raises(pickle.UnpicklingError, match=r"(?s)a\.ckpt.*weights_only=False.*Holder"):
            make().load(path, weights_only, None)
    loaded = make().load(path, False, None)
    assert loaded["holder"].total == 15
    assert_same(loaded["state_dict"], saved["state_dict"])
    with torch.serialization.safe_globals([Holder]):
        assert make().load(path, True, None)["holder"].total == 15


def test_torchs_environment_variables_decide_on_weights_only(make, tmp_path, monkeypatch):
    torch.save({"path": Path("x")}, tmp_path / "a.ckpt")
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    assert make().load(tmp_path / "a.ckpt", None, None) == {"path": Path("x")}
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(pickle.UnpicklingError):
        make().load(tmp_path / "a.ckpt", False, None)


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["file", "distributed", "torch"])
def test_no_flipped_bit_or_lost_tail_changes_what_is_loaded(make, tmp_path, writer):
    saved, path = {"state_dict": {"a": torch.rand(9), "b": torch.rand(3)}, "global_step": 5}, tmp_path / "a.ckpt"
    torch.save(saved, path) if writer == "torch" else make(writer).save(saved, path, None, None)
    manager, refused = make(), 0
    for file in path.iterdir() if path.is_dir() else [path]:
        good = file.read_bytes()
        flipped = [good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :] for at in range(len(good))]
        for bad in (*flipped[:: 1 + len(good) // 700], *(good[:at] for at in range(0, len(good), 97))):
            file.write_bytes(bad)
            try:
                loaded = manager.load(path, None, None)
            except RuntimeError as error:
                assert str(path) in str(error)
                refused += 1
            else:  # Padding, dates and the like.
                assert_same(loaded, saved)
                del loaded
        file.write_bytes(good)
    assert refused > 200


def test_a_wrong_checksum_names_the_tensor(make, tmp_path):
    path = tmp_path / "a.ckpt"
    torch.save({"state_dict": {"a": torch.zeros(4), "b": torch.full((4,), 77, dtype=torch.uint8)}}, path)
    path.write_bytes(path.read_bytes().replace(b"MMMM", b"MMLM"))
    with pytest.raises(RuntimeError, match=r"a\.ckpt.*checksum of state_dict\.b is wrong"):
        make().load(path, None, None)


def test_a_file_saved_without_checksums_loads(make, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"state_dict": {"a": torch.ones(4)}}, tmp_path / "a.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert make().load(tmp_path / "a.ckpt", None, None)["state_dict"]["a"].tolist() == [1] * 4


def test_what_is_not_ours_is_refused_with_the_way_out(make, tmp_path):
    torch.save({"a": torch.ones(2)}, tmp_path / "plain.pt")
    torch.save({"a": torch.ones(2)}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch_save_to_dcp(tmp_path / "plain.pt", tmp_path / "foreign")
    for name, kind, words in [
        ("missing", FileNotFoundError, "no such file"),
        ("", FileNotFoundError, "not a checkpoint"),
        ("old.pt", RuntimeError, "Convert it"),
        ("foreign", RuntimeError, "another strategy"),
    ]:
        with pytest.raises(kind, match=f"{name}.*{words}"):
            make().load(tmp_path / name, None, None)
    with pytest.raises(TypeError, match="CheckpointIO"):
        make().save({}, tmp_path / "a.ckpt", {"key": 1}, None)


def test_a_save_replaces_a_checkpoint_of_either_format_or_a_link_but_no_other_folder(make, tmp_path):
    path = tmp_path / "run[1]" / "a.ckpt"
    for step, format in enumerate(["file", "file", "distributed", "distributed", "file", "distributed"]):
        make(format).save({"step": torch.tensor(step)}, path, None, None)
        assert make().load(path, None, None) == {"step": step}
        assert os.listdir(path.parent) == ["a.ckpt"]
        assert format == "file" or len(os.listdir(path)) == 2
    for format in ("file", "distributed"):
        link = tmp_path / format
        link.symlink_to(path)
        make(format).save({"step": -1}, link, None, None)
        assert (make().load(link, None, None), make().load(path, None, None)) == ({"step": -1}, {"step": 5})
        with pytest.raises(IsADirectoryError, match="not a checkpoint"):
            make(format).save({}, path.parent, None, None)


def test_only_abandoned_temporary_files_are_removed(make, tmp_path, monkeypatch):
    def temp(name, host=None, pid=None, age=0):
        with monkeypatch.context() as patch:
            if host:
                patch.setattr(disk.socket, "gethostname", lambda: host)
            if pid:
                patch.setattr(disk.os, "getpid", lambda: pid)
            path = disk.temp_path_for(tmp_path / name)
        path.touch()
        os.utime(path, (time.time() - age,) * 2)
        return path.name

    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    temp("other.ckpt", pid=ended.pid)
    temp("last.ckpt", host="before-the-move", age=900)
    temp("other.ckpt", host="elsewhere", age=7200)
    live = [temp("hpc_ckpt_1.ckpt"), temp("other.ckpt", host="elsewhere", age=900), temp("last.ckpt", host="elsewhere")]
    make().save({}, tmp_path / "last.ckpt", None, None)
    assert sorted(os.listdir(tmp_path)) == sorted([*live, "last.ckpt"])
    assert not any("ckpt" in name for name in live)


def test_the_file_system_is_that_of_the_mount_on_top():
    table = (
        "1 0 8:1 / / rw - ext4 /dev/sda rw\n"
        "2 1 0:40 / /my\\040data rw shared:1 - nfs4 server:/x rw\n"
        "3 1 0:41 / /my\\040data/hidden rw - xfs /dev/sdb rw\n"
    )
    assert mounts.file_system_type(Path("/my data/a"), os.makedev(0, 40), table) == "nfs4"
    assert mounts.file_system_type(Path("/my data/hidden/a"), os.makedev(0, 40), table) == "nfs4"
    assert mounts.file_system_type(Path("/my database"), os.makedev(0, 99), table) == "ext4"


def test_short_writes_are_completed_and_lost_bytes_are_noticed(make, tmp_path, monkeypatch):
    saved, pwrite = {"a": torch.full((50,), 77, dtype=torch.uint8)}, os.pwrite
    monkeypatch.setattr(mounts, "obstacle_to_parallel_writes", lambda path: None)
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, data[:7], at))
    make().save(saved, tmp_path / "a.ckpt", None, None)
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, bytes(data).replace(b"MM", b"\0\0"), at))
    with pytest.raises(OSError, match="lost bytes"):
        make().save(saved, tmp_path / "a.ckpt", None, None)
    assert_same(torch.load(io.BytesIO((tmp_path / "a.ckpt").read_bytes())), saved)


def test_an_idle_object_can_be_sent_to_a_spawned_rank(make, tmp_path):
    manager = make(asynchronous=True)
    manager.save({"a": torch.ones(2)}, tmp_path / "a.ckpt", None, None)
    manager.load(tmp_path / "a.ckpt", None, None)
    manager.finish()
    assert pickle.loads(pickle.dumps(manager)).load(tmp_path / "a.ckpt", None, None)["a"].tolist() == [1, 1]


def test_a_modules_own_loading_code_runs_once(make, tmp_path):
    class Doubling(torch.nn.Linear):
        def load_state_dict(self, state, strict=True):
            state["weight"] *= 2
            return super().load_state_dict(state, strict=False)

    manager, module = make(), Doubling(2, 2)
    manager.save({"state_dict": {"weight": torch.ones(2, 2)}}, tmp_path / "a", None, None)
    manager.load_model(module, manager.load(tmp_path / "a", None, None), True)
    assert module.weight.tolist() == [[2, 2], [2, 2]]


def test_a_plugin_that_is_given_a_folder_names_the_way_out(make, tmp_path):
    make("distributed").save({"step": 1}, tmp_path / "a", None, None)
    with pytest.raises(IsADirectoryError, match="without that plugin, or convert it"):
        make().load(tmp_path / "a", None, TorchCheckpointIO())
