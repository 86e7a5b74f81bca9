"""Where ranks post why a run ends. It lives in the rendezvous store, so it works while all collectives are stuck."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")

ANSWER_SECONDS = 3.0  # for a live rank, or the store, to answer

_STORE_IS_LOST = "No answer from the rendezvous store: rank 0, which hosts it, died or froze, or its node did."


class Board:
    """A thread listens, and answers for this rank. Only a rank that has already failed asks the others to answer, so a
    slow rank never ends a healthy run. No method blocks for long, even if the store's host is frozen."""

    def __init__(self, store: dist.Store, *, rank: int, size: int, timeout: float, report: Callable[[], str]) -> None:
        """`report` says what this rank is doing."""
        self.cause: str | None = None  # The first that any rank posted.
        self._store: dist.Store | None = store
        self._rank, self._size, self._timeout, self._report = rank, size, timeout, report
        self._interval = polling_interval(size)
        self._answered_at = time.monotonic()
        self._stop = threading.Event()
        self._listener = threading.Thread(target=self._listen, args=(store,), name="yafsdp-board", daemon=True)
        self._listener.start()

    def post(self, cause: str) -> None:
        """Tell all ranks, unless another cause came first."""
        if self.cause is None:
            self._ask(lambda store: self._post(store, cause), ANSWER_SECONDS)

    def inquire(self) -> str:
        """After a collective has failed: the cause, or else which ranks are missing, or else what each is doing."""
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
                _until(lambda: alike() or store.check(["verdict"]), 3 * ANSWER_SECONDS)
            return store.compare_set("verdict", "", "yes" if alike() else "no") == b"yes"

        return bool(self._ask(decide, 4 * ANSWER_SECONDS))

    def close(self) -> None:
        if self.cause is not None:
            self._ask(self._leave, 2 * ANSWER_SECONDS)
        self._stop.set()
        self._listener.join(0 if self._store is None else ANSWER_SECONDS)
        self._store = None

    def _listen(self, store: dist.Store) -> None:
        try:
            while not self._stop.wait(self._interval):
                if self.cause is None and store.check(["alarm"]):
                    store.set(f"report/{self._rank}", self._report())
                    if store.check(["cause"]):
                        self._hear(store)
                elif self.cause is not None:
                    return
                self._answered_at = time.monotonic()
        except RuntimeError:
            self._lose_store()

    def _post(self, store: dist.Store, cause: str) -> bool:
        store.compare_set("cause", "", cause)
        store.set("alarm", "")
        return self._hear(store)

    def _hear(self, store: dist.Store) -> bool:
        self.cause = store.get("cause").decode()
        store.set(f"heard/{self._rank}", "")
        return True

    def _inquire(self, store: dist.Store) -> bool:
        keys = [f"report/{rank}" for rank in range(self._size)]
        store.set(keys[self._rank], self._report())
        store.set("alarm", "")
        _until(lambda: store.check(keys) or store.check(["cause"]), ANSWER_SECONDS + self._interval)
        if store.check(["cause"]):
            return self._hear(store)
        reports = {rank: store.get(key).decode() for rank, key in enumerate(keys) if store.check([key])}
        if silent := [rank for rank in range(self._size) if rank not in reports]:
            store.compare_set("verdict", "", "no")
            for rank in silent:
                store.set(f"heard/{rank}", "")
            return self._post(store, f"No answer from {_name(silent)}: it died or froze.")
        return self._post(
            store, f"All ranks are alive, but did not meet within timeout={self._timeout:g} s ({_compare(reports)})."
        )

    def _leave(self, store: dist.Store) -> bool:
        store.compare_set("verdict", "", "no")
        if self._rank == 0:  # It may take the store with it.
            keys = [f"heard/{rank}" for rank in range(self._size)]
            _until(lambda: store.check(keys), ANSWER_SECONDS + self._interval)
        return True

    def _ask(self, call: Callable[[dist.Store], T], seconds: float) -> T | None:
        """The result, or None if the store is lost."""
        if (store := self._store) is None:
            return None
        silence = 0 if self.cause else time.monotonic() - self._answered_at
        if within(max(1, 2 * ANSWER_SECONDS - silence), lambda: store.check(["alarm"])) is not None:
            result = within(seconds, lambda: call(store))
            if result is not None:
                return result
        self._lose_store()
        return None

    def _lose_store(self) -> None:
        self._store = None
        self.cause = self.cause or _STORE_IS_LOST


def polling_interval(size: int) -> float:
    """Seconds between a rank's visits to the store. One store serves all ranks."""
    return max(0.25, size / 2000)


def within(seconds: float, call: Callable[[], T]) -> T | None:
    """The result, or None if the call fails or takes too long."""
    results: list[T] = []

    def attempt() -> None:
        with contextlib.suppress(RuntimeError):
            results.append(call())

    thread = threading.Thread(target=attempt, name="yafsdp-attempt", daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else None


def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def _compare(reports: dict[int, str]) -> str:
    groups: dict[str, list[int]] = {}
    for rank, report in reports.items():
        groups.setdefault(report, []).append(rank)
    rarest_first = sorted(groups.items(), key=lambda group: len(group[1]))
    return "; ".join(f"{_name(ranks)}: {report}" for report, ranks in rarest_first[:8])


def _name(ranks: list[int]) -> str:
    named = ", ".join(f"rank {rank}" for rank in ranks[:8])
    return named if len(ranks) <= 8 else f"{named} and {len(ranks) - 8} more"
