"""The one harness for ranks, which talk over loopback.

`run_ranks` forks them, which spares each launch the seconds that imports take. `make_trainer` builds their Trainer.
A test of a launcher or a script must let that start the ranks, and runs it with `run_command`.
"""

import contextlib
import gc
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Checkpoint
from torch.utils._pytree import tree_leaves, tree_map_only

import devices
from lightning_yafsdp import YaFSDPStrategy

PATIENCE = 180  # seconds, for anything that a healthy run does
# Each is called in every rank, and returns a context manager that is entered around the rank's work.
AROUND_EVERY_RANK = []
_own = {}  # Not read from the environment, which Lightning changes.


class RankFailure(AssertionError):
    """A rank raised, died or hung."""


class Rank:
    def __init__(self, pid, stem):
        self.pid, self.stem, self.status = pid, stem, None

    def has_ended(self):
        if self.status is None:
            done, status = os.waitpid(self.pid, os.WNOHANG)
            self.status = os.waitstatus_to_exitcode(status) if done else None
        return self.status is not None

    @property
    def log(self):
        return self.stem.with_suffix(".log").read_text()

    def kill(self):
        if not self.has_ended():
            os.kill(self.pid, signal.SIGKILL)
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def start_ranks(work, count, folder, *, checked=True):
    """Start `work()` on `count` ranks, in `folder`. The caller must `kill` them in the end."""
    port = free_port()
    sys.stdout.flush()
    ranks = []
    for rank in range(count):
        stem = Path(folder) / f"rank{rank}-{port}"
        stem.with_suffix(".log").touch()
        pid = os.fork()
        if pid == 0:
            _be_rank(work, rank, count, port, stem, checked)
        ranks.append(Rank(pid, stem))
    return ranks


def run_ranks(work, count=2, *, timeout=240, checked=True):
    """Run `work()` on every rank and return the results. `checked=False` runs without the race checker."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = start_ranks(work, count, folder, checked=checked)
        deadline = time.monotonic() + timeout
        try:
            while sum(rank.has_ended() for rank in ranks) < count and not any(rank.status for rank in ranks):
                if time.monotonic() > deadline:
                    raise RankFailure(f"no result in {timeout} s\n{_logs(ranks)}")
                time.sleep(0.01)
            if any(rank.status for rank in ranks):
                time.sleep(0.2)
                raise RankFailure(_logs(ranks))
        finally:
            for rank in ranks:
                rank.kill()
        return [pickle.loads(rank.stem.with_suffix(".result").read_bytes()) for rank in ranks]


def make_trainer(strategy=None, count=None, *, timeout=PATIENCE, **arguments):
    """A quiet Trainer for one epoch, on the device under test. By default, YaFSDP over all ranks of this launch."""
    count = count or (dist.get_world_size() if dist.is_initialized() else world_size())
    saves = any(isinstance(callback, Checkpoint) for callback in tree_leaves(arguments.get("callbacks")))
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    defaults = quiet | {"enable_checkpointing": saves, "max_epochs": 1, "num_sanity_val_steps": 0}
    return L.Trainer(
        strategy=strategy or YaFSDPStrategy(timeout=timeout), **devices.placement(count) | defaults | arguments
    )


@contextlib.contextmanager
def start_command(command, cwd, variables=None, **streams):
    """The command and all processes that it starts end with the block."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | (variables or {})
    process = subprocess.Popen(command, cwd=cwd, env=environment, text=True, start_new_session=True, **streams)
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()  # torchrun passes it on to its ranks, which are in process groups of their own.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(35)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_command(command, cwd=None, **variables):
    """Like `subprocess.run` with captured output, but no rank that the command has started outlives it."""
    with start_command(command, cwd, variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        output = process.communicate(timeout=500)
    return subprocess.CompletedProcess(command, process.returncode, *output)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank():
    return _own["rank"]


def world_size():
    return _own["count"]


def _logs(ranks):
    return "\n".join(f"--- rank {index}, status {rank.status}\n{rank.log[-8000:]}" for index, rank in enumerate(ranks))


def _on_cpu(result):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, result) if devices.ON_GPU else result


def _be_rank(work, rank, count, port, stem, checked):
    status = 1
    try:
        log = os.open(stem.with_suffix(".log"), os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
        os.chdir(stem.parent)
        _own.update(rank=rank, count=count)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(count))
        devices.enter(rank, count)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        L.pytorch.utilities.rank_zero_only.rank = rank
        warnings.simplefilter("ignore")
        logging.getLogger().handlers = [logging.StreamHandler()]
        for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.ERROR)
        gc.freeze()  # Else each collection goes through all that was imported, and copies its pages.
        torch.set_num_threads(1)
        torch.manual_seed(0)
        for around in AROUND_EVERY_RANK if checked else ():
            work = around()(work)
        try:
            result = work()
        finally:
            devices.check()
        stem.with_suffix(".result").write_bytes(pickle.dumps(_on_cpu(result)))
        if dist.is_initialized():
            dist.barrier()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)
