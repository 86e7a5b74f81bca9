"""Rank 0 reads for the ranks that can't see a checkpoint.

They ask when they please, from users' hooks too, while rank 0 may be waiting in some barrier. So a thread serves them.
"""

import threading

import torch
import torch.distributed as dist

from lightning_yafsdp.checkpoint.index import Index
from lightning_yafsdp.checkpoint.memory import BLOCK, window
from lightning_yafsdp.checkpoint.reader import Reader
from lightning_yafsdp.comm.team import FOREVER, Team

_REQUEST = 4 * BLOCK
_DONE = -1
_TAG = 1  # Keeps these messages apart from all else that the team does meanwhile.


class Server:
    """Answers each request with the length of an error message, then with that message or the bytes."""

    def __init__(self, team: Team, index: Index, reader: Reader, clients: int) -> None:
        self._team, self._keys, self._reader = team, list(index.storages), reader
        self._thread = threading.Thread(target=self._serve, args=(clients,), name="yafsdp-relay", daemon=True)
        self._thread.start()

    @property
    def done(self) -> bool:
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return when every client has closed."""
        self._thread.join()

    def _serve(self, clients: int) -> None:
        request = torch.empty(4, dtype=torch.int64)
        while clients:
            work = dist.irecv(request, group=self._team.group, tag=_TAG)
            assert work is not None
            work.wait(FOREVER)  # Having no requests is no fault.
            rank, storage, start, size = request.tolist()
            if storage == _DONE:
                clients -= 1
            else:
                self._answer(rank, self._keys[storage], start, size)

    def _answer(self, rank: int, key: str, start: int, size: int) -> None:
        reply, complaint = torch.empty(size, dtype=torch.uint8), b""
        try:
            self._reader.read(key, start, window(reply))
        except Exception as error:
            complaint = f"{type(error).__name__}: {error}".encode()
            reply = torch.frombuffer(bytearray(complaint), dtype=torch.uint8)
        self._team.send(torch.tensor([len(complaint)]), rank, _TAG)
        self._team.send(reply, rank, _TAG)


class Client:
    def __init__(self, team: Team, index: Index) -> None:
        self._team, self._numbers = team, {key: number for number, key in enumerate(index.storages)}

    def read(self, key: str, start: int, into: memoryview) -> None:
        for done in range(0, len(into), _REQUEST):
            block = torch.frombuffer(into[done : done + _REQUEST], dtype=torch.uint8)
            self._ask(self._numbers[key], start + done, len(block))
            length = torch.empty(1, dtype=torch.int64, device="cpu")
            self._team.recv(length, 0, _TAG)
            if length:
                complaint = torch.empty(int(length), dtype=torch.uint8, device="cpu")
                self._team.recv(complaint, 0, _TAG)
                raise OSError(f"rank 0 could not read for this rank: {bytes(window(complaint)).decode()}")
            self._team.recv(block, 0, _TAG)

    def close(self) -> None:
        self._ask(_DONE, 0, 0)

    def _ask(self, storage: int, start: int, size: int) -> None:
        self._team.send(torch.tensor([self._team.rank, storage, start, size], device="cpu"), 0, _TAG)
