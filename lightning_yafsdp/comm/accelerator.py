"""The streams and events of a GPU. In a step, the host waits for the device only for the token counts of experts.

ProcessGroupNCCL runs a collective called with `async_op=False` on the current stream and returns at once, so the
streams below order NCCL's kernels directly. They touch only memory that lives as long as the run, or that is given up
after a join, so the caching allocator needs no `record_stream`.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from lightning_yafsdp._torch_compat import without_dispatch_modes
from lightning_yafsdp.comm.streams import STREAM_OF, Job, Streams, Wait

_POLL_SECONDS = 0.25


class AcceleratorStreams(Streams):
    """The caller's thread queues each job on another stream of the device, and events order the streams."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        # High priority, so that a collective's few blocks are scheduled ahead of the queued matrix kernels.
        self._streams = {index: torch.Stream(device, priority=-1) for index in set(STREAM_OF.values())}
        self._compute_streams = {torch.accelerator.current_stream(device)}
        self._recent: deque[Job] = deque(maxlen=1024)
        self._submitted_at = self._checked = 0.0  # of the last job, and of the last that the watchdog has looked at

    def current(self) -> torch.Stream:
        stream = torch.accelerator.current_stream(self._device.index)
        if stream not in self._compute_streams:
            for known in self._compute_streams:  # It has missed the joins so far.
                stream.wait_stream(known)
            self._compute_streams.add(stream)
        return stream

    def wait_for_compute_stream(self, stream: torch.Stream) -> None:
        if (current := self.current()) != stream:
            current.wait_stream(stream)

    def join_compute_streams(self) -> None:
        current = self.current()
        others = self._compute_streams - {current}
        for other in others:
            current.wait_stream(other)
        for other in others:
            other.wait_stream(current)

    @contextmanager
    def computing_on(self, stream: torch.Stream) -> Iterator[None]:
        previous = self.current()
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(previous)
            self.wait_for_compute_stream(stream)

    def _submit(self, job: Job, work: Callable[[], None], reason: Wait) -> None:
        self.current()
        stream = self._streams[STREAM_OF[job.kind]]
        for compute_stream in self._compute_streams:
            stream.wait_stream(compute_stream)
        # The job runs on the caller's thread. Selective checkpointing would take its operators for the layer's.
        with stream, without_dispatch_modes():
            work()
        job.event = stream.record_event()
        self._recent.append(job)
        self._submitted_at = time.monotonic()

    def _wait(self, job: Job, reason: Wait) -> None:
        self.current().wait_event(job.event)

    def _wait_on_stream(self, stream: int, job: Job, reason: Wait) -> None:
        self._streams[stream].wait_event(job.event)

    def _now(self) -> Any:
        # Not `current`, which would take the communication stream for a compute stream.
        stream = torch.accelerator.current_stream(self._device.index)
        return stream.record_event(torch.Event(self._device, enable_timing=True))

    def _seconds(self, start: Any, end: Any) -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def overdue(self, timeout: float) -> Job | None:
        # A query from any thread breaks the capture of a CUDA graph, so a healthy run makes none. A host that still
        # submits jobs is not stuck, and it blocks soon if its device is.
        submitted_at = self._submitted_at
        if submitted_at == self._checked or time.monotonic() - submitted_at < timeout:
            return None
        self._checked = submitted_at
        torch.accelerator.set_device_index(self._device)  # A new thread could open a context on device 0.
        if (job := self._oldest_unfinished()) is not None:
            time.sleep(_POLL_SECONDS)  # A device that is only behind gets further meanwhile.
        return job if job is self._oldest_unfinished() else None

    def finish(self, patience: float) -> bool:
        is_idle = threading.Event()

        def synchronize() -> None:
            with suppress(RuntimeError):
                torch.accelerator.synchronize(self._device)
                is_idle.set()

        waiter = threading.Thread(target=synchronize, name="yafsdp-synchronize", daemon=True)
        waiter.start()
        oldest, deadline = None, time.monotonic() + patience
        with suppress(RuntimeError):  # After a CUDA error, such as a device-side assert, every call raises.
            while waiter.is_alive() and time.monotonic() < deadline:
                waiter.join(_POLL_SECONDS)
                if (job := self._oldest_unfinished()) is not oldest:
                    oldest, deadline = job, time.monotonic() + patience
        return is_idle.is_set()

    def _oldest_unfinished(self) -> Job | None:
        return next((job for job in list(self._recent) if not job.event.query()), None)

    def close(self) -> None:
        self._recent.clear()
