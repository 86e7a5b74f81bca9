"""Init graphs: plain data that says how a tensor gets its value, and that can be pickled and replayed on the CPU.

See Note [Deferred init]. Ops are recorded for each storage, not for each tensor, so a write through one view is seen
through all others. tensor/replay.py says why it does not use these graphs.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import torch

from lightning_yafsdp._torch_compat import tree_leaves, tree_map_only
from lightning_yafsdp.deferred_init.stored_tensor import StoredTensor

COPY_OPS = ("aten.clone.default", "aten._to_copy.default")

is_recording_paused = ContextVar("is_recording_paused", default=False)


@contextmanager
def pause_recording() -> Iterator[None]:
    """Let new tensors have memory, even inside `empty_init`."""
    token = is_recording_paused.set(True)
    try:
        yield
    finally:
        is_recording_paused.reset(token)


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Draw the CPU's random numbers from this seed, and restore its generator afterwards."""
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        yield


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@dataclass(frozen=True, slots=True)
class Geometry:
    """Where a tensor's elements lie in its storage."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Geometry":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def view_in(self, storage: torch.UntypedStorage) -> torch.Tensor:
        with pause_recording():
            tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
            return tensor.set_(storage, self.offset, self.shape, self.stride)

    def covers(self, nbytes: int) -> bool:
        """Whether the tensor is contiguous and spans all of a storage of this size."""
        expected = 1
        for size, stride in zip(reversed(self.shape), reversed(self.stride), strict=True):
            if size != 1 and stride != expected:
                return False
            expected *= size
        return expected * self.dtype.itemsize == nbytes


@dataclass(eq=False, slots=True)
class WriteLog:
    """The ops that wrote to one storage, oldest first. Ops are only appended, so an `InitGraph` can name a prefix."""

    nbytes: int
    from_empty: bool = False  # The storage came from `torch.empty`, so some elements may never have been written.
    ops: list["RecordedOp"] = field(default_factory=list)
    clock: int = 0  # The logical time of the last op that read or wrote the storage.


# The memory of the storages that are alive during a replay.
Storages = dict[WriteLog, torch.UntypedStorage]


@dataclass(frozen=True, slots=True)
class InitGraph:
    """A tensor's value after the first `count` writes to its storage. The operands of those ops are init graphs too."""

    log: WriteLog
    count: int
    geometry: Geometry

    @classmethod
    def from_file(cls, stored: StoredTensor, dtype: torch.dtype) -> "InitGraph":
        """Return the graph that reads a tensor from a file and converts it to this dtype."""
        meta = torch.empty(stored.shape, dtype=dtype, device="meta")
        graph = cls(WriteLog(meta.nbytes), 0, Geometry.of(meta))
        RecordedOp(target=stored, results=[graph]).append_to([graph.log])
        return replace(graph, count=1)

    def replay(self) -> torch.Tensor:
        """Return the full tensor, in new memory. Each temporary is freed after the last op that needs it."""
        ops, storages = self._ops(), Storages()
        last_use = {graph.log: op for op in ops for graph in op.graphs()}
        with pause_recording(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op in ops:
                op.run(storages)
                for graph in op.graphs():
                    if last_use[graph.log] is op and graph.log is not self.log:
                        storages.pop(graph.log, None)
            return self.view_in(storages)

    def replay_range(self, elements: range) -> torch.Tensor:
        """Return these elements of the flattened tensor. If it comes straight from files, little else is read."""
        if source := self.file_source():
            stored, dtypes = source
            values = stored.read(elements)
            for dtype in dtypes:
                values = values.to(dtype)
            return values
        return self.replay().reshape(-1)[elements.start : elements.stop]

    def file_source(self) -> tuple[StoredTensor, list[torch.dtype]] | None:
        """If the value is only a copy of a tensor in a file, return that tensor and the dtypes it was converted to."""
        if self.count != 1 or not self.geometry.covers(self.log.nbytes):
            return None
        op = self.log.ops[0]
        if [result.geometry for result in op.results] != [self.geometry]:
            return None
        if isinstance(op.target, StoredTensor):
            return op.target, [self.geometry.dtype]
        if op.target in COPY_OPS and (source := op.args[0].file_source()):
            return source[0], [*source[1], self.geometry.dtype]
        return None

    def is_uninitialized(self) -> bool:
        return self.log.from_empty and not self.count and math.prod(self.geometry.shape) > 0

    def may_be_partly_uninitialized(self) -> bool:
        return self.log.from_empty or any(graph.log.from_empty for op in self._ops() for graph in op.graphs())

    def view_in(self, storages: Storages) -> torch.Tensor:
        """Return the tensor as a view of its storage, which is allocated on first use."""
        if self.log not in storages:
            storages[self.log] = torch.UntypedStorage(self.log.nbytes, device="cpu")
            if self.log.from_empty:
                # These bytes are NaN in every floating-point type, which shows what was left unwritten.
                Geometry((self.log.nbytes,), (1,), 0, torch.uint8).view_in(storages[self.log]).fill_(0xFF)
        return self.geometry.view_in(storages[self.log])

    def _ops(self) -> list["RecordedOp"]:
        """Return every op that the value depends on, in an order that keeps each read between the right writes."""
        ops: dict[RecordedOp, None] = {}
        visited: dict[WriteLog, int] = {}
        pending = [self]
        while pending:
            graph = pending.pop()
            start = visited.get(graph.log, 0)
            visited[graph.log] = max(start, graph.count)
            for op in graph.log.ops[start : graph.count]:
                ops[op] = None
                pending.extend(op.graphs())
        return sorted(ops, key=attrgetter("time"))


@dataclass(eq=False, kw_only=True, slots=True)
class RecordedOp:
    """One call of a torch operator, or one read from a file."""

    target: str | StoredTensor  # An operator is stored by name, because it cannot be pickled.
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: list[InitGraph] = field(default_factory=list)  # The new tensors. An in-place op has none.
    seed: int | None = None
    time: int = 0

    def graphs(self) -> list[InitGraph]:
        """Return the graphs of the op's deferred operands and of its results."""
        return [leaf for leaf in tree_leaves((self.args, self.kwargs, self.results)) if isinstance(leaf, InitGraph)]

    def append_to(self, logs: list[WriteLog]) -> None:
        """Record the op as a write to these storages, ordered after all earlier ops on any storage that it uses."""
        used = [graph.log for graph in self.graphs()]
        self.time = 1 + max(log.clock for log in used)
        for log in used:
            log.clock = self.time
        for log in dict.fromkeys(logs):
            log.ops.append(self)

    def run(self, storages: Storages) -> None:
        if isinstance(self.target, StoredTensor):
            values = [self.target.read_all()]
        else:
            args, kwargs = tree_map_only(InitGraph, lambda graph: graph.view_in(storages), (self.args, self.kwargs))
            with seeded(self.seed):
                values = tensors_in(attrgetter(self.target)(torch.ops)(*args, **kwargs))
        for graph, value in zip(self.results, values, strict=False):
            if Geometry.of(value) == graph.geometry and value.untyped_storage().nbytes() == graph.log.nbytes:
                storages[graph.log] = value.untyped_storage()
            else:
                graph.view_in(storages).copy_(value)
