"""Keep the workers of a DataLoader alive after SIGTERM, until the run has ended.

SLURM and Kubernetes send SIGTERM to every process of a job. A worker dies of it, and torch then raises in the rank,
wherever that is, even in the middle of an update. But the ranks need up to two more batches to stop together and save.
"""

import functools
import multiprocessing.util
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_yafsdp._torch_compat import WORKER_INIT, LoaderIterator
from lightning_yafsdp.patches import Patch, Patches

# During a run, a rank holds a descriptor of this name. Workers find it however they were started, and in later runs.
_RUNNING = "yafsdp-running"
_SECONDS_TO_EXIT = 5


def protect_workers(patches: Patches) -> None:
    """This covers all workers that start from now on, also those of subclasses and of loaders inside an iterable."""
    with suppress(OSError, AttributeError):  # The second is for systems other than Linux.
        patches.callback(os.close, os.memfd_create(_RUNNING))
        patches.replace(Patch.WORKER_INIT, LoaderIterator, _WrapOnAssignment(), name=WORKER_INIT)


@functools.cache
def _end_workers_at_exit(rank_pid: int) -> None:
    """A worker that is stuck in C code never runs a Python handler, and multiprocessing would wait for it for ever."""

    def end_workers() -> None:
        workers = [child for child in multiprocessing.active_children() if child.daemon]
        for worker in workers:
            worker.terminate()
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        for worker in workers:
            worker.join(max(0, deadline - time.monotonic()))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise for each killed worker.
        for worker in workers:
            worker.kill()

    multiprocessing.util.Finalize(None, end_workers, exitpriority=0)  # Unlike `atexit`, this runs in spawned ranks too.


class _WrapOnAssignment:
    """A descriptor without `__get__`, so reading the attribute gives what this has stored in the instance."""

    def __set__(self, iterator: Any, users: Callable[[int], None] | None) -> None:
        _end_workers_at_exit(os.getpid())
        vars(iterator)[WORKER_INIT] = _WorkerInit(os.getpid(), users)


@dataclass(frozen=True, slots=True)
class _WorkerInit:
    """Runs in a worker, after torch has installed its own handler."""

    rank_pid: int
    users: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        signal.signal(signal.SIGTERM, self._on_sigterm)
        if self.users is not None:
            self.users(worker_id)

    def _on_sigterm(self, *_: Any) -> None:
        """After the run, SIGTERM is also how the rank's process ends its workers, and it expects the exit code 0."""
        with suppress(OSError):  # The rank has died.
            for descriptor in Path(f"/proc/{self.rank_pid}/fd").iterdir():
                with suppress(OSError):
                    if _RUNNING in os.readlink(descriptor):
                        return
        os._exit(0)
