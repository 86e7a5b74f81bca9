"""Keep the engine's own operators from torch's selective checkpointing. Its private names are all here."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch.utils import checkpoint
from torch.utils._python_dispatch import _disable_current_modes, _pop_mode, _push_mode

P = ParamSpec("P")
T = TypeVar("T")

_REPLAYING = (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode)


def unrecorded(function: Callable[P, T]) -> Callable[P, T]:
    """Selective checkpointing wants a recomputation to run the same operators as its forward, and what it takes to
    make a unit present differs between them. Other dispatch modes go on seeing everything."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        depth = torch._C._len_torch_dispatch_stack()
        if not depth or not any(isinstance(torch._C._get_dispatch_stack_at(i), _REPLAYING) for i in range(depth)):
            return function(*args, **kwargs)
        with _disable_current_modes() as modes:
            others = [mode for mode in reversed(modes) if not isinstance(mode, _REPLAYING)]
            for mode in others:
                _push_mode(mode)
            try:
                return function(*args, **kwargs)
            finally:
                for _ in others:
                    _pop_mode()

    return call
