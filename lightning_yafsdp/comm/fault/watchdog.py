"""The watchdog stops this rank when another fails. It is a thread, so it works while the main thread is stuck."""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from types import FrameType

import torch.distributed as dist

from lightning_yafsdp.comm import links
from lightning_yafsdp.comm.errors import SEE_DOCS, RankLostError, is_from_backend, is_library
from lightning_yafsdp.comm.fault.deadline import exit_with
from lightning_yafsdp.comm.fault.error_store import ANSWER_SECONDS, ErrorStore, call_with_timeout
from lightning_yafsdp.comm.links import Links
from lightning_yafsdp.comm.streams import Streams

TICK_SECONDS = 0.25
# Once another rank has failed, the main thread gets these times, one after the other:
OWN_ERROR_SECONDS = 1.0  # to raise the same error by itself, before the schedule's links and gloo groups are aborted
NOTICE_SECONDS = 7.0  # to use one of those and raise, before all other groups are aborted too
EXIT_SECONDS = 4.0  # to use any group and raise, before the process is ended

# It makes the waits on the schedule's links and gloo groups fail, or those on all others too if it is given True.
Abort = Callable[[bool], None]

_COLLECTIVES = str(Path(dist.__file__).parent), links.__file__  # where the main thread waits for other ranks


class Watchdog:
    """Also knows what this rank is doing, for the error messages of all ranks."""

    def __init__(
        self,
        rank: int,
        size: int,
        watched: Links,
        store: dist.Store,
        timeout: timedelta,
        streams: Streams,
        abort: Abort,
    ) -> None:
        """Collectives don't always notice a lost rank: NCCL's kernels just wait, and so does gloo if a message was
        under way. The `watched` links do. See Note [Links]."""
        self.position = "during set-up"
        self.waiting_for: str | None = None
        self._rank, self._timeout, self._streams, self._abort = rank, timeout.total_seconds(), streams, abort
        self._watched = watched
        self._groups_are_broken = False  # It is about the groups that the schedule does not use.
        self._stuck_job: str | None = None
        self._main = threading.get_ident()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="yafsdp-watchdog", daemon=True)
        self._errors: ErrorStore | None = None
        if size > 1:
            self._errors = ErrorStore(store, rank, size, self._timeout, self._report)
            self._interrupts = Interrupts()
            self._thread.start()

    def may_be_remote(self, error: RuntimeError) -> bool:
        """Whether another rank may have caused an error that came out of a collective."""
        return self._errors is not None and (self._errors.cause is not None or is_from_backend(error))

    def explain(self, waiting_for: str) -> RankLostError:
        """Return the error to raise for a collective that failed or timed out."""
        assert self._errors is not None
        self.waiting_for = waiting_for
        cause = self._errors.inquire()
        return RankLostError(f"{cause}\nRank {self._rank} was waiting for {waiting_for}, {self.position}. {SEE_DOCS}")

    def announce(self, error: BaseException | None) -> None:
        """Tell the other ranks that this one has failed. It is stopping by itself, so the watchdog stops too."""
        if self._errors is None or self._stop.is_set():
            return
        self._stop.set()
        stack = _summarize(traceback.walk_tb(error.__traceback__)) if error else []
        if error and is_from_backend(error):  # The collective was the user's, Lightning's or a checkpoint's.
            self._groups_are_broken = True
            error.add_note(str(self.explain(_describe(stack))))
        summary = f"{type(error).__name__}: {error}".removesuffix(": ")[:1000]
        self._errors.post(f"Rank {self._rank} stopped {self.position}, in {_describe(stack)}, with {summary}")

    def all_failed_at(self, state: str | None) -> bool:
        """After `announce`: whether every rank failed too, in the same known state, with its groups intact."""
        if self._errors is None:
            return state is not None
        return self._errors.all_stopped_at(None if self._groups_are_broken else state)

    def start_heartbeat(self) -> None:
        """Ranks that wait for a background save after a failure must know whether the others are still alive."""
        if self._errors is not None:
            self._errors.start_heartbeat()

    def all_are_alive(self) -> bool:
        return self._errors is None or self._errors.all_are_alive()

    def close(self) -> None:
        self._stop.set()
        if self._errors is not None:
            self._thread.join()
            self._errors.close()
            self._interrupts.close()
            self._errors = None

    def _report(self) -> str:
        doing = f"waiting for {self.waiting_for}" if self.waiting_for else f"busy in {_describe(self._main_stack())}"
        device = f", while its GPU waits for {self._stuck_job}" if self._stuck_job else ""
        return f"{doing}{device}, {self.position}"

    def _main_stack(self) -> list[traceback.FrameSummary]:
        frame = sys._current_frames().get(self._main)
        return _summarize(traceback.walk_stack(frame))[::-1] if frame else []

    def _is_in_a_collective(self) -> bool:
        return any(entry.filename.startswith(_COLLECTIVES) for entry in self._main_stack()[-1:])

    def _watch(self) -> None:
        errors = self._errors
        assert errors is not None
        while errors.cause is None:
            if self._stop.wait(TICK_SECONDS):
                return
            if stuck := self._streams.overdue(self._timeout):
                self._stuck_job = stuck.label
                errors.inquire()
            if self._watched.is_broken() and not self._stop.wait(OWN_ERROR_SECONDS):
                errors.inquire()
            if self._interrupts.arrived() and self._stays_in_a_collective():
                errors.post(f"Rank {self._rank} stopped {self.position}, with KeyboardInterrupt")
        self._stop_main_thread(errors.cause)

    def _stays_in_a_collective(self) -> bool:
        before = self._main_stack()
        is_waiting = self.waiting_for is not None or self._is_in_a_collective()
        return is_waiting and not self._stop.wait(OWN_ERROR_SECONDS) and self._main_stack() == before

    def _stop_main_thread(self, cause: str) -> None:
        """Abort more and more groups until the main thread raises. If it never does, end the process."""
        if self._stop.wait(OWN_ERROR_SECONDS):
            return
        call_with_timeout(ANSWER_SECONDS, lambda: self._abort(False))
        # The default group is needed by the process's next Trainer, so it is aborted only as a last resort.
        deadline = time.monotonic() + NOTICE_SECONDS
        while not self._stop.wait(OWN_ERROR_SECONDS):
            if self._is_in_a_collective() or time.monotonic() > deadline:
                break
        else:
            return
        self._groups_are_broken = True
        call_with_timeout(ANSWER_SECONDS, lambda: self._abort(True))
        if not self._stop.wait(EXIT_SECONDS):
            exit_with(f"{cause}\nRank {self._rank} was {self._report()}.")


class Interrupts:
    """Lets the watchdog see Ctrl-C, for which Python raises only once a blocking collective has returned.

    It reads Python's wakeup file descriptor. So it sees no signal if it was created outside the main thread, or if an
    event loop has set that descriptor already.
    """

    def __init__(self) -> None:
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._reading, False)
        os.set_blocking(self._writing, False)
        self._replace(-1, self._writing)

    def arrived(self) -> bool:
        """Whether a SIGINT has arrived since the last call, and is going to raise KeyboardInterrupt."""
        with contextlib.suppress(BlockingIOError):
            numbers = os.read(self._reading, 4096)
            return signal.SIGINT in numbers and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return False

    def close(self) -> None:
        self._replace(self._writing, -1)
        os.close(self._reading)
        os.close(self._writing)

    @staticmethod
    def _replace(expected: int, descriptor: int) -> None:
        if threading.current_thread() is threading.main_thread():
            found = signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
            if found != expected:
                signal.set_wakeup_fd(found)


def _summarize(frames: Iterable[tuple[FrameType, int]]) -> list[traceback.FrameSummary]:
    """This reads no source files, which could take longer than the other ranks wait for this rank's report."""
    return [traceback.FrameSummary(f.f_code.co_filename, line, f.f_code.co_name, line="") for f, line in frames]


def _describe(stack: list[traceback.FrameSummary]) -> str:
    """Name the innermost function, and the line outside torch and this package that led to it."""
    if not stack:
        return "an unknown place"
    caller = next((entry for entry in reversed(stack) if not is_library(entry.filename)), stack[-1])
    return f"{stack[-1].name} ({caller.filename}:{caller.lineno})"
