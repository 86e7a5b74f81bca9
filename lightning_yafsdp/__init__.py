"""Sharded training for PyTorch Lightning. Importing the package registers `strategy="yafsdp"`, for Fabric too."""

import logging
from importlib.util import find_spec

from lightning.fabric.strategies import STRATEGY_REGISTRY
from lightning.pytorch.strategies import StrategyRegistry

from lightning_yafsdp import fabric
from lightning_yafsdp.deferred_init import load_pretrained
from lightning_yafsdp.trainer import hydra_config
from lightning_yafsdp.trainer.monitor import CommunicationMonitor
from lightning_yafsdp.trainer.strategy import YaFSDPStrategy

__all__ = ["CommunicationMonitor", "YaFSDPStrategy", "load_pretrained"]

YaFSDPStrategy.register_strategies(StrategyRegistry)
fabric.YaFSDPStrategy.register_strategies(STRATEGY_REGISTRY)
hydra_config.register(YaFSDPStrategy)

# The name "yafsdp" must work whichever of Lightning's two packages the user imports next.
try:
    if find_spec("pytorch_lightning") is not None:
        from lightning_yafsdp import pl  # noqa: F401
except Exception as error:  # An old or broken pytorch_lightning must not stop a program that uses lightning.
    logging.getLogger(__name__).warning(
        'strategy="yafsdp" works with lightning, but not with the installed pytorch_lightning: %r. To use that '
        "package, install the same version of it as of lightning.",
        error,
    )
