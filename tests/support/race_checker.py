"""A third kind of streams, which finds a missing wait whatever the timing.

Jobs still run on the real worker threads. Beside that, each stream keeps a vector clock, and a dispatch mode notes the
bytes that every operator and collective reads and writes. Once the compute stream has waited for a job, the job is
compared with all that the other streams did without being ordered with it. There are three kinds of report:

- a race: both touched the same bytes, and one wrote; or both used the same process group;
- a release: the job's memory was given up before that wait, so CUDA's allocator could have handed it out again;
- a stale view: a weight was used while its buffer held another unit.

Accesses go by address, because the model sees a buffer through storages of its own. A job's memory is held until the
job has been compared, so an address cannot come to mean other memory in between.

The dispatch mode is on from a run's set-up to its teardown, and turns `torch.compile` off for that time.
"""

import functools
import sys
import weakref
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch as modes

from lightning_yafsdp._torch_compat import storage_id, storage_users
from lightning_yafsdp.comm import context
from lightning_yafsdp.comm.fault import abort
from lightning_yafsdp.comm.shared_memory import SharedMemoryCollectives
from lightning_yafsdp.comm.streams import STREAM_OF, ThreadStreams
from lightning_yafsdp.engine.weight_buffers import ParamView


class Report(NamedTuple):
    kind: str
    text: str


class Clock(NamedTuple):
    """How much of each stream is known to be done. The compute stream ticks at each submit, the others at each job."""

    compute: int = 0
    communication: int = 0
    all_reduce: int = 0

    def joined(self, other):
        return Clock(*map(max, self, other))

    def ticked(self, stream):
        return Clock(*(time + (index == stream) for index, time in enumerate(self)))


class _Place(NamedTuple):
    weight: str
    gather: str  # the label of the job that brings it
    extent: tuple
    storage: StorageWeakRef  # It keeps the storage's identity from being used again.


@dataclass
class Trace:
    """What one stream did between two ticks, each with the first operator that did it."""

    clock: Clock
    stream: int = 0  # its index in a clock
    label: str = ""
    reads: dict = field(default_factory=dict)
    writes: dict = field(default_factory=dict)
    groups: dict = field(default_factory=dict)
    storages: dict = field(default_factory=dict)
    lasting: set = field(default_factory=set)  # the storages that must outlive the job

    def precedes(self, other):
        """For a job: whether the other is known to come after it."""
        return other.clock[self.stream] >= self.clock[self.stream]


class Checker:
    """One rank's findings, over all its runs."""

    def __init__(self):
        self.reports = {}  # an ordered set
        self.jobs_checked = 0
        self.is_removed = None  # Given a wait's reason and its caller's frame, says whether to pretend it isn't there.
        self.guards_default_group = False  # A model's own collectives may overlap with jobs, so this is off by default.
        self.places = {}  # by the storage through which the model sees a weight
        self.streams = None

    def report(self, kind, text):
        self.reports[Report(kind, text)] = None

    def take_reports(self):
        reports, self.reports = list(self.reports), {}
        return reports

    def watching(self):
        """For a thread that does the compute stream's work."""
        return Recorder(self.streams.note_compute)


class CheckedStreams(ThreadStreams):
    def __init__(self, checker):
        super().__init__()
        self._checker, checker.streams = checker, self
        self._compute = deque([Trace(Clock())])
        self._clocks = dict.fromkeys(STREAM_OF.values(), Clock())
        self._job_clocks = weakref.WeakKeyDictionary()  # by each job's event
        self._unchecked, self._checked = deque(), []
        self._owners = {}  # by extent, the label of the last job that wrote to it; the latest come last
        self._recorder = checker.watching().__enter__()

    def note_compute(self, name, reads, writes, group):
        trace, places = self._compute[-1], self._checker.places
        for tensors, ranges in ((reads, trace.reads), (writes, trace.writes)):
            for tensor in tensors:
                place = places.get(storage_id(tensor))
                if place is not None and (owner := self._last_writer(*place.extent)) != place.gather:
                    self._checker.report("stale view", f"{name} uses {place.weight}, whose buffer holds {owner}")
                if self._unchecked or self._checker.is_removed:
                    ranges.setdefault(_extent(tensor), name)
        if group is not None:
            trace.groups.setdefault(group, name)

    def _last_writer(self, low, high):
        writers = (label for (start, stop), label in reversed(self._owners.items()) if start < high and low < stop)
        return next(writers, None)

    def _note_job(self, trace, name, reads, writes, group):
        for tensors, ranges in ((reads, trace.reads), (writes, trace.writes)):
            for tensor in tensors:
                ranges.setdefault(_extent(tensor), name)
                trace.storages[identity := storage_id(tensor)] = tensor.untyped_storage()
                if tensors is writes or group is not None:  # Gloo's reduce-scatter reads a temporary of its own.
                    trace.lasting.add(identity)
        if group is not None:
            trace.groups[group] = name
            if self._checker.guards_default_group:
                trace.groups[dist.group.WORLD.group_name] = name

    def _submit(self, job, work, reason):
        now, stream = self._compute[-1].clock.ticked(0), STREAM_OF[job.kind]
        self._compute.append(Trace(now))
        known = self._clocks[stream] if self._is_removed(reason) else self._clocks[stream].joined(now)
        self._clocks[stream] = known.ticked(1 + stream)
        trace = Trace(self._clocks[stream], 1 + stream, job.label)
        self._unchecked.append((job, trace))

        def recorded():
            with Recorder(functools.partial(self._note_job, trace)):
                work()

        super()._submit(job, recorded, reason)
        self._job_clocks[job.event] = trace.clock

    def _wait_on_stream(self, stream, job, reason):
        super()._wait_on_stream(stream, job, reason)
        if not self._is_removed(reason):
            self._clocks[stream] = self._clocks[stream].joined(self._job_clocks[job.event])

    def _wait(self, job, reason):
        super()._wait(job, reason)  # Also for a removed wait, so that the run stays right.
        if self._is_removed(reason) or not any(job is other for other, _ in self._unchecked):
            return
        now = Trace(self._compute[-1].clock.joined(self._job_clocks[job.event]))
        for trace in [trace for _, trace in self._unchecked if trace.precedes(now)]:
            self._compare(trace)
            if any(storage_users(identity) == 1 for identity in trace.lasting):
                self._checker.report("release", f"memory of {trace.label} was given up before any wait for it")
            trace.storages.clear()
            for extent in trace.writes:
                self._owners.pop(extent, None)
                self._owners[extent] = trace.label
        self._unchecked = deque(entry for entry in self._unchecked if not entry[1].precedes(now))
        self._compute.append(now)
        # Keep what a job that is unchecked, or still to come without its wait, may run beside.
        pending = [trace.clock.compute for _, trace in self._unchecked]
        while self._compute[0].clock.compute < min([self._clocks[0].compute, *pending]):
            self._compute.popleft()
        if not self._unchecked:
            self._checked.clear()

    def close(self):
        stack = [modes._pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
        for mode in reversed(stack):  # After an exception, other modes may lie on top of ours.
            if mode is not self._recorder:
                modes._push_mode(mode)
        modes._push_mode(self._recorder)
        self._recorder.__exit__(None, None, None)
        super().close()
        for job, trace in self._unchecked:
            if job.event.is_set():
                self._compare(trace)
        for held in (self._unchecked, self._checked, self._checker.places):
            held.clear()
        self._checker.streams = self._recorder = None

    def _is_removed(self, reason):
        return self._checker.is_removed is not None and self._checker.is_removed(reason, sys._getframe(2))

    def _compare(self, job):
        self._checker.jobs_checked += 1
        jobs = [other for other in self._checked if not other.precedes(job)]
        self._checked.append(job)
        for own in (*jobs, *(own for own in self._compute if own.clock.compute >= job.clock.compute)):
            if job.precedes(own):
                continue
            for verb, theirs, ours in (
                ("reads what is written by", job.writes, own.reads),
                ("writes what is written by", job.writes, own.writes),
                ("writes what is read by", job.reads, own.writes),
            ):
                for name in _overlapping(ours, theirs):
                    self._checker.report("race", f"{name} {verb} {job.label}")
            for group in own.groups.keys() & job.groups.keys() if not own.label else ():
                self._checker.report("race", f"{own.groups[group]} communicates beside {job.label}")


class Recorder(modes.TorchDispatchMode):
    """Tells `note` of each operator's name, the plain tensors that it reads and writes, and its process group."""

    def __init__(self, note):
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented  # The subclass goes first, and what it runs on its local ranges comes back here.
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name, roles = _roles(func)
        reads, writes, group = [], [], None
        for position, key, role in roles:
            value = args[position] if position < len(args) else kwargs.get(key)
            if role == "group":
                group = dist.ProcessGroup.unbox(value).group_name
            elif role != "viewed" or _is_copy(result, value):
                _collect(value, writes if role == "written" else reads)
        if reads or writes or group:
            self._note(name, reads, writes, group)
        return result


@functools.cache
def _roles(func):
    name, roles = func.overloadpacket.__name__, []
    if (
        name.endswith("_like")
        or name.startswith(("new_", "sym_", "is_"))
        or name in ("set_", "detach_", "_unsafe_view")
    ):
        return str(func), roles
    for position, argument in enumerate(func._schema.arguments):
        alias = argument.alias_info
        if "ProcessGroup" in str(argument.type):
            roles.append((position, argument.name, "group"))
        elif "Tensor" in str(argument.type):
            # The schemas of collectives don't say what they write.
            fills = func.namespace == "c10d" and name.endswith("_") and position == 0
            role = "written" if fills or (alias and alias.is_write) else "viewed" if alias else "read"
            roles.append((position, argument.name, role))
    return str(func), roles


def _is_copy(result, source):
    """`reshape`, `contiguous` and `to` return a view only if they can."""
    return _has_bytes(result) and _has_bytes(source) and storage_id(result) != storage_id(source)


def _has_bytes(value):
    return isinstance(value, torch.Tensor) and value.is_cpu and value.layout is torch.strided and not value.is_nested


def _collect(value, tensors):
    if isinstance(value, list | tuple):
        for item in value:
            _collect(item, tensors)
    elif _has_bytes(value) and value.numel() and not value._is_zerotensor():
        tensors.append(value)


def _extent(tensor):
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def _overlapping(many, few):
    return {name for low, high in few for (start, stop), name in many.items() if start < high and low < stop}


_active = []


def current():
    """The checker of this rank."""
    return _active[-1]


@contextmanager
def checking():
    """Check every run of the strategy on the CPU that starts inside, and fail at the end if there is a report."""
    checker = Checker()
    make_streams, make_view = context.make_streams, ParamView.__init__
    wait_until_written = SharedMemoryCollectives._wait_until_written

    def make_checked_streams(device):
        return CheckedStreams(checker) if device.type == "cpu" else make_streams(device)

    def make_known_view(view, param, part):
        make_view(view, param, part)
        gather, storage = f"the all-gather of {param.flat.unit.name}", StorageWeakRef(view.tensor.untyped_storage())
        if _has_bytes(part) and part.numel():
            checker.places[view.storage_id] = _Place(param.name, gather, _extent(part), storage)

    def note_peers_reading(transport, own, *arguments):
        """Peers read the tensor until the collective ends, as they would through the shard group."""
        for mode in modes._get_current_dispatch_mode_stack():
            if isinstance(mode, Recorder):
                mode._note("another rank", [own], [], transport._group.group_name)
        return wait_until_written(transport, own, *arguments)

    _active.append(checker)
    try:
        with (
            mock.patch.object(context, "make_streams", make_checked_streams),
            # Aborting a group is meant to get in the way of its jobs.
            mock.patch.object(abort, "abort_gloo", modes._disable_current_modes()(abort.abort_gloo)),
            mock.patch.object(ParamView, "__init__", make_known_view),
            mock.patch.object(SharedMemoryCollectives, "_wait_until_written", note_peers_reading),
        ):
            yield checker
    finally:
        _active.pop()
    reports = [f"{kind}: {text}" for kind, text in checker.take_reports()]
    assert not reports, "\n".join(["The race checker reports:", *reports[:20]])
