"""Rank 0 reads a checkpoint for the ranks that cannot see it.

They send requests at any time, also from users' hooks, while rank 0 may be waiting in a barrier. So a thread serves
them. Each request has a connection of its own, so that rank 0 does not hold one for every rank.
"""

import threading
import time
from contextlib import closing, suppress

import torch.distributed as dist

from lightning_yafsdp.checkpoint.lazy import Read
from lightning_yafsdp.checkpoint.task import PackedError
from lightning_yafsdp.checkpoint.utils import BLOCK
from lightning_yafsdp.comm.host_group import HostGroup
from lightning_yafsdp.comm.links import Address, Link, Links, Listener, dial

_REQUEST_BYTES = 4 * BLOCK


class ReadServer(threading.Thread):
    """Answers each request with an error, or with None and then the bytes. A client that closes requests None."""

    def __init__(self, host_group: HostGroup, read: Read, clients: int) -> None:
        super().__init__(name="yafsdp-read-server", daemon=True)
        self._read, self._clients, self._timeout = read, clients, host_group.links.timeout
        self._listener = Listener(host_group.links, host_group.master)  # Aborting the host group ends this thread.
        self.address = self._listener.address
        self.start()

    def run(self) -> None:
        with closing(self._listener), suppress(OSError):
            while self._clients:
                connection, request = self._listener.accept(None)  # A long time without requests is not an error.
                with closing(Link(connection, Links(self._timeout))) as link, suppress(dist.DistNetworkError):
                    if request is None:
                        self._clients -= 1
                    else:
                        self._answer(link, *request)

    def close(self) -> None:
        """Wait until every client has closed."""
        self.join(self._timeout)

    def _answer(self, link: Link, key: str, start: int, size: int) -> None:
        reply = memoryview(bytearray(size))
        try:
            self._read(key, start, reply)
        except Exception as error:
            link.send(PackedError.of(error))
        else:
            link.send(None)
            link.write(reply)


class ReadClient:
    """Replaces the `Reader` on a rank that cannot see the checkpoint."""

    def __init__(self, host_group: HostGroup, address: Address) -> None:
        self._address, self._master, self._timeout = address, host_group.master, host_group.links.timeout

    def read(self, key: str, start: int, into: memoryview) -> None:
        for done in range(0, len(into), _REQUEST_BYTES):
            block = into[done : done + _REQUEST_BYTES]
            with closing(self._request((key, start + done, len(block)))) as link:
                if error := link.receive():
                    raise error.error("rank 0 could not read for this rank")
                link.read_into(block)

    def close(self) -> None:
        self._request(None).close()

    def _request(self, request: tuple[str, int, int] | None) -> Link:
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return dial(self._address, self._master, request, Links(self._timeout))
            except TimeoutError:  # The server's queue of connections may be full.
                if time.monotonic() > deadline:
                    raise
