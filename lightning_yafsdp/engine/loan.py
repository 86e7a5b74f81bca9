"""Lend whole weights to a module for one call, and take them back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from lightning_yafsdp.engine import embedding, linear
from lightning_yafsdp.engine.backward import Backward, Link
from lightning_yafsdp.engine.buffers import WeightBuffers, Window
from lightning_yafsdp.engine.detour import Detour
from lightning_yafsdp.engine.lent import Lent
from lightning_yafsdp.engine.lowering import Lowering
from lightning_yafsdp.engine.private import convolve
from lightning_yafsdp.engine.schedule import Schedule
from lightning_yafsdp.engine.state import Weight
from lightning_yafsdp.plan.layout import runs_stock_forward
from lightning_yafsdp.tensor import private

# Where a module holds a parameter: its table of parameters, and the key.
Place = tuple[dict[str, Any], str]


@dataclass(frozen=True, slots=True)
class Lender:
    """What all loans share."""

    buffers: WeightBuffers
    schedule: Schedule
    backward: Backward
    lowering: Lowering

    def open(self, weight: Weight) -> Window:
        self.schedule.use(weight.flat.unit, self.backward.phase())
        return self.buffers.window(weight)


class Loan:
    def __init__(self, lender: Lender, places: dict[Weight, list[Place]]) -> None:
        self._lender, self._places = lender, places
        # An enclosing call may have lent some already, and `torch.func.functional_call` puts in tensors of its own.
        self.weights = [weight for weight, ((table, key), *_) in places.items() if table.get(key) is weight.param]
        self.windows: dict[int, Window] = {}  # by storage
        self._placed: list[tuple[Weight, Window, torch.Tensor]] = []
        self._detours: list[Detour] = []
        for weight in self.weights:
            weight.calls += 1

    def lend(self, stock: list[tuple[nn.Module, Weight]]) -> None:
        """For eager code. `stock` are the Linear, Conv and Embedding modules. See Note [Lowered weights]."""
        self._place([weight for weight in self.weights if not weight.flat.is_lowered], Lent)
        for module, weight in stock:
            forward = self._faster_forward(module, weight)
            if forward is not None and weight in self.weights and runs_stock_forward(module):
                self._detours.append(Detour(module, forward))

    def lend_to_compiled(self) -> None:
        self._place(self.weights, torch.Tensor)

    def take_back(self) -> list[Window]:
        while self._detours:
            self._detours.pop().end()
        for weight in self.weights:
            weight.calls -= 1
            weight.lent_memory = None
        for weight, window, tensor in self._placed:
            for table, key in self._places[weight]:
                if table.get(key) is tensor:
                    table[key] = weight.param
            if private.storage_id(tensor) != window.storage_id:  # The module assigned to `.data`.
                weight.replacements += 1
                window.overwrite(tensor.detach())
            window.keep_changes(uncounted=type(tensor) is Lent and bool(tensor.aliases))
        # The graph holds `windows` through its hooks, and must not hold the buffers.
        windows = list(self.windows.values())
        self.windows.clear()
        self._placed.clear()
        return windows

    def _faster_forward(self, module: Any, weight: Weight) -> Callable[..., torch.Tensor] | None:
        if weight.flat.is_lowered:
            return partial(self._lowered_forward, module, weight)
        if isinstance(module, nn.Linear) and linear.suits(weight):
            return partial(linear.forward, module, weight, self._lender.backward)
        if embedding.suits(module, weight):
            return partial(embedding.forward, module, weight, self._lender.backward)
        return None

    def _place(self, weights: list[Weight], cls: type) -> None:
        windows = [self._lender.buffers.window(weight) for weight in weights]
        for window, tensor in zip(windows, self._view(windows, cls), strict=True):
            self._placed.append((window.weight, window, tensor))
            window.weight.lent_memory = window.tensor
            for table, key in self._places[window.weight]:
                if table.get(key) is window.weight.param:
                    table[key] = tensor

    def _view(self, windows: list[Window], cls: type) -> list[torch.Tensor]:
        """New tensors on the windows, whose gradients go to their parameters."""
        tensors = [window.lend_as(cls) for window in windows]
        groups: dict[Weight | None, tuple[list[Weight], list[torch.Tensor]]] = {}
        for window, tensor in zip(windows, tensors, strict=True):
            weight = window.weight
            self.windows[window.storage_id] = window
            if weight.param.requires_grad:
                # A user's hook must not fire if the call leaves its weight unused, so that weight is linked alone.
                group = groups.setdefault(weight if private.gradient_hooks(weight.param) else None, ([], []))
                group[0].append(weight)
                group[1].append(tensor)
        if groups and not torch.is_inference_mode_enabled():
            with torch.enable_grad():  # The layer may turn it on itself.
                for weights, lent in groups.values():
                    Link.apply(self._lender.backward, weights, lent, *[weight.param for weight in weights])
        return tensors

    def _lowered_forward(self, module: nn.Module, weight: Weight, input: torch.Tensor) -> torch.Tensor:
        values = module.weight
        lowers = values is weight.param and weight.flat.is_lowered and self._lender.lowering.applies(weight.flat)
        if lowers and not private.in_function_transform():
            # Linked for each use, so that several uses' gradients are summed in fp32.
            (values,) = self._view([self._lender.open(weight)], torch.Tensor)
        assert isinstance(values, torch.Tensor)
        return (
            F.linear(input, values, module.bias) if isinstance(module, nn.Linear) else convolve(module, input, values)
        )
