"""The traces that the timeline model gets from the real engine and from FSDP2, with a few layers of Llama 3 8B."""

from contextlib import redirect_stdout
from dataclasses import replace

import pytest

import bench_timeline
from bench_timeline import FSDP2_SETTINGS, LLAMA3_8B, cluster, record_fsdp2, record_yafsdp
from benchmark import fsdp2_trace
from lightning_yafsdp.timeline.replay import predict
from lightning_yafsdp.timeline.trace import Collective, Negotiation, Operator, StepEnd
from llama import shape_of
from ranks import run_ranks

needs_fsdp2 = pytest.mark.skipif(not fsdp2_trace.IS_SUPPORTED, reason="This torch has an older FSDP2.")

RUN = replace(LLAMA3_8B, shape=shape_of("llama3_8b", 3), ranks=16)


def last_step(trace):
    *_, start, end = (index for index, entry in enumerate(trace) if isinstance(entry, StepEnd))
    return trace[start + 1 : end]


def alone(work):
    """FSDP2's fake process group must not be made in the process that forks the other tests' ranks."""
    return run_ranks(work, 1, checked=False)[0]


@pytest.mark.slow
@needs_fsdp2
def test_both_traces_have_the_same_products_and_reduce_every_gradient():
    traces = alone(lambda: [record_yafsdp(RUN).trace, record_fsdp2(RUN, FSDP2_SETTINGS[1]).trace])
    ours, theirs = map(last_step, traces)
    flops = [sum(entry.flops for entry in step if isinstance(entry, Operator)) for step in (ours, theirs)]
    assert flops[0] == flops[1] > 6 * 2048 * (RUN.shape.parameter_count - 128256 * 4096 - 7 * 4096)
    for step in (ours, theirs):
        reduced = sum(entry.bytes for entry in step if isinstance(entry, Collective) and entry.kind == "reduce-scatter")
        assert reduced == pytest.approx(4 * RUN.shape.parameter_count, rel=1e-3)
    assert sum(isinstance(entry, Negotiation) for entry in ours) == 4
    on_fast, on_slow = (predict(traces[0], cluster("A100", network)) for network in (200e9, 20e9))
    longer = on_slow.exposed_communication - on_fast.exposed_communication
    assert on_slow.step - on_fast.step == pytest.approx(longer) and longer > 0


def test_hybrid_sharding_has_an_all_to_all_in_the_node_and_an_all_reduce_on_another_stream():
    step = last_step(record_yafsdp(replace(RUN, shape=shape_of("tiny", 2), shard_size=8)).trace)
    kinds = {(entry.kind, entry.stream, entry.ranks) for entry in step if isinstance(entry, Collective)}
    within_node = {(kind, 1, range(8)) for kind in ("all-gather", "all-to-all", "reduce-scatter")}
    assert kinds == within_node | {("all-reduce", 2, range(0, 16, 8))}


@pytest.mark.slow
@needs_fsdp2
def test_the_script_prints_a_row_that_it_calls_predicted(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["bench_timeline.py", "--only", "yandex-llama3-8b", "--layers", "2"])

    def work():
        with (tmp_path / "output").open("w") as output, redirect_stdout(output):
            bench_timeline.main()

    alone(work)
    _, predicted, error = (tmp_path / "output").read_text().split("\n\n")
    assert predicted.startswith("Predicted") and error.startswith("Predicted / reported")
    ours, _, _, theirs, _, _, ratio = map(float, predicted.splitlines()[1].split()[1:])
    assert ratio == pytest.approx(ours / theirs, rel=0.02)
