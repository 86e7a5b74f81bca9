"""Measure what one rank of 8, 256 and 4,096 costs.

    python examples/bench_scale.py            # the engine's CPU time, with Llama 2 70B and with ten times its layers
    python examples/bench_scale.py --cluster  # bytes, sockets and store requests of set-up, save, load and failure

With --cluster, the simulation is also compared with real runs on 2, 8 and 16 ranks. See benchmark/cluster.py.

Without it, the tensors, the process group and the negotiations are fake, and everything else is real. The times are the
calling thread's CPU time in the model's Python code, autograd, the optimizer and the engine, without the operators.

This script measures internals, so it imports private modules of the package.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers the backend)

from arguments import positive
from benchmark import cluster
from lightning_yafsdp.cli.fake_comm import InlineStreams
from lightning_yafsdp.comm import context
from lightning_yafsdp.engine.engine import Engine
from lightning_yafsdp.options import Options, RunSettings
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.timeline.recorder import Recorder
from llama import Llama, next_token_loss

PRESET, BATCH_SHAPE = "llama2_70b", (1, 2048)


class TimedFakeMode(FakeTensorMode):
    """A FakeTensorMode with a CPU clock that excludes the operators, whose shape inference would dominate the times."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self._in_operators = 0.0

    def clock(self) -> float:
        return time.thread_time() - self._in_operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = self.clock()
        result = super().__torch_dispatch__(func, types, args, kwargs or {})
        self._in_operators = time.thread_time() - start
        return result


@contextmanager
def fake_cluster(ranks: int) -> Iterator[TimedFakeMode]:
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    try:
        with (
            mock.patch.object(context, "make_streams", lambda _: InlineStreams(Recorder())),
            TimedFakeMode() as mode,
        ):
            yield mode
    finally:
        dist.destroy_process_group()


def build(depth: int) -> Llama:
    with torch.device("meta"):
        return Llama(PRESET, depth)


class SimulatedRank:
    """One rank of the fake cluster. It builds and calls the engine as the strategy does under bf16-mixed."""

    def __init__(self, model: Llama, shard_size: int | None = None) -> None:
        mesh = Mesh(world_size=dist.get_world_size(), shard_size=shard_size or dist.get_world_size(), node_size=8)
        self.model = model
        self.comm = context.CommContext(mesh, device=torch.device("cpu"), backend="fake", timeout=timedelta(hours=1))
        self.engine = Engine(model, Options(), RunSettings(autocast_dtype=torch.bfloat16), self.comm)
        self.optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        self.engine.optimizer_hooks.register(self.optimizer)

    def step(self) -> None:
        tokens = torch.zeros(BATCH_SHAPE, dtype=torch.int64)
        with (
            self.engine.step_method(tokens, training=True, broadcast_buffers=True),
            torch.autocast("cpu", torch.bfloat16),
        ):
            loss = next_token_loss(self.model(tokens), tokens)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.engine.end_training_batch(more_to_come=True)

    def warm_up(self) -> None:
        """Run the steps in which the scheduler records the execution order of the layers."""
        self.step()
        self.step()

    def close(self) -> None:
        self.engine.close(unshard=False)
        self.comm.close(failed=False)


def measure(ranks: int, depth: int) -> tuple[float, float, int]:
    """Return the CPU seconds of the set-up and of a steady-state step, and the number of negotiations in that step."""
    model = build(depth)
    with fake_cluster(ranks) as mode:
        start = mode.clock()
        rank = SimulatedRank(model)
        set_up = mode.clock() - start
        rank.warm_up()
        start, negotiations = mode.clock(), rank.engine.scheduler.negotiations
        rank.step()
        figures = set_up, mode.clock() - start, rank.engine.scheduler.negotiations - negotiations
        rank.close()
    return figures


def print_cluster_costs() -> None:
    print("Each cell is for the median rank, the highest rank other than 0, and rank 0.")
    print("| ranks | | phase | bytes received | sockets | store requests |", "| --- " * 6 + "|", sep="\n")
    runs = [(size, run) for size in (2, 8, 16) for run in (cluster.real, cluster.simulated)]
    for size, run in [*runs, (256, cluster.simulated), (4096, cluster.simulated)]:
        for phase, costs in zip(cluster.PHASES, zip(*run(size), strict=True), strict=True):
            cells = [f"{statistics.median_low(c[1:]):,} / {max(c[1:]):,} / {c[0]:,}" for c in zip(*costs, strict=True)]
            print(f"| {size:,} | {run.__name__} | {phase} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--layers", type=positive, default=80, help="layers in the model; the last row has ten times as many"
    )
    parser.add_argument("--cluster", action="store_true", help="count the costs of what surrounds the steps")
    args = parser.parse_args()
    if args.cluster:
        print_cluster_costs()
        return
    layers = args.layers
    measure(8, 1)  # The first run triggers torch's lazy imports, so it is not reported.
    print(f"{'ranks':>8}{'layers':>8}{'set-up s':>10}{'step s':>10}{'negotiations':>14}")
    for ranks, depth in ((8, layers), (256, layers), (4096, layers), (4096, 10 * layers)):
        set_up, step, negotiations = measure(ranks, depth)
        print(f"{ranks:8}{depth:8}{set_up:10.3f}{step:10.3f}{negotiations:14}", flush=True)


if __name__ == "__main__":
    main()
