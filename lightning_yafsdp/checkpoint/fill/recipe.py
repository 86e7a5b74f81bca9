"""How a tensor gets its value: plain data that can be pickled, and followed later on the CPU.

See "Recipes" in this package's `__init__.py`.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import torch

from lightning_yafsdp.checkpoint.fill.files import FileTensor
from lightning_yafsdp.checkpoint.fill.operators import COPIES, leaves, map_leaves, tensors_in

computing = ContextVar("computing", default=False)


@contextmanager
def for_real() -> Iterator[None]:
    """Make tensors that have memory, even in the middle of `empty_init`."""
    token = computing.set(True)
    try:
        yield
    finally:
        computing.reset(token)


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Draw the CPU's random numbers from this seed, and leave its generator as it was."""
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        yield


@dataclass(frozen=True, slots=True)
class Layout:
    """Where a tensor's elements lie in its storage."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        with for_real():
            tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
            return tensor.set_(storage, self.offset, self.shape, self.stride)

    def covers(self, nbytes: int) -> bool:
        """Whether the tensor is the whole of a storage of this size, in row-major order."""
        expected = 1
        for size, stride in zip(reversed(self.shape), reversed(self.stride), strict=True):
            if size != 1 and stride != expected:
                return False
            expected *= size
        return expected * self.dtype.itemsize == nbytes


@dataclass(eq=False, slots=True)
class History:
    """The writes to one storage, oldest first. It only ever grows, so a `Recipe` can point into it."""

    nbytes: int
    blank: bool = False  # It began as `torch.empty`, so some elements may never have been written.
    steps: list["Step"] = field(default_factory=list)
    clock: int = 0  # The time of the last step that read or wrote it.

    def allocate(self) -> torch.UntypedStorage:
        storage = torch.UntypedStorage(self.nbytes, device="cpu")
        if self.blank:
            # These bytes are NaN in every floating-point type, which shows what was left unwritten.
            Layout((self.nbytes,), (1,), 0, torch.uint8).over(storage).fill_(0xFF)
        return storage


Storages = dict[History, torch.UntypedStorage]


@dataclass(frozen=True, slots=True)
class Recipe:
    """A tensor as it was after the first `count` steps of its storage's history."""

    history: History
    count: int
    layout: Layout

    def compute(self) -> torch.Tensor:
        """The whole tensor, in new memory. Temporaries are freed as soon as no later step needs them."""
        steps, storages = self._steps(), Storages()
        last_use = {recipe.history: step for step in steps for recipe in step.recipes()}
        with for_real(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for step in steps:
                step.run(storages)
                for recipe in step.recipes():
                    if last_use[recipe.history] is step and recipe.history is not self.history:
                        storages.pop(recipe.history, None)
            return self.within(storages)

    def compute_range(self, elements: range) -> torch.Tensor:
        """These elements, in row-major order. From a file, no others are read."""
        if route := self.route_from_file():
            stored, dtypes = route
            values = stored.read(elements)
            for dtype in dtypes:
                values = values.to(dtype)
            return values
        return self.compute().reshape(-1)[elements.start : elements.stop]

    def route_from_file(self) -> tuple[FileTensor, list[torch.dtype]] | None:
        """If this is just a copy of a stored tensor: that tensor, and the dtypes it passed through."""
        if self.count != 1 or not self.layout.covers(self.history.nbytes):
            return None
        step = self.history.steps[0]
        if [result.layout for result in step.results] != [self.layout]:
            return None
        if isinstance(step.action, FileTensor):
            return step.action, [self.layout.dtype]
        if step.action in COPIES and (route := step.args[0].route_from_file()):
            return route[0], [*route[1], self.layout.dtype]
        return None

    def is_blank(self) -> bool:
        return self.history.blank and not self.count and math.prod(self.layout.shape) > 0

    def may_have_gaps(self) -> bool:
        return self.history.blank or any(recipe.history.blank for step in self._steps() for recipe in step.recipes())

    def within(self, storages: Storages) -> torch.Tensor:
        if self.history not in storages:
            storages[self.history] = self.history.allocate()
        return self.layout.over(storages[self.history])

    def _steps(self) -> list["Step"]:
        """Every step that the value depends on, in an order that keeps each read between the right writes."""
        steps: dict[Step, None] = {}
        taken: dict[History, int] = {}
        pending = [self]
        while pending:
            recipe = pending.pop()
            start = taken.get(recipe.history, 0)
            taken[recipe.history] = max(start, recipe.count)
            for step in recipe.history.steps[start : recipe.count]:
                steps[step] = None
                pending.extend(step.recipes())
        return sorted(steps, key=attrgetter("time"))


@dataclass(eq=False, kw_only=True, slots=True)
class Step:
    """One call of an operator, or one read from a file."""

    action: str | FileTensor  # Operators go by name, since they can't be pickled.
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: list[Recipe] = field(default_factory=list)  # New tensors; empty for an operator that works in place.
    seed: int | None = None
    time: int = 0

    def recipes(self) -> list[Recipe]:
        return [leaf for leaf in leaves((self.args, self.kwargs, self.results)) if isinstance(leaf, Recipe)]

    def append_to(self, histories: list[History]) -> None:
        touched = [recipe.history for recipe in self.recipes()]
        self.time = 1 + max(history.clock for history in touched)
        for history in touched:
            history.clock = self.time
        for history in dict.fromkeys(histories):
            history.steps.append(self)

    def run(self, storages: Storages) -> None:
        values = self._call(storages)
        for recipe, value in zip(self.results, values, strict=False):
            if Layout.of(value) == recipe.layout and value.untyped_storage().nbytes() == recipe.history.nbytes:
                storages[recipe.history] = value.untyped_storage()
            else:
                recipe.within(storages).copy_(value)

    def _call(self, storages: Storages) -> list[torch.Tensor]:
        if isinstance(self.action, FileTensor):
            return [self.action.read_all()]
        args, kwargs = map_leaves(
            lambda leaf: leaf.within(storages) if isinstance(leaf, Recipe) else leaf, (self.args, self.kwargs)
        )
        with seeded(self.seed):
            return tensors_in(attrgetter(self.action)(torch.ops)(*args, **kwargs))


def read_from(stored: FileTensor, dtype: torch.dtype) -> Recipe:
    """The recipe of a stored tensor, converted to this dtype."""
    like = torch.empty(stored.shape, dtype=dtype, device="meta")
    recipe = Recipe(History(like.nbytes), 0, Layout.of(like))
    Step(action=stored, results=[recipe]).append_to([recipe.history])
    return replace(recipe, count=1)
