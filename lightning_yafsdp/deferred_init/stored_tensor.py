"""Tensors whose values are on disk, and are read one range of elements at a time."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True, slots=True)
class StoredTensor(ABC):
    """Plain data that says how to read a tensor, so it can be part of an init graph."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @abstractmethod
    def read(self, elements: range) -> torch.Tensor:
        """Return these elements of the flattened tensor, in new memory on the CPU."""

    def read_all(self) -> torch.Tensor:
        return self.read(range(math.prod(self.shape))).view(self.shape)


@dataclass(frozen=True, kw_only=True, slots=True)
class JoinedTensor(StoredTensor):
    """Parts of equal size, end to end in row-major order. One part at a time is read and converted to the dtype."""

    parts: tuple[StoredTensor, ...]

    def read(self, elements: range) -> torch.Tensor:
        values = torch.empty(len(elements), dtype=self.dtype, device="cpu")
        size, done = math.prod(self.parts[0].shape), 0
        while done < len(elements):
            index, start = divmod(elements.start + done, size)
            count = min(size - start, len(elements) - done)
            values[done : done + count] = self.parts[index].read(range(start, start + count))
            done += count
        return values
