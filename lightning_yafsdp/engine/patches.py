"""Calls of torch's that no tensor or module gets to see, and so are wrapped while a run lasts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lightning_yafsdp.engine import saved
from lightning_yafsdp.engine.lent import Lent, parameter_behind
from lightning_yafsdp.tensor import private


@contextmanager
def patched_torch() -> Iterator[None]:
    with (
        _allowing_function_transforms(),
        # Hand-written checkpointing keeps `self.parameters()`, runs the layer again later, and differentiates by those.
        private.mapping_backward_inputs(parameter_behind),
        nn.modules.module.register_module_parameter_registration_hook(_registering_the_parameter),
    ):
        yield


@contextmanager
def _allowing_function_transforms() -> Iterator[None]:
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
    try:
        yield
    finally:
        graph.disable_saved_tensors_hooks = disable


def _registering_the_parameter(module: nn.Module, key: str, value: Any) -> Any:
    """A lent tensor is taken back only from where it was put."""
    return value.at_rest if isinstance(value, Lent) and private.parameter_table(module).get(key) is not value else None
