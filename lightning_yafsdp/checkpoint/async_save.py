"""Run saves and removals on background threads, in order, while training continues."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from lightning_yafsdp.checkpoint.save import Snapshot
from lightning_yafsdp.checkpoint.utils import BLOCK, bytes_of
from lightning_yafsdp.checkpoint.zip_layout import ALIGNMENT

_MAX_QUEUED_JOBS = 8


class AsyncSaver:
    """A queue of jobs, and the one host copy of this rank's shards that the queued saves read.

    Each job has a thread, which first waits for the previous job's. After a job has failed, no later job runs.
    """

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._latest: dict[Path | str, threading.Thread] = {}  # the last job for each path
        self._error: BaseException | None = None
        self._buffer: torch.Tensor | None = None
        self._copies: list[torch.Tensor] = []

    @property
    def busy(self) -> bool:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        return bool(self._threads)

    @property
    def failed(self) -> bool:
        return self._error is not None

    def stage(self, snapshot: Snapshot) -> Snapshot:
        """Copy a snapshot's tensors to host memory, so that training can go on changing the originals.

        ModelCheckpoint often saves one step twice, as the best and as the last checkpoint. If the shards are unchanged,
        the second save shares the copy of the first. Otherwise this waits for the queued jobs, and reuses their buffer.
        """
        local_shards = [bytes_of(shard) for shard in snapshot.local_shards]
        if not (self.busy and len(self._threads) < _MAX_QUEUED_JOBS and _equal(local_shards, self._copies)):
            self.wait()
            self._copy(local_shards)
        self.check()
        plain_storages = [storage.to("cpu", copy=True) for storage in snapshot.plain_storages]
        return replace(snapshot, local_shards=self._copies, plain_storages=plain_storages)

    def submit(self, job: Callable[[], None], path: Path | str) -> None:
        """Queue a job that writes or removes `path`."""
        previous = self._threads[-1] if self.busy else None
        self._latest = {known: thread for known, thread in self._latest.items() if thread.is_alive()}
        # The thread is a daemon, so that a save that waits for dead ranks cannot keep a failed process alive.
        thread = threading.Thread(target=self._run, args=(previous, job), name="yafsdp-checkpoint", daemon=True)
        self._threads.append(thread)
        self._latest[path] = thread
        thread.start()

    def check(self) -> None:
        """If a job has failed, raise its error. Each error is raised only once."""
        if self._error is not None:
            # The queued jobs must see the error before it is cleared, so that they do not run.
            for thread in self._threads:
                thread.join()
            error, self._error = self._error, None
            raise error

    def wait(self, seconds: float | None = None) -> None:
        if self.busy:
            self._threads[-1].join(seconds)
        self.check()

    def wait_for(self, path: Path | str) -> None:
        """Wait until no job is left that writes or removes `path`."""
        if path in self._latest:
            self._latest[path].join()

    def _run(self, previous: threading.Thread | None, job: Callable[[], None]) -> None:
        if previous is not None:
            previous.join()
        if self._error is None:
            try:
                job()
            except BaseException as error:
                self._error = error

    def _copy(self, local_shards: list[torch.Tensor]) -> None:
        starts = [0, *itertools.accumulate(len(shard) + -len(shard) % ALIGNMENT for shard in local_shards)]
        with torch.inference_mode(False):
            # The buffer is kept between saves, because touching new memory costs more than the copy itself.
            if self._buffer is None or len(self._buffer) < starts[-1]:
                self._buffer, self._copies = None, []
                self._buffer = torch.empty(starts[-1], dtype=torch.uint8, device="cpu")
            self._copies = [
                self._buffer[start : start + len(shard)].copy_(shard)
                for start, shard in zip(starts, local_shards, strict=False)
            ]


def _equal(local_shards: list[torch.Tensor], copies: list[torch.Tensor]) -> bool:
    if [len(shard) for shard in local_shards] != [len(copy) for copy in copies]:
        return False
    return all(
        _same_bytes(shard[start : start + BLOCK].cpu(), copy[start : start + BLOCK])
        for shard, copy in zip(local_shards, copies, strict=True)
        for start in range(0, len(shard), BLOCK)
    )


def _same_bytes(left: torch.Tensor, right: torch.Tensor) -> bool:
    # torch.equal compares element by element, so it is faster on 8-byte words, where the alignment allows them.
    if not (len(left) % 8 or left.storage_offset() % 8):
        left, right = left.view(torch.int64), right.view(torch.int64)
    return torch.equal(left, right)
