"""Every private name of the Trainer and of Hydra that the package uses, except the methods that patches.py lists."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities import optimizer
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, launchers
from typing_extensions import override

from lightning_yafsdp._compat import PrivateNames

_names = PrivateNames()

optimizers_to_device: Callable[[Any, torch.device], None] = _names.get(optimizer, "_optimizers_to_device")
_StockLauncher: Any = _names.get(launchers, "_SubprocessScriptLauncher")
_names.expect(_StockLauncher, "_call_children_scripts", "_check_can_spawn_children")
_names.expect(DDPStrategy, "_configure_launcher", "_get_process_group_backend", "_setup_model")


def check_lightning(strategy: DDPStrategy) -> None:
    """Raise if the installed Lightning lacks a name. Call this when a run is set up."""
    names = PrivateNames(_names.missing)
    names.expect(strategy, "_launcher", "_layer_sync", "_lightning_module")
    if (module := strategy.lightning_module) is not None:
        names.expect(module, "_trainer", "trainer._checkpoint_connector", "trainer._signal_connector.received_sigterm")
    names.check()


class StrategyBase(DDPStrategy):
    """DDPStrategy, with its private members behind names that this package controls."""

    def _own_launcher(self) -> Any:
        """Return a launcher to use instead of Lightning's, or None."""

    @override
    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        self._launcher = self._own_launcher() or self._launcher

    def _wrap_model(self, model: torch.nn.Module) -> torch.nn.Module:
        """Return what stands for DistributedDataParallel."""
        return model

    @override
    def _setup_model(self, model: torch.nn.Module) -> Any:
        return self._wrap_model(model)

    def _chosen_backend(self) -> str:
        return self._get_process_group_backend()

    def _convert_batch_norms(self, module: LightningModule) -> None:
        """Apply `Trainer(sync_batchnorm=True)`."""
        if self._layer_sync:
            self._layer_sync.apply(module)

    def _is_interrupted(self) -> bool:
        """Whether an exception has ended the run. The public `module.trainer` raises if there is no Trainer."""
        module = self.lightning_module
        return module is not None and module._trainer is not None and module._trainer.interrupted

    @contextmanager
    def _without_module(self) -> Iterator[None]:
        module, self._lightning_module = self._lightning_module, None
        try:
            yield
        finally:
            self._lightning_module = module


class LauncherBase(_StockLauncher):
    """Lightning's subprocess launcher, with a hook to start the other ranks in another way."""

    def children_starter(self) -> Callable[[], None] | None:
        """Return the function that starts the other ranks, or None to let Lightning do it."""
        return None

    def _call_children_scripts(self) -> None:
        if (start := self.children_starter()) is None:
            super()._call_children_scripts()
        else:
            self._check_can_spawn_children()
            start()


def checkpoint_connector(trainer: Trainer) -> Any:
    return trainer._checkpoint_connector


def average_of(callback: Any) -> Any:
    """The AveragedModel of a WeightAveraging, or the module of a StochasticWeightAveraging. It may be None."""
    return callback._average_model


def device_for_average(callback: Any) -> torch.device | None:
    """The device that the user has given either callback."""
    return None if callback._device is None else torch.device(callback._device)


@contextmanager
def without_device_for_average(callback: Any) -> Iterator[None]:
    device, callback._device = callback._device, None
    try:
        yield
    finally:
        callback._device = device


def hydra_config_loader() -> Any:
    """The class that composes Hydra's configs, or None in a release that has moved it."""
    try:
        from hydra._internal.config_loader_impl import ConfigLoaderImpl
    except ImportError:
        return None
    return ConfigLoaderImpl


def signal_connector(trainer: Trainer) -> Any:
    return trainer._signal_connector
