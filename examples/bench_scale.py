"""What the engine costs the host as one rank of 8, 256 and 4,096, with Llama 2 70B and with ten times its layers.

Everything is real but the tensors, which are fake, the process group, which is torch's fake one, and the votes.

    python examples/bench_scale.py
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers the backend)

from arguments import positive
from lightning_yafsdp.comm import network
from lightning_yafsdp.comm.streams import Job, Streams, Wait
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


class InlineStreams(Streams):
    """As on CUDA, the caller's thread issues the collectives."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()

    def _submit(self, job: Job, work: Callable[[], None], after: Wait) -> None:
        work()

    def _wait(self, job: Job, reason: Wait) -> None:
        pass

    def close(self) -> None:
        pass


@contextmanager
def fake_cluster(ranks: int) -> Iterator[None]:
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    try:
        with (
            mock.patch.multiple(network, make_votes=Unanimous, make_streams=InlineStreams),
            FakeTensorMode(allow_non_fake_inputs=True),
        ):
            yield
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

    def close(self) -> None:
        self.engine.close(unshard=False)
        self.network.close(failed=False)


def measure(ranks: int, depth: int) -> tuple[float, float, int]:
    """CPU seconds for the set-up and for the second step, and that step's votes."""
    model = build(depth)
    with fake_cluster(ranks):
        start = time.process_time()
        rank = OneRank(model)
        set_up = time.process_time() - start
        rank.step()
        start, votes = time.process_time(), rank.engine.schedule.votes
        rank.step()
        figures = set_up, time.process_time() - start, rank.engine.schedule.votes - votes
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
        print(f"{ranks:8}{depth:8}{set_up:10.2f}{step:10.2f}{votes:8}", flush=True)


if __name__ == "__main__":
    main()
