"""Sharded training for PyTorch Lightning. Importing the package registers `Trainer(strategy="yafsdp")`."""

import contextlib

from lightning.pytorch.strategies import StrategyRegistry

from lightning_yafsdp import hydra_config
from lightning_yafsdp.checkpoint.fill import load_pretrained
from lightning_yafsdp.monitor import CommunicationMonitor
from lightning_yafsdp.strategy import YaFSDPStrategy

__all__ = ["CommunicationMonitor", "YaFSDPStrategy", "load_pretrained"]

YaFSDPStrategy.register_strategies(StrategyRegistry)
hydra_config.register(YaFSDPStrategy)

# The name must work whichever package the user imports next. An absent or old pytorch_lightning is no reason to fail.
with contextlib.suppress(Exception):
    from lightning_yafsdp import pl  # noqa: F401
