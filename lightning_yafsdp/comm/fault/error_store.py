"""Where ranks post why a run ends, and find out which ranks are alive.

It uses the rendezvous store, so it works while all collectives are stuck. These are its keys:

    cause          the first reason that any rank posted
    alarm          Some rank has failed, so every rank must write its report.
    report/<rank>  what that rank is doing
    heard/<rank>   That rank has read the cause, so it no longer needs the store.
    state, alike   the progress of the first rank that stopped, and how many ranks stopped with the same
    verdict        whether all ranks did
    beat/<rank>    a count that the rank raises while it waits for a background save
    silent         Some rank's count has stopped.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")

ANSWER_SECONDS = 3.0  # how long a live rank, or the store, may take to answer
SILENCE_SECONDS = 5.0  # A rank whose heartbeat has stopped for this long counts as dead or frozen.

_STORE_IS_LOST = "No answer from the rendezvous store: rank 0, which hosts it, died or froze, or its node did."


class ErrorStore:
    """A thread polls the store, and answers for this rank.

    Only a rank that has already failed asks the others to answer, so a slow rank never ends a healthy run. No method
    blocks for long, even if the store's host is frozen.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float, report: Callable[[], str]) -> None:
        """`report` says what this rank is doing."""
        self.cause: str | None = None  # the first that any rank posted
        self._store: dist.Store | None = store
        self._rank, self._size, self._timeout, self._report = rank, size, timeout, report
        self._interval = max(0.25, size / 2000)  # seconds between two polls; one store serves all ranks
        self._answered_at = time.monotonic()
        # The previous rank's count, and when it last changed. The time is None until the heartbeat starts.
        self._beats = 0
        self._beat_at: float | None = None
        self._stop = threading.Event()
        self._listener = threading.Thread(target=self._listen, args=(store,), name="yafsdp-error-store", daemon=True)
        self._listener.start()

    def post(self, cause: str) -> None:
        """Tell all ranks, unless another cause came first."""
        if self.cause is None:
            self._ask(lambda store: self._post(store, cause), ANSWER_SECONDS)

    def inquire(self) -> str:
        """After a collective has failed, return the posted cause, the ranks that are missing, or what each does."""
        if self.cause is None:
            self._ask(self._inquire, 2 * ANSWER_SECONDS)
        return self.cause or _STORE_IS_LOST

    def all_stopped_at(self, state: str | None) -> bool:
        """Whether every rank calls this, with the same state. None matches nothing. All ranks get the same answer."""

        def decide(store: dist.Store) -> bool:
            def alike() -> bool:
                return store.add("alike", 0) >= self._size

            if state is not None and store.compare_set("state", "", state).decode() == state:
                store.add("alike", 1)
                _poll_until(lambda: alike() or store.check(["verdict"]), 3 * ANSWER_SECONDS)
            return store.compare_set("verdict", "", "yes" if alike() else "no") == b"yes"

        return bool(self._ask(decide, 4 * ANSWER_SECONDS))

    def start_heartbeat(self) -> None:
        if self._beat_at is None:
            self._beat_at = time.monotonic()

    def all_are_alive(self) -> bool:
        """Whether all ranks have started their heartbeat, and none of those has stopped."""
        return self._beat_at is not None and time.monotonic() - self._beat_at < SILENCE_SECONDS

    def close(self) -> None:
        if self.cause is not None:
            self._ask(self._disconnect, 2 * ANSWER_SECONDS)
        self._stop.set()
        self._listener.join(0 if self._store is None else ANSWER_SECONDS)
        self._store = None

    def _listen(self, store: dist.Store) -> None:
        try:
            while not self._stop.wait(self._interval):
                if self.cause is None and store.check(["alarm"]):
                    store.set(f"report/{self._rank}", self._report())
                    if store.check(["cause"]):
                        self._read_cause(store)
                if self._beat_at is not None:
                    self._beat(store)
                self._answered_at = time.monotonic()
        except RuntimeError:
            self._lose_store()

    def _beat(self, store: dist.Store) -> None:
        """Each rank watches only the previous one, so the traffic per rank does not grow with the number of ranks."""
        store.add(f"beat/{self._rank}", 1)
        if store.check(["silent"]):
            self._beat_at = -math.inf
        elif (beats := store.add(f"beat/{(self._rank - 1) % self._size}", 0)) != self._beats:
            self._beats, self._beat_at = beats, time.monotonic()
        elif not self.all_are_alive():
            store.set("silent", "")

    def _post(self, store: dist.Store, cause: str) -> bool:
        store.compare_set("cause", "", cause)
        store.set("alarm", "")
        return self._read_cause(store)

    def _read_cause(self, store: dist.Store) -> bool:
        self.cause = store.get("cause").decode()
        store.set(f"heard/{self._rank}", "")
        return True

    def _inquire(self, store: dist.Store) -> bool:
        keys = [f"report/{rank}" for rank in range(self._size)]
        store.set(keys[self._rank], self._report())
        store.set("alarm", "")
        _poll_until(lambda: store.check(keys) or store.check(["cause"]), ANSWER_SECONDS + self._interval)
        if store.check(["cause"]):
            return self._read_cause(store)
        reports = {rank: store.get(key).decode() for rank, key in enumerate(keys) if store.check([key])}
        if silent := [rank for rank in range(self._size) if rank not in reports]:
            store.compare_set("verdict", "", "no")
            for rank in silent:
                store.set(f"heard/{rank}", "")
            return self._post(store, f"No answer from {_name_ranks(silent)}: it died or froze.")
        return self._post(
            store,
            f"All ranks are alive, but did not meet within timeout={self._timeout:g} s ({_group_reports(reports)}).",
        )

    def _disconnect(self, store: dist.Store) -> bool:
        store.compare_set("verdict", "", "no")
        if self._rank == 0:  # The store may end with its process.
            keys = [f"heard/{rank}" for rank in range(self._size)]
            _poll_until(lambda: store.check(keys), ANSWER_SECONDS + self._interval)
        return True

    def _ask(self, call: Callable[[dist.Store], T], seconds: float) -> T | None:
        """Return the call's result, or None if the store does not answer in time."""
        if (store := self._store) is None:
            return None
        silence = 0 if self.cause else time.monotonic() - self._answered_at
        if call_with_timeout(max(1, 2 * ANSWER_SECONDS - silence), lambda: store.check(["alarm"])) is not None:
            result = call_with_timeout(seconds, lambda: call(store))
            if result is not None:
                return result
        self._lose_store()
        return None

    def _lose_store(self) -> None:
        self._store = None
        self.cause = self.cause or _STORE_IS_LOST


def call_with_timeout(seconds: float, call: Callable[[], T]) -> T | None:
    """Run the call on a thread. Return its result, or None if it fails or takes too long."""
    results: list[T] = []

    def attempt() -> None:
        with contextlib.suppress(RuntimeError):
            results.append(call())

    thread = threading.Thread(target=attempt, name="yafsdp-attempt", daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else None


def _poll_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def _group_reports(reports: dict[int, str]) -> str:
    groups: dict[str, list[int]] = {}
    for rank, report in reports.items():
        groups.setdefault(report, []).append(rank)
    rarest_first = sorted(groups.items(), key=lambda group: len(group[1]))
    return "; ".join(f"{_name_ranks(ranks)}: {report}" for report, ranks in rarest_first[:8])


def _name_ranks(ranks: list[int]) -> str:
    named = ", ".join(f"rank {rank}" for rank in ranks[:8])
    return named if len(ranks) <= 8 else f"{named} and {len(ranks) - 8} more"
