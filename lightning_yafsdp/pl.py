"""The strategy for programs that `import pytorch_lightning`: `from lightning_yafsdp.pl import YaFSDPStrategy`.

That package is a copy of `lightning.pytorch` with classes of its own, and its Trainer refuses the other's strategies.
So the modules that face Lightning run a second time, as `lightning_yafsdp.pl.*`, and import from the copy. Only their
own import statements are redirected. The subpackages know no Lightning, and are shared.
"""

import builtins
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from lightning_utilities.core import rank_zero

__all__ = ["CommunicationMonitor", "YaFSDPStrategy"]

_COPIES = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0) -> Any:
    for original, copy in _COPIES.items():
        if f"{name}.".startswith(f"{original}."):
            name = copy + name.removeprefix(original)
    package, _, rest = name.partition(".")
    if package == __package__ and rest and "." not in rest and not hasattr(import_module(name), "__path__"):
        return _twin(rest)
    return builtins.__import__(name, globals, locals, fromlist, level)


def _twin(short_name: str) -> ModuleType:
    name = f"{__name__}.{short_name}"
    if name not in sys.modules:
        spec: Any = find_spec(f"{__package__}.{short_name}")
        module = ModuleType(name)
        vars(module).update(__file__=spec.origin, __builtins__=vars(builtins) | {"__import__": _import})
        sys.modules[name] = module
        try:
            exec(spec.loader.get_code(spec.name), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def _keeping_lightnings_logger() -> Iterator[None]:
    """Whichever copy is imported last claims `rank_zero_info` for its own logger. That must be the user's doing."""
    kept = rank_zero.log, rank_zero.rank_zero_deprecation_category
    try:
        yield
    finally:
        rank_zero.log, rank_zero.rank_zero_deprecation_category = kept


with _keeping_lightnings_logger():
    YaFSDPStrategy = _twin("strategy").YaFSDPStrategy
    CommunicationMonitor = _twin("monitor").CommunicationMonitor
YaFSDPStrategy.register_strategies(import_module("pytorch_lightning.strategies").StrategyRegistry)
