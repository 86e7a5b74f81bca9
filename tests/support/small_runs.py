"""A small model for tests of failures and launchers, and a way to run scenarios side by side."""

import contextlib
import functools
import os
import pickle
import time

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

import devices
from ranks import PATIENCE, run_ranks, start_ranks

with contextlib.suppress(ImportError):
    import s3fs  # noqa: F401  (ModelCheckpoint would import it on rank 0 alone, while the others' timeout runs)

WIDTH = 13


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class Model(L.LightningModule):
    def __init__(self, width=WIDTH, depth=4):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.seen = []

    def forward(self, x):
        return self.blocks(x)

    def loss(self, batch):
        return self(batch).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def rows(count, width=WIDTH, seed=1):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(seed))


def batches(count=24, width=WIDTH):
    return DataLoader(rows(count, width), batch_size=2)


class SameBatch:
    """Endless, and the same for every rank and step. So the weights depend on the number of steps alone."""

    def __init__(self, width=WIDTH):
        self.batch = rows(4, width)

    def __iter__(self):
        while True:
            yield self.batch


class Uneven:
    """As many batches as this rank is given. Lightning would even out a DataLoader."""

    def __init__(self, count, seed=1):
        self.batches = list(rows(count, seed=seed)[:, None])

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


@functools.cache
def weights_after(steps, width=WIDTH):
    """What training on `SameBatch` gives, by plain torch."""

    def train():
        model, batch = Model(width), SameBatch(width).batch
        optimizer = model.configure_optimizers()
        for _ in range(steps):
            optimizer.zero_grad()
            model.loss(batch).backward()
            optimizer.step()
        return model.state_dict()

    # Where there is a GPU, a process that has run backward can no longer fork ranks.
    return run_ranks(train, 1)[0] if devices.ON_GPU else train()


def step_held_by(path, width=WIDTH):
    """The step of a checkpoint of training on `SameBatch`, after checking that all weights are of that step."""
    saved = torch.load(path, map_location="cpu")
    torch.testing.assert_close(dict(saved["state_dict"]), dict(weights_after(saved["global_step"], width)))
    return saved["global_step"]


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.02)


class Scenarios:
    """Runs that mostly wait. A few go on at a time, and each test waits only for its own."""

    def __init__(self, at_once=5):
        self._at_once = at_once
        self._declared, self._queue, self._started = {}, [], {}

    def add(self, name, work, count, *, lost=()):
        """`work(folder)` runs on every rank. Ranks in `lost` are not expected to end."""
        self._declared[name] = work, count, lost

    def begin(self, folder, names):
        self._folder, self._queue = folder, [name for name in names if name in self._declared]

    def __getitem__(self, name):
        def has_ended():
            while self._queue and (name in self._queue or self._running() < self._at_once):
                self._start(name if name in self._queue else self._queue[0])
            return self._started[name].has_ended()

        try:
            wait_for(has_ended, name)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self._started[name]}") from None
        assert not any(devices.REPORTS in rank.log for rank in self._started[name].ranks), self._started[name]
        return self._started[name]

    def end(self):
        for run in self._started.values():
            for rank in run.ranks:
                rank.kill()

    def _running(self):
        return sum(not run.has_ended() for run in self._started.values())

    def _start(self, name):
        self._queue.remove(name)
        work, count, lost = self._declared[name]
        folder = self._folder / str(len(self._started))
        folder.mkdir()
        self._started[name] = Run(start_ranks(lambda: work(folder), count, folder), folder, lost)


class Run:
    def __init__(self, ranks, folder, lost):
        self.ranks, self.folder = ranks, folder
        self.survivors = [rank for index, rank in enumerate(ranks) if index not in lost]

    def has_ended(self):
        return all(rank.has_ended() for rank in self.survivors)

    def results(self):
        assert not any(rank.status for rank in self.ranks), str(self)
        return [pickle.loads(rank.stem.with_suffix(".result").read_bytes()) for rank in self.ranks]

    def last_words(self):
        """For each surviving rank, the message of the error that it ended with."""
        assert all(rank.status for rank in self.survivors), f"a rank ended as if all were well\n{self}"
        endings = [rank.log.rpartition("Traceback (most recent call last):")[2] for rank in self.survivors]
        return [" ".join(line for line in ending.splitlines() if not line.startswith("  ")) for ending in endings]

    def seconds_since(self, mark):
        """From when a rank touched that file until the last line of any surviving rank's log."""
        last = max(os.path.getmtime(rank.stem.with_suffix(".log")) for rank in self.survivors)
        return last - os.path.getmtime(self.folder / mark)

    def __repr__(self):
        return "\n".join(f"--- rank {n}, status {rank.status}\n{rank.log[-4000:]}" for n, rank in enumerate(self.ranks))
