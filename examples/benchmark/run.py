"""Trains one contender on one workload in new processes, and measures it."""

import logging
import multiprocessing
import os
import socket
import time
import warnings
from itertools import pairwise
from multiprocessing.queues import SimpleQueue
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmark.mixtral import Mixtral
from benchmark.settings import Measurement, Workload
from benchmark.strategies import build_strategy
from byte_data import ByteData
from llama import Block, Llama, next_token_loss, shape_of
from memory import PeakMemory


class LoRALinear(nn.Module):
    """A Linear plus a trainable low-rank update (LoRA)."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def build_llama(workload: Workload) -> Llama | Mixtral:
    torch.manual_seed(0)
    if workload.scenario.experts:
        return Mixtral(shape_of(workload.preset, workload.depth))
    llama = Llama(workload.preset, workload.depth)
    llama.requires_grad_(not (workload.scenario.adapter_rank or workload.scenario.muon))
    for block in llama.blocks:
        assert isinstance(block, Block)
        if workload.scenario.adapter_rank:
            for name, linear in list(block.attention.named_children()):
                assert isinstance(linear, nn.Linear)
                block.attention.add_module(name, LoRALinear(linear, workload.scenario.adapter_rank))
        for param in block.parameters() if workload.scenario.muon else ():
            param.requires_grad_(param.ndim == 2)
        if workload.scenario.compiled:
            block.compile()
    return llama


class TimedLlama(L.LightningModule):
    """Records the time and the loss at the end of each optimizer step, and the peak memory after the warm-up."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.workload = workload
        self.memory = PeakMemory()
        self.llama = build_llama(workload)
        self.step_ends: list[float] = []
        self.losses: list[float] = []
        self.peak_bytes = 0

    def configure_model(self) -> None:
        """Lightning's FSDP2 strategy requires this hook. `strategies.Fsdp2` shards the model."""

    def training_step(self, batch: list[Tensor]) -> Tensor:
        (tokens,) = batch
        return next_token_loss(self.llama(tokens[:, :-1]), tokens[:, 1:])

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.global_step == len(self.losses):
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.losses.append(outputs["loss"].item() * self.trainer.accumulate_grad_batches)
        if self.global_step == self.workload.warm_up_steps:
            self.memory.restart(self.device)
        if self.global_step >= self.workload.warm_up_steps:
            self.step_ends.append(time.perf_counter())

    def on_train_end(self) -> None:
        peak = torch.tensor(self.memory.read(self.device), device=self.device)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        self.peak_bytes = int(peak)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        params = [param for param in self.parameters() if param.requires_grad]
        if self.workload.scenario.muon:
            return torch.optim.Muon(params, lr=1e-3)
        return torch.optim.AdamW(params, lr=1e-4, fused=True)


def fit(contender: str, workload: Workload, **trainer_options: Any) -> Measurement:
    """Train and measure. Every rank calls this. `trainer_options` must name the accelerator and the devices."""
    # The loss falls on real text, so wrong weight updates show up as different losses.
    dataset = ByteData(sequence_length=workload.sequence_length).training
    steps = workload.warm_up_steps + workload.timed_steps
    samples = dataset[torch.arange(steps * workload.tokens_per_step // workload.sequence_length) % len(dataset)]
    module = TimedLlama(workload)
    trainer = L.Trainer(
        strategy=build_strategy(contender, workload),
        precision=workload.precision,
        accumulate_grad_batches=workload.scenario.accumulation,
        max_epochs=1,
        barebones=True,
        **trainer_options,
    )
    trainer.fit(module, DataLoader(TensorDataset(samples), batch_size=workload.batch_size))
    trainer.strategy.barrier()
    seconds = [end - start for start, end in pairwise(module.step_ends)]
    return Measurement(step_seconds=seconds, losses=module.losses, peak_bytes=module.peak_bytes)


def run_rank(rank: int, contender: str, workload: Workload, port: int, results: SimpleQueue) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    measurement = fit(contender, workload, accelerator=workload.accelerator, devices=workload.ranks)
    if rank == 0:
        results.put(measurement)
    dist.destroy_process_group()


def measure(contender: str, workload: Workload) -> Measurement:
    """Run `fit` in new processes. Raise torch.multiprocessing's `ProcessException` if a rank fails."""
    # Lightning sets the same count, but only after torch is imported. FSDP2's direct transport then runs much slower.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // workload.ranks)))
    # A fork server imports torch once, and still gives each run new processes.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lightning_yafsdp", "torch.distributed.fsdp", "torch._dynamo"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    results = context.SimpleQueue()
    arguments = (contender, workload, port, results)
    ranks = torch.multiprocessing.start_processes(run_rank, arguments, workload.ranks, False, start_method="forkserver")
    measurement = None
    # Read while waiting: a long result fills the pipe, and rank 0 can't exit until it is read.
    while not ranks.join(timeout=0.2) or not results.empty():
        if not results.empty():
            measurement = results.get()
    assert measurement is not None
    return measurement
