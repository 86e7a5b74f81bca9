"""Fabric's launchers, with an end for the run that Fabric itself does not have."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_yafsdp.fabric._fabric_compat import SpawningLauncher
from lightning_yafsdp.runtime import Runtime
from lightning_yafsdp.trainer.launcher import Launcher


class ScriptLauncher(Launcher):
    """Runs the script again for each other rank. The run then lasts until the processes exit."""

    def __init__(self, runtime: Runtime, *args: Any) -> None:
        super().__init__(*args)
        self._runtime = runtime

    def launch(self, function: Callable, *args: Any, **kwargs: Any) -> Any:
        self._runtime.end_other_run()  # The ranks of a sweep's last job are waiting for that, and then exit.
        return super().launch(partial(function, *args, **kwargs))


class FunctionLauncher(SpawningLauncher):
    """Spawns or forks the ranks. They exit without exit handlers, so the run ends with the launched function."""

    def __init__(self, runtime: Runtime, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._runtime = runtime

    def launch(self, function: Callable, *args: Any, **kwargs: Any) -> Any:
        return super().launch(partial(_run_and_end, self._runtime, function), *args, **kwargs)


def _run_and_end(runtime: Runtime, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = function(*args, **kwargs)
        # The first rank of a node sends its result to the parent. A deep copy has full tensors.
        is_first = runtime.comm is None or runtime.comm.rank % (runtime.comm.mesh.node_size or 1) == 0
        result = copy.deepcopy(result) if is_first else None
    except BaseException as error:
        runtime.end(error)
        raise
    runtime.end(None)
    return result
