"""The timeline model: what the recorder counts, and how a trace is played."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from lightning_yafsdp.timeline import hardware
from lightning_yafsdp.timeline.hardware import Cluster, Gpu
from lightning_yafsdp.timeline.recorder import Recorder
from lightning_yafsdp.timeline.replay import predict
from lightning_yafsdp.timeline.trace import Collective, HostWait, Negotiation, Operator, RecordEvent, StepEnd, WaitEvent

# The rates are so low that latencies vanish. A kernel of n bytes takes n seconds.
GPU = Gpu(flops={"16-bit": 10, "attention": 5, "fp32": 1}, memory=1, nvlink=1, network=1)
CLUSTER = Cluster(gpu=GPU, network=0.5, node_size=2, host_time_per_operator=0)


def recorded(function, *shapes):
    with FakeTensorMode():
        tensors = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
        with Recorder() as recorder:
            function(*tensors)
    return recorder.trace


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(3, 5, 8), (16, 8), (16,)]),
        (torch.matmul, [(3, 5, 8), (3, 8, 4)]),
        (F.conv2d, [(2, 3, 9, 9), (4, 3, 3, 3)]),
    ],
)
def test_flops_are_those_that_torch_counts(function, shapes):
    def step(*tensors):
        function(*tensors).sum().backward()

    with FlopCounterMode(display=False) as counter:
        step(*(torch.zeros(shape, requires_grad=True) for shape in shapes))
    assert sum(entry.flops for entry in recorded(step, *shapes)) == counter.get_total_flops()


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_has_seven_products_and_a_causal_mask_halves_them(is_causal):
    def step(*tensors):
        F.scaled_dot_product_attention(*tensors, is_causal=is_causal).sum().backward()

    flops = sum(entry.flops for entry in recorded(step, *[(1, 2, 32, 8)] * 3) if entry.arithmetic == "attention")
    assert flops == 7 * (2 * 2 * 32 * 32 * 8) // (1 + is_causal)


@pytest.mark.parametrize(
    ("function", "elements"),
    [
        (lambda a, b: a.t()[1:].unsqueeze(0), 0),
        (lambda a, b: a * b, 100 + 10 + 100),
        (lambda a, b: a.detach().add_(b.expand(10, 10)), 100 + 10 + 100),
        (lambda a, b: a.detach().copy_(b), 10 + 100),
        (lambda a, b: torch.zeros_like(a), 100),
    ],
)
def test_bytes_are_those_read_and_written(function, elements):
    assert sum(entry.bytes for entry in recorded(function, (10, 10), (10,))) == 2 * elements


def kernel(seconds, stream=0):
    return Operator(stream, "kernel", seconds)


def collective(seconds, stream=1, ranks=range(2)):
    return Collective(stream, "all-gather", 2 * seconds, ranks)


def wait(stream, other):
    return RecordEvent(other, 0), WaitEvent(stream, 0)


@pytest.mark.parametrize(
    ("trace", "step", "exposed"),
    [
        ([Operator(0, "mm", 1, 30), Operator(0, "mm", 4, 30)], 7, 0),
        ([collective(2), kernel(3), *wait(0, 1), kernel(1)], 4, 0),
        ([collective(5), kernel(3), *wait(0, 1), kernel(1)], 6, 2),
        ([kernel(3), *wait(1, 0), collective(2), *wait(0, 1)], 5, 2),
        ([collective(2), collective(3, 2), *wait(0, 2)], 5, 5),
        ([collective(2), collective(1, 2, range(0, 4, 2)), *wait(0, 2)], 4, 4),
        ([kernel(2, 1), kernel(3), *wait(0, 1)], 5, 0),
    ],
    ids=["roofline", "hidden", "partly hidden", "in turn", "one link", "two links", "shared memory bandwidth"],
)
def test_a_trace_takes_the_time_worked_out_by_hand(trace, step, exposed):
    prediction = predict([kernel(9), StepEnd(), *trace, StepEnd()], CLUSTER)
    assert (prediction.step, prediction.exposed_communication) == pytest.approx((step, exposed), abs=1e-3)


def test_the_host_counts_only_where_it_is_behind_the_device():
    slow_host, views = replace(CLUSTER, host_time_per_operator=1), [kernel(0)] * 5
    assert predict([*views, kernel(10), StepEnd()], slow_host).step == pytest.approx(16)
    assert predict([kernel(10), *views, StepEnd()], slow_host).step == pytest.approx(11)
    assert predict([kernel(10), HostWait(), *views, StepEnd()], slow_host).step == pytest.approx(16)
    assert predict([Negotiation(64), StepEnd()], CLUSTER).step == pytest.approx(6 * hardware.NEGOTIATION_ROUND)


def test_a_ring_over_whole_nodes_has_their_bandwidth_and_replica_groups_share_it():
    def seconds(kind, ranks):
        return CLUSTER.collective_time(Collective(1, kind, 12, ranks))

    assert seconds("all-gather", range(4)) == pytest.approx(9 / 0.5, abs=1e-3)
    assert seconds("all-to-all", range(4)) == pytest.approx(6 / 0.25, abs=1e-3)  # Half of its bytes leave the node.
    assert seconds("all-reduce", range(0, 6, 2)) == pytest.approx(2 * 8 / 0.25, abs=1e-3)
