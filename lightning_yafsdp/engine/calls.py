"""A layer's call: make its unit present, lend it its weights, and watch what it saves for backward."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_yafsdp.comm.network import Network
from lightning_yafsdp.engine import admission
from lightning_yafsdp.engine.loan import Lender, Loan, Place
from lightning_yafsdp.engine.private import (
    CallWrap,
    forget_lent_weights,
    has_compiled_part,
    uncompiled,
)
from lightning_yafsdp.engine.recompute import recomputed
from lightning_yafsdp.engine.saved import SavedTensors
from lightning_yafsdp.engine.schedule import Phase
from lightning_yafsdp.engine.state import Shards, Weight
from lightning_yafsdp.plan.layers import Layer
from lightning_yafsdp.plan.layout import AUTOCAST_MODULES
from lightning_yafsdp.tensor import private


class LayerCalls:
    """Stands between a layer and its callers."""

    def __init__(self, layer: Layer, shards: Shards, lender: Lender, network: Network) -> None:
        self.layer, self._lender, self._network = layer, lender, network
        # Asked with a call's arguments whether to recompute it, and told of each activation that a call saves.
        self.recomputes: Callable[[Any], bool] | None = None
        self.observe: Callable[[torch.Tensor], None] | None = None
        self._holders = layer.holders()
        self._places: dict[Weight, list[Place]] = {}
        self._stock: list[tuple[nn.Module, Weight]] = []
        for module in self._holders:
            for key, param in private.parameter_table(module).items():
                if weight := shards.by_param.get(param):
                    self._places.setdefault(weight, []).append((private.parameter_table(module), key))
                    if key == "weight" and isinstance(module, (*AUTOCAST_MODULES, nn.Embedding)):
                        self._stock.append((module, weight))
        self._units = sorted({weight.flat.unit for weight in self._places}, key=lambda unit: unit.index)
        self._recurrent = [module for module in self._holders if isinstance(module, nn.RNNBase)]
        self._kind: Any = type(uncompiled(layer.module)), tuple(w.name.removeprefix(layer.name) for w in self._places)
        self._has_compiled_part = not layer.encloses and has_compiled_part(layer.module)
        self.wrap = CallWrap(layer.module, self._enter)

    def _enter(self, *args: Any, **kwargs: Any) -> Any:
        admission.check_not_traced(self.layer.name)
        if private.in_function_transform():  # The parameters at rest serve it, slowly.
            return self.wrap.eager(*args, **kwargs)
        call = partial(self._call, private.current_compiler())
        if self.recomputes is not None and torch.is_grad_enabled() and self.recomputes((args, kwargs)):
            call = partial(recomputed, call, self._holders, self._network)
        return private.call_under(None, call, (args, kwargs), {})

    def _call(self, compiler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        lender = self._lender
        phase = lender.backward.phase()
        for unit in self._units:
            lender.schedule.use(unit, phase)
        for unit in self._units[:-1]:  # Another rank's pass may have gathered it again meanwhile.
            lender.buffers.wait(unit)
        loan = Loan(lender, self._places)
        try:
            result = self._run(loan, compiler, args, kwargs)
        finally:
            windows = loan.take_back()
            for module in self._recurrent:
                forget_lent_weights(module)
        if phase is Phase.FORWARD:
            lender.buffers.review(windows)
        return result

    def _run(self, loan: Loan, compiler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        lowering = self._lender.lowering
        lowered = [weight for weight in loan.weights if weight.flat.is_lowered]
        under_autocast = bool(lowered) and lowering.applies(lowered[0].flat)
        for weight in lowered:
            weight.flat.called_under_autocast = under_autocast
        is_compiled = compiler is not None or self.wrap.compiled is not None or self._has_compiled_part
        # What a layer does with its weights can depend on each of these.
        kind = self._kind, self.layer.module.training, torch.is_grad_enabled(), under_autocast
        on_trial = is_compiled and bool(lowered) and not lowering.trusts(kind, self)
        if is_compiled and not on_trial:
            loan.lend_to_compiled()
        else:
            loan.lend(self._stock)
        saved = SavedTensors(loan.windows, self._lender.open, self.observe)
        with (
            lowering.trial(kind, lowered) if on_trial else nullcontext(),
            torch.autograd.graph.saved_tensors_hooks(saved, saved.unpack),
        ):
            return private.call_under(
                None if on_trial else compiler, self.wrap.compiled or self.wrap.eager, args, kwargs
            )
