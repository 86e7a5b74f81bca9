"""The entry point of this package: save, load and remove the checkpoints of one strategy."""

import contextlib
import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from lightning_yafsdp.checkpoint import disk, filesystem, foreign, restore, save
from lightning_yafsdp.checkpoint.async_save import AsyncSaver
from lightning_yafsdp.checkpoint.lazy import IsLazy, is_trainers_state
from lightning_yafsdp.checkpoint.load import OpenCheckpoint, load_without_ranks
from lightning_yafsdp.checkpoint.sources import warn_of_one_writer
from lightning_yafsdp.checkpoint.task import begin
from lightning_yafsdp.checkpoint.utils import leaves, without_garbage_collection
from lightning_yafsdp.comm.host_group import HostGroup
from lightning_yafsdp.tensor import ShardedTensor

log = logging.getLogger(__name__)

# Provides the host group once all ranks have arrived. Its argument is True for a save, and False for a load.
OpenHostGroup = Callable[[bool], AbstractContextManager[HostGroup]]

_GRACE_SECONDS = 5.0  # A failing run always waits this long for a background save.


class CheckpointPlugin(Protocol):
    """The methods of Lightning's `CheckpointIO` that this package calls."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None: ...
    def load_checkpoint(self, path: Any) -> dict[str, Any]: ...
    def remove_checkpoint(self, path: Any) -> None: ...


class CheckpointManager:
    """Saves, loads and removes the checkpoints of one strategy.

    All ranks must make the same calls, except where a method says that it is not a collective. `custom_io` is the
    user's own CheckpointIO, if there is one, and `stock_plugin` is Lightning's default one.
    """

    def __init__(
        self, *, format: save.Format, asynchronous: bool, host_group: OpenHostGroup, stock_plugin: CheckpointPlugin
    ) -> None:
        self._format, self._stock_plugin = format, stock_plugin
        self.asynchronous = asynchronous
        self.needs_polling = asynchronous  # It is also true until a loaded checkpoint is released.
        self._host_group = host_group
        self._background = AsyncSaver()
        self._opened: OpenCheckpoint | None = None
        self._loaded_from = ""

    @property
    def is_busy(self) -> bool:
        return self._background.busy

    @without_garbage_collection()
    def save(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any, custom_io: CheckpointPlugin | None
    ) -> None:
        if storage_options is not None and custom_io is None:
            raise TypeError(
                "`storage_options` is only for a CheckpointIO plugin of your own. Configure a URL's file system "
                "through fsspec: with its environment variables, or with `fsspec.config.conf`."
            )
        self._release()
        contents = save.find_tensors(checkpoint)
        with self._host_group(True) as host_group:
            if custom_io is not None:
                task, path = begin(host_group, "save", path)
                warn_of_one_writer(host_group, path, f"the plugin {type(custom_io).__name__} needs full tensors")
                full = save.gather_full_checkpoint(task, contents)
                task.keep_on_rank_zero(lambda: custom_io.save_checkpoint(full, path, storage_options=storage_options))
                return
            snapshot, location = save.snapshot(contents, self._format, host_group.rank), filesystem.locate(path)
            # SLURM's handler requeues the job as soon as its save returns.
            if self.asynchronous and not host_group.is_temporary and "hpc_ckpt_" not in os.path.basename(path):
                staged = self._background.stage(snapshot)
                self._background.submit(partial(save.write, host_group, staged, location), location)
            else:
                self._background.wait()
                save.write(host_group, snapshot, location)

    def save_without_ranks(self, checkpoint: dict[str, Any], path: str | Path) -> None:
        """Write a checkpoint of full tensors to a file, in a process without ranks. This is not a collective."""
        location = filesystem.locate(path)
        if not isinstance(location, Path):
            filesystem.check_no_folder_at(location)
            self._stock_plugin.save_checkpoint(checkpoint, path)
            return
        with disk.replacing(location) as file:
            torch.save(checkpoint, file)

    def wait(self) -> None:
        """Wait for background saves, and raise if one has failed. This is not a collective."""
        self._background.wait()

    def wait_for(self, path: str | Path) -> None:
        """Wait until no background job is left that writes or removes this path. This is not a collective."""
        self._background.wait_for(filesystem.locate(path))

    @without_garbage_collection()
    def load(
        self,
        path: str | Path,
        weights_only: bool | None,
        custom_io: CheckpointPlugin | None,
        *,
        alone: bool = False,
        module: torch.nn.Module | None = None,
        is_lazy: IsLazy = is_trainers_state,
    ) -> dict[str, Any]:
        """Return the checkpoint dictionary. Its large tensors are lazy, unless a plugin loads it, or a process that is
        `alone`, without ranks. The weights in another strategy's folder get the names that they have in `module`."""
        self._release()
        self._background.wait()
        if custom_io is None and str(path).startswith(("http://", "https://")):
            # A web server may not support range requests. Lightning's plugin downloads and caches the file.
            custom_io = self._stock_plugin
        if alone:
            self._loaded_from = str(path)
            if custom_io is not None:
                return _load_by_plugin(custom_io, path, weights_only)
            return load_without_ranks(filesystem.locate(path), weights_only)
        with self._host_group(False) as host_group:
            self._close()
            task, path = begin(host_group, "load", path)
            self._loaded_from = str(path)
            if custom_io is not None:
                return task.run_locally(partial(_load_by_plugin, custom_io, path, weights_only))
            self._opened, self.needs_polling = OpenCheckpoint.open(task, filesystem.locate(path)), True
            try:
                checkpoint = self._opened.unpickle(weights_only, is_lazy)
                if self._opened.is_foreign and module is not None:
                    foreign.rename_weights(checkpoint, module)
                return checkpoint
            finally:
                if host_group.is_temporary:
                    self._close()

    @without_garbage_collection()
    def load_model(self, module: torch.nn.Module, checkpoint: Mapping[str, Any], strict: bool) -> None:
        with self._reporting_mismatch("this model"):
            if "state_dict" not in checkpoint:
                raise ValueError("it has no 'state_dict', so Lightning did not write it.")
            restore.load_module(module, checkpoint["state_dict"], strict)

    def load_optimizers(
        self, module: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer], checkpoint: Mapping[str, Any]
    ) -> None:
        for optimizer, saved in zip(optimizers, checkpoint["optimizer_states"], strict=False):
            self.load_optimizer(optimizer, saved, module)

    @without_garbage_collection()
    def load_optimizer(
        self, optimizer: torch.optim.Optimizer, saved: dict[str, Any], module: torch.nn.Module | None = None
    ) -> None:
        """Another strategy's folder names the parameters, as they are named in `module`."""
        with self._reporting_mismatch(f"the optimizer {type(optimizer).__name__}"):
            ordered = saved if module is None else foreign.in_optimizers_order(saved, optimizer, module)
            restore.load_optimizer(optimizer, ordered)

    def remove(self, path: str | Path, custom_io: CheckpointPlugin | None, *, is_global_zero: bool) -> None:
        """Remove a checkpoint. This is not a collective.

        If a background save is running, the removal is queued after it, and is dropped if the save fails.
        """
        self._release()
        if not is_global_zero:
            return
        if custom_io is not None:
            custom_io.remove_checkpoint(path)
        elif self._background.busy or self._background.failed:
            location = filesystem.locate(path)
            self._background.submit(partial(_remove_or_warn, location), location)
        else:
            filesystem.remove(filesystem.locate(path))

    def poll(self) -> None:
        """Between batches, release the loaded checkpoint, and raise if a background save has failed.

        This is not a collective.
        """
        is_released = self._opened is None or self._opened.release()
        self.needs_polling = self.asynchronous or not is_released
        if self.asynchronous:
            self._background.check()

    def finish(self) -> None:
        """At the end of a run, wait for background saves and free their memory."""
        background, self._background = self._background, AsyncSaver()
        self._close()
        background.wait()

    def abandon(self, can_succeed: Callable[[], bool], timeout: float) -> None:
        """After an exception, wait for background saves as long as they can still succeed, up to `timeout` seconds.

        This is not a collective, because the exception may be on this rank only.
        """
        deadline = time.monotonic() + timeout
        background, self._background, self._opened = self._background, AsyncSaver(), None
        try:
            background.wait(_GRACE_SECONDS)
            while background.busy and can_succeed() and time.monotonic() < deadline:
                background.wait(0.1)
        except Exception as error:  # Raising it would hide the exception that ends the run.
            log.error(error)
        if background.busy:
            log.warning("The run is ending during a background save. If that fails, earlier checkpoints are kept.")

    def _release(self) -> None:
        if self._opened is not None:
            self._opened.release()

    def _close(self) -> None:
        opened, self._opened = self._opened, None
        if opened is not None:
            opened.close()

    @contextlib.contextmanager
    def _reporting_mismatch(self, what: str) -> Iterator[None]:
        """Add the checkpoint's path to an error from loading it into `what`."""
        try:
            yield
        except (RuntimeError, ValueError) as error:
            raise RuntimeError(f"The checkpoint {self._loaded_from} does not fit {what}: {error}") from error


def has_sharded_tensors(checkpoint: dict[str, Any]) -> bool:
    return any(isinstance(leaf, ShardedTensor) for _, leaf in leaves(checkpoint))


def _load_by_plugin(io: CheckpointPlugin, path: str | Path, weights_only: bool | None) -> dict[str, Any]:
    options: dict[str, Any] = {} if weights_only is None else {"weights_only": weights_only}
    try:
        return io.load_checkpoint(path, **options)
    except IsADirectoryError as error:
        raise IsADirectoryError(
            f"it is a folder, which {type(io).__name__} cannot read. Load it without that plugin, or convert it with "
            f"`python -m torch.distributed.checkpoint.format_utils dcp_to_torch {path} converted.ckpt`."
        ) from error


def _remove_or_warn(location: Path | str) -> None:
    # Do not raise. Only rank 0 would see the error, and it would then skip saves that the other ranks start.
    try:
        filesystem.remove(location)
    except Exception as error:
        warnings.warn(f"Could not remove the checkpoint {location}: {error}", stacklevel=1)
