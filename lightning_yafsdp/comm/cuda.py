"""CUDA's streams, events and memory counts. Only reading a recording makes the host wait for the device.

ProcessGroupNCCL runs a collective called with `async_op=False` on the current stream and returns at once, so the
streams below order NCCL's kernels directly. They touch only memory that lives as long as the run, or that is given up
after a join, so the caching allocator needs no `record_stream`.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from lightning_yafsdp.comm.streams import Job, Streams, Wait


class CudaStreams(Streams):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        # High priority, so that a collective's few blocks are scheduled ahead of the queued matrix kernels.
        self._stream = torch.cuda.Stream(device, priority=-1)
        # Any stream that has waited for a job may be using a buffer. Models seldom have more than one.
        self._users: set[torch.cuda.Stream] = set()
        self._recent: deque[Job] = deque(maxlen=4096)

    def _submit(self, job: Job, work: Callable[[], None], after: Wait) -> None:
        self._users.add(torch.cuda.current_stream(self._device))
        for user in self._users:
            self._stream.wait_stream(user)
        # The job runs on the caller's thread. Selective checkpointing would take its operators for the layer's.
        with torch.cuda.stream(self._stream), _disable_current_modes():
            work()
        job.event = self._stream.record_event()
        self._recent.append(job)

    def _wait(self, job: Job, reason: Wait) -> None:
        # Asked each time: backward runs on another thread, under the stream that its forward used.
        user = torch.cuda.current_stream(self._device)
        self._users.add(user)
        user.wait_event(job.event)

    def _now(self) -> Any:
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def _seconds(self, start: Any, end: Any) -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def unfinished(self) -> Job | None:
        torch.cuda.set_device(self._device)  # A new thread starts on device 0, and could open a context there.
        while self._recent and self._recent[0].event.query():
            self._recent.popleft()
        return self._recent[0] if self._recent else None

    def close(self) -> None:
        # A failed run gives up its buffers without a join. Their next users must follow the jobs that are still queued.
        for user in self._users:
            user.wait_stream(self._stream)
        self._recent.clear()


def nccl_options() -> Any:
    """Where a release runs collectives on the process group's own stream, that one needs the priority too."""
    return dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)


def abort(groups: Sequence[dist.ProcessGroup]) -> None:
    """Abort NCCL groups together. One at a time, an abort can wait forever for another group's stuck kernel."""
    backend: Any = groups[0]._get_backend(torch.device("cuda"))
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    backend._group_start()
    try:
        for group in groups:
            group.abort()
    finally:
        backend._group_end()


class CudaMeter:
    """Memory by the allocator's own count, which the host keeps. It resets the allocator's peak."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.in_use_before = 0

    def __enter__(self) -> None:
        self.in_use_before = torch.cuda.memory_allocated(self._device)
        self.reset_peak()

    def __exit__(self, *exception: Any) -> None:
        pass

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    @property
    def live(self) -> int:
        return torch.cuda.memory_allocated(self._device) - self.in_use_before

    @property
    def peak(self) -> int:
        return torch.cuda.max_memory_allocated(self._device) - self.in_use_before
