"""Runs the engine as one rank of thousands, with the shape of Llama 2 70B. Work is counted instead of timed."""

import sys
from collections import Counter
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from statistics import median
from unittest import mock

import pytest

import lightning_yafsdp
from bench_scale import SimulatedRank, build, fake_cluster
from benchmark import cluster
from lightning_yafsdp.checkpoint.open_files import OpenFiles
from lightning_yafsdp.comm.collectives import NativeCollectives

PACKAGE = str(Path(lightning_yafsdp.__file__).parent)


@contextmanager
def counting_lines(counts, key):
    """Count the executed lines of this package. A line in a loop counts once per iteration."""

    def count(frame, event, _):
        counts[key] += 1
        return count

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: count if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        yield
    finally:
        sys.settrace(before)


@cache
def work(ranks, depth):
    counts, model = Counter(), build(depth)
    with fake_cluster(ranks):
        with counting_lines(counts, "set-up lines"):
            rank = SimulatedRank(model)
        assert type(rank.comm.collectives) is NativeCollectives
        rank.warm_up()
        spy = mock.Mock(wraps=rank.comm.collectives)
        negotiations = rank.engine.scheduler.negotiations
        with mock.patch.object(rank.comm, "collectives", spy), counting_lines(counts, "step lines"):
            rank.step()
        counts.update(negotiations=rank.engine.scheduler.negotiations - negotiations)
        counts.update(all_gathers=spy.all_gather.call_count, reduce_scatters=spy.reduce_scatter.call_count)
        rank.close()
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [256, 4096])
def test_work_does_not_grow_with_the_ranks(ranks):
    few, many = work(8, 2), work(ranks, 2)
    assert many.keys() == few.keys() and all(few.values())
    assert all(many[key] <= 1.02 * few[key] for key in few), (few, many)


@pytest.mark.slow
def test_work_grows_only_in_proportion_with_the_layers():
    """The sixth pair of layers adds as much work as the second pair."""
    two, four, twelve = (work(4096, depth) for depth in (2, 4, 12))
    assert twelve["negotiations"] == four["negotiations"]
    for key in ("set-up lines", "step lines", "all_gathers", "reduce_scatters"):
        assert twelve[key] - four[key] == pytest.approx(4 * (four[key] - two[key]), rel=0.05), key


def test_simulated_ranks_cost_what_real_ones_do():
    for real, simulated in zip(cluster.real(8), cluster.simulated(8), strict=True):
        assert real[:3] == [pytest.approx(cost, rel=0.02) for cost in simulated[:3]]


@pytest.mark.slow
def test_a_rank_among_many_pays_about_what_one_among_few_does(monkeypatch):
    def read_into(files, name, position, into, original=OpenFiles.read_into):
        index_reads.extend([len(into)] * (name == ".metadata"))
        original(files, name, position, into)

    few, index_reads = cluster.simulated(16), []
    monkeypatch.setattr(OpenFiles, "read_into", read_into)
    many = cluster.simulated(256)
    for phase in (1, 2):  # the save and the load
        assert median(rank[phase].received for rank in many) < 1.1 * median(rank[phase].received for rank in few)
    assert max(rank[0].sockets for rank in many) == 4 * 8
    assert max(rank[3].requests for rank in many) < 2 * max(rank[3].requests for rank in few)
    assert sum(size > 100 for size in index_reads) == 1  # Only rank 0 reads more than the fingerprint.
