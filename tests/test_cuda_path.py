"""What only a GPU would run, forced onto the CPU."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import programs
import race_checker
from gpu import scenarios
from lightning_yafsdp.comm import cuda, network
from lightning_yafsdp.comm.collectives import NativeCollectives
from lightning_yafsdp.comm.streams import Wait
from lightning_yafsdp.engine import sharding
from programs import Model, Program
from ranks import rank, run_ranks

CPU = torch.device("cpu")


def native_collectives():
    return mock.patch.object(network, "collectives_for", lambda *_: NativeCollectives)


class FakeStream:
    """Knows which kernels are sure to have run before its next one."""

    def __init__(self, device=None, priority=0):
        self.priority, self.before = priority, frozenset()

    def launch(self, kernel):
        self.before |= {kernel}

    def record_event(self):
        return SimpleNamespace(before=self.before, query=lambda: False)

    def wait_event(self, event):
        self.before |= event.before

    def wait_stream(self, other):
        self.before |= other.before


class FakeCuda(threading.local):
    """As in CUDA, each thread has a current stream of its own, and starts on the default one."""

    Stream = FakeStream

    def __init__(self, default):
        self.current = default

    def current_stream(self, device=None):
        return self.current

    def set_device(self, device):
        pass

    @contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous


@contextmanager
def fake_cuda():
    fake = FakeCuda(FakeStream())
    with mock.patch.object(cuda, "torch", SimpleNamespace(cuda=fake)):
        yield fake


class BackwardElsewhere(Model):
    def backward(self, loss):
        def run():
            with race_checker.current().watching():
                loss.backward()

        with ThreadPoolExecutor(1) as thread:
            thread.submit(run).result()


class EvaluatesInInferenceMode(Model):
    def on_train_start(self):
        self.validation_losses.clear()  # those of the sanity check

    def validation_step(self, batch):
        assert torch.is_inference_mode_enabled()
        super().validation_step(batch)


def nccls_flavour_of_the_collectives():
    with native_collectives():
        for seed in range(2):
            programs.check(programs.draw_program(seed, 2, own=seed % 2 == 1))


def backward_on_another_thread():
    for seed in range(4, 6):
        model = programs.train(BackwardElsewhere(programs.draw_program(seed, 2, own=seed % 2 == 1)))
        programs.assert_trained_as_alone(model, rank())


def evaluation_under_inference_mode():
    """Lightning uses that mode in `validate`, but not on gloo. A user may also turn it on in a fit."""
    model = EvaluatesInInferenceMode(Program(order="own", validates=True, direct=True))
    batches = programs.loader(model.program, [-1], rank())
    expected = model.loss(model.program.data(-1, rank()), -1, rank()).detach()
    with mock.patch("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False):
        programs.make_trainer(model.program).validate(model, batches, verbose=False)
    torch.testing.assert_close(model.validation_losses, [expected])
    model.validation_step = torch.inference_mode()(model.validation_step)
    programs.assert_trained_as_alone(programs.train(model, num_sanity_val_steps=1), rank())


def the_engine_on_cuda_streams():
    """There a job runs on the caller's thread, under whatever autocast and grad mode the caller is in."""
    machine = scenarios.Machine(accelerator="cpu", backend="gloo", ranks=2, one_device=False, programs=2)
    with fake_cuda(), native_collectives(), mock.patch.object(network, "make_streams", cuda.CudaStreams):
        scenarios.parity(machine, {})
        scenarios.mixed_precision(machine, {})


def one_flat_tensor_on_the_device_at_a_time():
    model = Model(Program(steps=1))
    allocate, wholes, counts = sharding.allocate, [], []

    def counting(count, dtype, device):
        tensor = allocate(count, dtype, device)
        wholes.append(weakref.ref(tensor))
        counts.append(sum(each().nbytes for each in wholes if each() is not None))
        return tensor

    def move(*_):
        assert all(hasattr(param, "piece") for param in model.parameters()), "The whole model went to the device."
        plans.append(model.trainer.strategy._engine.plan)

    plans = []
    with mock.patch.object(sharding, "allocate", counting), mock.patch.object(model, "to", move):
        programs.train(model)
    flats = list(plans[0].flats())
    assert max(counts) <= 8 * (sum(flat.chunk for flat in flats) + max(flat.numel for flat in flats))


FORCED = [
    nccls_flavour_of_the_collectives,
    backward_on_another_thread,
    evaluation_under_inference_mode,
    the_engine_on_cuda_streams,
    one_flat_tensor_on_the_device_at_a_time,
]


@pytest.mark.parametrize("check", FORCED, ids=lambda check: check.__name__)
def test_forced_onto_the_cpu(check):
    run_ranks(check, 2)


def test_native_collectives_between_groups():
    def work():
        with native_collectives():
            programs.check(replace(programs.draw_program(0, 4, own=True), shard_size=2, accumulation=2))

    run_ranks(work, 4)


def test_training_needs_only_torch_and_lightning():
    """It runs the GPU tests' own launches, with each rank as a node of its own, as on a machine with one GPU."""
    machine = scenarios.Machine(accelerator="cpu", backend="gloo", ranks=2, one_device=True, programs=1)
    result = scenarios.launch(machine, scenarios.SCENARIOS, without=["hydra", "omegaconf", "zlib_ng", "hypothesis"])
    assert result.returncode == 0, result.stderr


def submit(fake, streams, name):
    return streams.submit(name, lambda: fake.current.launch(name), after=Wait.WEIGHT_BUFFER_FREE)


def test_a_job_follows_earlier_kernels_and_holds_up_only_who_waits_for_it():
    with fake_cuda() as fake:
        streams, compute = cuda.CudaStreams(CPU), fake.current
        compute.launch("optimizer")
        first = submit(fake, streams, "first")
        compute.launch("layer")
        second = submit(fake, streams, "second")
        assert first.event.before == {"optimizer", "first"}
        assert second.event.before == {"optimizer", "first", "layer", "second"}
        assert compute.before == {"optimizer", "layer"}
        streams.wait(first, Wait.GATHERED)
        assert compute.before == {"optimizer", "layer", "first"}
        streams.close()
        assert "second" in compute.before


def test_a_stream_of_another_thread_waits_and_is_waited_for():
    with fake_cuda() as fake:
        streams, side = cuda.CudaStreams(CPU), FakeStream()
        gather = submit(fake, streams, "gather")

        def backward():
            with fake.stream(side):
                streams.wait(gather, Wait.GATHERED)
                side.launch("backward")

        with ThreadPoolExecutor(1) as thread:
            thread.submit(backward).result()
        assert "gather" in side.before
        assert "gather" not in fake.current.before
        assert "backward" in submit(fake, streams, "next").event.before


def test_the_callers_dispatch_modes_do_not_see_a_job():
    matrix = torch.ones(2, 2)
    with fake_cuda(), FlopCounterMode(display=False) as counter:
        cuda.CudaStreams(CPU).submit("job", lambda: matrix @ matrix, after=Wait.GRADIENT_WRITTEN)
        assert counter.get_total_flops() == 0
        matrix.mm(matrix)
        assert counter.get_total_flops() > 0


def test_the_oldest_unfinished_job_is_known():
    with fake_cuda() as fake:
        streams = cuda.CudaStreams(CPU)
        for job in [submit(fake, streams, name) for name in "abc"]:
            assert streams.unfinished() is job
            job.event.query = lambda: True
        assert streams.unfinished() is None


def test_groups_are_aborted_in_one_bracket():
    calls = mock.Mock()
    calls.first._get_backend = lambda _: SimpleNamespace(_group_start=calls.start, _group_end=calls.end)
    cuda.abort([calls.first, calls.second])
    assert [name for name, *_ in calls.mock_calls] == ["start", "first.abort", "second.abort", "end"]
