"""Weights that are all-gathered in low precision: those that only autocast reads, or all under `param_dtype`.

Note [Low-precision all-gathers]
The plan gathers the weights of torch's own Linear and Conv modules in low precision. During a call such a module keeps
its sharded fp32 parameter, and only its own forward, under autocast, is given the low-precision values. Any other use
finds the sharded parameter, so it is exact, and makes us gather that flat parameter in fp32 from the next step on.
Compiled code needs plain tensors, whose uses we cannot see. So the first compiled layer of each kind runs eagerly for
one step, as a *probe*, and what it shows decides for all layers of that kind.

None of that is needed under `param_dtype`. There the low-precision values are bound like any others, and each layer's
floating-point inputs are cast to their dtype, as FSDP2 does.
"""

import copy
import operator
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from lightning_yafsdp.engine.remote_ops import UseFullPrecision
from lightning_yafsdp.engine.scheduler import Scheduler
from lightning_yafsdp.engine.state import ParamState, ShardedModelState
from lightning_yafsdp.plan.layout import CAST_DTYPES
from lightning_yafsdp.tensor import ShardedTensor


def cast_inputs(value: Any, dtype: torch.dtype) -> Any:
    """Cast the floating-point tensors in a layer's arguments. A container without any stays the same object."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.dtype in CAST_DTYPES else value
    if not isinstance(value, tuple | list | dict):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [cast_inputs(item, dtype) for item in old]
    if all(map(operator.is_, old, new)):
        return value
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in zip(value, new, strict=True):
            result[key] = item
        return result
    return type(value)(*new) if hasattr(value, "_fields") else type(value)(new)


def autocasts_to(dtype: torch.dtype, device_type: str) -> bool:
    return torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) == dtype


class LowPrecisionGathers:
    """Exists in the runs that gather any weight in autocast's dtype."""

    def __init__(self, state: ShardedModelState, scheduler: Scheduler, device: torch.device) -> None:
        self._state, self._scheduler, self._device_type = state, scheduler, device.type
        self._is_verified: dict[Hashable, bool] = {}  # whether a kind of call may be compiled with such weights
        self._probed: set[Hashable] = set()  # the compiled calls that run eagerly for the rest of this step

    def begin_step(self) -> None:
        """Act on what the last step showed. Not sooner, because a recomputation must save what its forward saved."""
        self._probed.clear()
        if self._state.needs_full_precision:
            flats = sorted(flat.index for flat in self._state.needs_full_precision)
            self._scheduler.run_remote(f"switching the flat parameters {flats} to fp32", UseFullPrecision(flats))

    def begin_call(
        self, layer: nn.Module, layer_kind: Hashable, params: list[ParamState], *, is_compiled: bool
    ) -> AbstractContextManager[None] | None:
        """Note a call of a layer. If it must run as a probe, return the context manager to enclose it with."""
        params = [param for param in params if param.flat.is_autocast_only]
        under_autocast = bool(params) and autocasts_to(params[0].flat.gather_dtype, self._device_type)
        for param in params:
            param.flat.called_under_autocast = under_autocast
        if not (is_compiled and params):
            return None
        # What a layer does with its weights can depend on each of these.
        kind = layer_kind, layer.training, torch.is_grad_enabled(), under_autocast
        if not self._is_verified.get(kind):
            self._probed.add((kind, id(layer)))
        return self._probe(kind, params) if (kind, id(layer)) in self._probed else None

    @contextmanager
    def _probe(self, kind: Hashable, params: list[ParamState]) -> Iterator[None]:
        needs_full_precision = self._state.needs_full_precision

        class Watched(ShardedTensor):
            """Code that asks for a weight's dtype also depends on its full precision."""

            @property
            def dtype(self) -> Any:  # type: ignore[override]
                needs_full_precision.update(param.flat for param in params if param.sharded is self)
                return super().dtype

        watched = [param.sharded for param in params if type(param.sharded) is ShardedTensor]
        for tensor in watched:
            tensor.__class__ = Watched
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            for tensor in watched:
                tensor.__class__ = ShardedTensor
        flats = {param.flat for param in params}
        if all(flat.called_under_autocast for flat in flats):
            if kind not in self._is_verified:
                self._is_verified[kind] = needs_full_precision.isdisjoint(flats)
            if not self._is_verified[kind]:  # With fp32 weights, the layer can be compiled from the next step on.
                needs_full_precision.update(flats)
