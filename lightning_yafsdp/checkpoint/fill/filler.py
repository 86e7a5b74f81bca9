"""Give each rank its ranges of the tensors that were built without memory."""

import warnings
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import nn

from lightning_yafsdp.checkpoint.agree import Task
from lightning_yafsdp.checkpoint.fill.deferred import Deferred, dress
from lightning_yafsdp.checkpoint.fill.holdings import exchange, group_ties, listing, named_tensors
from lightning_yafsdp.checkpoint.fill.initialisers import count_writes, run_initialisers
from lightning_yafsdp.checkpoint.fill.recipe import Recipe
from lightning_yafsdp.comm.team import Team
from lightning_yafsdp.tensor import Sharded

T = TypeVar("T")

_BUILD_DEFERRED = (
    "Build the module under `with trainer.init_module(empty_init=True):` instead of on the meta device: "
    "that takes no memory either, and keeps all that the constructor does."
)


@dataclass(slots=True)
class _Faults:
    """The names of the tensors that got no value, by cause."""

    unwritten: list[str] = field(default_factory=list)
    unexplained: list[str] = field(default_factory=list)


class Filler:
    """Notes how a module's tensors get their values before it is sharded, and writes them afterwards.

    With a team, all ranks follow rank 0's recipes however they were seeded, and all raise if one fails.
    """

    def __init__(self, module: nn.Module, *, seed: int, team: Team | None = None) -> None:
        """Leave the module with plain tensors only: deferred parameters go to meta, and other tensors become real.

        `seed` is rank 0's, and serves the initialisers of a module that was built on the meta device.
        """
        self._seed, self._team = seed, team
        self._recipes: dict[str, Recipe] = {}
        self._writes: dict[str, int] = {}  # For plain meta tensors, which have no recipe.
        self._names: dict[str, list[str]] = {}  # All the names of each tensor, under its first.
        if len(set(self._everywhere(lambda: self._take_notes(module)))) > 1:
            _refuse_unlike_ranks(self._everywhere(lambda: list(self._names)))

    def fill(self, module: nn.Module, *, provided: Collection[str]) -> None:
        """Give every tensor that was on meta its value, or only memory if a checkpoint is about to provide it."""
        if not self._names:
            return
        keys = set(provided)
        wanted = [name for name, names in self._names.items() if keys.isdisjoint(names)]
        recipes = {name: self._recipes[name] for name in wanted if name in self._recipes}
        writes = {name: self._writes[name] for name in wanted if name in self._writes}
        if self._team:
            # What comes straight from a file needs no agreement, and the file may lie elsewhere on this node.
            recipes |= self._team.broadcast({name: r for name, r in recipes.items() if not r.route_from_file()})
        self._raise_for(self._everywhere(lambda: self._write_all(module, recipes, writes)))

    def _everywhere(self, step: Callable[[], T]) -> list[T]:
        return Task(self._team, "Could not give the module its values").everywhere(step) if self._team else [step()]

    def _take_notes(self, module: nn.Module) -> int:
        """Returns a checksum of which tensors have no memory."""
        for names, tensor in group_ties(named_tensors(module)):
            if isinstance(tensor, Deferred):
                self._make_plain(names[0], tensor)
            elif tensor.is_meta:
                self._writes[names[0]] = count_writes(tensor)
            if tensor.is_meta:
                self._names[names[0]] = names
        return zlib.crc32(" ".join(sorted(self._names)).encode())

    def _make_plain(self, name: str, tensor: Deferred) -> None:
        if isinstance(tensor, nn.Parameter) and (recipe := tensor.recipe()):
            self._recipes[name] = recipe
            plain = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        else:
            plain = tensor.settle()
        exchange(tensor, dress(plain, like=tensor))

    def _write_all(self, module: nn.Module, recipes: dict[str, Recipe], writes: dict[str, int]) -> _Faults:
        _allocate(module)
        values: dict[str, Recipe | torch.Tensor] = dict(recipes)
        faults = _Faults()
        if writes:
            initialised = run_initialisers(module, writes, self._seed)
            values |= initialised.values
            faults.unexplained = initialised.unexplained
            faults.unwritten = [name for name in writes if name not in values and name not in faults.unexplained]
        faults.unwritten += [name for name, recipe in recipes.items() if recipe.is_blank()]
        if faults.unwritten or faults.unexplained:
            return faults
        tensors = named_tensors(module)
        faults.unwritten = [name for name, value in values.items() if not _write(tensors[name], value)]
        if any(isinstance(tensors[name], nn.Parameter) for name in writes):
            warnings.warn(
                "Parameters built on the meta device got their values from the modules' reset_parameters and "
                f"init_weights methods. Whatever else the constructor did to them is lost. {_BUILD_DEFERRED}",
                stacklevel=2,
            )
        return faults

    def _raise_for(self, faults: list[_Faults]) -> None:
        unwritten = [name for name in self._names if any(name in fault.unwritten for fault in faults)]
        problems = []
        if empty := [name for name in unwritten if name in self._recipes]:
            problems.append(
                f"The constructor leaves all or part of these uninitialised: {listing(empty)}. "
                "Initialise them there, or load them with load_pretrained or ckpt_path."
            )
        if lost := [name for name in unwritten if name in self._writes]:
            problems.append(
                "These were built on the meta device, and no checkpoint, reset_parameters() or init_weights() "
                f"gives them a whole value: {listing(lost)}."
            )
        if unexplained := faults[0].unexplained:
            problems.append(
                "These were built on the meta device, and then changed or tied in a way that no reset_parameters() or "
                f"init_weights() repeats: {listing(unexplained)}."
            )
        if problems:
            raise ValueError(" ".join([*problems, _BUILD_DEFERRED] if lost or unexplained else problems))


def _refuse_unlike_ranks(names_by_rank: list[list[str]]) -> None:
    first = set(names_by_rank[0])
    rank, names = next((rank, set(names)) for rank, names in enumerate(names_by_rank) if set(names) != first)
    raise ValueError(
        f"These have memory on only one of ranks 0 and {rank}: {listing(sorted(first ^ names))}. Build the module the "
        "same way on every rank. To start from pretrained weights, call lightning_yafsdp.load_pretrained on each."
    )


def _allocate(module: nn.Module) -> None:
    """Give memory on the CPU to what sharding left on meta."""
    for tensor in named_tensors(module).values():
        if tensor.is_meta:
            exchange(tensor, dress(torch.zeros_like(tensor, device="cpu"), like=tensor))


@torch.no_grad()
def _write(tensor: torch.Tensor, source: Recipe | torch.Tensor) -> bool:
    """Write this rank's part of the value, and say whether all of that part was defined."""
    target, held = (
        (tensor.piece.local, tensor.piece.held) if isinstance(tensor, Sharded) else (tensor, range(tensor.numel()))
    )
    if not held:
        return True
    values = source.compute_range(held) if isinstance(source, Recipe) else source.reshape(-1)[held.start : held.stop]
    target.copy_(values.view(target.shape))
    return not (isinstance(source, Recipe) and source.may_have_gaps() and values.isnan().any())
