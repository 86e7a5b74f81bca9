"""Users can see the overlap."""

import logging
import time

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_yafsdp import CommunicationMonitor
from ranks import make_trainer, rank, run_ranks


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))

    def training_step(self, batch):
        return self.blocks(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(strategy, monitor, count):
    trainer = make_trainer(strategy, count, callbacks=[monitor])
    trainer.fit(Model(), DataLoader(torch.randn(12, 8)))
    return trainer


@pytest.mark.any_device
def test_traces_name_the_layers_and_the_monitor_logs_and_draws(tmp_path):
    picture = tmp_path / "pictures" / "streams.png"

    def work():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            trainer = fit("yafsdp", CommunicationMonitor(picture=str(picture)), 2)
        return float(trainer.callback_metrics["communication_wait"]), {event.name for event in profile.events()}

    for share, names in run_ranks(work, checked=False):
        assert 0 < share < 1
        labels = ("the all-gather of blocks.2", "wait for the all-gather of blocks.2", "the reduce-scatter of blocks.2")
        assert {f"yafsdp: {label}" for label in labels} <= names
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_a_rank_is_named_if_it_is_steadily_slower_and_not_if_ranks_take_turns():
    def warnings_if(is_slow, where):
        def pause(place):
            time.sleep(0.15 * (place == where and is_slow(model.global_step)))

        def load():
            for _ in range(11):
                pause("loader")
                yield torch.ones(1, 8)

        model, lines, handler = Model(), [], logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("lightning_yafsdp").handlers = [handler]
        model.blocks[2].register_forward_hook(lambda *_: pause("layer"))
        make_trainer(callbacks=[CommunicationMonitor()]).fit(model, load())
        return [line.partition(",")[0] for line in lines if "steadily slower" in line and "busy for 0.0" not in line]

    def work():
        steadily = [warnings_if(lambda _: rank() == 1, where) for where in ("layer", "loader")]
        return [*steadily, warnings_if(lambda step: rank() == step % 2, "layer")]

    assert run_ranks(work, checked=False) == [[["YaFSDP: rank 1"], ["YaFSDP: rank 1"], []], [[], [], []]]


def test_the_monitor_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="every_n_batches=0"):
        CommunicationMonitor(every_n_batches=0)
    with pytest.raises(ValueError, match='strategy="yafsdp"'):
        fit("auto", CommunicationMonitor(), 1)
