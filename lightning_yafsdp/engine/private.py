"""The private names of torch's modules and optimizers that the engine relies on."""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer


def ignored_by_ddp(module: nn.Module) -> Collection[str]:
    """The names of parameters and buffers that DDP would leave alone."""
    marked = {name for name, param in module.named_parameters() if getattr(param, "_ddp_ignored", False)}
    return marked | set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


class _LeftOutOfCopies:
    """Recurrent and parametrized modules copy their whole `__dict__`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> Any:
        return type(None), ()


class CallWrap:
    """Sends a module's calls, hooks included, through `wrapper`.

    It takes the place in which `Module.compile` puts the compiled call. Unlike a pair of hooks, that allows a `finally`
    and a second run, lies outside of what is compiled, and is left out of copies and pickles.
    """

    def __init__(self, module: nn.Module, wrapper: Callable[..., Any]) -> None:
        self._module, self._wrapper = module, _LeftOutOfCopies(wrapper)
        self.compiled: Callable[..., Any] | None = None
        self.eager: Callable[..., Any] = partial(nn.Module._call_impl, module)
        # Dynamo goes straight to `forward` while this is the stock method.
        vars(module)["_call_impl"] = self.eager
        self.renew()

    def renew(self) -> None:
        """Wrap the module again if it was compiled since."""
        if self._module._compiled_call_impl is not self._wrapper:
            self.compiled = self._module._compiled_call_impl
            vars(self._module)["_compiled_call_impl"] = self._wrapper

    def remove(self) -> None:
        self.renew()
        del vars(self._module)["_call_impl"], vars(self._module)["_compiled_call_impl"]
        if self.compiled is not None:
            vars(self._module)["_compiled_call_impl"] = self.compiled


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile(module)` wraps."""
    wrapped = module._modules.get("_orig_mod")
    return module if wrapped is None else wrapped


def has_compiled_part(module: nn.Module) -> bool:
    return any(
        "_orig_mod" in inner._modules
        or hasattr(inner.forward, "_torchdynamo_orig_callable")
        or (inner is not module and hasattr(inner._compiled_call_impl, "_torchdynamo_orig_callable"))
        for inner in module.modules()
    )


def convolve(module: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return module._conv_forward(x, weight, module.bias)


def forget_lent_weights(module: nn.RNNBase) -> None:
    """Recurrent modules keep a list of their weights, which they renew whenever they find other ones."""
    module._flat_weights = [getattr(module, name, None) for name in module._flat_weights_names]


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Wrappers that skip `Optimizer.__init__` have none."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def run_first_after_step(optimizer: Optimizer, hook: Callable[..., None]) -> torch.utils.hooks.RemovableHandle:
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
    return handle


def steps_like(optimizer: Optimizer, stock: type[Optimizer]) -> bool:
    """Whether the optimizer is `stock`, or a subclass that computes as it does."""
    # The profiler wraps the one in each class, and the first `torch.compile` in a process wraps the other.
    return isinstance(optimizer, stock) and all(
        inspect.unwrap(getattr(type(optimizer), method)) is inspect.unwrap(getattr(stock, method))
        for method in ("step", "_init_group")
    )
