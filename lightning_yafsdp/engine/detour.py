"""Put a forward of ours in the place of a stock module's, for one call of its layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


class Detour:
    """The model may keep, wrap or copy what it finds as `forward`. Outside the call that is the module's own again."""

    __slots__ = ("_forward", "_module")

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self._module = module
        self._forward: Callable[..., Any] | None = forward
        vars(module)["forward"] = self

    def __call__(self, input: Any) -> Any:
        return type(self._module).forward(self._module, input) if self._forward is None else self._forward(input)

    def __reduce__(self) -> Any:
        return partial, (type(self._module).forward, self._module)

    def end(self) -> None:
        self._forward = None
        if vars(self._module).get("forward") is self:
            del vars(self._module)["forward"]
