"""Offer the strategy to every Hydra app as the config `strategy=yafsdp`."""

import functools
import inspect
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from lightning_yafsdp.options import Options
from lightning_yafsdp.trainer._lightning_compat import hydra_config_loader


def register(strategy: type) -> None:
    """Store a config with one key per option, read from the constructor so that the two can't drift apart."""
    if find_spec("hydra") is None:
        return
    from hydra.core.config_store import ConfigStore

    parameters = inspect.signature(strategy).parameters
    options = {name: parameters[name].default for name in parameters if name in vars(Options)}
    node = {"_target_": f"lightning_yafsdp.{strategy.__name__}", **options}
    ConfigStore.instance().store(group="strategy", name="yafsdp", node=node, provider="lightning_yafsdp")
    loader = hydra_config_loader()
    if loader is not None:  # Patch.LOAD_HYDRA_CONFIG
        loader.load_configuration = _retrying_without_group(loader.load_configuration)


def _retrying_without_group(load: Callable[..., Any]) -> Callable[..., Any]:
    """Hydra takes `strategy=ddp` for the choice of a config as soon as any group has that name. If that fails, and the
    group has no config but this package's, the app means a plain value."""
    from hydra.core.config_store import ConfigStore
    from hydra.errors import ConfigCompositionException

    @functools.wraps(load)
    def load_configuration(*args: Any, **kwargs: Any) -> Any:
        try:
            return load(*args, **kwargs)
        except (ConfigCompositionException, ValueError) as error:
            stored = ConfigStore.instance().repo
            if list(stored.get("strategy", ())) != ["yafsdp.yaml"]:
                raise
            group = stored.pop("strategy")
            try:
                return load(*args, **kwargs)
            except ConfigCompositionException as other:
                raise (error if "strategy" in str(other) else other) from None
            finally:
                stored["strategy"] = group

    return load_configuration
