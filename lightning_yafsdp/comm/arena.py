"""Memory that the other processes of a node can map."""

import mmap
import os
import weakref
from itertools import pairwise

import torch


class Arena:
    """Allocates tensors in one memfd, which is mapped once and takes memory only where a tensor lies.

    A memfd needs no room in /dev/shm, and ends with the last process that has it open, however that process ends.
    """

    def __init__(self, size: int) -> None:
        self.descriptor, self._process = os.memfd_create("yafsdp"), os.getpid()
        self.close_descriptor = weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, size)
        self._mapping = map_arena(self.descriptor)
        self._mapping.madvise(mmap.MADV_REMOVE, 0, mmap.PAGESIZE)  # This raises where pages cannot be given back.
        self._start = torch.frombuffer(self._mapping, dtype=torch.uint8, count=1).data_ptr()
        self._used = {0: 0, size: size}  # the start and the end of each tensor, and of the arena

    def allocate(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Return zeros. Their pages go back to the system when the last view of them is freed."""
        size = -(-count * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
        gaps = ((end + mmap.PAGESIZE, start) for (_, end), (start, _) in pairwise(sorted(self._used.copy().items())))
        start = next((start for start, end in gaps if end - start >= size), None)
        if start is None:
            raise torch.OutOfMemoryError(
                f"The shards and gradient buffers need more than this rank's share of the node's memory, for {size} "
                'more bytes. Use more nodes or a smaller model, or set transport="collectives".'
            )
        self._used[start] = start + size
        memory = memoryview(self._mapping)[start : start + size]
        weakref.finalize(memory, self._free, start).atexit = False
        return torch.frombuffer(memory, dtype=dtype, count=count).zero_()

    def offset_of(self, tensor: torch.Tensor) -> int:
        offset = tensor.data_ptr() - self._start
        assert 0 <= offset < len(self._mapping)
        return offset

    def _free(self, start: int) -> None:
        if os.getpid() == self._process:  # A forked worker shares these pages with the rank, which still uses them.
            self._mapping.madvise(mmap.MADV_REMOVE, start, self._used[start] - start)
            del self._used[start]


def map_arena(descriptor: int) -> mmap.mmap:
    mapping = mmap.mmap(descriptor, 0)
    mapping.madvise(mmap.MADV_DONTDUMP)  # A core dump would fill all of its pages.
    return mapping
