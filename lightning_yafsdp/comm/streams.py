"""The compute stream and the communication streams, and the waits that order them.

All-gathers and reduce-scatters run on the *communication stream*. The all-reduces between replicas cross the slow
links, and would hold up the next all-gather there. So they run on the *all-reduce stream*. `cpu_offload` adds the
*copy-in stream* and the *copy-out stream*, one for each direction between the host and the device.

Note [Several compute streams]
On a GPU a layer may fork a stream of its own, and autograd runs each node of backward on the stream of its forward. So
"the compute stream" is whichever is current, and a wait by one does not cover another. A job starts after all compute
streams that the engine has seen, and each of them waits for a job itself before it uses that job's memory.
"""

import os
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal

import torch

from lightning_yafsdp._torch_compat import is_profiling


class Wait(Enum):
    """Every reason for which one stream waits for another.

    A reason is only a label, and does not change what is waited for. The tests remove each in turn, and expect a race.
    """

    # A job waits for all work that is queued on the compute stream.
    WEIGHT_BUFFER_FREE = auto()  # An all-gather starts after the buffer's last use, and after the optimizer's step.
    GRADIENT_WRITTEN = auto()  # A reduce-scatter starts after backward has filled the buffer.
    ROWS_WRITTEN = auto()  # An all-to-all of expert parallelism starts after its rows are computed.
    HOST_WRITTEN = auto()  # A copy to a staging buffer starts after earlier writes to the host's shards.
    UPDATED = auto()  # A copy from a staging buffer starts after the optimizer has written to it.
    # A job waits for a job on another stream.
    STAGING_FREE = auto()  # A copy to a staging buffer starts after the last copy from it.
    SUMMED = auto()  # A gradient is copied to the host after its reduce-scatter or all-reduce.
    SCATTERED = auto()  # An all-reduce starts after the reduce-scatter of its shard.
    ALL_REDUCED = auto()  # A reduce-scatter writes to memory after the last all-reduce of that memory.
    # The compute stream waits for a job.
    GATHERED = auto()  # A layer computes after its all-gather.
    ROWS_RECEIVED = auto()  # Rows are used after their all-to-all.
    GRADIENT_BUFFER_FREE = auto()  # Backward writes to a buffer after its last reduce-scatter.
    BORROWED_MEMORY_FREE = auto()  # Backward writes to a buffer after the all-gather that has borrowed it.
    REDUCED = auto()  # A gradient shard is used after its reduce-scatter.
    SHARD_SENT = auto()  # A weight shard changes after the all-gathers that read it.
    COPIED_IN = auto()  # The optimizer reads a staging buffer after the copy to it.
    COPIED_OUT = auto()  # An update ends after its copies to the host.
    MEMORY_IDLE = auto()  # A buffer is freed after the collectives that use it.
    COMMUNICATOR_IDLE = auto()  # A collective on the compute stream starts after the scheduled ones.


JobKind = Literal["all-gather", "reduce-scatter", "all-to-all", "all-reduce", "copy-in", "copy-out"]
IntervalKind = JobKind | Literal["negotiation"]
# The index of the stream that runs each kind.
STREAM_OF: dict[JobKind, int] = {
    "all-gather": 0,
    "reduce-scatter": 0,
    "all-to-all": 0,
    "all-reduce": 1,
    "copy-in": 2,
    "copy-out": 3,
}


@dataclass(slots=True, eq=False)
class Job:
    """A collective on a communication stream, with the copies and casts that belong to it."""

    kind: JobKind
    label: str  # for error messages and profiler traces
    event: Any = None  # It is set, or recorded, at the job's end.
    awaited_by: set[Any] = field(default_factory=set)  # compute streams


@dataclass(frozen=True, slots=True)
class Interval:
    """Seconds since a recording began, in which a collective ran or the compute stream waited."""

    kind: IntervalKind
    is_wait: bool
    start: float
    end: float


class Streams(ABC):
    """The caller's stream computes. The jobs of each other stream run in the order in which they were submitted."""

    def __init__(self) -> None:
        self._last: dict[int, Job] = {}  # by stream
        self._marks: list[tuple[IntervalKind, bool, Any, Any]] | None = None
        self._origin: Any = None

    def submit(self, kind: JobKind, unit: str, work: Callable[[], None], *, reason: Wait) -> Job:
        """Run `work`, a collective of the named unit, after all that the compute stream has been given so far."""
        job = self._last[STREAM_OF[kind]] = Job(kind, f"the {kind} of {unit}")
        if self._marks is not None:
            work = self._marked(kind, False)(work)
        if is_profiling():
            with torch.profiler.record_function(f"yafsdp: {job.label}"):
                self._submit(job, work, reason)
        else:
            self._submit(job, work, reason)
        return job

    def wait(self, job: Job, reason: Wait) -> None:
        """Hold the compute stream until `job` is done."""
        if self._marks is None and not is_profiling():
            self._wait(job, reason)
            return
        with torch.profiler.record_function(f"yafsdp: wait for {job.label}"), self._marked(job.kind, True):
            self._wait(job, reason)

    def wait_before(self, kind: JobKind, job: Job | None, reason: Wait) -> None:
        """Hold the later jobs of this kind until `job` is done."""
        if job is not None and STREAM_OF[job.kind] != STREAM_OF[kind]:
            self._wait_on_stream(STREAM_OF[kind], job, reason)

    def join(self, reason: Wait) -> None:
        """Hold all compute streams until every job is done."""
        for job in self._last.values():
            self.wait(job, reason)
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

    def negotiating(self) -> AbstractContextManager[None]:
        """Enclose a negotiation. On a GPU it counts as a wait only once the device has run out of work."""
        return nullcontext() if self._marks is None else self._marked("negotiation", True)

    def stop_recording(self) -> tuple[float, list[Interval]]:
        """The recording's length and its intervals. On a GPU this waits for the device."""
        self.join(Wait.COMMUNICATOR_IDLE)
        end, marks, self._marks = self._now(), self._marks or [], None
        length = self._seconds(self._origin, end)
        return length, [
            Interval(kind, is_wait, self._seconds(self._origin, first), self._seconds(self._origin, last))
            for kind, is_wait, first, last in marks
        ]

    @contextmanager
    def _marked(self, kind: IntervalKind, is_wait: bool) -> Iterator[None]:
        marks, start = self._marks, self._now()
        yield
        if marks is not None:
            marks.append((kind, is_wait, start, self._now()))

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
        """From any thread, once the groups are aborted: make the host's waits fail, even for a job that never ends."""

    @abstractmethod
    def _submit(self, job: Job, work: Callable[[], None], reason: Wait) -> None: ...

    @abstractmethod
    def _wait(self, job: Job, reason: Wait) -> None: ...

    @abstractmethod
    def _wait_on_stream(self, stream: int, job: Job, reason: Wait) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class CollectiveError(RuntimeError):
    """A job failed. The message is its label."""


_WorkQueue = queue.SimpleQueue[tuple[Job, Callable[[], None] | None] | None]  # Without work, the job is waited for.


class ThreadStreams(Streams):
    """For the CPU: a thread for each stream. The caller is the compute stream, so what that was given is done."""

    def __init__(self) -> None:
        super().__init__()
        self._workers: dict[int, tuple[threading.Thread, _WorkQueue]] = {}
        self._failure: tuple[Job, Exception] | None = None
        self._awaited: Job | None = None
        self._is_abandoned = False
        self._queue(0)  # Only a run with replicas starts the other thread.

    def _queue(self, stream: int) -> _WorkQueue:
        if stream not in self._workers:
            items: _WorkQueue = queue.SimpleQueue()
            thread = threading.Thread(target=self._work, args=(items,), name="yafsdp-communication", daemon=True)
            self._workers[stream] = thread, items
            with starting_batch_threads():
                thread.start()
        return self._workers[stream][1]

    def _submit(self, job: Job, work: Callable[[], None], reason: Wait) -> None:
        job.event = threading.Event()
        self._queue(STREAM_OF[job.kind]).put((job, work))

    def _wait_on_stream(self, stream: int, job: Job, reason: Wait) -> None:
        self._queue(stream).put((job, None))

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

    def _work(self, items: _WorkQueue) -> None:
        while item := items.get():
            job, work = item
            if work is None:
                job.event.wait()
                continue
            try:
                if not self._failure:
                    work()
            except Exception as error:
                self._failure = job, error
            del item, work  # They hold the buffers.
            job.event.set()

    def close(self) -> None:
        for thread, items in self._workers.values():
            items.put(None)
            thread.join(timeout=1 if self._is_abandoned else 5)


@contextmanager
def starting_batch_threads() -> Iterator[None]:
    """Threads that start in this block get their full share of a core, but don't preempt another thread when they wake.

    Gloo's socket thread spins while a sender holds the connection's lock. Where cores are scarce, it would preempt that
    very sender, and spin for a whole time slice.
    """
    changed = _switch("SCHED_OTHER", "SCHED_BATCH")  # New threads inherit it.
    try:
        yield
    finally:
        if changed:
            _switch("SCHED_BATCH", "SCHED_OTHER")


def _switch(old: str, new: str) -> bool:
    try:
        if os.sched_getscheduler(0) != getattr(os, old):
            return False
        os.sched_setscheduler(0, getattr(os, new), os.sched_param(0))
    except (AttributeError, OSError):  # Not Linux, or not allowed.
        return False
    return True
