"""Tell whether all ranks are still alive after an exception, when no collective may be started."""

import contextlib
import threading
import time

import torch.distributed as dist

from lightning_yafsdp.comm.board import polling_interval

SILENCE_SECONDS = 5.0  # after which a rank counts as dead, frozen or gone


class Pulse:
    """A ring in the rendezvous store: each rank counts up, and watches the count of the one before it."""

    def __init__(self, store: dist.Store, *, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._heard_at: float | None = None
        self._stop = threading.Event()

    def start(self) -> None:
        if self._heard_at is None:
            self._heard_at = time.monotonic()
            threading.Thread(target=self._beat, name="yafsdp-pulse", daemon=True).start()

    def all_are_alive(self) -> bool:
        """Never blocks, even if the store's host is frozen."""
        if self._heard_at is None or self._stop.is_set():
            return False
        return time.monotonic() - self._heard_at < SILENCE_SECONDS

    def close(self) -> None:
        self._stop.set()

    def _beat(self) -> None:
        store, seen = self._store, 0
        with contextlib.suppress(RuntimeError):  # The store has gone with its host.
            while not self._stop.wait(polling_interval(self._size)) and not store.check(["silent"]):
                store.add(str(self._rank), 1)
                count = store.add(str((self._rank - 1) % self._size), 0)
                if count != seen:
                    seen, self._heard_at = count, time.monotonic()
                elif not self.all_are_alive():
                    store.set("silent", "")
        self._stop.set()
