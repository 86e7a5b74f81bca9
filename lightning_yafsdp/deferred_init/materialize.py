"""Give each rank its local shards of the tensors that were built without memory. See Note [Deferred init]."""

import warnings
import zlib
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

import torch
from torch import nn

from lightning_yafsdp.checkpoint.task import Task
from lightning_yafsdp.comm.host_group import HostGroup
from lightning_yafsdp.deferred_init.graph import InitGraph
from lightning_yafsdp.deferred_init.meta import count_writes, run_initializers
from lightning_yafsdp.deferred_init.module_tensors import format_names, group_ties, named_tensors
from lightning_yafsdp.deferred_init.tensor import DeferredTensor, replace_in_place
from lightning_yafsdp.engine import four_bit
from lightning_yafsdp.tensor import ShardedTensor

T = TypeVar("T")

_USE_EMPTY_INIT = (
    "Build the module under `with trainer.init_module(empty_init=True):` instead of on the meta device: "
    "that takes no memory either, and keeps all that the constructor does."
)


class _Failures(NamedTuple):
    """The names of the tensors that one rank could not materialize, by cause."""

    uninitialized: list[str]  # Nothing writes all of their elements.
    unreproducible: list[str]  # The constructor did more to these meta tensors than the initializers do.


class Materializer:
    """Takes the init graphs from a module before it is sharded, and replays them into the local shards afterwards.

    With a host group, all ranks replay rank 0's graphs however they were seeded, and all raise if one fails.
    """

    def __init__(self, module: nn.Module, *, seed: int, host_group: HostGroup | None = None) -> None:
        """Leave only plain tensors in the module: deferred parameters go to meta, and other tensors become real.

        `seed` is rank 0's. It seeds the initializers of a module that was built on the meta device.
        """
        self._seed, self._host_group = seed, host_group
        self._graphs: dict[str, InitGraph] = {}
        self._write_counts: dict[str, int] = {}  # These are for plain meta tensors, which have no init graph.
        self._names: dict[str, list[str]] = {}  # All names of each tensor without memory, under its first name.
        if len(self._on_all_ranks(lambda: self._take_graphs(module))) > 1:
            assert host_group is not None
            raise _ranks_differ_error(set(self._names), host_group)

    def materialize(self, module: nn.Module, *, provided: Collection[str]) -> None:
        """Give every tensor that was on meta its value, or only memory if a checkpoint is about to provide it."""
        if not self._names:
            return
        # Loading a 4-bit weight restores its codes, but not its scales.
        tensors = named_tensors(module)
        four_bits = [name for name in self._names if _is_sharded_four_bit(tensors.get(name))]
        if without_values := [name for name in four_bits if name not in self._graphs]:
            raise ValueError(
                f"These 4-bit weights were built on the meta device: {format_names(without_values)}. Give them values "
                "with lightning_yafsdp.load_pretrained, and each is quantized as it is read."
            )
        keys = set(provided).difference(four_bits)
        wanted = [name for name, names in self._names.items() if keys.isdisjoint(names)]
        graphs = {name: self._graphs[name] for name in wanted if name in self._graphs}
        write_counts = {name: self._write_counts[name] for name in wanted if name in self._write_counts}
        if self._host_group:
            # A value that comes straight from a file is the same on all ranks, and the path may differ between nodes.
            graphs |= self._host_group.broadcast({name: g for name, g in graphs.items() if not g.file_source()})
        self._raise_for(self._on_all_ranks(lambda: self._write_all(module, graphs, write_counts)))

    def _on_all_ranks(self, function: Callable[[], T]) -> list[T]:
        """Return the different results that the ranks get."""
        if not self._host_group:
            return [function()]
        return Task(self._host_group, "Could not materialize the module").distinct(function)

    def _take_graphs(self, module: nn.Module) -> int:
        """Make every deferred tensor plain, and return a checksum of the names of the tensors without memory."""
        for names, tensor in group_ties(named_tensors(module)):
            if isinstance(tensor, DeferredTensor):
                replace_in_place(tensor, self._to_plain(names[0], tensor))
            elif tensor.is_meta:
                self._write_counts[names[0]] = count_writes(tensor)
            if tensor.is_meta:
                self._names[names[0]] = names
        return zlib.crc32(" ".join(sorted(self._names)).encode())

    def _to_plain(self, name: str, tensor: DeferredTensor) -> torch.Tensor:
        if isinstance(tensor, nn.Parameter) and (graph := tensor.init_graph()):
            self._graphs[name] = graph
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return tensor.materialize()

    def _write_all(self, module: nn.Module, graphs: dict[str, InitGraph], write_counts: dict[str, int]) -> _Failures:
        for tensor in named_tensors(module).values():
            if tensor.is_meta:  # It is not sharded, so it has no memory yet.
                replace_in_place(tensor, torch.zeros_like(tensor, device="cpu"))
        values, unreproducible = run_initializers(module, write_counts, self._seed) if write_counts else ({}, [])
        uninitialized = [name for name in write_counts if name not in values and name not in unreproducible]
        uninitialized += [name for name, graph in graphs.items() if graph.is_uninitialized()]
        if uninitialized or unreproducible:
            return _Failures(uninitialized, unreproducible)
        tensors = named_tensors(module)
        uninitialized = [name for name, value in (graphs | values).items() if not _write(tensors[name], value)]
        if any(isinstance(tensors[name], nn.Parameter) for name in write_counts):
            warnings.warn(
                "Parameters built on the meta device got their values from the modules' reset_parameters and "
                f"init_weights methods. Whatever else the constructor did to them is lost. {_USE_EMPTY_INIT}",
                stacklevel=2,
            )
        return _Failures(uninitialized, [])

    def _raise_for(self, by_rank: list[_Failures]) -> None:
        uninitialized = [name for name in self._names if any(name in rank.uninitialized for rank in by_rank)]
        problems = []
        if deferred := [name for name in uninitialized if name in self._graphs]:
            problems.append(
                f"The constructor leaves all or part of these uninitialized: {format_names(deferred)}. "
                "Initialize them there, or load them with load_pretrained or ckpt_path."
            )
        if on_meta := [name for name in uninitialized if name in self._write_counts]:
            problems.append(
                "These were built on the meta device, and no checkpoint, reset_parameters() or init_weights() "
                f"sets all of their elements: {format_names(on_meta)}."
            )
        if unreproducible := by_rank[0].unreproducible:
            problems.append(
                "These were built on the meta device, and then changed or tied in a way that no reset_parameters() or "
                f"init_weights() repeats: {format_names(unreproducible)}."
            )
        if problems:
            raise ValueError(" ".join([*problems, _USE_EMPTY_INIT] if on_meta or unreproducible else problems))


def _ranks_differ_error(own: set[str], host_group: HostGroup) -> ValueError:
    first = host_group.broadcast(own)
    ((rank, names),) = host_group.all_reduce([] if own == first else [(host_group.rank, own)], lambda a, b: a or b)
    return ValueError(
        f"These have memory on only one of ranks 0 and {rank}: {format_names(sorted(first ^ names))}. Build the module "
        "the same way on every rank. To start from pretrained weights, call lightning_yafsdp.load_pretrained on each."
    )


def _is_sharded_four_bit(tensor: torch.Tensor | None) -> bool:
    return isinstance(tensor, ShardedTensor) and four_bit.is_four_bit(tensor)


@torch.no_grad()
def _write(tensor: torch.Tensor, source: InitGraph | torch.Tensor) -> bool:
    """Write the elements that this rank holds, and return whether all of them are initialized."""
    if _is_sharded_four_bit(tensor):
        assert isinstance(source, InitGraph)
        four_bit.write(tensor, source.replay)
        return True
    target, held = tensor, range(tensor.numel())
    if isinstance(tensor, ShardedTensor):
        target, held = tensor.local_shard.tensor, tensor.local_shard.held
    if not held:
        return True
    values = source.replay_range(held) if isinstance(source, InitGraph) else source.reshape(-1)[held.start : held.stop]
    target.copy_(values.view(target.shape))
    return not (isinstance(source, InitGraph) and source.may_be_partly_uninitialized() and values.isnan().any())
