"""Two calls of torch's that no tensor or module gets to see, and so are wrapped while a run lasts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lightning_yafsdp.engine import saved
from lightning_yafsdp.engine.lent import assign_data
from lightning_yafsdp.tensor import private


@contextmanager
def patched_torch() -> Iterator[None]:
    graph: Any = torch.autograd.graph
    disable = graph.disable_saved_tensors_hooks

    @contextmanager
    def disable_beneath_ours(message: str) -> Iterator[None]:
        """`torch.func.grad` refuses to run under any hooks. Without ours, what it saves of a buffer keeps that."""
        ours = []
        while saved.hooks_are_ours():
            ours.append(private.pop_saved_tensor_hooks())
        try:
            with disable(message):
                yield
        finally:
            for hooks in reversed(ours):
                private.push_saved_tensor_hooks(*hooks)

    graph.disable_saved_tensors_hooks = disable_beneath_ours
    # `copy.data = param.data` would give a plain parameter the memory of a sharded tensor, which has none.
    nn.Parameter.data = property(torch.Tensor.data.__get__, assign_data)  # type: ignore[attr-defined, assignment]
    try:
        yield
    finally:
        graph.disable_saved_tensors_hooks = disable
        if "data" in vars(nn.Parameter):
            del nn.Parameter.data
