"""Tell all ranks when one fails, and find out which one is missing when a collective does not end.

It talks through the rendezvous store, on a thread of its own, so it works while the main thread is stuck.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from lightning_yafsdp.comm.errors import SEE_DOCS, RankLostError
from lightning_yafsdp.comm.streams import Job

T = TypeVar("T")

ANSWER_SECONDS = 3.0  # for live ranks to report
OWN_ERROR_SECONDS = 1.0  # for a rank to run into the same error by itself, before its collectives are cut
EXIT_SECONDS = 10.0  # for the main thread to notice that they were, before the process is ended
_TORCH = str(Path(torch.__file__).parent)


class Watch:
    def __init__(
        self,
        store: dist.Store,
        *,
        rank: int,
        size: int,
        timeout: float,
        unfinished: Callable[[], Job | None],
        cut: Callable[[bool], None],
    ) -> None:
        """`cut(everything)` makes this rank's pending collectives fail: ours, or those of the default group too."""
        self.position = "during set-up"
        self.waiting_for: str | None = None
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._unfinished, self._cut = unfinished, cut
        self._interval = max(0.25, size / 2000)  # The store serves all ranks.
        self._failed = False
        self._absent = 0
        self._main = threading.get_ident()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="yafsdp-watch", daemon=True)
        if size > 1:
            self._thread.start()

    def explain(self, waiting_for: str) -> RankLostError:
        """The error for a collective that failed or timed out."""
        self.waiting_for = waiting_for
        cause = _within(3 * ANSWER_SECONDS, self._find_cause)
        if cause is None:
            self._absent = self._size
            cause = "Rank 0 died or froze, or its node did: the rendezvous store there does not answer."
        return RankLostError(f"{cause} Rank {self._rank} was waiting for {waiting_for}, {self.position}. {SEE_DOCS}")

    def announce(self, error: BaseException | None) -> None:
        """Tell the others that this rank has failed, and stay until they know, since it may host the store."""
        if self._failed or self._size == 1:
            return
        self._failed = True
        summary = traceback.format_exception_only(error)[-1].strip()[:1000] if error else "an exception"

        def tell() -> None:
            self._store.compare_set("cause", "", f"Rank {self._rank} stopped {self.position} with: {summary}\n")
            self._store.add("failed", 1)
            _until(lambda: self._store.add("failed", 0) + self._absent >= self._size, ANSWER_SECONDS)

        _within(ANSWER_SECONDS + 1, tell)

    def all_failed_at(self, state: str | None) -> bool:
        """After `announce`: whether every rank failed too, in the same known state. All get the same answer."""

        def decide() -> bool:
            if state is not None and self._store.compare_set("state", "", state).decode() == state:
                self._store.add("alike", 1)
            else:
                self._store.compare_set("verdict", "", "no")
            alike = lambda: self._store.add("alike", 0) >= self._size  # noqa: E731
            _until(lambda: self._absent > 0 or alike() or self._store.check(["verdict"]), 2 * ANSWER_SECONDS)
            return self._store.compare_set("verdict", "", "yes" if alike() else "no") == b"yes"

        return state is not None if self._size == 1 else bool(_within(3 * ANSWER_SECONDS, decide))

    def close(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(timeout=1)

    def _find_cause(self) -> str:
        if not self._store.check(["cause"]):
            self._store.set("inquiry", "")
            self._report()
            keys = [f"report/{rank}" for rank in range(self._size)]
            _until(lambda: self._store.check(keys) or self._store.check(["cause"]), ANSWER_SECONDS + self._interval)
            if not self._store.check(["cause"]):
                reports = {rank: self._store.get(k).decode() for rank, k in enumerate(keys) if self._store.check([k])}
                self._store.set("absent", str(self._size - len(reports)))
                self._store.compare_set("cause", "", self._describe(reports))
        self._absent = int(self._store.get("absent")) if self._store.check(["absent"]) else 0
        return self._store.get("cause").decode()

    def _describe(self, reports: dict[int, str]) -> str:
        silent = [rank for rank in range(self._size) if rank not in reports]
        if silent:
            return f"No answer from {_name(silent)}: it died or froze."
        groups: dict[str, list[int]] = {}
        for rank, report in reports.items():
            groups.setdefault(report, []).append(rank)
        doing = "; ".join(f"{_name(ranks)}: {report}" for report, ranks in list(groups.items())[:8])
        return f"All ranks are alive, but did not meet within timeout={self._timeout:g} s ({doing})."

    def _report(self) -> None:
        doing = f"waiting for {self.waiting_for}" if self.waiting_for else self._whereabouts()
        self._store.set(f"report/{self._rank}", f"{doing}, {self.position}")

    def _whereabouts(self) -> str:
        frame = sys._current_frames().get(self._main)
        stack = traceback.extract_stack(frame)
        caller = next((entry for entry in reversed(stack) if not entry.filename.startswith(_TORCH)), stack[-1])
        return f"busy in {stack[-1].name}, reached from {caller.filename}:{caller.lineno}"

    def _watch(self) -> None:
        stuck: Job | None = None
        since = time.monotonic()
        with contextlib.suppress(RuntimeError):  # Without the store, the next collective fails and explains.
            while not self._stop.wait(self._interval) and not self._failed:
                if (job := self._unfinished()) is not stuck:
                    stuck, since = job, time.monotonic()
                if self._store.check(["inquiry"]):
                    self._report()
                if stuck and time.monotonic() - since > self._timeout:
                    return self._end(self.explain(stuck.label))
                if self._store.check(["cause"]):
                    return self._end(RankLostError(self._store.get("cause").decode()))

    def _end(self, error: RankLostError) -> None:
        """Get the main thread to raise, by ever harder means."""
        for seconds, everything in ((OWN_ERROR_SECONDS, False), (ANSWER_SECONDS, True)):
            if self._stop.wait(seconds) or self._failed:
                return
            if everything:  # What the main thread raises next will not name the cause.
                print(f"RankLostError: {error}", file=sys.stderr, flush=True)
            _within(ANSWER_SECONDS, partial(self._cut, everything))
        if not self._stop.wait(EXIT_SECONDS) and not self._failed:
            os._exit(1)


def _name(ranks: list[int]) -> str:
    named = ", ".join(f"rank {rank}" for rank in ranks[:8])
    return named if len(ranks) <= 8 else f"{named} and {len(ranks) - 8} more"


def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def _within(seconds: float, call: Callable[[], T]) -> T | None:
    """The result, or None if the call fails or takes too long, as it does when the store's host is gone or frozen."""
    results: list[T] = []

    def attempt() -> None:
        with contextlib.suppress(RuntimeError):
            results.append(call())

    thread = threading.Thread(target=attempt, name="yafsdp-store", daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else None
