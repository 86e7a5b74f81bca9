"""Keep the workers of a DataLoader alive after SIGTERM, until the run has ended.

SLURM and Kubernetes send SIGTERM to every process of a job. A worker dies of it, and torch then raises in the rank,
wherever that is, even in the middle of an update. But the ranks need up to two more batches to stop together and save.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_yafsdp._torch_compat import WORKER_INIT, LoaderIterator
from lightning_yafsdp.patches import Patch, Patches

# During a run, a rank holds a descriptor of this name. Workers find it however they were started, and in later runs.
_RUNNING = "yafsdp-running"


def protect_workers(patches: Patches) -> None:
    """This covers all workers that start from now on, also those of subclasses and of loaders inside an iterable."""
    with suppress(OSError, AttributeError):  # The second is for systems other than Linux.
        patches.callback(os.close, os.memfd_create(_RUNNING))
        patches.replace(Patch.WORKER_INIT, LoaderIterator, _WrapOnAssignment(), name=WORKER_INIT)


class _WrapOnAssignment:
    """A descriptor without `__get__`, so reading the attribute gives what this has stored in the instance."""

    def __set__(self, iterator: Any, users: Callable[[int], None] | None) -> None:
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
