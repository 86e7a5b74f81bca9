"""Every private name of Lightning Fabric that the package uses."""

from collections.abc import Callable
from typing import Any

from lightning.fabric.strategies import DDPStrategy, launchers, strategy
from typing_extensions import override

from lightning_yafsdp._compat import PrivateNames

_names = PrivateNames()

BackwardSyncControl: Any = _names.get(strategy, "_BackwardSyncControl")
SpawningLauncher: Any = _names.get(launchers, "_MultiProcessingLauncher")
check_requested_keys: Callable[..., None] = _names.get(strategy, "_validate_keys_for_strict_loading")
_names.expect(DDPStrategy, "_configure_launcher", "_get_process_group_backend", "_convert_stateful_objects_in_state")


def check_fabric() -> None:
    """Raise if the installed Lightning lacks a name. Call this when a run is set up."""
    _names.check()


class StrategyBase(DDPStrategy):
    """Fabric's DDPStrategy, with its private members behind names that this package controls."""

    def _own_launcher(self) -> Any:
        raise NotImplementedError

    @override
    def _configure_launcher(self) -> None:
        self._launcher = self._own_launcher()

    def _use_sync_control(self, control: Any) -> None:
        self._backward_sync_control = control

    def _chosen_backend(self) -> str:
        return self._get_process_group_backend()

    def _as_checkpoint(self, state: dict[str, Any], filter: dict[str, Any]) -> dict[str, Any]:
        return self._convert_stateful_objects_in_state(state, filter=filter)
