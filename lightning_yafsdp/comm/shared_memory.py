"""The transport for CPU ranks on one node, which read each other's memory.

Note [Shared memory]
Each rank keeps what it sends, its weight shards and its gradient buffers, in an arena that its peers have mapped. An
all-gather copies the peers' shards into the rank's own buffer. A reduce-scatter sums the peers' chunks straight into
the rank's gradient shard. No rank ever writes to another's memory. Two waits make that an ordinary collective:

1. A rank reads only when each peer has said that its tensor is written, and where it lies. So a rank may move its own
   buffers at any time between collectives.
2. The collective ends only when each peer has said that it has read.

Those messages go through Unix sockets. They also carry the arenas' descriptors, and fail at once when a peer dies.
"""

import os
import socket
import struct
import uuid
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_yafsdp.comm.arena import Arena, map_arena
from lightning_yafsdp.comm.collectives import Collectives, add_mean, block_bytes

_NUMBER = struct.Struct("q")


class Peers:
    """The connections to the other ranks of the shard group, and their arenas. Each list starts after this rank."""

    def __init__(self) -> None:
        self.outgoing: list[socket.socket] = []
        self.incoming: list[socket.socket] = []
        self.arenas: list[torch.Tensor] = []

    def exchange(self, number: int) -> list[int]:
        """Send the number to each peer, and wait for theirs."""
        message = _NUMBER.pack(number)
        try:
            for connection in self.outgoing:
                connection.send(message, socket.MSG_NOSIGNAL)
            return [_NUMBER.unpack(connection.recv(_NUMBER.size))[0] for connection in self.incoming]
        except (OSError, struct.error) as error:  # The second is for the empty message that a closed socket gives.
            self.abort()  # A peer that is still reading must fail too, because this rank may now free its memory.
            raise dist.DistNetworkError("A rank that shares memory with this one has stopped or timed out.") from error

    def abort(self) -> None:
        for connection in (*self.outgoing, *self.incoming):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for connection in (*self.outgoing, *self.incoming):
            connection.close()
        self.arenas.clear()


class SharedMemoryCollectives(Collectives):
    """See Note [Shared memory]. Collectives outside the schedule, and those between replicas, use the backend."""

    def __init__(
        self, shard_group: dist.ProcessGroup, replica_group: dist.ProcessGroup | None, arena: Arena, peers: Peers
    ) -> None:
        super().__init__(shard_group, replica_group, within_node=True)
        self._arena, self._peers = arena, peers
        self._views: dict[tuple[Any, ...], list[torch.Tensor]] = {}

    def allocate_source(self, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        with torch.inference_mode(False):
            return self._arena.allocate(count, dtype) if count else torch.zeros(0, dtype=dtype)

    def all_gather(self, full: torch.Tensor, shard: torch.Tensor) -> None:
        chunks = full.chunk(self._size)
        for distance, source in enumerate([shard, *self._wait_until_written(shard, 0, shard.numel())]):
            chunks[(self._rank + distance) % self._size].copy_(source)
        self._wait_until_read()

    def staging_bytes(
        self, chunk: int, dtype: torch.dtype, sum_dtype: torch.dtype, accumulate: bool, limit: int
    ) -> int:
        return block_bytes(chunk) if dtype.itemsize == 2 else 0

    def reduce_scatter(self, shard: torch.Tensor, full: torch.Tensor, staging: torch.Tensor, accumulate: bool) -> None:
        start, count = self._rank * shard.numel(), shard.numel()
        terms = [full[start : start + count], *self._wait_until_written(full, start, count)]
        add_mean(shard, terms, self._size, staging, accumulate=accumulate)
        self._wait_until_read()

    def abort(self) -> None:
        self._peers.abort()

    def close(self) -> None:
        self._peers.close()
        self._views.clear()

    def _wait_until_written(self, own: torch.Tensor, start: int, count: int) -> list[torch.Tensor]:
        """Return `count` elements, from `start` on, of the tensor that each peer has in place of `own`."""
        offsets = self._peers.exchange(self._arena.offset_of(own))
        if (key := (own.dtype, start, count, *offsets)) not in self._views:
            tensors = (arena[at : at + own.nbytes] for arena, at in zip(self._peers.arenas, offsets, strict=True))
            self._views[key] = [tensor.view(own.dtype)[start : start + count] for tensor in tensors]
        return self._views[key]

    def _wait_until_read(self) -> None:
        self._peers.exchange(-1)


def connect(
    shard_group: dist.ProcessGroup, replica_group: dist.ProcessGroup | None, timeout: timedelta, *, wanted: bool
) -> SharedMemoryCollectives | None:
    """All ranks of the shard group must call this. It returns None on all of them unless all can share memory."""
    rank, size, peers = shard_group.rank(), shard_group.size(), Peers()

    def from_all(value: Any) -> list[Any]:
        values: list[Any] = [None] * size
        dist.all_gather_object(values, value, group=shard_group)
        return values[rank + 1 :] + values[: rank + 1]

    with ExitStack() as listening, ExitStack() as unless_connected:
        unless_connected.callback(peers.close)
        name = None
        with suppress(OSError, AttributeError):  # The second is for systems other than Linux.
            if wanted:
                # All ranks have shards of the same size. The factor leaves room for gaps.
                arena = Arena(2 * os.sysconf("SC_PHYS_PAGES") // size * os.sysconf("SC_PAGE_SIZE"))
                listener = listening.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                listener.bind(f"\0yafsdp-{uuid.uuid4().hex}")  # This is no file, so a kill leaves nothing behind.
                listener.listen(size)
                name = listener.getsockname()
        if not all(names := from_all(name)):
            return None
        if not all(from_all(_offer(arena, names[:-1], peers))) or not all(from_all(_accept(listener, peers, timeout))):
            return None
        arena.close_descriptor()
        unless_connected.pop_all()
    return SharedMemoryCollectives(shard_group, replica_group, arena, peers)


def _offer(arena: Arena, names: list[bytes], peers: Peers) -> bool:
    """Send each peer this rank's arena, and this rank's place in the peer's lists."""
    with suppress(OSError):
        for place, name in zip(reversed(range(len(names))), names, strict=True):
            peers.outgoing.append(connection := socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            connection.connect(name)
            _check_user(connection)
            socket.send_fds(connection, [_NUMBER.pack(place)], [arena.descriptor])
        return True
    return False


def _accept(listener: socket.socket, peers: Peers, timeout: timedelta) -> bool:
    """Every peer has connected and sent its offer by now."""
    offers = {}
    with suppress(OSError, ValueError):  # The second is for a descriptor that this process has no room for.
        for _ in peers.outgoing:
            peers.incoming.append(connection := listener.accept()[0])
            _check_user(connection)
            limit = struct.pack("ll", timeout // timedelta(seconds=1), timeout.microseconds)
            connection.setblocking(True)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
            message, (descriptor,), *_ = socket.recv_fds(connection, _NUMBER.size, 1)
            with open(descriptor, "rb") as file:
                offers[_NUMBER.unpack(message)] = connection, map_arena(file.fileno())
        peers.incoming = [offers[place][0] for place in sorted(offers)]
        peers.arenas = [torch.frombuffer(offers[place][1], dtype=torch.uint8) for place in sorted(offers)]
        return True
    return False


def _check_user(connection: socket.socket) -> None:
    """Any process of the node can reach these sockets."""
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.geteuid():
        raise PermissionError
