"""The compute stream and the communication stream, and the waits that order them.

Note [Several compute streams]
On a GPU a layer may fork a stream of its own, and autograd runs each node of backward on the stream of its forward. So
"the compute stream" is whichever is current, and a wait by one does not cover another. A job starts after all compute
streams that the engine has seen, and each of them waits for a job itself before it uses that job's memory.
"""

import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch

from lightning_yafsdp.comm.threads import starting_patient_threads


class Wait(Enum):
    """Every reason for which one stream waits for the other. The tests remove each in turn, and expect a race."""

    # The communication stream waits for the compute stream.
    WEIGHT_BUFFER_FREE = auto()  # a gather starts after the buffer's last user, and after the optimizer's step
    GRADIENT_WRITTEN = auto()  # a reduce starts after backward has filled the buffer
    # The compute stream waits for the communication stream.
    GATHERED = auto()  # a layer computes after its gather
    GRADIENT_BUFFER_FREE = auto()  # backward writes to a buffer after its last reduce
    REDUCED = auto()  # gradient shards are handed out, or touched, after their reduces
    SHARD_SENT = auto()  # a shard changes after the gathers that read it
    MEMORY_IDLE = auto()  # a buffer is given up after the collectives that use it
    COMMUNICATOR_IDLE = auto()  # a collective on the compute stream starts after those of the schedule


@dataclass(slots=True, eq=False)
class Job:
    """Work on the communication stream. `event` is the stream's own mark of its end."""

    label: str
    event: Any = None
    awaited_by: set[Any] = field(default_factory=set)  # compute streams


@dataclass(frozen=True, slots=True)
class Interval:
    """Seconds since a recording began, in which a collective ran or the compute stream waited for one."""

    label: str
    is_wait: bool
    start: float
    end: float


class Streams(ABC):
    """The caller's stream computes. Jobs run on a second stream, in the order in which they were submitted."""

    def __init__(self) -> None:
        self._last: Job | None = None
        self._marks: list[tuple[str, bool, Any, Any]] | None = None
        self._origin: Any = None

    def submit(self, label: str, work: Callable[[], None], *, after: Wait) -> Job:
        """Run `work` once everything that the compute stream has been given so far is done."""
        job = self._last = Job(label)
        if self._marks is not None:
            work = self._marked(label, False)(work)
        if torch.autograd._profiler_enabled():
            with torch.profiler.record_function(f"yafsdp: {label}"):
                self._submit(job, work, after)
        else:
            self._submit(job, work, after)
        return job

    def wait(self, job: Job, reason: Wait) -> None:
        """Hold the compute stream until `job` is done."""
        if self._marks is None and not torch.autograd._profiler_enabled():
            self._wait(job, reason)
            return
        with torch.profiler.record_function(f"yafsdp: wait for {job.label}"), self._marked(job.label, True):
            self._wait(job, reason)

    def join(self, reason: Wait) -> None:
        """Hold all compute streams until every job is done."""
        if self._last is not None:
            self.wait(self._last, reason)
        self.join_compute_streams()

    # The CPU has one compute stream, so these four do nothing there. See Note [Several compute streams].

    def current(self) -> Any:
        """The compute stream that the caller is on."""
        return None

    def wait_for_compute_stream(self, stream: Any) -> None:  # noqa: B027
        """Hold the current compute stream until another has done what it was given."""

    def join_compute_streams(self) -> None:  # noqa: B027
        """Hold each compute stream until all have done what they were given."""

    def computing_on(self, stream: Any) -> AbstractContextManager[None]:
        """Switch to another compute stream. Afterwards the current one waits for it."""
        return nullcontext()

    def start_recording(self) -> None:
        self._marks, self._origin = [], self._now()

    def stop_recording(self) -> tuple[float, list[Interval]]:
        """The recording's length and its intervals. On a GPU this waits for the device."""
        self.join(Wait.COMMUNICATOR_IDLE)
        end, marks, self._marks = self._now(), self._marks or [], None
        length = self._seconds(self._origin, end)
        return length, [
            Interval(label, is_wait, self._seconds(self._origin, first), self._seconds(self._origin, last))
            for label, is_wait, first, last in marks
        ]

    @contextmanager
    def _marked(self, label: str, is_wait: bool) -> Iterator[None]:
        marks, start = self._marks, self._now()
        yield
        if marks is not None:
            marks.append((label, is_wait, start, self._now()))

    def _now(self) -> Any:
        return time.perf_counter()

    def _seconds(self, start: Any, end: Any) -> float:
        return end - start

    def overdue(self, timeout: float) -> Job | None:
        """For the watchdog: a job that is not done `timeout` seconds after it was submitted. Gloo's jobs raise then."""
        return None

    def finish(self, patience: float) -> bool:
        """Wait until the device has run all that is queued. Give up when no job has ended for `patience` seconds."""
        return True

    def abandon(self) -> None:  # noqa: B027
        """From any thread, once the groups are cut: make the host's waits fail, even for a job that never ends."""

    @abstractmethod
    def _submit(self, job: Job, work: Callable[[], None], after: Wait) -> None: ...

    @abstractmethod
    def _wait(self, job: Job, reason: Wait) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class CollectiveError(RuntimeError):
    """A job failed. The message is its label."""


class ThreadStreams(Streams):
    """For the CPU: a worker thread. The compute stream is the caller, so what it was given is always done."""

    def __init__(self) -> None:
        super().__init__()
        self._queue: queue.SimpleQueue[tuple[Job, Callable[[], None]] | None] = queue.SimpleQueue()
        self._failure: tuple[Job, Exception] | None = None
        self._awaited: Job | None = None
        self._is_abandoned = False
        self._worker = threading.Thread(target=self._work, name="yafsdp-communication", daemon=True)
        with starting_patient_threads():
            self._worker.start()

    def _submit(self, job: Job, work: Callable[[], None], after: Wait) -> None:
        job.event = threading.Event()
        self._queue.put((job, work))

    def _wait(self, job: Job, reason: Wait) -> None:
        self._awaited = job
        if not (job.event.is_set() or self._is_abandoned):
            job.event.wait()
        if self._failure:
            failed, error = self._failure
            raise CollectiveError(failed.label) from error
        if self._is_abandoned:
            raise CollectiveError(job.label)

    def abandon(self) -> None:
        self._is_abandoned = True
        if (job := self._awaited) is not None:
            job.event.set()

    def _work(self) -> None:
        while item := self._queue.get():
            job, work = item
            try:
                if not self._failure:
                    work()
            except Exception as error:
                self._failure = job, error
            del item, work  # They hold the buffers.
            job.event.set()

    def close(self) -> None:
        self._queue.put(None)
        self._worker.join(timeout=1 if self._is_abandoned else 5)
