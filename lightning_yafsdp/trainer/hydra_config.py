"""Offer the strategy to every Hydra app as the config `strategy=yafsdp`."""

import inspect
from importlib.util import find_spec

from lightning_yafsdp.options import Options


def register(strategy: type) -> None:
    """Store a config with one key per option, read from the constructor so that the two can't drift apart."""
    if find_spec("hydra") is None:
        return
    from hydra.core.config_store import ConfigStore

    parameters = inspect.signature(strategy).parameters
    options = {name: parameters[name].default for name in parameters if name in vars(Options)}
    node = {"_target_": f"lightning_yafsdp.{strategy.__name__}", **options}
    ConfigStore.instance().store(group="strategy", name="yafsdp", node=node, provider="lightning_yafsdp")
