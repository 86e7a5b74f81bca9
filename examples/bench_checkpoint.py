"""Time saving and loading a model and its AdamW state, and compare with torch.distributed.checkpoint under FSDP2.

    python examples/bench_checkpoint.py --gigabytes 2 0.2

Every save is synced to disk, and every load starts with the checkpoint out of the page cache.
"""

import argparse
import gc
import logging
import os
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

from hardware import choose_hardware
from lightning_yafsdp import YaFSDPStrategy
from memory import PeakMemory

CONTENDERS: dict[str, Callable[[int], Strategy]] = {
    "fsdp2": lambda ranks: ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1),
    "file": lambda ranks: YaFSDPStrategy(),
    "distributed": lambda ranks: YaFSDPStrategy(checkpoint_format="distributed"),
    "async": lambda ranks: YaFSDPStrategy(async_checkpoint=True),
}


class CheckpointTimer(L.LightningModule):
    """A stack of MLPs that times a save and a load of its checkpoint after each training step."""

    def __init__(self, gigabytes: float, layers: int, folder: Path, contender: str) -> None:
        super().__init__()
        # A layer has 8 * width**2 weights, and each takes 12 bytes with its two moments.
        self.width = round((gigabytes * 1e9 / layers / 96) ** 0.5)
        self.layers = nn.Sequential(*(self.make_layer() for _ in range(layers)))
        self.folder, self.contender = folder, contender
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.extra_bytes: dict[str, list[float]] = defaultdict(list)

    def make_layer(self) -> nn.Module:
        wide = 4 * self.width
        return nn.Sequential(nn.LayerNorm(self.width), nn.Linear(self.width, wide), nn.Linear(wide, self.width))

    def configure_model(self) -> None:
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            for layer in self.layers:
                fully_shard(layer, mesh=self.trainer.strategy.device_mesh["data_parallel"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(TensorDataset(torch.randn(1000, self.width)))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = self.layers(batch[0]).square().mean()
        return loss

    def on_train_batch_end(self, *args: Any) -> None:
        strategy = self.trainer.strategy
        path = self.folder / f"{self.contender}.ckpt"
        self.measure("save", lambda: self.trainer.save_checkpoint(path))
        if self.contender == "async":
            self.load(path)  # A load waits for the save.
        else:
            evict_from_page_cache(path)
            # FSDP2 loads into the existing optimizer state. YaFSDP allocates new state, as in a resumed run.
            if self.contender != "fsdp2":
                self.trainer.optimizers[0].state.clear()
            self.measure("load", lambda: self.load(path))
        strategy.remove_checkpoint(path)
        os.sync()

    def load(self, path: Path) -> None:
        strategy = self.trainer.strategy
        checkpoint = strategy.load_checkpoint(path)
        strategy.load_model_state_dict(checkpoint)
        strategy.load_optimizer_state_dict(checkpoint)

    def measure(self, name: str, action: Callable[[], None]) -> None:
        """Record the action's duration and its peak host memory, not counting optimizer state that a load keeps."""
        host = torch.device("cpu")
        gc.collect()  # An earlier contender's model must not be freed during the measurement.
        PeakMemory().restart(host)
        memory = PeakMemory()
        self.trainer.strategy.barrier()
        start = time.perf_counter()
        action()
        self.trainer.strategy.barrier()
        self.seconds[name].append(time.perf_counter() - start)
        peak = memory.read(host)
        memory.restart(host)
        kept = max(memory.read(host), 0) if name == "load" else 0
        extra = self.trainer.strategy.reduce(torch.tensor(float(peak - kept), device=self.device), reduce_op="max")
        self.extra_bytes[name].append(float(extra))


def evict_from_page_cache(path: Path) -> None:
    for file in path.iterdir() if path.is_dir() else [path]:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(contender: str, gigabytes: float, args: argparse.Namespace) -> str:
    trainer = L.Trainer(
        **choose_hardware(args.accelerator, args.ranks),
        strategy=CONTENDERS[contender](args.ranks),
        max_steps=args.repeats,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = CheckpointTimer(gigabytes, args.layers, args.folder, contender)
    trainer.fit(module)
    cells = [f"{gigabytes:g}", contender]
    for name in ("save", "load"):
        seconds = module.seconds[name]
        cells.append(f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})" if seconds else "")
        cells.append(f"{max(module.extra_bytes[name]) / 1e6:.0f}" if seconds else "")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[2, 0.2], help="sizes of the checkpoint")
    parser.add_argument("--layers", type=int, default=24, help="each has six parameters")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--folder", type=Path, default=Path("outputs"), help="a folder on the disk to be measured")
    args = parser.parse_args()
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")

    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as own:
        # The other ranks inherit rank 0's folder.
        args.folder = Path(os.environ.setdefault("BENCH_CHECKPOINT_FOLDER", own))
        rows = [run(contender, gigabytes, args) for gigabytes in args.gigabytes for contender in args.contenders]
    if torch.distributed.get_rank() == 0:
        print("| GB | contender | save, s | extra MB | load, s | extra MB |", "| --- " * 6 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
