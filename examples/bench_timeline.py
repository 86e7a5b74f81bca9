"""Predict the step times of YaFSDP and of FSDP2 on GPU clusters. Nothing here is measured on a GPU.

    python examples/bench_timeline.py                    # all settings, in about 20 minutes
    python examples/bench_timeline.py --only one-node    # those whose name contains this

Both run the example Llama at full size on fake tensors, with bf16 weights and fp32 shards. FSDP2 is recorded with
several of its settings, and the fastest may then use as much memory as YaFSDP. docs/predictions.md explains the model.

This script measures internals, so it imports private modules of the package.
"""

import argparse
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import fsdp

from arguments import positive
from benchmark import fsdp2_trace
from benchmark.fsdp2_trace import Fsdp2Recorder, Fsdp2Settings
from lightning_yafsdp.cli import dry_run
from lightning_yafsdp.cli.models import ModelSpec
from lightning_yafsdp.engine import direct_grad
from lightning_yafsdp.plan import layout
from lightning_yafsdp.plan.budget import MemoryPlan
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.timeline.hardware import GPUS, Cluster
from lightning_yafsdp.timeline.recorder import Recorder
from lightning_yafsdp.timeline.replay import predict
from lightning_yafsdp.timeline.trace import Collective, Operator, StepEnd, Trace
from llama import Llama, Shape, next_token_loss, shape_of


@dataclass(frozen=True)
class Run:
    """What a trace depends on."""

    shape: Shape
    ranks: int
    batch_shape: tuple[int, int] = (1, 2048)
    recomputed: int | Literal["selective"] = 0
    shard_size: int | None = None
    reduce_dtype: torch.dtype | None = None

    @property
    def mesh(self) -> Mesh:
        return Mesh(world_size=self.ranks, shard_size=self.shard_size or self.ranks, node_size=8)


class Recording(NamedTuple):
    trace: Trace
    peak: int  # bytes
    activations: int = 0  # the bytes that recomputing one layer saves


def cluster(gpu: str, network: float | None = None) -> Cluster:
    return Cluster(gpu=GPUS[gpu], network=network or GPUS[gpu].network)


LLAMA3_8B, LLAMA3_70B = Run(shape_of("llama3_8b"), 64), Run(shape_of("llama3_70b"), 256, recomputed=20)
# Each with the seconds per step that Yandex reports for their own implementation.
YANDEX = {
    "yandex-llama3-8b": (LLAMA3_8B, 0.97),
    "yandex-llama2-13b": (Run(shape_of("llama2_13b"), 128), 1.55),
    "yandex-llama2-34b": (Run(shape_of("llama2_34b"), 256), 3.51),
    "yandex-llama2-70b": (Run(shape_of("llama2_70b"), 256, recomputed=16), 6.97),
    "yandex-llama3-70b": (LLAMA3_70B, 7.17),
}
SETTINGS = {name: (run, cluster("A100")) for name, (run, _) in YANDEX.items()} | {
    "one-node-a100": (replace(LLAMA3_8B, ranks=8), cluster("A100")),
    "one-node-h100": (replace(LLAMA3_8B, ranks=8), cluster("H100")),
    "8192-tokens-a100": (replace(LLAMA3_8B, batch_shape=(1, 8192), recomputed=8), cluster("A100")),
    "8192-tokens-h100": (replace(LLAMA3_8B, batch_shape=(1, 8192), recomputed=8), cluster("H100")),
    "slow-network-a100": (LLAMA3_8B, cluster("A100", 100e9)),
    "slow-network-h100": (LLAMA3_8B, cluster("H100", 100e9)),
    "slow-network-70b-a100": (LLAMA3_70B, cluster("A100", 100e9)),
    "slow-network-bf16-reduce-a100": (replace(LLAMA3_8B, reduce_dtype=torch.bfloat16), cluster("A100", 100e9)),
    "hybrid-a100": (replace(LLAMA3_8B, shard_size=8), cluster("A100")),
    "hybrid-h100": (replace(LLAMA3_8B, shard_size=8), cluster("H100")),
    "hybrid-slow-network-h100": (replace(LLAMA3_8B, shard_size=8), cluster("H100", 100e9)),
}
# torchtitan reports this for FSDP2, on H100s whose memory has 2.4 TB/s.
TORCHTITAN = Run(shape_of("llama3_8b"), 8, (2, 8192), "selective")
TORCHTITAN_CLUSTER, TORCHTITAN_TOKENS = replace(cluster("H100"), gpu=replace(GPUS["H100"], memory=2.4e12)), 5762
FSDP2_SETTINGS = Fsdp2Settings(shards_ends=False), *(Fsdp2Settings(shards_ends=True, input_buffers=n) for n in (1, 2))


def model_spec(model: Llama) -> ModelSpec:
    return ModelSpec(model, lambda tokens: next_token_loss(model(tokens), tokens))


def dry_run_config(run: Run) -> dry_run.DryRunConfig:
    dtypes: dict[str, Any] = {"precision": "32-true", "param_dtype": torch.bfloat16, "reduce_dtype": run.reduce_dtype}
    return dry_run.DryRunConfig(mesh=run.mesh, batch_shape=run.batch_shape, optimizer="adamw-fused", **dtypes)


@functools.cache
def record_yafsdp(run: Run) -> Recording:
    assert isinstance(run.recomputed, int)
    with torch.device("meta"):
        measured, recorded = (model_spec(Llama(run.shape)) for _ in range(2))
    config, recorder = dry_run_config(run), Recorder()
    dry_run.record_steps(recorded, config, MemoryPlan(recomputed=run.recomputed, kept=0), recorder)
    profile = dry_run.dry_run(measured, config).profile
    return Recording(recorder.trace, profile.peak(run.recomputed, 0), profile.passes[0] - profile.passes[1])


@contextmanager
def fsdp2_model(run: Run, settings: Fsdp2Settings, recorder: Recorder, *, fake: bool) -> Iterator[Llama]:
    policy = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=run.reduce_dtype or torch.float32)
    with (
        fsdp2_trace.fake_device_mesh(run.mesh) as mesh,
        fsdp2_trace.recorded_streams(recorder),
        FakeTensorMode(allow_non_fake_inputs=True) if fake else torch.device("cpu"),
    ):
        model = Llama(run.shape)
        fsdp2_trace.recompute(model, run.recomputed)
        fsdp2_trace.shard(model, mesh, policy, settings)
        yield model


@functools.cache
def record_fsdp2(run: Run, settings: Fsdp2Settings) -> Recording:
    recorder = Fsdp2Recorder()
    with fsdp2_model(run, settings, recorder, fake=True) as model:
        step = fsdp2_trace.make_step(model, run.batch_shape, on_local_shards=True)
        with recorder, recorder.counting_memory(model):
            for _ in range(2):
                step()
                recorder.trace.append(StepEnd())
    return Recording(recorder.trace, recorder.peak)


def record_fsdp2_within(ours: Recording, run: Run, settings: Fsdp2Settings) -> Recording:
    """Where FSDP2 needs less memory than YaFSDP, it spends the difference: first on recomputing fewer layers, and then
    on not resharding some."""
    assert isinstance(run.recomputed, int)
    spare = max(0, ours.peak - record_fsdp2(run, settings).peak)
    fewer = min(run.recomputed, spare // max(1, ours.activations))
    layer_bytes = 2 * (replace(run.shape, depth=1).parameter_count - replace(run.shape, depth=0).parameter_count)
    kept = (spare - fewer * ours.activations) // layer_bytes
    return record_fsdp2(replace(run, recomputed=run.recomputed - fewer), replace(settings, kept=kept))


def measure_host_times() -> dict[str, float]:
    """Return the host's seconds per operator, from real steps of a Llama that is so narrow that its kernels take no
    longer on this CPU than a launch takes on a GPU."""
    shape = Shape(vocabulary=64, width=16, hidden=16, depth=16, heads=2, kv_heads=1)
    run, ours, theirs = Run(shape, 8, (1, 2)), Recorder(), Fsdp2Recorder()
    torch.set_num_threads(1)
    with mock.patch.object(direct_grad, "MIN_NUMEL", 0), mock.patch.object(layout, "MIN_UNIT_NUMEL", 1):
        spec, config = model_spec(Llama(shape)), dry_run_config(run)
        engine, optimizer = dry_run.make_engine(spec.module, config, ours)
        times = {"yafsdp": time_per_operator(lambda: dry_run.train_step(engine, spec, optimizer, config), ours)}
        engine.close(unshard=False)
    with fsdp2_model(run, FSDP2_SETTINGS[-1], theirs, fake=False) as model:
        step = fsdp2_trace.make_step(model, run.batch_shape, on_local_shards=False)
        return times | {"fsdp2": time_per_operator(step, theirs)}


def time_per_operator(step: Callable[[], None], recorder: Recorder) -> float:
    times = []
    for _ in range(10):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    first = len(recorder.trace)
    with recorder:
        step()
    return min(times) / sum(isinstance(entry, Operator | Collective) for entry in recorder.trace[first:])


def compare(run: Run, on: Cluster, host_times: dict[str, float]) -> str:
    def predicted(name: str, recording: Recording) -> tuple[float, float, float]:
        prediction = predict(recording.trace, replace(on, host_time_per_operator=host_times[name]))
        return prediction.step, prediction.exposed_communication, recording.peak / 1e9

    ours = predicted("yafsdp", record_yafsdp(run))
    best = min(FSDP2_SETTINGS, key=lambda settings: predicted("fsdp2", record_fsdp2(run, settings)))
    theirs = predicted("fsdp2", record_fsdp2_within(record_yafsdp(run), run, best))
    columns = "".join(f"{step:10.3f}{exposed:9.3f}{peak:7.1f}" for step, exposed, peak in (ours, theirs))
    return f"{columns}{ours[0] / theirs[0]:8.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="TEXT", help="only the settings whose name contains this")
    parser.add_argument("--layers", type=positive, help="cut each model to this many layers, for a quick look")
    args = parser.parse_args()
    settings = {name: setting for name, setting in SETTINGS.items() if args.only in name}
    if not settings and args.only not in "torchtitan":
        parser.error(f"No setting's name contains {args.only!r}. They are: torchtitan, {', '.join(SETTINGS)}.")
    if not fsdp2_trace.IS_SUPPORTED:
        parser.error(f"The FSDP2 of torch {torch.__version__} lacks a setting that this compares. Install torch 2.13.")

    def cut(run: Run) -> Run:
        recomputed = run.recomputed if run.recomputed == "selective" else min(run.recomputed, args.layers or 1000)
        return replace(run, shape=shape_of(run.shape, args.layers), recomputed=recomputed)

    host_times = measure_host_times()
    print("Measured host time per operator:", ", ".join(f"{name} {s * 1e6:.1f} us" for name, s in host_times.items()))
    print(
        f"\n{'Predicted':30}{'YaFSDP s':>10}{'exposed':>9}{'GB':>7}{'FSDP2 s':>10}{'exposed':>9}{'GB':>7}{'ratio':>8}"
    )
    for name, (run, on) in settings.items():
        print(f"{name:30}{compare(cut(run), on, host_times)}", flush=True)

    print(f"\n{'Predicted / reported step time':30}")
    if args.only in "torchtitan":
        on = replace(TORCHTITAN_CLUSTER, host_time_per_operator=host_times["fsdp2"])
        step = predict(record_fsdp2(cut(TORCHTITAN), FSDP2_SETTINGS[1]).trace, on).step
        print(f"{'torchtitan':30}{step / (2 * 8192 / TORCHTITAN_TOKENS):10.2f}")
    for name, (run, seconds) in YANDEX.items():
        if name in settings:
            clusters = (
                replace(cluster("A100", n * 1e9), host_time_per_operator=host_times["yafsdp"]) for n in (200, 100)
            )
            fast, slow = (predict(record_yafsdp(cut(run)).trace, on).step / seconds for on in clusters)
            print(f"{name:30}{fast:10.2f} at 200 GB/s per node, {slow:.2f} at 100 GB/s")


if __name__ == "__main__":
    main()
