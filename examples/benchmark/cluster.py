"""Count what set-up, a save, a load and a failure cost each rank, on simulated ranks or on real ones.

Simulated ranks are threads, which run the package's own code on sockets in memory. Real ranks are processes, and their
sockets and bytes are counted by Linux. The costs of the process groups, which are torch's and NCCL's, are left out.
"""

import contextlib
import itertools
import multiprocessing
import os
import queue
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_yafsdp.checkpoint.manager import CheckpointManager
from lightning_yafsdp.comm import network
from lightning_yafsdp.comm.fault.error_store import ErrorStore
from lightning_yafsdp.comm.host_group import HostGroup
from lightning_yafsdp.comm.negotiation import Negotiator
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.plan.span import Span
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.after_run import AfterRunCommunicator
from lightning_yafsdp.tensor.local_shard import LocalShard, ShardContext

PHASES = ("set-up", "save", "load", "failure")
TENSORS, SHAPE = 12, torch.Size((256, 256))  # Each of 4,096 ranks holds a part of every tensor.
TIMEOUT = 600


class Cost(NamedTuple):
    """What one phase costs one rank."""

    received: int  # bytes
    sockets: int  # that are open at its end
    requests: int  # to the rendezvous store


class CountingStore:
    def __init__(self, store: dist.Store) -> None:
        self._store, self.requests = store, 0

    def __getattr__(self, name: str) -> Any:
        self.requests += 1
        return getattr(self._store, name)


def run_rank(
    rank: int, size: int, store: Any, folder: Path, barrier: Any, measure: Callable[[], tuple[int, int]]
) -> list[Cost]:
    """Go through the phases. `measure` returns the bytes that this rank has received so far, and its open sockets."""
    costs, before = [], (0, 0)

    def end_phase() -> None:
        nonlocal before
        barrier.wait(TIMEOUT)
        received, sockets = measure()
        costs.append(Cost(received - before[0], sockets, store.requests - before[1]))
        before = received, store.requests
        barrier.wait(TIMEOUT)

    negotiator = Negotiator.connect(store, rank, size, TIMEOUT)
    host_group = HostGroup.connect(store, rank, Mesh(world_size=size, shard_size=size), TIMEOUT)
    end_phase()

    span = Span(numel=SHAPE.numel(), offset=0, chunk=-(-SHAPE.numel() // size))
    held, context = span.of(rank), ShardContext(rank, size, AfterRunCommunicator(torch.device("cpu"), TIMEOUT))
    shards = {str(n): torch.arange(held.start, held.stop) + n for n in range(TENSORS)}
    state = {name: ShardedTensor(LocalShard(shard, span, context, name), SHAPE) for name, shard in shards.items()}
    manager = CheckpointManager(
        format="distributed",
        asynchronous=False,
        host_group=lambda _: contextlib.nullcontext(host_group),
        stock_plugin=TorchCheckpointIO(),
    )
    manager.save({"state_dict": state}, folder / "last.ckpt", None, None)
    end_phase()

    state = manager.load(folder / "last.ckpt", None, None)["state_dict"]
    assert all(torch.equal(state.pop(name).elements(held), shard) for name, shard in shards.items())
    manager.finish()
    end_phase()

    # The last rank freezes, and all others search for it at the same time.
    if rank < size - 1:
        errors = ErrorStore(store, rank, size, TIMEOUT, lambda: "waiting")
        assert errors.inquire() == f"No answer from rank {size - 1}: it died or froze.", errors.cause
        errors.close()
    end_phase()
    negotiator.links.close()
    host_group.links.close()
    return costs


def real(size: int) -> list[list[Cost]]:
    """Return the costs of each rank."""
    fork = multiprocessing.get_context("fork")
    barrier, results = fork.Barrier(size), fork.Queue()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def work(rank: int, folder: Path) -> None:
        store = dist.TCPStore("127.0.0.1", port, size, rank == 0)
        others = set(_socket_descriptors())

        def measure() -> tuple[int, int]:
            own = set(_socket_descriptors()) - others
            return sum(map(_received_by, own)), len(own)

        results.put((rank, run_rank(rank, size, CountingStore(store), folder, barrier, measure)))

    with TemporaryDirectory() as folder:
        ranks = [fork.Process(target=work, args=(rank, Path(folder)), daemon=True) for rank in range(size)]
        for process in ranks:
            process.start()
        return [costs for _, costs in sorted(results.get(timeout=TIMEOUT) for _ in ranks)]


def _socket_descriptors() -> Iterator[int]:
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(path).startswith("socket:"):
                yield int(path.name)


def _received_by(descriptor: int) -> int:
    with socket.socket(fileno=os.dup(descriptor)) as connection:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
    return int(struct.unpack_from("Q", info, 128)[0])  # tcpi_bytes_received


def simulated(size: int) -> list[list[Cost]]:
    """Return the costs of each rank."""
    if not network.allow_open_files(4 * size):  # All ranks have their checkpoint files open in this one process.
        raise SystemExit(f"Simulating {size} ranks needs over {4 * size} open files. Raise `ulimit -Hn`.")
    store, barrier, fake = dist.HashStore(), threading.Barrier(size), _Network()

    def work(rank: int, folder: Path) -> list[Cost]:
        own: list[_Socket] = []
        fake.local.sockets = own

        def measure() -> tuple[int, int]:
            return sum(each.received for each in own), sum(each.is_open for each in own)

        try:
            return run_rank(rank, size, _PollingStore(store), folder, barrier, measure)
        except BaseException:
            barrier.abort()
            raise

    with (
        _rare_thread_switches(),
        mock.patch.multiple(socket, create_server=fake.create_server, create_connection=fake.create_connection),
        TemporaryDirectory() as folder,
        ThreadPoolExecutor(size) as pool,
    ):
        return list(pool.map(work, range(size), itertools.repeat(Path(folder))))


@contextlib.contextmanager
def _rare_thread_switches() -> Iterator[None]:
    """Each thread that waits for the GIL wakes once per interval, and thousands of those would leave no time to run."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(10)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


class _PollingStore(CountingStore):
    """A HashStore would wake every waiting thread whenever any key is set."""

    def wait(self, keys: list[str], timeout: object) -> None:
        self.requests += 1
        while not self._store.check(keys):
            time.sleep(0.5)


@dataclass(eq=False)
class _Socket:
    """A listener, whose inbox gets connections, or one end of a connection, whose inbox gets bytes."""

    network: "_Network"
    inbox: queue.SimpleQueue[Any]
    outbox: queue.SimpleQueue[Any]
    port: int = 0
    received: int = 0
    is_open: bool = True
    unread: memoryview | None = None

    def accept(self) -> tuple["_Socket", None]:
        return self.network.open(*self.inbox.get()), None

    def send(self, data: bytes) -> int:
        self.outbox.put(bytes(data))
        return len(data)

    def recv_into(self, buffer: memoryview) -> int:
        unread = self.unread or memoryview(self.inbox.get())
        count = min(len(buffer), len(unread))
        buffer[:count], self.unread, self.received = unread[:count], unread[count:], self.received + count
        return count

    def close(self) -> None:
        self.is_open = False

    def getsockname(self) -> tuple[str, int]:
        return "", self.port

    def ignore(self, *_: Any) -> int:
        return 0

    sendall, settimeout, setsockopt, fileno = send, ignore, ignore, ignore


class _Network:
    def __init__(self) -> None:
        self.local, self._ports = threading.local(), itertools.count()
        self._listeners: dict[int, _Socket] = {}

    def open(self, inbox: queue.SimpleQueue[Any], outbox: queue.SimpleQueue[Any]) -> _Socket:
        self.local.sockets.append(opened := _Socket(self, inbox, outbox, next(self._ports)))
        return opened

    def create_server(self, *_: Any, **__: Any) -> _Socket:
        listener = self.open(queue.SimpleQueue(), queue.SimpleQueue())
        self._listeners[listener.port] = listener
        return listener

    def create_connection(self, address: tuple[str, int], *_: Any) -> _Socket:
        opened = self.open(queue.SimpleQueue(), queue.SimpleQueue())
        self._listeners[address[1]].inbox.put((opened.outbox, opened.inbox))
        return opened
