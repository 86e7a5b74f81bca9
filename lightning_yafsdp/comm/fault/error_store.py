"""Where ranks post why a run ends, and find out which ranks are alive.

It uses the rendezvous store, so it works while all collectives are stuck. These are its keys:

    cause          the first reason that any rank posted
    alarm          Some rank has failed, so every rank must write its report.
    reports        a line for each rank, which says what it is doing
    reported       how many ranks have written theirs
    inquirer       the one rank that reads the reports, so that the others' requests do not grow with their number
    heard          how many ranks have read the cause or are silent, and so no longer need the store
    state, alike   the progress of the first rank that stopped, and how many ranks stopped with the same
    verdict        whether all ranks did
    beat/<rank>    a count that the rank raises while it waits for a background save
    silent         Some rank's count has stopped.
"""

import contextlib
import json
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
        self._interval = max(0.25, poll_interval(size))
        self._round_seconds = ANSWER_SECONDS + self._interval  # for all ranks to see a key, and to answer
        self._patience = 2 * ANSWER_SECONDS + 4 * self._interval  # for the store to answer
        self._has_reported, self._has_heard = threading.Lock(), threading.Lock()  # Each is acquired once.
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
            self._ask(lambda store: self._post(store, cause))

    def inquire(self) -> str:
        """After a collective has failed, return the posted cause, the ranks that are missing, or what each does."""
        if self.cause is None:
            self._ask(self._inquire)
        return self.cause or _STORE_IS_LOST

    def all_stopped_at(self, state: str | None) -> bool:
        """Whether every rank calls this, with the same state. None matches nothing. All ranks get the same answer."""

        def decide(store: dist.Store) -> bool:
            if state is not None and store.compare_set("state", "", state).decode() == state:
                store.add("alike", 1)
                self._wait_for_count(store, "alike", self._size, 3 * self._round_seconds, unless="verdict")
            return store.compare_set("verdict", "", "yes" if store.add("alike", 0) >= self._size else "no") == b"yes"

        return bool(self._ask(decide))

    def start_heartbeat(self) -> None:
        if self._beat_at is None:
            self._beat_at = time.monotonic()

    def all_are_alive(self) -> bool:
        """Whether all ranks have started their heartbeat, and none of those has stopped."""
        return self._beat_at is not None and time.monotonic() - self._beat_at < SILENCE_SECONDS + 2 * self._interval

    def close(self) -> None:
        if self.cause is not None:
            self._ask(self._disconnect)
        self._stop.set()
        self._listener.join(0 if self._store is None else ANSWER_SECONDS)
        self._store = None

    def _listen(self, store: dist.Store) -> None:
        try:
            while not self._stop.wait(self._interval):
                # It asks even when it knows the cause, because `_ask` must know whether the store still answers.
                if store.check(["alarm"]) and self.cause is None:
                    self._write_report(store)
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
        if self._has_heard.acquire(blocking=False):
            store.add("heard", 1)
        return True

    def _write_report(self, store: dist.Store) -> None:
        if self._has_reported.acquire(blocking=False):
            store.append("reports", json.dumps([self._rank, self._report()]) + "\n")  # type: ignore[attr-defined]
            store.add("reported", 1)

    def _inquire(self, store: dist.Store) -> bool:
        self._write_report(store)
        store.set("alarm", "")
        if int(store.compare_set("inquirer", "", str(self._rank))) == self._rank:
            self._wait_for_count(store, "reported", self._size, self._round_seconds, unless="cause")
        else:  # If no cause comes, the inquirer is lost too.
            self._wait_for_count(store, "reported", math.inf, 3 * self._round_seconds, unless="cause")
        if store.check(["cause"]):
            return self._read_cause(store)
        reports = dict(sorted(json.loads(line) for line in store.get("reports").splitlines()))
        if silent := [rank for rank in range(self._size) if rank not in reports]:
            store.compare_set("verdict", "", "no")
            store.add("heard", len(silent))
            return self._post(store, f"No answer from {_name_ranks(silent)}: it died or froze.")
        return self._post(
            store,
            f"All ranks are alive, but did not meet within timeout={self._timeout:g} s, or the network between them "
            f"was down for a while ({_group_reports(reports)}).",
        )

    def _disconnect(self, store: dist.Store) -> bool:
        store.compare_set("verdict", "", "no")
        if self._rank == 0:  # The store may end with its process.
            self._wait_for_count(store, "heard", self._size, self._round_seconds)
        return True

    def _wait_for_count(self, store: dist.Store, key: str, goal: float, patience: float, unless: str = "") -> None:
        """Wait until a count has reached the goal, or has not risen for `patience` seconds, or the key `unless` is set.

        A fixed time would not do, because a store that thousands of ranks ask at once answers slowly.
        """
        count, risen_at = 0, time.monotonic()
        while not (unless and store.check([unless])):
            asked_at, previous, count = time.monotonic(), count, store.add(key, 0)
            self._answered_at = time.monotonic()
            if count > previous:
                risen_at = self._answered_at
            if count >= goal or asked_at - risen_at > patience:
                return
            time.sleep(poll_interval(self._size))

    def _ask(self, call: Callable[[dist.Store], T]) -> T | None:
        """Return the call's result, or None if the store fails, or stops answering this rank's threads."""
        if (store := self._store) is None:
            return None
        result = call_with_timeout(
            ANSWER_SECONDS, lambda: call(store), extend=lambda: time.monotonic() - self._answered_at < self._patience
        )
        if result is None:
            self._lose_store()
        return result

    def _lose_store(self) -> None:
        self._store = None
        self.cause = self.cause or _STORE_IS_LOST


def call_with_timeout(seconds: float, call: Callable[[], T], extend: Callable[[], bool] = lambda: False) -> T | None:
    """Run the call on a thread. Return its result, or None if it fails, or takes too long and `extend` says no more."""
    results: list[T] = []

    def attempt() -> None:
        with contextlib.suppress(RuntimeError):
            results.append(call())

    thread = threading.Thread(target=attempt, name="yafsdp-attempt", daemon=True)
    thread.start()
    thread.join(seconds)
    while thread.is_alive() and extend():
        thread.join(1)
    return results[0] if results else None


def poll_interval(size: int) -> float:
    """The seconds between two polls of one rank. One store serves all ranks, so this limits their total rate."""
    return max(0.05, size / 2000)


def _group_reports(reports: dict[int, str]) -> str:
    groups: dict[str, list[int]] = {}
    for rank, report in reports.items():
        groups.setdefault(report, []).append(rank)
    rarest_first = sorted(groups.items(), key=lambda group: len(group[1]))
    return "; ".join(f"{_name_ranks(ranks)}: {report}" for report, ranks in rarest_first[:8])


def _name_ranks(ranks: list[int]) -> str:
    named = ", ".join(f"rank {rank}" for rank in ranks[:8])
    return named if len(ranks) <= 8 else f"{named} and {len(ranks) - 8} more"
