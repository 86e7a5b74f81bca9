"""Pinned host memory for offloaded shards."""

import os
from collections import defaultdict
from pathlib import Path

import torch

_ALIGNMENT = 512  # bytes
_CGROUP_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def node_memory() -> int:
    """The bytes of this machine's memory that its container may use."""
    limits = [int(text) for path in _CGROUP_LIMITS if path.exists() and (text := path.read_text().strip()) != "max"]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


class HostMemory:
    """Hands out parts of larger blocks. torch rounds each pinned allocation up to a power of two, so one allocation for
    each shard could take twice the memory."""

    def __init__(self) -> None:
        self._unused: list[torch.Tensor] = []  # the end of each block
        self._returned: dict[int, list[torch.Tensor]] = defaultdict(list)  # by size
        self._total = 0

    def allocate(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Return memory whose values are undefined."""
        with torch.inference_mode(False):
            size = count * dtype.itemsize
            if not size:
                return torch.empty(0, dtype=dtype, device="cpu")
            return (self._returned[size].pop() if self._returned.get(size) else self._take(size)).view(dtype)

    def give_back(self, memory: torch.Tensor) -> None:
        """No copy that uses it may be pending."""
        if memory.numel():
            self._returned[memory.nbytes].append(memory.view(torch.uint8))

    def _take(self, size: int) -> torch.Tensor:
        padded = size + -size % _ALIGNMENT
        index = next((index for index, rest in enumerate(self._unused) if len(rest) >= padded), len(self._unused))
        if index == len(self._unused):
            # A block that holds several shards wastes little at its end, but the last block may stay almost empty.
            length = 1 << (max(padded, min(8 * padded, self._total // 8)) - 1).bit_length()
            self._unused.append(torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=True))
            self._total += length
        block, self._unused[index] = self._unused[index], self._unused[index][padded:]
        return block[:size]
