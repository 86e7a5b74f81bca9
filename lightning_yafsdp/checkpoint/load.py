"""Open a checkpoint on all ranks, verify it, and keep it open while its lazy tensors are read.

Rank 0 reads for the ranks that cannot see the checkpoint. They send requests at any time, also from users' hooks, while
rank 0 may be waiting in a barrier. So a thread on rank 0 serves them.
"""

import contextlib
import gc
import threading
import weakref
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lightning_yafsdp.checkpoint.index import Index, read_index
from lightning_yafsdp.checkpoint.lazy import LazyStorage, LazyTensor, unpickle
from lightning_yafsdp.checkpoint.reader import Reader, compare_checksums, extents_to_verify
from lightning_yafsdp.checkpoint.task import PackedError, Task
from lightning_yafsdp.checkpoint.utils import BLOCK, leaves, memoryview_of
from lightning_yafsdp.comm.host_group import FOREVER, HostGroup

_REQUEST_BYTES = 4 * BLOCK
_DONE = -1  # A client sends this instead of a storage number when it closes.
_TAG = 1  # This tag separates the read requests from all other messages on the host group.


def load_without_ranks(path: Path | str, weights_only: bool | None) -> dict[str, Any]:
    """Verify a checkpoint and read all of it, in this process alone."""
    try:
        index = read_index(path)
        with contextlib.closing(Reader(path, index)) as reader:
            compare_checksums(index, [reader.checksums(extents_to_verify(index, 0, 1))])
            checkpoint, storages = unpickle(index, reader.read, weights_only)
            for storage in storages:
                storage.materialize()
    except Exception as error:
        raise PackedError.of(error).error(f"Could not load the checkpoint {path}") from error
    for _, leaf in leaves(checkpoint):
        if isinstance(leaf, LazyTensor):
            leaf.become_plain()
    return checkpoint


class OpenCheckpoint:
    """A checkpoint that all ranks have opened together and verified. All ranks must also close it."""

    def __init__(self, task: Task, path: Path | str) -> None:
        self._task, host_group = task, task.host_group
        self._index = index = task.on_rank_zero(lambda: read_index(path))
        self._reader = reader = Reader(path, index)
        self._storages: weakref.WeakSet[LazyStorage] = weakref.WeakSet()
        self._server: ReadServer | None = None
        self._client: ReadClient | None = None
        try:
            visible = task.all_gather(lambda: reader.finds_same_checkpoint() or host_group.rank == 0)
            self._readers = [rank for rank, sees in enumerate(visible) if sees]
            self._verify()
        except BaseException:
            reader.close()
            raise

    def unpickle(self, weights_only: bool | None) -> dict[str, Any]:
        """Return the checkpoint dictionary, with lazy tensors in it. This is a collective."""
        host_group = self._task.host_group
        if host_group.rank not in self._readers:
            self._client = ReadClient(host_group, self._index)
        elif host_group.rank == 0 and len(self._readers) < host_group.size:
            self._server = ReadServer(host_group, self._index, self._reader, host_group.size - len(self._readers))
        checkpoint, storages = self._task.run_locally(lambda: unpickle(self._index, self._read, weights_only))
        self._storages.update(storages)
        return checkpoint

    def release(self) -> None:
        """Read the lazy tensors that are still referenced, since the file may be removed. This waits for no rank."""
        if self._storages:
            gc.collect()
        while self._storages:
            self._storages.pop().materialize()
        if self._server is None or not self._server.is_alive():
            self._close_connections()

    def close(self) -> None:
        """Release the checkpoint, and wait until the ranks that this rank reads for have released it too."""
        self.release()
        self._close_connections()

    def _verify(self) -> None:
        """Verify all checksums. The ranks that see the checkpoint each read an equal share of it."""
        rank, readers = self._task.host_group.rank, self._readers
        share = extents_to_verify(self._index, readers.index(rank), len(readers)) if rank in readers else []
        crcs = self._task.all_gather(lambda: self._reader.checksums(share))
        self._task.on_rank_zero(lambda: compare_checksums(self._index, [crcs[reader] for reader in readers]))

    def _read(self, key: str, start: int, into: memoryview) -> None:
        try:
            (self._client or self._reader).read(key, start, into)
        except Exception as error:
            raise PackedError.of(error).error(self._task.error_prefix) from error

    def _close_connections(self) -> None:
        """Close the client, the server and the files."""
        if self._client is not None:
            self._client.close()
        if self._server is not None:
            self._server.join()
        self._client = self._server = None
        self._reader.close()


class ReadServer(threading.Thread):
    """The thread on rank 0 that reads for other ranks.

    It answers each request with the length of an error message, and then with that message or, if the length is 0, with
    the bytes.
    """

    def __init__(self, host_group: HostGroup, index: Index, reader: Reader, clients: int) -> None:
        super().__init__(name="yafsdp-relay", daemon=True)
        self._host_group, self._keys, self._reader, self._clients = host_group, list(index.storages), reader, clients
        self.start()

    def run(self) -> None:
        """Answer requests until every client has closed."""
        request = torch.empty(4, dtype=torch.int64)
        while self._clients:
            work = dist.irecv(request, group=self._host_group.group, tag=_TAG)
            assert work is not None
            work.wait(FOREVER)  # A long time without requests is not an error.
            rank, storage, start, size = request.tolist()
            if storage == _DONE:
                self._clients -= 1
            else:
                self._answer(rank, self._keys[storage], start, size)

    def _answer(self, rank: int, key: str, start: int, size: int) -> None:
        reply, message = torch.empty(size, dtype=torch.uint8), b""
        try:
            self._reader.read(key, start, memoryview_of(reply))
        except Exception as error:
            message = f"{type(error).__name__}: {error}".encode()
            reply = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        self._host_group.send(torch.tensor([len(message)]), rank, _TAG)
        self._host_group.send(reply, rank, _TAG)


class ReadClient:
    """Replaces the `Reader` on a rank that cannot see the checkpoint. It requests the bytes from rank 0."""

    def __init__(self, host_group: HostGroup, index: Index) -> None:
        self._host_group, self._numbers = host_group, {key: number for number, key in enumerate(index.storages)}

    def read(self, key: str, start: int, into: memoryview) -> None:
        for done in range(0, len(into), _REQUEST_BYTES):
            block = torch.frombuffer(into[done : done + _REQUEST_BYTES], dtype=torch.uint8)
            self._request(self._numbers[key], start + done, len(block))
            length = torch.empty(1, dtype=torch.int64, device="cpu")
            self._host_group.recv(length, 0, _TAG)
            if length:
                message = torch.empty(int(length), dtype=torch.uint8, device="cpu")
                self._host_group.recv(message, 0, _TAG)
                raise OSError(f"rank 0 could not read for this rank: {bytes(memoryview_of(message)).decode()}")
            self._host_group.recv(block, 0, _TAG)

    def close(self) -> None:
        self._request(_DONE, 0, 0)

    def _request(self, storage: int, start: int, size: int) -> None:
        self._host_group.send(torch.tensor([self._host_group.rank, storage, start, size], device="cpu"), 0, _TAG)
