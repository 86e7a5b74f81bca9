"""A load from start to end: find the checkpoint, verify it, and keep it open while its tensors are read."""

import gc
import weakref
from pathlib import Path
from typing import Any

from lightning_yafsdp.checkpoint.agree import PackedError, Task
from lightning_yafsdp.checkpoint.index import read_index
from lightning_yafsdp.checkpoint.reader import Reader, compare_checksums, share_of
from lightning_yafsdp.checkpoint.relay import Client, Server
from lightning_yafsdp.checkpoint.stored import Shelf
from lightning_yafsdp.checkpoint.unpickle import unpickle


class Opened:
    """A checkpoint that all ranks have opened together and found intact. They must all close it, too."""

    def __init__(self, task: Task, place: Path | str) -> None:
        self._task, team = task, task.team
        self._index = index = task.on_first(lambda: read_index(place))
        self._reader = reader = Reader(place, index)
        self._shelves: weakref.WeakSet[Shelf] = weakref.WeakSet()
        self._server: Server | None = None
        self._client: Client | None = None
        try:
            sighted = task.everywhere(lambda: reader.sees_checkpoint() or team.rank == 0)
            self._readers = [rank for rank, sees in enumerate(sighted) if sees]
            self._verify()
        except BaseException:
            reader.close()
            raise

    def unpickle(self, weights_only: bool | None) -> dict[str, Any]:
        """The checkpoint dictionary. This is a collective."""
        self._connect()
        checkpoint, shelves = self._task.privately(lambda: unpickle(self._index, self._read, weights_only))
        self._shelves.update(shelves)
        return checkpoint

    def release(self) -> None:
        """Read whatever someone still holds on to, as the file may go away. This waits for no other rank."""
        if self._shelves:
            gc.collect()
        while self._shelves:
            self._shelves.pop().keep()
        if self._server is None or self._server.done:
            self._disconnect()
            self._reader.close()

    def close(self) -> None:
        """Release, and wait until the ranks that this one reads for have done so too."""
        self.release()
        self._disconnect()
        self._reader.close()

    def _verify(self) -> None:
        rank, readers = self._task.team.rank, self._readers
        share = share_of(self._index, readers.index(rank), len(readers)) if rank in readers else []
        crcs = self._task.everywhere(lambda: self._reader.checksums(share))
        self._task.on_first(lambda: compare_checksums(self._index, [crcs[reader] for reader in readers]))

    def _read(self, key: str, start: int, into: memoryview) -> None:
        try:
            (self._client or self._reader).read(key, start, into)
        except Exception as error:
            raise PackedError.of(error).error(self._task.complaint) from error

    def _connect(self) -> None:
        team = self._task.team
        if team.rank not in self._readers:
            self._client = Client(team, self._index)
        elif team.rank == 0 and len(self._readers) < team.size:
            self._server = Server(team, self._index, self._reader, team.size - len(self._readers))

    def _disconnect(self) -> None:
        if self._client is not None:
            self._client.close()
        if self._server is not None:
            self._server.wait()
        self._client = self._server = None
