"""Start a node's other ranks as Lightning does, and keep each Hydra job's ranks together.

Note [One set of ranks per Hydra job]
Lightning starts a rank by running the command line again. Under `--multirun` that hands every child the whole sweep,
with an output folder and a sweeper of its own. Here a child gets a single run: the overrides and the output folder of
the job that rank 0 is in. It exits with that job. Rank 0 lives on, so before its next job it puts back what the last
one left behind: the process group, and the variables that tell Lightning that the ranks are already running.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_yafsdp.trainer._lightning_compat import LauncherBase

# Hydra and OmegaConf are imported only inside a job, so that the package also works where they are absent.
if TYPE_CHECKING:
    from omegaconf import DictConfig

_RANK_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE", "OMP_NUM_THREADS")
_CONFIG_FLAGS = (("--config-path", "-cp"), ("--config-name", "-cn"), ("--config-dir", "-cd"), ("--experimental-rerun",))
_LOG_FILE = "job_logging.handlers.file.filename"
_SECONDS_TO_EXIT = 60


@dataclass(kw_only=True)
class _SweepJob:
    """The ranks that rank 0 started for one job of a sweep."""

    number: int
    environment_before: dict[str, str | None]
    children: list[subprocess.Popen]
    watched: list[subprocess.Popen]
    """Lightning's observer kills rank 0 when a process in this list fails."""
    failed: bool = False

    def close(self) -> None:
        self.watched.clear()
        deadline = time.monotonic() + (0 if self.failed else _SECONDS_TO_EXIT)
        for local_rank, child in enumerate(self.children, start=1):
            try:
                child.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.kill()
            if child.wait() and not self.failed:
                rank_zero_warn(
                    f"Local rank {local_rank} of Hydra job {self.number} ended with code {child.returncode}. It "
                    f"failed, or was killed because it outlived rank 0's part of the job by {_SECONDS_TO_EXIT} s."
                )
        if dist.is_initialized():
            dist.destroy_process_group()
        for name, value in self.environment_before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class Launcher(LauncherBase):
    """Outside Hydra, this is Lightning's subprocess launcher. See Note [One set of ranks per Hydra job]."""

    # Every Trainer has a launcher of its own, but the ranks belong to the process.
    _sweep_job: ClassVar[_SweepJob | None] = None
    _watched: ClassVar[list[subprocess.Popen]] = []

    def launch(self, function: Callable, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            Launcher._watched = self.procs or Launcher._watched
            return function(*args, **kwargs)

        if Launcher._sweep_job is not None and Launcher._sweep_job.number != _sweep_job_number():
            Launcher._sweep_job.close()
            Launcher._sweep_job = None
        try:
            return super().launch(run, *args, **kwargs)
        except Exception:
            if Launcher._sweep_job is not None:
                # Hydra reports the error after the last job, so the children's exits must not end the sweep.
                Launcher._sweep_job.failed = True
                Launcher._sweep_job.watched.clear()
            raise

    def let_ranks_exit(self) -> None:
        """Lightning's observer kills all ranks when one exits with any code but 0, even while they are still saving."""
        Launcher._watched.clear()

    @override
    def children_starter(self) -> Callable[[], None] | None:
        job = _hydra_job()
        return None if job is None else partial(self._start_children, job)

    def _start_children(self, job: "DictConfig") -> None:
        before = {name: os.environ.get(name) for name in _RANK_VARIABLES}
        number = _sweep_job_number()
        if number and "MASTER_PORT" in os.environ:
            # An earlier job's store may still listen there, full of dead ranks' addresses: its exception keeps it
            # alive. One node takes any free port. Several must agree on one without talking.
            fixed = int(os.environ.pop("MASTER_PORT"))
            if self.num_nodes > 1:
                os.environ["MASTER_PORT"] = str(fixed + number)
        cluster = self.cluster_environment
        os.environ.update(
            MASTER_ADDR=cluster.main_address,
            MASTER_PORT=str(cluster.main_port),
            NODE_RANK=str(cluster.node_rank()),
            LOCAL_RANK="0",
            WORLD_SIZE=str(self.num_processes * self.num_nodes),
        )
        self.procs = [
            subprocess.Popen(_command(job, rank), env=os.environ | {"LOCAL_RANK": str(rank)}, cwd=job.runtime.cwd)
            for rank in range(1, self.num_processes)
        ]
        if number is not None:
            Launcher._sweep_job = _SweepJob(
                number=number, environment_before=before, children=list(self.procs), watched=self.procs
            )


def _hydra_job() -> "DictConfig | None":
    """Return Hydra's own config while `hydra.main` runs a job. The compose API has no job and no output folder."""
    if sys.modules.get("hydra") is None:
        return None
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    if not HydraConfig.initialized():
        return None
    config: Any = HydraConfig.get()
    return config if OmegaConf.select(config, "runtime.output_dir") else None


def _sweep_job_number() -> int | None:
    job = _hydra_job()
    return job.job.num if job is not None and job.mode and job.mode.name == "MULTIRUN" else None


def _command(job: "DictConfig", local_rank: int) -> list[str]:
    """Return the command line that runs `job`, and only it, as another rank."""
    from omegaconf import OmegaConf

    settings = {"mode": "RUN", "run.dir": _quoted(job.runtime.output_dir), "output_subdir": "null"}
    if _sweep_job_number() is not None:
        settings |= {"job.num": job.job.num} | {
            key: _quoted(OmegaConf.select(job, key)) for key in ("job.id", "sweep.dir", "sweep.subdir")
        }
    if log_file := OmegaConf.select(job, _LOG_FILE):
        path = Path(log_file)
        settings[_LOG_FILE] = _quoted(path.with_stem(f"{path.stem}_rank{local_rank}"))
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    program = ["-m", spec.name] if spec is not None else [sys.argv[0]]
    ours = [f"hydra.{key}={value}" for key, value in settings.items()]
    # Unresolved, since an override such as `a=${b}` must reach the child as it was typed.
    typed: Any = OmegaConf.to_container(job.overrides, resolve=False)
    return [sys.executable, *program, *_config_flags(), *typed["hydra"], *typed["task"], *ours]


def _config_flags() -> list[str]:
    """Return the flags of this process's command line that say where the config is."""
    parser = argparse.ArgumentParser(add_help=False)
    for names in _CONFIG_FLAGS:
        parser.add_argument(*names, dest=names[0])
    given, _ = parser.parse_known_args()
    return [f"{flag}={value}" for flag, value in vars(given).items() if value is not None]


def _quoted(value: object) -> str:
    from hydra.core.override_parser.types import Quote, QuotedString

    return QuotedString(text=str(value), quote=Quote.double).with_quotes()
