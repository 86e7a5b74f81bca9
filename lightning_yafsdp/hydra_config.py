"""Offer the strategy to every Hydra app as the config `strategy=yafsdp`."""

import inspect
from datetime import timedelta

from hydra.core.config_store import ConfigStore

# Objects that the Trainer hands to any strategy. They are not options.
_FROM_THE_TRAINER = {"accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "precision_plugin"}


def register(strategy: type) -> None:
    """Store a config with one key per option, read from the constructor so that the two can't drift apart."""
    options = {
        name: parameter.default.total_seconds() if isinstance(parameter.default, timedelta) else parameter.default
        for name, parameter in inspect.signature(vars(strategy)["__init__"]).parameters.items()
        if parameter.default is not parameter.empty and name not in _FROM_THE_TRAINER
    }
    node = {"_target_": f"{__package__}.{strategy.__name__}", **options}
    ConfigStore.instance().store(group="strategy", name="yafsdp", node=node, provider=__package__)
