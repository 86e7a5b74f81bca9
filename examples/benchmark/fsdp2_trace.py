"""Runs torch's own FSDP2 as rank 0 of a fake process group, and records it for the timeline model.

On the CPU, FSDP2 takes its streams and events from `torch.cpu`, where they do nothing. Here they write to the trace.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers the backend)
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from lightning_yafsdp.engine.memory_tracker import storages
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.timeline.recorder import Recorder, size_of
from lightning_yafsdp.timeline.trace import COMPUTE_STREAM, Collective, CollectiveKind, Operator
from llama import Llama, next_token_loss

# FSDP2's best settings need this method, which torch 2.11 lacks.
IS_SUPPORTED = hasattr(fsdp.FSDPModule, "set_reduce_scatter_max_input_buffers")

_COLLECTIVES: dict[str, CollectiveKind] = {
    "_allgather_base_": "all-gather",
    "_reduce_scatter_base_": "reduce-scatter",
    "allreduce_": "all-reduce",
}


@dataclass(frozen=True, kw_only=True)
class Fsdp2Settings:
    """In all of them, the last block and the head are not resharded after forward."""

    shards_ends: bool  # The embedding and the head are groups of their own, as in torchtitan, and not the root's.
    input_buffers: int = 1  # for reduce-scatters that are in flight
    kept: int = 0  # how many more blocks are not resharded after forward


class Fsdp2Recorder(Recorder):
    """Also knows FSDP2's own operators, and the collectives of a process group.

    It counts memory too. CUDA's caching allocator keeps a pool for each stream, so `peak` is the sum of their peaks.
    """

    def __init__(self) -> None:
        super().__init__()
        self._live: Counter[int] = Counter()  # by stream
        self._peaks: Counter[int] = Counter()
        self._allocations: dict[int, tuple[int, int]] = {}  # the stream and the size, by the storage object's id

    @property
    def peak(self) -> int:
        return self._peaks.total()

    @contextmanager
    def counting_memory(self, model: Any) -> Iterator[None]:
        """FSDP2 frees and allocates weights by resizing their storage, which no operator shows."""
        resize = torch.UntypedStorage.resize_

        def counted_resize(storage: torch.UntypedStorage, size: int) -> None:
            resize(storage, size)
            self._count(storage)

        for storage in storages([param.to_local() for param in model.parameters()]):
            self._count(storage)
        with mock.patch.object(torch.UntypedStorage, "resize_", counted_resize):
            yield

    def _count(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        if key not in self._allocations:
            weakref.finalize(storage, self._free, key)
        elif self._allocations[key][1] == size:
            return
        else:
            self._free(key)
        self._allocations[key] = self.stream, size
        self._live[self.stream] += size
        self._peaks |= self._live

    def _free(self, key: int) -> None:
        stream, size = self._allocations.pop(key)
        self._live[stream] -= size

    def note(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        for storage in storages(result):
            self._count(storage)
        name = func.overloadpacket.__name__
        if func.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
            first, second, *_, last = (ranks := dist.get_process_group_ranks(group)) + ranks[-1:]
            members = range(first, last + 1, second - first)
            self.trace.append(Collective(self.stream, _COLLECTIVES[name], max(map(size_of, args[:2])), members))
        elif name == "all_gather_copy_in":  # It writes only this rank's chunk of the output.
            self.trace.append(Operator(self.stream, name, 2 * size_of(args[0])))
        else:
            super().note(func, args, kwargs, result)


@contextmanager
def fake_device_mesh(mesh: Mesh) -> Iterator[DeviceMesh]:
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=mesh.world_size)
    try:
        if mesh.replicas == 1:
            yield init_device_mesh("cpu", (mesh.world_size,))
        else:
            yield init_device_mesh("cpu", (mesh.replicas, mesh.shard_size), mesh_dim_names=("replicate", "shard"))
    finally:
        dist.destroy_process_group()


@contextmanager
def recorded_streams(recorder: Recorder) -> Iterator[None]:
    numbers, streams = itertools.count(COMPUTE_STREAM), {}

    class Event:
        def record(self, stream: Any = None) -> "Event":
            self.number = recorder.record_event(recorder.stream if stream is None else stream.number)
            return self

    class Stream:
        def __init__(self, priority: int = 0) -> None:
            self.number = next(numbers)
            streams[self.number] = self

        def record_event(self) -> Event:
            return Event().record(self)

        def wait_event(self, event: Event) -> None:
            recorder.wait_event(self.number, event.number)

        def wait_stream(self, other: "Stream") -> None:
            self.wait_event(other.record_event())

    def current_stream() -> Stream:
        return streams[recorder.stream]

    Stream()
    names: dict[str, Any] = {"Stream": Stream, "Event": Event, "stream": lambda s: recorder.on_stream(s.number)}
    with (
        mock.patch.multiple(torch.cpu, **names, current_stream=current_stream),
        mock.patch.object(torch.accelerator, "current_stream", current_stream),
    ):
        yield


def recompute(model: Llama, which: int | Literal["selective"]) -> None:
    """Recompute the first blocks in backward, or in all blocks what torchtitan's selective policy does."""
    options: dict[str, Any] = {"context_fn": _selective_contexts} if which == "selective" else {}
    for index in range(len(model.blocks) if which == "selective" else which):
        model.blocks[index] = checkpoint_wrapper(model.blocks[index], **options)


def _selective_contexts() -> Any:
    """Save the result of attention, and of every other matrix product."""
    products: Counter[bool] = Counter()

    def policy(context: Any, func: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        is_product = func is torch.ops.aten.mm.default
        products[context.is_recompute] += is_product
        is_saved = products[context.is_recompute] % 2 if is_product else "attention" in func.name()
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def shard(model: Llama, mesh: DeviceMesh, policy: fsdp.MixedPrecisionPolicy, settings: Fsdp2Settings) -> None:
    common: dict[str, Any] = {"mesh": mesh, "mp_policy": policy}
    for index, block in enumerate(model.blocks):
        fsdp.fully_shard(block, reshard_after_forward=settings.kept <= index < len(model.blocks) - 1, **common)
    if settings.shards_ends:
        fsdp.fully_shard(model.embedding, reshard_after_forward=True, **common).set_unshard_in_backward(False)
        fsdp.fully_shard([model.norm, model.head], reshard_after_forward=False, **common)
        first: Any = model.blocks[0]
        first.set_modules_to_backward_prefetch([first])  # By default it would prefetch the embedding.
    fsdp.fully_shard(model, **common).set_reduce_scatter_max_input_buffers(settings.input_buffers)


def make_step(model: Llama, batch_shape: tuple[int, int], *, on_local_shards: bool) -> Callable[[], None]:
    """With fake tensors, DTensor would run each operator of the optimizer on full shapes too. So a recorded step uses
    `on_local_shards`, which gives the optimizer's kernels alone."""
    params: list[Any] = list(model.parameters())
    updated = [param.to_local().detach() for param in params] if on_local_shards else params
    optimizer = torch.optim.AdamW(updated, fused=True)

    def step() -> None:
        tokens = torch.zeros(batch_shape, dtype=torch.int64)
        next_token_loss(model(tokens), tokens).backward()
        for local, param in zip(updated, params, strict=True) if on_local_shards else ():
            local.grad, param.grad = param.grad._local_tensor, None
        optimizer.step()
        optimizer.zero_grad()

    return step
