"""Measure peak memory and step time as `memory_budget` grows, for three Llama shapes on two CPU ranks (Linux only).

    python examples/bench_budget.py

This script measures internals: it reads the memory plan from the strategy's log and the smallest budget from its
error, and it imports the package's private parser of sizes.
"""

import argparse
import ctypes
import gc
import logging
import os
import re
import socket
import statistics
import time
import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader

from arguments import positive
from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.plan.budget import parse_size
from llama import Llama, Shape, next_token_loss
from memory import PeakMemory

RANKS = 2
M_MMAP_THRESHOLD = -3
# Most memory goes to activations in "deep", to weights in "wide", and to the embedding and the logits in "wordy".
BATCH_SHAPES = {"deep": (4, 128), "wide": (1, 64), "wordy": (2, 128)}
SHAPES = {
    "deep": Shape(vocabulary=256, width=192, hidden=512, depth=12, heads=3, kv_heads=3),
    "wide": Shape(vocabulary=256, width=384, hidden=1024, depth=8, heads=6, kv_heads=2),
    "wordy": Shape(vocabulary=8192, width=256, hidden=704, depth=6, heads=4, kv_heads=4),
}


def build(name: str) -> Llama:
    return Llama(SHAPES.get(name, name))


class Measured(L.LightningModule):
    """Records when each batch ends, and how much the process grows from before the model is built to its peak."""

    def __init__(self, preset: str) -> None:
        super().__init__()
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 16384)  # glibc then returns freed tensors to the system at once.
        gc.collect()
        libc.malloc_trim(0)
        self.memory = PeakMemory()
        self.llama = build(preset)
        self.batch_ends: list[float] = []
        self.peak_bytes = 0

    def on_train_start(self) -> None:
        self.memory.restart(self.device)

    def training_step(self, tokens: Tensor) -> Tensor:
        return next_token_loss(self.llama(tokens), tokens)

    def on_train_batch_end(self, *_: Any) -> None:
        self.batch_ends.append(time.perf_counter())

    def on_train_end(self) -> None:
        peak = torch.tensor(self.memory.read(self.device))
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        self.peak_bytes = int(peak)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)


class MemoryPlanLog(logging.Handler):
    """Reads the latest memory plan from the strategy's log messages."""

    recomputed = kept = ""

    def emit(self, record: logging.LogRecord) -> None:
        if found := re.search(r"(\d+ of \d+) layers are recomputed and (\d+ of \d+) units", record.getMessage()):
            self.recomputed, self.kept = found.groups()


def fit(module: L.LightningModule, shapes: Sequence[tuple[int, int]], budget: int, **trainer_options: Any) -> None:
    """Train on one batch of each shape."""
    trainer = L.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=YaFSDPStrategy(memory_budget=budget),
        max_epochs=1,
        barebones=True,
        use_distributed_sampler=False,
        **trainer_options,
    )
    batches: Any = [torch.randint(256, shape) for shape in shapes]
    trainer.fit(module, DataLoader(batches, batch_size=None))


def least_budget(preset: str, shapes: Sequence[tuple[int, int]], **trainer_options: Any) -> int:
    """Return the smallest budget that fits, which the error for a budget of one byte reports."""
    try:
        fit(Measured(preset), shapes, 1, **trainer_options)
    except ValueError as error:
        if found := re.search(r"The least that fits.* is (\S+)\. ", str(error)):
            return parse_size(found[1], "the least budget")
        raise
    raise AssertionError("a budget of one byte was accepted")


def run_rank(rank: int, port: int, steps: int, factors: list[float]) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    log = MemoryPlanLog()
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).handlers, logging.getLogger(name).propagate = [log], False
    for preset, shape in BATCH_SHAPES.items():
        least = least_budget(preset, [shape])
        # The first run loads code and allocates the kernels' workspaces, which the budget does not count.
        fit(Measured(preset), [shape], least)
        for budget in (int(least * factor) for factor in factors):
            module = Measured(preset)
            fit(module, [shape] * (2 + steps), budget)
            seconds = statistics.median(end - start for start, end in pairwise(module.batch_ends[1:]))
            row = preset, budget >> 20, module.peak_bytes >> 20, log.recomputed, log.kept, round(seconds * 1e3)
            del module
            if rank == 0:
                print_row(*row)
    dist.destroy_process_group()


def print_row(*cells: object) -> None:
    print("".join(f"{cell:>15}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=positive, default=5, help="timed steps for each budget")
    parser.add_argument(
        "--factors",
        type=float,
        nargs="+",
        default=[1, 1.15, 1.3, 3],
        help="the budgets, as multiples of the smallest that fits",
    )
    args = parser.parse_args()
    if min(args.factors) < 1:
        parser.error("--factors must be 1 or more, because a smaller budget does not fit.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    print_row("shape", "budget MiB", "peak MiB", "recomputed", "not resharded", "ms/step")
    torch.multiprocessing.start_processes(run_rank, (port, args.steps, args.factors), RANKS, start_method="fork")


if __name__ == "__main__":
    main()
