"""Every way of starting ranks, with `lightning` and with `pytorch_lightning`."""

import contextlib
import logging
import os
import runpy
import signal
import sys
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

import lightning_yafsdp.pl
from ranks import PATIENCE, free_port, start_command, start_ranks
from small_runs import wait_for

SCRIPT = str(Path(__file__).with_name("launched.py"))
ROOT = Path(__file__).parents[2]


def launch(folder, *arguments):
    with (
        (folder / "log").open("a") as log,
        start_command([sys.executable, *arguments], folder, stdout=log, stderr=log) as process,
    ):
        return process.wait(2 * PATIENCE), (folder / "log").read_text()


def assert_trained(folder, log):
    assert (folder / "weights.pt").exists(), log
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(5, 5) for _ in range(3)))
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)
    for batch in torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        layers(batch).square().mean().backward()
        optimizer.step()
    for weights in (torch.load(folder / "weights.pt"), torch.load(folder / "after.ckpt")["state_dict"]):
        torch.testing.assert_close(weights, layers.state_dict(prefix="layers."))


def test_lightnings_subprocesses(tmp_path):
    status, log = launch(tmp_path, SCRIPT, "lightning", "popen")
    assert_trained(tmp_path, log)
    assert status and "\n[rank1]: ArithmeticError: the first cause" in log, log


@pytest.mark.slow
def test_torchrun(tmp_path):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    status, log = launch(tmp_path, "-m", "torch.distributed.run", *options, SCRIPT, "lightning", "popen")
    assert_trained(tmp_path, log)
    assert status and "\n[rank1]: ArithmeticError: the first cause" in log, log


@pytest.mark.slow
def test_spawn(tmp_path):
    # With the adapter, whose classes are the harder ones to pickle.
    status, log = launch(tmp_path, SCRIPT, "pytorch_lightning", "spawn")
    assert status == 0, log
    assert_trained(tmp_path, log)


def run_script(folder, count, package, start_method):
    def work():
        if start_method == "fork":  # This process is the notebook.
            for name in ("LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"):
                del os.environ[name]
        sys.argv = [SCRIPT, package, start_method]
        runpy.run_path(SCRIPT, run_name="__main__")

    ranks = start_ranks(work, count, folder, checked=False)
    try:
        wait_for(lambda: all(rank.has_ended() for rank in ranks), "the script")
    finally:
        for rank in ranks:
            rank.kill()
    for rank in ranks:
        assert_trained(folder, rank.log)
        assert rank.status and "ArithmeticError: the first cause" in rank.log, rank.log


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_fork(package, tmp_path):
    run_script(tmp_path, 1, package, "fork")


def test_pytorch_lightning_knows_the_name(tmp_path):
    run_script(tmp_path, 2, "pytorch_lightning", "popen")


def test_the_other_packages_trainer_is_told_what_to_import():
    with pytest.raises(ValueError, match=r"for pytorch_lightning, import it from lightning_yafsdp\.pl"):
        pl.Trainer(strategy=lightning_yafsdp.YaFSDPStrategy())
    with pytest.raises(ValueError, match="for lightning, import it from lightning_yafsdp>"):
        L.Trainer(strategy=lightning_yafsdp.pl.YaFSDPStrategy())


def test_the_adapter_holds_nothing_of_the_other_package():
    twins = [module for name, module in sys.modules.items() if name.startswith("lightning_yafsdp.pl.")]
    origins = {getattr(value, "__module__", None) or "" for twin in twins for value in vars(twin).values()}
    assert any(origin.startswith("pytorch_lightning.") for origin in origins)
    assert not any(origin.startswith("lightning.") for origin in origins)


def test_the_adapter_leaves_lightnings_messages_with_its_logger(monkeypatch):
    heard = []
    monkeypatch.setattr(
        logging.getLogger("lightning.pytorch.utilities.rank_zero"), "info", lambda *a, **_: heard.append(a)
    )
    rank_zero_info("hello")
    assert heard == [("hello",)]


SRUN = """#!/bin/bash
for task in 0 1; do
  SLURM_PROCID=$task SLURM_LOCALID=$task SLURM_NODEID=0 "$@" &
  echo $! >> "$OUTPUTS/tasks"
  tasks+=($!)
done
wait ${tasks[0]} && wait ${tasks[1]}
"""


@pytest.mark.slow
def test_the_sbatch_example_saves_requeues_and_resumes(tmp_path):
    commands = {"srun": SRUN, "scontrol": '#!/bin/sh\necho "$@" > "$OUTPUTS/requeued"\n'}
    for name, text in commands.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_ID": "77", "NNODES": "1", "NTASKS": "2", "NTASKS_PER_NODE": "2", "NODELIST": "127.0.0.1"}
    variables = {f"SLURM_{name}": value for name, value in slurm.items()}
    variables |= {"OUTPUTS": str(tmp_path), "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    job = ["bash", "examples/slurm.sbatch", "experiment=smoke", "trainer.accelerator=cpu"]
    log, output = tmp_path / "log", tmp_path / "slurm-77"

    @contextlib.contextmanager
    def submitted(steps):
        command, environment = [*job, f"trainer.max_steps={steps}"], variables | {"MASTER_PORT": str(free_port())}
        with log.open("a") as file, start_command(command, ROOT, environment, stdout=file, stderr=file) as process:
            yield process

    with submitted(100000) as process:
        wait_for(lambda: any(output.glob("checkpoints/step*")) or process.poll() is not None, "training")
        assert process.poll() is None, log.read_text()
        tasks = [int(pid) for pid in (tmp_path / "tasks").read_text().split()]
        for pid in tasks:
            os.kill(pid, signal.SIGUSR1)
        wait_for((tmp_path / "requeued").exists, "scontrol")
        for pid in tasks:
            os.kill(pid, signal.SIGTERM)
        assert process.wait(PATIENCE) == 143, log.read_text()
    assert (tmp_path / "requeued").read_text() == "requeue 77\n"

    step = torch.load(output / "hpc_ckpt_1.ckpt", weights_only=False)["global_step"]
    with submitted(step + 2) as process:
        assert process.wait(PATIENCE) == 0, log.read_text()
    assert f"Restored all states from the checkpoint at {output / 'hpc_ckpt_1.ckpt'}" in log.read_text()


TERMINATED = """
import atexit, os, signal, time
import lightning as L, torch, lightning_yafsdp
from lightning.pytorch.callbacks import OnExceptionCheckpoint

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))

    def training_step(self, batch, batch_idx):
        if batch_idx == 3 and self.global_rank == 0:
            os.killpg(0, signal.SIGTERM)
            atexit.register(time.sleep, 12)  # Lightning's observer finds the other rank gone meanwhile.
        return self.layers(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(torch.ones(99, 4), num_workers=1, multiprocessing_context="spawn")
    saving = OnExceptionCheckpoint(".", "rescue")
    L.Trainer(accelerator="cpu", devices=2, strategy="yafsdp", max_epochs=1, callbacks=[saving]).fit(Model(), loader)
"""


@pytest.mark.slow
def test_sigterm_to_every_process_of_the_job_saves_and_exits_with_143(tmp_path):
    (tmp_path / "job.py").write_text(TERMINATED)
    status, log = launch(tmp_path, "job.py")
    assert status == 143 and torch.load(tmp_path / "rescue.ckpt")["global_step"] in (4, 5), log
