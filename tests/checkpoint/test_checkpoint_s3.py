"""Checkpoints in object storage, against a SeaweedFS server on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time

import fsspec
import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from test_checkpoint import FORMATS, AtEpochEnd, Model, assert_same, fit, resumed

from lightning_yafsdp.checkpoint import filesystem
from lightning_yafsdp.cli.main import main
from ranks import run_ranks

s3fs = pytest.importorskip("s3fs")
pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS: `weed` is not on PATH")

KEY, SECRET = "dummy-key", "dummy-secret"
SERVICES = [f"{name}.port{kind}" for name in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture
def endpoint(tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("s3"), free_ports(len(SERVICES))
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=."]
    command += ["-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=16"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.minFreeSpace=0"]
    command += [f"-{service}={port}" for service, port in zip(SERVICES, ports, strict=True)]
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + 90
            while not is_listening(ports[0]):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.1)
            yield f"http://127.0.0.1:{ports[0]}"
        finally:
            server.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def connect(endpoint):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    fsspec.config.conf["s3"] = {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}
    return fsspec.filesystem("s3")


def names(fs, folder):
    """Those with an object behind them: this server lists emptied folders for a while."""
    fs.invalidate_cache()
    return sorted({f"s3://{path}".removeprefix(folder).split("/")[1] for path in fs.find(folder)})


@pytest.mark.slow
def test_save_replace_remove_resume_and_export(endpoint, tmp_path):
    def fail_to_replace(trainer, url):
        write = s3fs.S3File.write

        def break_off(file, data):
            if file.tell() > 1000:
                raise ConnectionError("the link is down")
            return write(file, data)

        s3fs.S3File.write = break_off
        with pytest.raises(OSError, match=f"{url}.*the link is down"):
            trainer.save_checkpoint(url)
        s3fs.S3File.write = write

    def work():
        fs = connect(endpoint)
        straight = fit(epochs=2).lightning_module.state_dict()
        if dist.get_rank() == 0:
            fs.mkdir("bucket")
        dist.barrier()
        for format in FORMATS:
            folder = f"s3://bucket/{format}"
            keep = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_last=True)
            trainer = fit(options={"checkpoint_format": format, "async_checkpoint": True}, callbacks=[keep])
            dist.barrier()
            assert names(fs, folder) == ["last.ckpt", "step=3.ckpt"]
            trainer.save_checkpoint(url := f"{folder}/last.ckpt")
            assert format == "file" or len(names(fs, url)) == 4
            failing = AtEpochEnd(lambda trainer, url=url: fail_to_replace(trainer, url))
            fit(Model(seed=2), options={"checkpoint_format": format}, callbacks=[failing])
            assert_same(resumed(url), straight)
        assert not fs.list_multipart_uploads("bucket")

        filesystem._MIN_PART_BYTES = 5 << 20
        large = fit(Model(hidden=50_000), limit_train_batches=1)  # 17 MB, so several parts.
        large.save_checkpoint("s3://bucket/large.ckpt")
        if dist.get_rank() == 0:
            main(["export", "s3://bucket/large.ckpt", str(tmp_path)])
            assert_same(load_file(tmp_path / "model.safetensors"), dict(large.lightning_module.state_dict()))

    run_ranks(work, 2)
