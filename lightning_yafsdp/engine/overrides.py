"""Forwards that torch's own Linear, Conv and Embedding modules have during their layer's call.

They use a weight that is gathered in low precision, or compute the weight's gradient straight into the buffer. See
Note [Low-precision all-gathers] and direct_grad.py.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import nn

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.engine import direct_grad
from lightning_yafsdp.engine.backward import BackwardHooks
from lightning_yafsdp.engine.mixed_precision import autocasts_to
from lightning_yafsdp.engine.state import ParamState
from lightning_yafsdp.engine.weight_buffers import ParamView
from lightning_yafsdp.plan.layout import AUTOCAST_MODULES, runs_stock_forward


class ForwardOverride:
    """Replaces a module's `forward` between `install` and `remove`. If the model keeps, wraps or copies it, it behaves
    like the module's own `forward` at all other times."""

    __slots__ = ("_forward", "_module", "_previous")

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._forward: Callable[..., Any] | None = None
        self._previous: Callable[..., Any] | None = None

    def install(self, forward: Callable[..., Any]) -> None:
        attributes = self._module.__dict__
        self._forward, self._previous, attributes["forward"] = forward, attributes.get("forward"), self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._forward or self._previous or partial(type(self._module).forward, self._module))(*args, **kwargs)

    def __reduce__(self) -> Any:
        return partial, (self._previous,) if self._previous else (type(self._module).forward, self._module)

    def remove(self) -> None:
        self._forward, attributes = None, self._module.__dict__
        if attributes.get("forward") is self:
            del attributes["forward"]
            if self._previous is not None:
                attributes["forward"] = self._previous


class LowPrecisionBinding(Protocol):
    """What an override needs from the `ParamBinding` of its layer's call."""

    def unshard(self, param: ParamState) -> ParamView: ...

    def tensor_for_one_use(self, view: ParamView, *, alone: bool) -> torch.Tensor: ...


class WeightOverride(ForwardOverride):
    """The override of one module. It is made at set-up, and installed for each call."""

    __slots__ = ("_backward", "_device_type", "is_direct", "param")

    def __init__(self, module: nn.Module, param: ParamState, backward: BackwardHooks) -> None:
        super().__init__(module)
        self.param, self._backward, self._device_type = param, backward, param.sharded.device.type
        self.is_direct = isinstance(module, nn.Linear) and direct_grad.pays_off(param)

    @staticmethod
    def is_useful(module: nn.Module, key: str, param: ParamState) -> bool:
        is_weight = key == "weight" and isinstance(module, (*AUTOCAST_MODULES, nn.Embedding))
        return is_weight and (param.flat.is_autocast_only or direct_grad.pays_off(param))

    def install_for(self, binding: LowPrecisionBinding) -> bool:
        """Return False if the module keeps its forward."""
        if self._forward is not None or not runs_stock_forward(self._module):
            return False
        if self.param.flat.is_autocast_only:
            self.install(partial(self._low_precision_forward, binding))
        elif forward := direct_grad.forward_for(self._module, self.param, self._backward):
            self.install(forward)
        return self._forward is not None

    def _low_precision_forward(self, binding: LowPrecisionBinding, input: Any) -> Any:
        module: Any = self._module
        param, weight, bias = self.param, module.weight, module.bias
        flat = param.flat
        if (
            weight is param.sharded
            and flat.is_autocast_only
            and autocasts_to(flat.gather_dtype, self._device_type)
            and not compat.in_function_transform()
        ):
            view = binding.unshard(param)
            if self.is_direct and direct_grad.applies_to_linear(param, input):
                result = direct_grad.autocast_linear(input, view.tensor, bias, param, self._backward)
                if result is not None:
                    return result
            weight = binding.tensor_for_one_use(view, alone=self.is_direct)
        return (compat.conv_forward_of(module) or F.linear)(input, weight, bias)
