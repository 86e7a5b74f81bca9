"""End this rank when another fails, and say why. A thread does that, so it works while the main one is stuck."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType

import torch.distributed as dist

from lightning_yafsdp.comm.board import ANSWER_SECONDS, Board, within
from lightning_yafsdp.comm.errors import SEE_DOCS, RankLostError, is_from_backend, is_library
from lightning_yafsdp.comm.interrupts import Interrupts
from lightning_yafsdp.comm.streams import Job

TICK_SECONDS = 0.25
OWN_ERROR_SECONDS = 1.0  # for a rank to run into the same error by itself, before the schedule's groups are cut
NOTICE_SECONDS = 7.0  # for it to reach one of those groups, before all others are cut too
EXIT_SECONDS = 4.0  # for it to reach any group, before the process is ended

_COLLECTIVES = str(Path(dist.__file__).parent)


class Watch:
    def __init__(
        self,
        store: dist.Store,
        *,
        rank: int,
        size: int,
        timeout: float,
        overdue: Callable[[float], Job | None],
        neighbour_is_gone: Callable[[], bool],
        cut: Callable[[bool], None],
    ) -> None:
        """`cut(everything)` makes this rank's pending collectives fail: the schedule's on gloo, or all."""
        self.position = "during set-up"
        self.waiting_for: str | None = None
        self._rank, self._timeout, self._overdue, self._cut = rank, timeout, overdue, cut
        self._neighbour_is_gone = neighbour_is_gone
        self._groups_are_broken = False  # those outside the schedule
        self._stuck_job: str | None = None
        self._main = threading.get_ident()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="yafsdp-watch", daemon=True)
        self._board: Board | None = None
        if size > 1:
            self._board = Board(store, rank=rank, size=size, timeout=timeout, report=self._report)
            self._interrupts = Interrupts()
            self._thread.start()

    def is_to_blame_for(self, error: RuntimeError) -> bool:
        """Whether another rank may have caused an error that came out of a collective."""
        return self._board is not None and (self._board.cause is not None or is_from_backend(error))

    def explain(self, waiting_for: str) -> RankLostError:
        """The error for a collective that failed or timed out."""
        assert self._board is not None
        self.waiting_for = waiting_for
        cause = self._board.inquire()
        return RankLostError(f"{cause}\nRank {self._rank} was waiting for {waiting_for}, {self.position}. {SEE_DOCS}")

    def announce(self, error: BaseException | None) -> None:
        """Tell the others that this rank has failed. It is on its way out, so it needs no more watching."""
        if self._board is None or self._stop.is_set():
            return
        self._stop.set()
        stack = _places(traceback.walk_tb(error.__traceback__)) if error else []
        if error and is_from_backend(error):  # The collective was the user's, Lightning's or a checkpoint's.
            self._groups_are_broken = True
            error.add_note(str(self.explain(_describe(stack))))
        summary = f"{type(error).__name__}: {error}".removesuffix(": ")[:1000]
        self._board.post(f"Rank {self._rank} stopped {self.position}, in {_describe(stack)}, with {summary}")

    def all_failed_at(self, state: str | None) -> bool:
        """After `announce`: whether every rank failed too, in the same known state, and all can still talk."""
        if self._board is None:
            return state is not None
        return self._board.all_stopped_at(None if self._groups_are_broken else state)

    def close(self) -> None:
        self._stop.set()
        if self._board is not None:
            self._thread.join()
            self._board.close()
            self._interrupts.close()
            self._board = None

    def _report(self) -> str:
        doing = f"waiting for {self.waiting_for}" if self.waiting_for else f"busy in {_describe(self._main_stack())}"
        device = f", while its GPU waits for {self._stuck_job}" if self._stuck_job else ""
        return f"{doing}{device}, {self.position}"

    def _main_stack(self) -> list[traceback.FrameSummary]:
        frame = sys._current_frames().get(self._main)
        return _places(traceback.walk_stack(frame))[::-1] if frame else []

    def _is_in_foreign_collective(self) -> bool:
        return any(entry.filename.startswith(_COLLECTIVES) for entry in self._main_stack()[-1:])

    def _watch(self) -> None:
        board = self._board
        assert board is not None
        while board.cause is None:
            if self._stop.wait(TICK_SECONDS):
                return
            if stuck := self._overdue(self._timeout):
                self._stuck_job = stuck.label
                board.inquire()
            if self._neighbour_is_gone() and not self._stop.wait(OWN_ERROR_SECONDS):
                board.inquire()
            if self._interrupts.arrived() and self._stays_in_a_collective():
                board.post(f"Rank {self._rank} stopped {self.position}, with KeyboardInterrupt")
        self._end(board.cause)

    def _stays_in_a_collective(self) -> bool:
        before = self._main_stack()
        is_waiting = self.waiting_for is not None or self._is_in_foreign_collective()
        return is_waiting and not self._stop.wait(OWN_ERROR_SECONDS) and self._main_stack() == before

    def _end(self, cause: str) -> None:
        """Get the main thread to raise, by ever harder means."""
        if self._stop.wait(OWN_ERROR_SECONDS):
            return
        within(ANSWER_SECONDS, lambda: self._cut(False))
        # The default group serves the process's next Trainer, so it is spared if it can be.
        deadline = time.monotonic() + NOTICE_SECONDS
        while not self._stop.wait(OWN_ERROR_SECONDS):
            if self._is_in_foreign_collective() or time.monotonic() > deadline:
                break
        else:
            return
        self._groups_are_broken = True
        within(ANSWER_SECONDS, lambda: self._cut(True))
        if not self._stop.wait(EXIT_SECONDS):
            print(f"RankLostError: {cause}\nRank {self._rank} was {self._report()}. {SEE_DOCS}", file=sys.stderr)
            sys.stderr.flush()
            os._exit(1)


def _places(frames: Iterable[tuple[FrameType, int]]) -> list[traceback.FrameSummary]:
    """Without reading source files, for which a busy rank has no time while the others wait for its answer."""
    return [traceback.FrameSummary(f.f_code.co_filename, line, f.f_code.co_name, line="") for f, line in frames]


def _describe(stack: list[traceback.FrameSummary]) -> str:
    """The innermost function, and the line outside torch and this package that led to it."""
    if not stack:
        return "an unknown place"
    caller = next((entry for entry in reversed(stack) if not is_library(entry.filename)), stack[-1])
    return f"{stack[-1].name} ({caller.filename}:{caller.lineno})"
