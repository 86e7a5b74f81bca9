"""The TCP connections between the hosts of the ranks, for negotiations and checkpoints.

Note [Links]
A gloo group connects every rank to every other, but a rank's host talks to only about 2 log2 N others. So it has a
*link* to each of those. Links also tell when a rank is lost. The kernel closes them when a process ends, and a forked
child, such as a loader's worker, closes its copies at once. A node that loses power closes nothing, but it stops
answering TCP's keepalive probes. The kernel answers those, so a rank that is only busy never looks lost.
"""

import hmac
import json
import logging
import os
import pickle
import secrets
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_yafsdp._torch_compat import root_store
from lightning_yafsdp.comm import network
from lightning_yafsdp.comm.errors import SEE_DOCS, RankLostError

log = logging.getLogger(__name__)

# A link breaks after 10 + 5 * 4 seconds without an answer from the other node.
_LONGEST_TIMEOUT = 20 * 86400  # seconds; `poll` takes milliseconds in 32 bits
KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
_ATTEMPT_SECONDS = 20.0  # to connect, and to say who has connected
_LENGTH = struct.Struct("<Q")
_SECRET_BYTES = 32

_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    for inherited in list(_open_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)


class Address(NamedTuple):
    """Where a rank listens. It accepts only connections that begin with the secret."""

    host: str  # It is empty for a rank on the master's node that knows only a loopback address.
    port: int
    secret: str


class Links:
    """Links that fail together. A rank that gives up on one shuts all down, so the ranks that wait for it fail too."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._lock = threading.RLock()

    def adopt(self, opened: socket.socket) -> socket.socket:
        with self._lock:
            _open_sockets.add(opened)
            self._sockets.add(opened)
        return opened

    def is_broken(self) -> bool:
        """Whether some link has been closed or has timed out. This reads nothing, so any thread may ask."""
        poll = select.poll()
        for opened in self._open():
            poll.register(opened, getattr(select, "POLLRDHUP", 0))
        return bool(poll.poll(0))

    def lift_timeout(self) -> None:
        """From now on, wait for another rank as long as it lives."""
        for opened in self._open():
            opened.settimeout(_LONGEST_TIMEOUT)

    def abort(self) -> None:
        """Make pending and later calls raise, here and at the other ends. Any thread may call this."""
        for opened in self._open():
            with suppress(OSError):
                opened.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for opened in self._open():
            opened.close()

    def _open(self) -> list[socket.socket]:
        with self._lock:
            return [opened for opened in self._sockets if opened.fileno() >= 0]


class Link:
    """A connection to one other rank. One thread at a time may use it."""

    def __init__(self, connection: socket.socket, links: Links) -> None:
        self._socket = self._incoming = links.adopt(connection)
        self._links, self._target, self._source = links, "another rank", "another rank"
        connection.settimeout(links.timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def pair_with(self, incoming: "Link", target: int, source: int) -> "Link":
        """From now on, read from another connection. TCP sends no keepalive probes while it waits for its own data to
        be acknowledged, so only a connection that this rank never writes to is sure to notice a lost node."""
        self._incoming, self._target, self._source = incoming._socket, f"rank {target}", f"rank {source}"
        return self

    def send(self, value: Any) -> None:
        self.write(_framed(value))

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self.read_into(memoryview(bytearray(_LENGTH.size))))
        return pickle.loads(self.read_into(memoryview(bytearray(length))))

    def exchange(self, value: Any) -> Any:
        """Send a value while receiving one. If all ranks first sent a long message in full, none would ever read."""
        message = _framed(value)
        try:
            rest = memoryview(message)[self._socket.send(message) :]
        except OSError as error:
            raise self._failure(self._target, error) from error
        if not rest:
            return self.receive()
        sender = threading.Thread(target=self._write_or_abort, args=(rest,), name="yafsdp-send", daemon=True)
        sender.start()
        received = self.receive()
        sender.join()
        return received

    def write(self, data: bytes | memoryview) -> None:
        try:
            self._socket.sendall(data)
        except OSError as error:
            raise self._failure(self._target, error) from error

    def read_into(self, buffer: memoryview) -> memoryview:
        rest = buffer
        try:
            while rest:
                if not (count := self._incoming.recv_into(rest)):
                    raise ConnectionError("it was closed")
                rest = rest[count:]
        except OSError as error:
            raise self._failure(self._source, error) from error
        return buffer

    def close(self) -> None:
        self._socket.close()

    def _write_or_abort(self, data: memoryview) -> None:
        with suppress(dist.DistNetworkError):  # The links are aborted, so the next call raises.
            self.write(data)

    def _failure(self, peer: str, error: OSError) -> dist.DistNetworkError:
        self._links.abort()
        return dist.DistNetworkError(f"The connection to {peer} failed: {error}.")


class Listener:
    """Accepts connections from the job's other ranks, and from nothing else."""

    def __init__(self, links: Links, master: str) -> None:
        own = network.own_address(master)
        family = socket.AF_INET6 if ":" in own else socket.AF_INET
        host = "" if network.is_loopback(own) else own
        # Without a host, the other ranks use the master's name, which they may resolve to either family.
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else family
        self._socket = links.adopt(socket.create_server((host, 0), family=family, backlog=4096, dualstack_ipv6=both))
        self.address = Address(host, self._socket.getsockname()[1], secrets.token_hex(_SECRET_BYTES // 2))

    def accept(self, timeout: float | None) -> tuple[socket.socket, Any]:
        """Return the next connection, and the greeting that was passed to `dial`."""
        self._socket.settimeout(timeout)
        while True:
            connection, _ = self._socket.accept()
            link = Link(connection, Links(_ATTEMPT_SECONDS))
            with suppress(dist.DistNetworkError):
                secret = link.read_into(memoryview(bytearray(_SECRET_BYTES)))
                if hmac.compare_digest(secret, self.address.secret.encode()):
                    return connection, link.receive()
            link.close()

    def close(self) -> None:
        self._socket.close()


def dial(address: Address, master: str, greeting: Any, links: Links) -> Link:
    link = Link(socket.create_connection((address.host or master, address.port), _ATTEMPT_SECONDS), links)
    link.write(address.secret.encode() + _framed(greeting))
    return link


def master_of(store: dist.Store) -> str:
    root = root_store(store)
    return root.host if isinstance(root, dist.TCPStore) else os.environ.get("MASTER_ADDR", "127.0.0.1")


def connect(
    store: dist.Store, rank: int, targets: list[int], sources: list[int], links: Links, name: str
) -> list[Link]:
    """Return a link for each target, which sends to that rank, and receives from the source at the same position."""
    own_key, *keys = (f"yafsdp/{name}/{each}" for each in (rank, *targets))
    deadline = time.monotonic() + links.timeout
    accepted: dict[int, Link] = {}
    with ExitStack() as unless_connected, closing(Listener(links, master_of(store))) as listener:
        unless_connected.callback(links.close)
        store.set(own_key, json.dumps(listener.address))
        try:
            store.wait(keys, timedelta(seconds=links.timeout))
        except dist.DistStoreError:
            raise _absent((t for t, key in zip(targets, keys, strict=True) if not store.check([key])), links) from None
        dialed = [_dial_until(deadline, store, key, rank, links) for key in keys]
        while missing := set(sources) - accepted.keys():
            try:
                connection, source = listener.accept(max(deadline - time.monotonic(), _ATTEMPT_SECONDS))
            except TimeoutError:
                raise _absent(missing, links) from None
            accepted[source] = Link(connection, links)
        store.delete_key(own_key)
        unless_connected.pop_all()
    ends = zip(dialed, targets, sources, strict=True)
    return [link.pair_with(accepted[source], target, source) for link, target, source in ends]


def _dial_until(deadline: float, store: dist.Store, key: str, rank: int, links: Links) -> Link:
    """The store may outlive a job that torchrun restarts, and hold a dead rank's address until the new one writes."""
    master, warn_at = master_of(store), time.monotonic() + _ATTEMPT_SECONDS
    while True:
        address = Address(*json.loads(store.get(key)))
        try:
            return dial(address, master, rank, links)
        except OSError as error:
            problem = (
                f"Cannot connect to rank {key.rpartition('/')[2]} at {address.host or master}: {error}. Set "
                f"{network.INTERFACE_VARIABLE} to an interface on which all nodes reach each other. {SEE_DOCS}"
            )
        if time.monotonic() > deadline:
            raise RankLostError(problem)
        if time.monotonic() > warn_at:
            log.warning("YaFSDP keeps trying. %s", problem)
            warn_at = deadline
        time.sleep(1)


def _absent(ranks: Iterable[int], links: Links) -> RankLostError:
    names = ", ".join(f"rank {rank}" for rank in sorted(ranks))
    return RankLostError(f"No answer from {names} during set-up, within timeout={links.timeout:g} s. {SEE_DOCS}")


def _framed(value: Any) -> bytes:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data
