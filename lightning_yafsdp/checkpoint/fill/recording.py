"""Note operators in the recipes of deferred tensors. See "Recipes" in this package's `__init__.py`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_yafsdp.checkpoint.fill import operators
from lightning_yafsdp.checkpoint.fill.deferred import Backing, Deferred
from lightning_yafsdp.checkpoint.fill.operators import Operator, leaves, map_leaves, tensors_in
from lightning_yafsdp.checkpoint.fill.recipe import History, Layout, Recipe, Step, computing

# Shorter vectors are a negligible part of a model, and are what constructors compute with. They stay real.
_LONG = 2**16
_UNKNOWN = object()


@contextmanager
def empty_init() -> Iterator[None]:
    """A context in which new matrices take no memory until a `Filler` gives each rank its range of them."""
    with _Deferring(), _SettlingForData():
        yield


class _Deferring(TorchDispatchMode):
    """Makes new matrices deferred. From then on they look after themselves."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default and isinstance(args[0], Deferred):
            return Deferred.__torch_dispatch__(func, types, args)
        operands = tensors_in((args, kwargs))
        creates = not operands or operators.reads_only_shapes(func)
        if computing.get() or not (creates or any(isinstance(tensor, Deferred) for tensor in operands)):
            return func(*args, **kwargs or {})
        return Call(func, args, kwargs or {}, building=True).dispatch()


class _SettlingForData(TorchFunctionMode):
    """Serves `real.data = deferred`, which no operator sees."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sets_data = func == torch.Tensor.data.__set__  # type: ignore[attr-defined]
        if sets_data and isinstance(args[1], Deferred) and not isinstance(args[0], Deferred):
            args = (args[0], args[1].settle())
        return func(*args, **kwargs or {})


def _is_deferred(value: Any) -> bool:
    return isinstance(value, Deferred) and isinstance(value.backing.content, History)


def _worth_deferring(tensor: torch.Tensor) -> bool:
    return tensor.ndim >= 2 or tensor.numel() >= _LONG


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, nn.Parameter, Deferred)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


class Call:
    """One call of an operator, which is noted if it can be, and otherwise run."""

    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], *, building: bool) -> None:
        self.operator, self.args, self.kwargs, self.building = operator, args, kwargs, building
        self.operands = tensors_in((args, kwargs))
        self.written = operators.written(operator, args, kwargs)
        self.needs_values = not operators.reads_only_shapes(operator)
        devices = [tensor.device for tensor in self.operands if isinstance(tensor, Deferred) or tensor.ndim]
        self.device = torch.device(kwargs.get("device") or (devices[0] if devices else "cpu"))
        # `Module.to` keeps a parameter's identity, and so its ties, only if the converted tensor is of the same kind.
        self.converts = str(operator) in operators.COPIES and isinstance(args[0], Deferred)
        self.twins: dict[int, torch.Tensor] = {}

    def dispatch(self) -> Any:
        outcome = self._on_meta() if self._may_defer() else _UNKNOWN
        if outcome is not _UNKNOWN and self.written:
            return self._note_in_place(outcome)
        results = list(leaves(outcome))
        if not results or not all(isinstance(result, torch.Tensor) and _is_ordinary(result) for result in results):
            return self._run()
        if base := self._base_of(results[0]):
            return map_leaves(lambda view: Deferred(base, Layout.of(view), self.device), outcome)
        return self._note_new(outcome) if self.converts or any(map(_worth_deferring, results)) else self._run()

    def _may_defer(self) -> bool:
        if self.device.type == "meta" or not all(map(_is_ordinary, self.operands)):
            return False
        if self.needs_values and any(tensor.is_meta for tensor in self.operands):
            return False
        if not all(map(_is_deferred, self.written)) or operators.hides_writes(self.operator):
            return False
        if self.operator.is_view:
            return isinstance(self.args[0], Deferred)
        real = [tensor for tensor in self.operands if self.needs_values and not _is_deferred(tensor)]
        if self.written or self.building:
            # A real operand is copied into the recipe, which only pays while it is small.
            return all(tensor.numel() < _LONG for tensor in real)
        # After the build, real operands are inputs to a forward pass, whose results must be real too.
        return not any(tensor.ndim for tensor in real) and any(map(_is_deferred, self.operands))

    def _on_meta(self) -> Any:
        """The operator's results on meta twins of the operands, unless their shapes depend on values."""
        args, kwargs = map_leaves(self._twin, (self.args, self.kwargs))
        if "device" in kwargs or not self.operands:
            kwargs["device"] = torch.device("meta")
        try:
            return self.operator(*args, **kwargs)
        except (RuntimeError, TypeError):  # If the call itself is wrong, running it raises the usual error.
            return _UNKNOWN

    def _twin(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None if isinstance(value, torch.Generator) else value
        if id(value) not in self.twins:
            content = value.backing.content if isinstance(value, Deferred) else value.untyped_storage()
            nbytes = content.nbytes if isinstance(content, History) else content.nbytes()
            self.twins[id(value)] = Layout.of(value).over(torch.UntypedStorage(nbytes, device="meta"))
        return self.twins[id(value)]

    def _base_of(self, result: torch.Tensor) -> Backing | None:
        for tensor in self.operands:
            if isinstance(tensor, Deferred) and self._twin(tensor).untyped_storage() is result.untyped_storage():
                return tensor.backing
        return None

    def _note_in_place(self, outcome: Any) -> Any:
        targets = [tensor for tensor in self.written if isinstance(tensor, Deferred)]
        first, twin = targets[0], self._twin(targets[0])
        history = first.backing.content
        assert isinstance(history, History)
        if operators.reshapes_in_place(self.operator):
            if len(self.operands) > 1 or twin.untyped_storage().nbytes() != history.nbytes:
                return self._run()
            first.data = Deferred(first.backing, Layout.of(twin), first.device)
            return first
        if any(Layout.of(self._twin(tensor)) != Layout.of(tensor) for tensor in targets):
            return self._run()
        step = self._step()
        if operators.overwrites(self.operator) and Layout.of(first).covers(history.nbytes):
            # Start afresh, so that an initialiser which a later one replaces is never run.
            first.backing.content = History(history.nbytes)
            step.args = (first.recipe(), *step.args[1:])
        step.append_to([recipe.history for tensor in targets if (recipe := tensor.recipe())])
        originals = {id(self._twin(tensor)): tensor for tensor in targets}
        return map_leaves(lambda result: originals.get(id(result), result), outcome)

    def _note_new(self, outcome: Any) -> Any:
        blank = operators.leaves_empty(self.operator)
        histories: list[History] = []

        def defer(result: torch.Tensor) -> Deferred:
            histories.append(History(result.untyped_storage().nbytes(), blank=blank))
            return Deferred(Backing(histories[-1]), Layout.of(result), self.device)

        deferred = map_leaves(defer, outcome)
        if not blank:
            step = self._step()
            step.results = [tensor.recipe() for tensor in leaves(deferred)]
            step.append_to(histories)
        return deferred

    def _step(self) -> Step:
        args, kwargs = map_leaves(self._argument, (self.args, self.kwargs))
        seed = self._draw_seed() if operators.is_random(self.operator) else None
        return Step(action=str(self.operator), args=args, kwargs=kwargs, seed=seed)

    def _argument(self, value: Any) -> Any:
        """The form in which a step keeps an argument."""
        if isinstance(value, torch.Tensor):
            if not self.needs_values:
                return Recipe(History(self._twin(value).untyped_storage().nbytes()), 0, Layout.of(value))
            if isinstance(value, Deferred):
                return value.recipe() or value.settle().to("cpu", copy=True)
            return value.detach().to("cpu", copy=True)
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return None if isinstance(value, torch.Generator) else value

    def _draw_seed(self) -> int:
        """One draw from the generator that the call would have used, so that the user's seeding decides the values."""
        generator = next((leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, torch.Generator)), None)
        return int(torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu"))

    def _run(self) -> Any:
        shared = [t for t in (self.operands if self.operator.is_view else self.written) if isinstance(t, Deferred)]
        # Settle first, so that operands which are views of the same memory see it.
        real = {id(tensor): tensor.settle() for tensor in shared}
        args, kwargs = map_leaves(lambda leaf: self._value(real.get(id(leaf), leaf)), (self.args, self.kwargs))
        outcome = self.operator(*args, **kwargs)
        for tensor in shared:
            if operators.reshapes_in_place(self.operator) or Layout.of(tensor) != Layout.of(real[id(tensor)]):
                tensor.data = real[id(tensor)]
        if self.converts and not outcome.is_meta:
            return Deferred.settled(outcome)
        originals = {id(real[id(tensor)]): tensor for tensor in shared}
        return map_leaves(lambda result: originals.get(id(result), result), outcome)

    def _value(self, value: Any) -> Any:
        if not isinstance(value, Deferred):
            return value
        if self.needs_values and self.device.type != "meta":
            return value.value()
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=self.device)
