"""Saves and removals that run, in order, while training goes on."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from lightning_yafsdp.checkpoint.frame import ALIGNMENT
from lightning_yafsdp.checkpoint.memory import BLOCK, bytes_of
from lightning_yafsdp.checkpoint.save import Snapshot

_MOST_WAITING = 8


class Background:
    """A queue of jobs and the one copy of this rank's shard that they read. After a failure no later job runs."""

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._latest: dict[Path | str, threading.Thread] = {}  # the last job for each place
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

    def stage(self, taken: Snapshot) -> Snapshot:
        """Copy a snapshot's tensors out of training's way.

        ModelCheckpoint often saves one step twice, as the best and as the last. The second shares the first's copy.
        """
        pieces = [bytes_of(piece) for piece in taken.pieces]
        if not (self.busy and len(self._threads) < _MOST_WAITING and _equal(pieces, self._copies)):
            self.wait()
            self._copy(pieces)
        self.check()
        return replace(taken, pieces=self._copies, plain=[storage.to("cpu", copy=True) for storage in taken.plain])

    def submit(self, job: Callable[[], None], place: Path | str) -> None:
        before = self._threads[-1] if self.busy else None
        self._latest = {known: thread for known, thread in self._latest.items() if thread.is_alive()}
        # A daemon, so that a save whose peers are gone can't keep a failed process alive.
        thread = threading.Thread(target=self._run, args=(before, job), name="yafsdp-checkpoint", daemon=True)
        self._threads.append(thread)
        self._latest[place] = thread
        thread.start()

    def check(self) -> None:
        """Raise the error of a job that failed, once."""
        if self._error is not None:
            for thread in self._threads:  # They must all see the error, and do nothing.
                thread.join()
            error, self._error = self._error, None
            raise error

    def wait(self, seconds: float | None = None) -> None:
        if self.busy:
            self._threads[-1].join(seconds)
        self.check()

    def wait_for(self, place: Path | str) -> None:
        """Until no job is left that writes or removes it."""
        if place in self._latest:
            self._latest[place].join()

    def _run(self, before: threading.Thread | None, job: Callable[[], None]) -> None:
        if before is not None:
            before.join()
        if self._error is None:
            try:
                job()
            except BaseException as error:
                self._error = error

    def _copy(self, pieces: list[torch.Tensor]) -> None:
        starts = [0, *itertools.accumulate(len(piece) + -len(piece) % ALIGNMENT for piece in pieces)]
        with torch.inference_mode(False):
            # The buffer is kept between saves: touching fresh memory costs more than the copy itself.
            if self._buffer is None or len(self._buffer) < starts[-1]:
                self._buffer, self._copies = None, []
                self._buffer = torch.empty(starts[-1], dtype=torch.uint8, device="cpu")
            self._copies = [
                self._buffer[start : start + len(piece)].copy_(piece)
                for start, piece in zip(starts, pieces, strict=False)
            ]


def _equal(pieces: list[torch.Tensor], copies: list[torch.Tensor]) -> bool:
    if [len(piece) for piece in pieces] != [len(copy) for copy in copies]:
        return False
    return all(
        _same_bytes(piece[start : start + BLOCK].cpu(), copy[start : start + BLOCK])
        for piece, copy in zip(pieces, copies, strict=True)
        for start in range(0, len(piece), BLOCK)
    )


def _same_bytes(left: torch.Tensor, right: torch.Tensor) -> bool:
    # torch.equal goes element by element, so compare words where the memory allows it.
    if not (len(left) % 8 or left.storage_offset() % 8):
        left, right = left.view(torch.int64), right.view(torch.int64)
    return torch.equal(left, right)
