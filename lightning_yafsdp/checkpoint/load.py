"""Open a checkpoint on all ranks, verify it, and keep it open while its lazy tensors are read."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from lightning_yafsdp.checkpoint import foreign
from lightning_yafsdp.checkpoint.index import Extent, Index, read_extent
from lightning_yafsdp.checkpoint.lazy import IsLazy, LazyStorage, LazyTensor, Read, is_trainers_state, unpickle
from lightning_yafsdp.checkpoint.open_files import OpenFiles, read_one_version
from lightning_yafsdp.checkpoint.read_server import ReadClient, ReadServer
from lightning_yafsdp.checkpoint.reader import Reader, Share, Verification
from lightning_yafsdp.checkpoint.task import PackedError, Task
from lightning_yafsdp.checkpoint.utils import leaves
from lightning_yafsdp.comm.host_group import HostGroup
from lightning_yafsdp.plan.mesh import Mesh

_FEW_FILES = 64  # Each rank opens all files of a folder that has no more, and otherwise only those that it verifies.


class OpenCheckpoint:
    """A checkpoint that all ranks have opened together and verified. All ranks must also close it."""

    def __init__(self, task: Task, files: OpenFiles) -> None:
        self._task, self._files = task, files
        self._storages: weakref.WeakSet[LazyStorage] = weakref.WeakSet()
        self._server: ReadServer | None = None
        self._client: ReadClient | None = None
        self._read_range: Read
        self._unpickle: Callable[[Read, bool | None, IsLazy], tuple[dict[str, Any], list[LazyStorage]]]
        self.is_foreign = task.on_rank_zero(lambda: foreign.is_foreign(files))
        if self.is_foreign:
            folder = task.run_locally(lambda: foreign.ForeignFolder(files))
            task.run_locally(lambda: folder.verify(task.host_group.rank, task.host_group.size))
            self._read_range, self._unpickle = folder.read, lambda read, only, _: folder.unpickle(read, only)
        else:
            self._open_own_format()

    @classmethod
    def open(cls, task: Task, path: Path | str) -> "OpenCheckpoint":
        return read_one_version(path, lambda files: cls(task, files), task.on_rank_zero)

    def unpickle(self, weights_only: bool | None, is_lazy: IsLazy = is_trainers_state) -> dict[str, Any]:
        """Return the checkpoint dictionary, with lazy tensors in it. This is a collective."""
        checkpoint, storages = self._task.run_locally(lambda: self._unpickle(self._read, weights_only, is_lazy))
        self._storages.update(storages)
        return checkpoint

    def release(self) -> bool:
        """Read the lazy tensors that are still referenced, since the file may be removed. This waits for no rank.

        Return False if this rank still reads for others, so that a later call has connections to close.
        """
        if self._storages:
            gc.collect()
        while self._storages:
            self._storages.pop().materialize()
        if is_done := self._server is None or not self._server.is_alive():
            self._close_connections()
        return is_done

    def close(self) -> None:
        """Release the checkpoint, and wait until the ranks that this rank reads for have released it too."""
        self.release()
        self._close_connections()

    def _open_own_format(self) -> None:
        """Rank 0 reads the index. Another rank gets only the part whose size does not depend on the number of ranks."""
        task, files = self._task, self._files
        whole: Reader | None = task.keep_on_rank_zero(lambda: Reader.of_all(files))
        index, few_files = task.on_rank_zero(lambda: _summary(whole))
        reader = whole or Reader(files, index)
        sees = task.run_locally(lambda: whole is not None or _opens_the_same(files, index, few_files))
        self._verify(reader, readers := [rank for rank, other in enumerate(task.gather(lambda: sees)) if other])
        self._read_range, self._unpickle = reader.read, lambda *args: unpickle(index, *args)
        clients = task.host_group.size - len(readers)
        self._server = task.keep_on_rank_zero(
            lambda: ReadServer(task.host_group, reader.read, clients) if clients else None
        )
        if (address := task.on_rank_zero(lambda: self._server and self._server.address)) and not sees:
            self._client = ReadClient(task.host_group, address)
            self._read_range = self._client.read

    def _verify(self, reader: Reader, readers: list[int]) -> None:
        """Verify all checksums. Only rank 0 knows the `readers`, which are the ranks that see the checkpoint."""
        task = self._task
        verification = task.keep_on_rank_zero(lambda: Verification(reader.index, len(readers)))

        def shares() -> list[Share]:
            by_rank = dict(zip(readers, verification.shares, strict=True))
            return [by_rank.get(rank, []) for rank in range(task.host_group.size)]

        share = task.scatter(shares)
        crcs = task.gather(lambda: reader.checksums(extent for _, extent in share))
        task.keep_on_rank_zero(lambda: verification.compare([crcs[rank] for rank in readers]))
        verified: dict[str, list[Extent]] = defaultdict(list)
        for key, extent in share:
            verified[key].append(extent)
        for key, extents in verified.items():
            reader.index.extents.setdefault(key, sorted(extents, key=attrgetter("offset")))

    def _read(self, key: str, start: int, into: memoryview) -> None:
        try:
            self._read_range(key, start, into)
        except Exception as error:
            raise PackedError.of(error).error(self._task.error_prefix) from error

    def _close_connections(self) -> None:
        """Close the client, the server and the files."""
        if self._client is not None:
            self._client.close()
        if self._server is not None:
            self._server.close()
        self._client = self._server = None
        self._files.close()


def load_without_ranks(path: Path | str, weights_only: bool | None) -> dict[str, Any]:
    """Verify a checkpoint and read all of it, in this process alone."""
    host_group = HostGroup(rank=0, mesh=Mesh(world_size=1, shard_size=1))
    opened = OpenCheckpoint.open(Task(host_group, f"Could not load the checkpoint {path}"), path)
    try:
        checkpoint = opened.unpickle(weights_only)
        for _, leaf in leaves(checkpoint):
            if isinstance(leaf, LazyTensor):
                leaf.become_plain()
        return checkpoint
    finally:
        opened.close()


def _summary(reader: Reader | None) -> tuple[Index, set[str]]:
    """The index without the storages that have several extents, and the names of all files if they are few."""
    assert reader is not None
    index, names = reader.index, reader.index.files()
    single = {key: extents for key, extents in index.extents.items() if len(extents) == 1}
    return replace(index, extents=single), names if len(names) <= _FEW_FILES else set()


def _opens_the_same(files: OpenFiles, index: Index, names: set[str]) -> bool:
    """Whether this process sees the checkpoint that the index describes, and not another one of the same name."""
    try:
        read_extent(files, index.fingerprint)
        files.keep_open(names)
    except (OSError, RuntimeError):
        return False
    return True
