"""Plays a trace on a cluster whose ranks all do the same thing at the same time.

Work starts when the host has issued it, and its stream has finished what came before. Collectives on one link take
turns. A kernel on another stream takes the memory bandwidth that the compute stream would use, and so delays that too.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from lightning_yafsdp.timeline.hardware import Cluster, Link
from lightning_yafsdp.timeline.trace import (
    COMPUTE_STREAM,
    Collective,
    HostWait,
    Negotiation,
    Operator,
    RecordEvent,
    StepEnd,
    Trace,
    WaitEvent,
)


@dataclass(frozen=True, kw_only=True, slots=True)
class Prediction:
    """Seconds of the trace's last step."""

    step: float
    exposed_communication: float  # how much shorter the step would be if collectives took no time


def predict(trace: Trace, cluster: Cluster) -> Prediction:
    step = _Replay(cluster, cluster.collective_time).last_step(trace)
    return Prediction(step=step, exposed_communication=step - _Replay(cluster, lambda _: 0.0).last_step(trace))


class _Replay:
    """The time up to which the host, each stream and each link are taken."""

    def __init__(self, cluster: Cluster, collective_time: Callable[[Collective], float]) -> None:
        self._cluster, self._collective_time = cluster, collective_time
        self._host = 0.0
        self._streams: defaultdict[int, float] = defaultdict(float)
        self._links: defaultdict[Link, float] = defaultdict(float)
        self._events: dict[int, float] = {}
        self._computed_until = 0.0
        self._side_kernels: list[tuple[float, float]] = []  # a heap of those that have not delayed computation yet

    def last_step(self, trace: Trace) -> float:
        ends = [0.0]
        for entry in trace:
            match entry:
                case Operator():
                    self._run_kernel(entry.stream, self._cluster.kernel_time(entry))
                case Collective():
                    link = self._cluster.link_of(entry)
                    start = max(self._issue(entry.stream), self._links[link])
                    self._streams[entry.stream] = self._links[link] = start + self._collective_time(entry)
                case RecordEvent(stream, event):
                    self._events[event] = self._streams[stream]
                case WaitEvent(stream, event):
                    self._streams[stream] = max(self._streams[stream], self._events[event])
                case Negotiation():
                    self._host += self._cluster.negotiation_time(entry)
                case HostWait():
                    self._host = max(self._host, self._streams[COMPUTE_STREAM])
                case StepEnd():
                    self._host = max(self._host, self._streams[COMPUTE_STREAM])
                    ends.append(self._host)
        return ends[-1] - ends[-2]

    def _issue(self, stream: int) -> float:
        """Return when the stream can start the host's next call."""
        self._host += self._cluster.host_time_per_operator
        return max(self._host, self._streams[stream])

    def _run_kernel(self, stream: int, duration: float) -> None:
        start = self._issue(stream)
        if not duration:
            return
        end = start + duration
        if stream != COMPUTE_STREAM:
            heapq.heappush(self._side_kernels, (start, end))
        else:
            while self._side_kernels and self._side_kernels[0][0] < end:
                first, last = heapq.heappop(self._side_kernels)
                while_idle = max(0.0, min(last, start) - max(first, self._computed_until))
                end += last - first - while_idle
            self._computed_until = end
        self._streams[stream] = end
