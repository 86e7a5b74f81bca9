"""Train a small Llama with a loop of your own, on Lightning Fabric. Run it again to resume."""

import argparse
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader

import lightning_yafsdp  # noqa: F401  (it registers the strategy)
from llama import Llama, next_token_loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2, help="the total number of passes over the text")
    parser.add_argument("--checkpoint", type=Path, default=Path("outputs/fabric.ckpt"), help="where to save")
    args = parser.parse_args()

    fabric = L.Fabric(strategy="yafsdp", devices=torch.cuda.device_count() or 2, precision="bf16-mixed")
    fabric.launch()
    fabric.seed_everything(0, verbose=False)

    with fabric.init_module(empty_init=True):  # Each rank gives memory only to its own shards.
        llama = Llama("tiny")
    model, optimizer = fabric.setup(llama, torch.optim.AdamW(llama.parameters(), lr=3e-3))
    text = torch.tensor(list(Path(__file__).read_bytes()))
    samples: Any = text.unfold(0, 33, 32)
    batches: Any = fabric.setup_dataloaders(DataLoader(samples, batch_size=4))

    state = {"model": model, "optimizer": optimizer, "epoch": 0}
    if fabric.broadcast(args.checkpoint.exists()):
        fabric.load(args.checkpoint, state)
    while state["epoch"] < args.epochs:
        for batch in batches:
            loss = next_token_loss(model(batch[:, :-1]), batch[:, 1:])
            fabric.backward(loss)
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
        state["epoch"] += 1
        fabric.save(args.checkpoint, state)
        fabric.print(f"epoch {state['epoch']}: loss {fabric.all_reduce(loss.detach()):.3f}")


if __name__ == "__main__":
    main()
