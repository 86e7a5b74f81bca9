"""`plain.data = sharded` asks neither tensor, and would leave `plain` with a null pointer for memory."""

import functools

import torch
from torch import nn

from lightning_yafsdp.tensor.private import before_data_is_assigned
from lightning_yafsdp.tensor.sharded import Sharded


def assign_data(plain: torch.Tensor, value: torch.Tensor) -> None:
    torch.Tensor.data.__set__(plain, value.whole() if isinstance(value, Sharded) else value)  # type: ignore[attr-defined]


@functools.cache
def guard_data_assignment() -> object:
    """For good, as sharded tensors outlive their run. A Parameter gets the whole value, and other tensors an error."""
    nn.Parameter.data = property(torch.Tensor.data.__get__, assign_data)  # type: ignore[attr-defined, assignment]
    return before_data_is_assigned(_refuse)


def _refuse(target: torch.Tensor, value: torch.Tensor) -> None:
    if isinstance(value, Sharded) and not isinstance(target, Sharded):
        raise RuntimeError(
            f"A plain tensor's `.data` cannot be set to one that is sharded like {value.piece.origin}. "
            "Write `tensor.copy_(value)`, or assign `copy.deepcopy(value)`, which is whole."
        )
