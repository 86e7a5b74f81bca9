"""Collectives for FSDP2 on the CPU that send straight into place, so that gloo's slow ones leave the comparison."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def use_direct_transport(fsdp_module: Any) -> None:
    fsdp_module.set_custom_all_gather(DirectAllGather())
    fsdp_module.set_custom_reduce_scatter(DirectReduceScatter())


class _Direct:
    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class DirectAllGather(_Direct):
    """FSDP2 has put this rank's part into the output already."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        chunks = output_tensor.chunk(group.size())
        for target, source in _rounds(group):
            _exchange(group, input_tensor, target, chunks[source], source)


class DirectReduceScatter(_Direct):
    """It sums in the rank's own chunk of the input, and receives into the output."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        chunks = input_tensor.chunk(group.size())
        for target, source in _rounds(group):
            _exchange(group, chunks[target], target, output_tensor, source)
            chunks[group.rank()].add_(output_tensor)
        torch.div(chunks[group.rank()], group.size() if op == dist.ReduceOp.AVG else 1, out=output_tensor)


def _rounds(group: Any) -> Iterator[tuple[int, int]]:
    rank, size = group.rank(), group.size()
    return (((rank + distance) % size, (rank - distance) % size) for distance in range(1, size))


def _exchange(group: Any, sent: Tensor, target: int, received: Tensor, source: int) -> None:
    for work in (group.recv([received], source, 0), group.send([sent], target, 0)):
        work.wait()
