"""The links between hosts, and the host group's collectives, on threads with real sockets."""

import json
import operator
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch.distributed as dist

from lightning_yafsdp.comm.errors import RankLostError
from lightning_yafsdp.comm.fault import error_store
from lightning_yafsdp.comm.host_group import HostGroup
from lightning_yafsdp.comm.negotiation import NegotiationState, Negotiator, Request
from lightning_yafsdp.plan.mesh import Mesh
from ranks import free_port


def on_threads(work, size):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, range(size)))


def join(store, rank, size, timeout=30):
    return HostGroup.connect(store, rank, Mesh(world_size=size, shard_size=size), timeout)


@pytest.mark.parametrize("size", [1, 2, 3, 6, 8, 13])
def test_collectives_keep_the_order_of_the_ranks(size):
    def work(rank):
        with closing((group := join(store, rank, size)).links):
            assert group.all_reduce([rank], operator.add) == everyone
            assert group.gather(rank) == ([] if rank else everyone)
            assert group.scatter([] if rank else [-other for other in everyone]) == -rank
            assert group.broadcast(rank + 7) == 7
            assert group.distinct(rank % 3) == everyone[:3]
            assert group.reduce([rank], operator.add) == list(group.subtree)
            group.barrier()

    store, everyone = dist.HashStore(), list(range(size))
    on_threads(work, size)
    assert store.num_keys() == 0


def test_a_negotiation_with_messages_larger_than_the_sockets_buffers_ends():
    def work(rank):
        with closing((negotiator := Negotiator.connect(store, rank, 3, 30)).links):
            request = Request(0, 0, "", rank, bytes([rank]) * (20 << 20))
            agreed = negotiator.negotiate(NegotiationState(request, request, used_mask=1 << rank))
            return agreed.used_mask, agreed.winner.payload == bytes(20 << 20)

    store = dist.HashStore()
    assert on_threads(work, 3) == [(0b111, True)] * 3


def test_a_rank_that_leaves_makes_all_others_fail_at_once():
    def work(rank):
        with closing((group := join(store, rank, 8, timeout=100)).links):
            if rank != 5:
                with pytest.raises(dist.DistNetworkError):
                    group.barrier()

    store, start = dist.HashStore(), time.monotonic()
    on_threads(work, 8)
    assert time.monotonic() - start < 50


def test_the_address_of_an_earlier_job_and_a_connection_from_outside_do_no_harm():
    def work(rank):
        time.sleep([0.5, 0, 1][rank])
        if rank == 2:  # Rank 0 cannot finish before this rank has connected.
            store.wait([key])
            while (port := json.loads(store.get(key))[1]) == stale:
                time.sleep(0.05)
            with socket.create_connection(("127.0.0.1", port)) as outsider:
                outsider.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        with closing((group := join(store, rank, 3)).links):
            return group.all_reduce(rank, operator.add)

    store, key, stale = dist.HashStore(), "yafsdp/host group/0", free_port()
    store.set(key, json.dumps(["127.0.0.1", stale, "0" * 32]))
    assert on_threads(work, 3) == [3] * 3


def test_a_store_that_freezes_after_the_cause_is_known_does_not_hold_a_rank(monkeypatch):
    class Freezing:
        def __getattr__(self, name):
            is_running.wait(60)
            return getattr(store, name)

    monkeypatch.setattr(error_store, "ANSWER_SECONDS", 0.5)
    store, is_running = dist.HashStore(), threading.Event()
    is_running.set()
    errors = error_store.ErrorStore(Freezing(), 1, 2, 30, str)
    errors.post("the cause")
    is_running.clear()
    start = time.monotonic()
    errors.close()
    is_running.set()
    assert errors.cause == "the cause" and time.monotonic() - start < 30


def test_a_rank_that_never_comes_is_named():
    with pytest.raises(RankLostError, match="No answer from rank 0 during set-up"):
        join(dist.HashStore(), 1, 2, timeout=0.2)
