"""Generated programs train as one process does on the whole batch. PROGRAMS=50 draws that many for each launch."""

import os
import random
import time

import pytest

import devices
import programs
import race_checker
from ranks import rank, run_ranks


def seeds(count):
    return range(int(os.environ.get("PROGRAMS", count)))


def check_all(ranks, count, *, own):
    def work():
        checker = None if devices.ON_GPU else race_checker.current()
        if checker:
            checker.guards_default_group = True
        for seed in seeds(count):
            program = programs.draw_program(seed, ranks, own=own)
            print(program)
            programs.check(program)
            devices.check()
            assert not checker or (checker.jobs_checked and checker.take_reports() == [])

    run_ranks(work, ranks)


@pytest.mark.slow
@pytest.mark.any_device
@pytest.mark.parametrize(("ranks", "count"), [(1, 4), (2, 8), (3, 3), (4, 2), (5, 1)])
def test_all_ranks_run_the_same_program(ranks, count):
    check_all(ranks, count, own=False)


@pytest.mark.slow
@pytest.mark.any_device
@pytest.mark.parametrize(("ranks", "count"), [(2, 8), (3, 3), (4, 2), (5, 1)])
def test_each_rank_runs_a_program_of_its_own(ranks, count):
    check_all(ranks, count, own=True)


@pytest.mark.any_device
@pytest.mark.parametrize("order", ["straight", pytest.param("own", marks=pytest.mark.slow)])
def test_small_layers_that_share_a_unit(order):
    program = programs.Program(hidden=(8, 20, 5, 12) * 4 + (3,), frozen=(2,), recomputed=5, order=order)
    run_ranks(lambda: programs.check(program))


def test_the_real_thread_under_random_delays():
    def work():
        draw = random.Random(rank())

        def pause():
            time.sleep(draw.choice([0, 0, 0, 0.001, 0.004]))

        delays = [{"communication": pause}, {"compute": pause}, {"communication": pause, "compute": pause}]
        for seed in seeds(4):
            with programs.delayed(**delays[seed % 3]):
                programs.check(programs.draw_program(1000 + seed, 2, own=seed % 2 == 1))

    run_ranks(work, 2, checked=False)
