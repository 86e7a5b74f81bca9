"""The strategy for programs that `import pytorch_lightning`: `from lightning_yafsdp.pl import YaFSDPStrategy`.

That package is a copy of `lightning.pytorch` with classes of its own, and its Trainer refuses the other's strategies.
So the modules of `lightning_yafsdp.trainer` are loaded a second time, as `lightning_yafsdp.pl.*`, with their imports of
Lightning redirected to the copy. The runtime and the engine do not import Lightning, so they are shared.
"""

import builtins
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from lightning_utilities.core import rank_zero

__all__ = ["CommunicationMonitor", "YaFSDPStrategy"]

_ADAPTER = "lightning_yafsdp.trainer."
_COPIES = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0) -> Any:
    for original, copy in _COPIES.items():
        if f"{name}.".startswith(f"{original}."):
            name = copy + name.removeprefix(original)
    if name.startswith(_ADAPTER):
        return _load_copy(name.removeprefix(_ADAPTER))
    return builtins.__import__(name, globals, locals, fromlist, level)


def _load_copy(short_name: str) -> ModuleType:
    name = f"{__name__}.{short_name}"
    if name not in sys.modules:
        spec: Any = find_spec(_ADAPTER + short_name)
        module = ModuleType(name)
        vars(module).update(__file__=spec.origin, __builtins__=vars(builtins) | {"__import__": _import})
        sys.modules[name] = module
        try:
            exec(spec.loader.get_code(spec.name), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


# The copy that is imported last sends `rank_zero_info` to its own logger. Our import must not change that.
_logging = rank_zero.log, rank_zero.rank_zero_deprecation_category
try:
    YaFSDPStrategy = _load_copy("strategy").YaFSDPStrategy
    CommunicationMonitor = _load_copy("monitor").CommunicationMonitor
finally:
    rank_zero.log, rank_zero.rank_zero_deprecation_category = _logging
YaFSDPStrategy.register_strategies(import_module("pytorch_lightning.strategies").StrategyRegistry)
