"""The shared-memory transport: its waits between processes, its memory, and the cases in which it is not used."""

import gc
import mmap
import os
import socket
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import programs
from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.comm import shared_memory
from lightning_yafsdp.comm.arena import Arena
from lightning_yafsdp.comm.collectives import DirectCollectives
from lightning_yafsdp.comm.shared_memory import SharedMemoryCollectives
from lightning_yafsdp.trainer.strategy import runtime_of
from programs import Model, Program
from ranks import rank, run_ranks, world_size

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
CPU = torch.device("cpu")


def connect(timeout=30):
    dist.init_process_group("gloo", rank=rank(), world_size=world_size())
    return shared_memory.connect(dist.group.WORLD, None, timedelta(seconds=timeout), wanted=True)


def run_collective(transport, kind, late):
    """Rank 1 is late either to write its tensor or to read. Each rank overwrites its tensor as soon as it may."""
    size, gathers = world_size(), kind == "all-gather"
    source = transport.allocate_source(16 if gathers else 16 * size, torch.float32, CPU)
    result, wait = torch.empty(16 * size if gathers else 16), transport._wait_until_written

    def wait_and_be_late(*arguments):
        tensors = wait(*arguments)
        time.sleep(0.2 * (late == "reading" and rank() == 1))
        return tensors

    dist.barrier()
    time.sleep(0.2 * (late == "writing" and rank() == 1))
    source.fill_(rank() + 1)
    with mock.patch.object(transport, "_wait_until_written", wait_and_be_late):
        if gathers:
            transport.all_gather(result, source)
        else:
            transport.reduce_scatter(result, source, torch.empty(0), False)
    source.fill_(-1)
    dist.barrier()
    return torch.allclose(result, torch.arange(1.0, size + 1).repeat_interleave(16) if gathers else torch.tensor(2.0))


@pytest.mark.parametrize("kind", ["all-gather", "reduce-scatter"])
def test_each_wait_between_processes_is_needed_and_is_enough(kind):
    def work():
        transport = connect()
        whole = [run_collective(transport, kind, late) for late in ("writing", "reading")]
        with mock.patch.object(transport, "_wait_until_read"):
            without_second = run_collective(transport, kind, "reading")
        # Without the first wait a rank still knows the addresses, because all have allocated alike.
        with mock.patch.object(transport._peers, "exchange", lambda offset: [offset] * 2):
            without_first = run_collective(transport, kind, "writing")
        return *whole, without_first, without_second

    assert [all(results) for results in zip(*run_ranks(work, 3), strict=True)] == [True, True, False, False]


class Notes(Model):
    def on_train_start(self):
        self.transport = type(runtime_of(self.trainer.strategy).comm.collectives)


def train(program, **options):
    model = programs.train(Notes(program), strategy=YaFSDPStrategy(shard_size=program.shard_size, **options))
    programs.assert_trained_as_alone(model, rank())
    return model.transport


@pytest.mark.parametrize(("ranks", "shard_size"), [(3, None), pytest.param(4, 2, marks=pytest.mark.slow)])
def test_ranks_that_are_late_in_turn_train_as_one_process(ranks, shard_size):
    def work():
        delays = iter(torch.randint(3, (10_000,), generator=torch.Generator().manual_seed(rank())).tolist())
        with programs.delayed(communication=lambda: time.sleep(next(delays) / 1000)):
            return train(Program(ranks=ranks, shard_size=shard_size, order="own", accumulation=2, frozen=(1,)))

    assert run_ranks(work, ranks) == [SharedMemoryCollectives] * ranks


def test_all_ranks_use_the_backend_if_one_cannot_share_or_is_told_not_to():
    obstacles = [(os, "memfd_create"), (socket, "send_fds"), (shared_memory, "map_arena")]

    def work():
        found = [train(Program(steps=1), transport="collectives")]
        for obstacle in obstacles:
            with ExitStack() as stack:
                if rank():
                    stack.enter_context(mock.patch.object(*obstacle, side_effect=PermissionError))
                found.append(train(Program(steps=1)))
        return found

    assert run_ranks(work) == [[DirectCollectives] * 4] * 2


def test_a_run_leaves_no_descriptor_mapping_or_file_behind():
    def traces():
        gc.collect()
        links = (os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
        return [line for line in (*links, *Path("/proc/self/maps").read_text().splitlines()) if "memfd:yafsdp" in line]

    class Looks(Model):
        def on_train_end(self):
            seen.extend([len(traces()), set(os.listdir("/dev/shm")) - files])

    def work():
        programs.train(Looks(Program(steps=1)))
        return seen, traces()

    seen, files = [], set(os.listdir("/dev/shm"))
    assert run_ranks(work, checked=False) == [([5, set()], [])] * 2


def test_a_peer_that_never_comes_times_out_and_then_fails_too():
    def work():
        transport = connect(timeout=0.3)
        shard = transport.allocate_source(16, torch.float32, CPU)
        if rank():
            dist.barrier()
        with pytest.raises(dist.DistNetworkError, match="stopped or timed out"):
            transport.all_gather(torch.empty(32), shard)
        if not rank():
            dist.barrier()

    run_ranks(work)


def resident(arena):
    return os.fstat(arena.descriptor).st_blocks * 512


def test_an_arena_takes_memory_only_for_live_tensors_and_reuses_their_places():
    arena, size = Arena(64 << 20), 10 << 20
    first, second = (arena.allocate(size, torch.uint8) for _ in range(2))
    view, place = first[5:].fill_(1), arena.offset_of(first)
    del first
    assert resident(arena) >= 2 * size
    del view
    assert resident(arena) < 1.5 * size
    third = arena.allocate(size // 4, torch.float32)
    assert arena.offset_of(third) == place and not third.any() and second.data_ptr() % mmap.PAGESIZE == 0
    with pytest.raises(torch.OutOfMemoryError, match='transport="collectives"'):
        arena.allocate(5 * size, torch.uint8)


def test_a_forked_worker_that_frees_its_copy_leaves_the_values_alone():
    tensor = Arena(1 << 20).allocate(100, torch.float32).fill_(3)
    if (worker := os.fork()) == 0:
        del tensor
        os._exit(0)
    os.waitpid(worker, 0)
    assert tensor.eq(3).all()
