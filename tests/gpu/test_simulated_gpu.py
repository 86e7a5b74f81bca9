"""The simulated GPU notices what it is made for. Each test plants a fault, and most then show the cure."""

import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import programs
import simulated_gpu
from lightning_yafsdp.comm.accelerator import AcceleratorStreams
from programs import Model, Program
from ranks import RankFailure, rank, run_ranks, world_size
from simulated_gpu import peek, take_reports

pytestmark = pytest.mark.simulated_gpu


def on_ranks(count):
    def decorate(body):
        def test():
            run_ranks(body, count)

        return test

    return decorate


def settled(*values):
    tensor = torch.tensor(values, dtype=torch.float32, device="cuda")
    torch.cuda.synchronize()
    return tensor


def assert_reported(words):
    reports = take_reports()
    assert any(words in report for report in reports), reports


def connect():
    dist.init_process_group("nccl", rank=rank(), world_size=world_size())
    dist.barrier()


# Streams


@on_ranks(1)
def test_queued_work_has_not_happened_until_something_waits():
    weight = settled(1, 2)
    weight.mul_(10)
    assert peek(weight).tolist() == [1, 2]
    assert weight.tolist() == peek(weight).tolist() == [10, 20]


@on_ranks(1)
def test_a_missing_wait_is_reported_and_gives_old_values():
    for waits in (False, True):
        weight, side = settled(1), torch.cuda.Stream()
        with torch.cuda.stream(side):
            weight.add_(1)
        if waits:
            torch.cuda.current_stream().wait_stream(side)
        assert (weight * 1).item() == 1 + waits
        torch.cuda.synchronize()
        assert len(take_reports()) == (not waits)


def test_a_missing_wait_in_the_engine_fails_the_launch():
    def work():
        with mock.patch.object(AcceleratorStreams, "_wait"):
            programs.train(Model(Program(steps=1)))

    with pytest.raises(RankFailure, match=r"race: .* does not wait while NCCL's all_gather writes"):
        run_ranks(work)


@on_ranks(1)
def test_a_wait_of_the_host_can_be_forbidden():
    loss = settled(1)
    torch.cuda.set_sync_debug_mode("error")
    for read in (loss.item, loss.cpu, loss.nonzero):
        with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
            read()
    torch.cuda.set_sync_debug_mode("default")


@on_ranks(1)
def test_a_query_on_another_thread_spoils_a_capture():
    weight, event, graph = settled(1), torch.cuda.current_stream().record_event(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        weight.add_(1)
    graph.replay()
    assert weight.item() == 2
    with pytest.raises(RuntimeError, match="error during capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        querying = threading.Thread(target=pytest.raises, args=(RuntimeError, event.query))
        querying.start()
        querying.join()


# Memory


@on_ranks(1)
def test_freed_memory_is_poisoned_and_goes_back_to_its_own_stream():
    address = settled(1, 2).data_ptr()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.empty(2, device="cuda").data_ptr() != address
    again = torch.empty(2, device="cuda")
    assert again.data_ptr() == address and again.isnan().all()


@on_ranks(1)
def test_memory_that_is_freed_while_another_stream_uses_it_is_reported():
    for records in (False, True):
        activation, side = settled(3), torch.cuda.Stream()
        with torch.cuda.stream(side):
            doubled = activation * 2
        if records:
            activation.record_stream(side)
        del activation
        settled(5)
        if records:
            side.synchronize()
            assert simulated_gpu.peek(doubled).item() == 6
        else:
            assert_reported("the reuse of freed memory")


@on_ranks(1)
def test_bytes_are_counted_and_run_out():
    simulated_gpu.set_capacity(8192)
    first, second = (torch.empty(1000, device="cuda") for _ in range(2))
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1, device="cuda")
    del first, second
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 8192)
    assert torch.empty(2000, device="cuda").is_cuda


@on_ranks(1)
def test_a_non_blocking_copy_of_pinned_memory_is_queued():
    pinned = torch.zeros(1).pin_memory()
    pinned.copy_(settled(7), non_blocking=True)
    assert pinned.is_pinned() and pinned.item() == 0  # read too early
    torch.cuda.synchronize()
    assert pinned.item() == 7

    pageable = torch.full((1,), 7.0)
    uploads = [source.to("cuda", non_blocking=True) for source in (pinned, pageable)]
    pinned.fill_(8), pageable.fill_(8)  # changed too early
    assert [upload.item() for upload in uploads] == [8, 7]


@on_ranks(1)
def test_a_checkpoint_loads_onto_the_device_and_takes_its_memory():
    torch.save({"weight": torch.arange(1024.0, device="cuda")}, "saved.pt")
    loaded = torch.load("saved.pt")["weight"]
    assert loaded.is_cuda and loaded.tolist() == list(range(1024))
    simulated_gpu.set_capacity(torch.cuda.memory_allocated())
    with pytest.raises(torch.OutOfMemoryError):
        torch.load("saved.pt")
    assert torch.load("saved.pt", map_location="cpu")["weight"].is_cpu


@on_ranks(1)
def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        settled(1, 2) + torch.ones(2)


# NCCL


@on_ranks(2)
def test_nccl_takes_only_device_tensors():
    connect()
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(1))
    dist.all_reduce(total := settled(rank() + 1))
    assert total.item() == 3


@on_ranks(2)
def test_ranks_must_issue_collectives_in_one_order():
    connect()
    for tensor in [settled(1), settled(1, 2)][:: 1 - 2 * rank()]:
        dist.all_reduce(tensor)
    torch.cuda.synchronize()
    assert_reported("differs between ranks")


@on_ranks(2)
def test_a_communicator_keeps_its_order_across_streams_but_that_is_no_wait():
    connect()
    first, second = settled(1), settled(2)
    dist.all_reduce(first)
    with torch.cuda.stream(torch.cuda.Stream()):
        dist.all_reduce(second)
        assert (second == 4).all() and (simulated_gpu.peek(first) == 2).all()
    torch.cuda.synchronize()
    assert not simulated_gpu.take_reports()
    dist.all_reduce(first)
    with torch.cuda.stream(torch.cuda.Stream()):
        dist.all_reduce(first)
    torch.cuda.synchronize()
    assert_reported("race: NCCL's all_reduce")


@on_ranks(2)
def test_an_abort_leaves_old_bytes_and_waits_for_the_other_groups():
    connect()
    host, groups = dist.new_group(backend="gloo"), [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.barrier(group)
    if rank() == 0:
        gradient = settled(1)
        for group in groups:
            dist.all_reduce(gradient, group=group)  # Rank 1 never comes.
        aborting = threading.Thread(target=groups[0].abort)
        aborting.start()
        aborting.join(1)
        assert aborting.is_alive()
        groups[1].abort()
        aborting.join()
        assert gradient.item() == 1
        with pytest.raises(dist.DistBackendError, match="aborted"):
            dist.all_reduce(gradient, group=groups[0])
    dist.barrier(host)
