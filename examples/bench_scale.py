"""What the engine costs the host as one rank of 8, 256 and 4,096, with Llama 2 70B and with ten times its layers.

Everything is real but the tensors, which are fake, the process group, which is torch's fake one, and the votes.
Times are the calling thread's CPU time: the model's Python, autograd, the optimizer and the engine, without operators.

    python examples/bench_scale.py
"""

import argparse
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
from lightning_yafsdp.cli.plan.solo import InlineStreams
from lightning_yafsdp.comm import network
from lightning_yafsdp.comm.votes import Tally
from lightning_yafsdp.engine.engine import Engine, Settings
from lightning_yafsdp.plan.groups import ShardGroups
from llama import Llama, next_token_loss

PRESET, BATCH_SHAPE = "llama2_70b", (1, 2048)


class Unanimous:
    """Stands in for the votes: all ranks want what this one wants."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        pass

    def cast(self, own: Tally) -> Tally:
        return own


class Fakes(FakeTensorMode):
    """Has a clock that stands still while torch works out an operator's shapes, which would drown all else."""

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
def fake_cluster(ranks: int) -> Iterator[Fakes]:
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    try:
        with (
            mock.patch.multiple(network, make_votes=Unanimous, make_streams=lambda _: InlineStreams()),
            Fakes() as fakes,
        ):
            yield fakes
    finally:
        dist.destroy_process_group()


def build(depth: int) -> Llama:
    with torch.device("meta"):
        return Llama(PRESET, depth)


class OneRank:
    """Sets up as the strategy does, under bf16-mixed."""

    def __init__(self, model: Llama, shard_size: int | None = None) -> None:
        groups = ShardGroups(world_size=dist.get_world_size(), shard_size=shard_size or dist.get_world_size())
        self.model = model
        self.network = network.Network(groups, device=torch.device("cpu"), backend="fake", timeout=timedelta(hours=1))
        self.engine = Engine(model, Settings(autocast_dtype=torch.bfloat16), self.network)
        self.optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        self.engine.updates.follow(self.optimizer)

    def step(self) -> None:
        tokens = torch.zeros(BATCH_SHAPE, dtype=torch.int64)
        with self.engine.step(tokens, training=True, share_buffers=True), torch.autocast("cpu", torch.bfloat16):
            loss = next_token_loss(self.model(tokens), tokens)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.engine.end_training_batch(more_to_come=True)

    def warm_up(self) -> None:
        """The schedule learns the order of the layers."""
        self.step()
        self.step()

    def close(self) -> None:
        self.engine.close(unshard=False)
        self.network.close(failed=False)


def measure(ranks: int, depth: int) -> tuple[float, float, int]:
    """CPU seconds for the set-up and for a steady step, and that step's votes."""
    model = build(depth)
    with fake_cluster(ranks) as fakes:
        start = fakes.clock()
        rank = OneRank(model)
        set_up = fakes.clock() - start
        rank.warm_up()
        start, votes = fakes.clock(), rank.engine.schedule.votes
        rank.step()
        figures = set_up, fakes.clock() - start, rank.engine.schedule.votes - votes
        rank.close()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=positive, default=80, help="the last row has ten times as many")
    layers = parser.parse_args().layers
    measure(8, 1)  # torch imports much at first use.
    print(f"{'ranks':>8}{'layers':>8}{'set-up s':>10}{'step s':>10}{'votes':>8}")
    for ranks, depth in ((8, layers), (256, layers), (4096, layers), (4096, 10 * layers)):
        set_up, step, votes = measure(ranks, depth)
        print(f"{ranks:8}{depth:8}{set_up:10.3f}{step:10.3f}{votes:8}", flush=True)


if __name__ == "__main__":
    main()
