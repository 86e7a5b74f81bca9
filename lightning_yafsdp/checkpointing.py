"""Lightning's checkpoint hooks, answered by the `checkpoint` package."""

import contextlib
import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins import CheckpointIO, TorchCheckpointIO
from lightning.pytorch import LightningModule, Trainer

from lightning_yafsdp.checkpoint import disk, places, restore, save
from lightning_yafsdp.checkpoint.agree import begin
from lightning_yafsdp.checkpoint.background import Background
from lightning_yafsdp.checkpoint.load import Opened
from lightning_yafsdp.checkpoint.whole import make_whole
from lightning_yafsdp.comm.team import Team

log = logging.getLogger(__name__)

_GRACE = 5.0  # seconds that a failing run gives a background save in any case


class Checkpointing:
    """Saves, loads and removes one strategy's checkpoints. All ranks make the same calls, unless a method says not."""

    def __init__(
        self, *, format: save.Format, asynchronous: bool, team: Callable[[str], AbstractContextManager[Team]]
    ) -> None:
        self._format = format
        self.asynchronous = asynchronous
        self._team = team
        self._background = Background()
        self._opened: Opened | None = None
        self._loaded_from = ""

    @property
    def is_busy(self) -> bool:
        return self._background.busy

    def save(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any, custom_io: CheckpointIO | None
    ) -> None:
        if storage_options is not None and custom_io is None:
            raise TypeError(
                "`storage_options` is only for a CheckpointIO plugin of your own. Configure a URL's file system "
                "through fsspec: with its environment variables, or with `fsspec.config.conf`."
            )
        self._release()
        contents = save.survey(checkpoint)
        with self._team("save_checkpoint") as team:
            if custom_io is not None:
                task, path = begin(team, "save", path)
                whole = make_whole(task, contents)
                task.on_first(lambda: custom_io.save_checkpoint(whole, path, storage_options=storage_options))
                return
            taken, place = save.snapshot(contents, self._format, team.rank), places.locate(path)
            # SLURM's handler requeues the job as soon as its save returns.
            if self.asynchronous and team.lasting and "hpc_ckpt_" not in os.path.basename(path):
                self._background.submit(partial(save.write, team, self._background.stage(taken), place), place)
            else:
                self._background.wait()
                save.write(team, taken, place)

    def save_alone(self, checkpoint: dict[str, Any], path: str | Path) -> None:
        """Not a collective: write whole tensors to a file, in a process without ranks."""
        place = places.locate(path)
        if not isinstance(place, Path):
            places.check_no_folder_at(place)
            TorchCheckpointIO().save_checkpoint(checkpoint, path)
            return
        with disk.replacing(place) as file:
            torch.save(checkpoint, file)

    def settle(self, trainer: Trainer) -> None:
        """After a save: wait for it, if what comes next relies on the file."""
        if trainer.interrupted or trainer.received_sigterm:
            self.wait()

    def wait(self) -> None:
        """Not a collective: wait for background saves, and raise if one has failed."""
        self._background.wait()

    def wait_for(self, path: str | Path) -> None:
        """Not a collective: wait until the disk shows whether a checkpoint is at this path."""
        self._background.wait_for(places.locate(path))

    def load(self, path: str | Path, weights_only: bool | None, custom_io: CheckpointIO | None) -> dict[str, Any]:
        self._release()
        self._background.wait()
        with self._team("load_checkpoint") as team:
            self._close()
            task, path = begin(team, "load", path)
            self._loaded_from = str(path)
            if custom_io is None and str(path).startswith(("http://", "https://")):
                custom_io = TorchCheckpointIO()  # Web servers need not serve ranges. This downloads and caches.
            if custom_io is not None:
                return task.privately(partial(_load_by_plugin, custom_io, path, weights_only))
            self._opened = Opened(task, places.locate(path))
            try:
                return self._opened.unpickle(weights_only)
            finally:
                if not team.lasting:
                    self._close()

    def load_model(self, module: LightningModule, checkpoint: Mapping[str, Any], strict: bool) -> None:
        with self._blaming("this model"):
            if "state_dict" not in checkpoint:
                raise ValueError("it has no 'state_dict', so Lightning did not write it.")
            restore.check_fit(module, checkpoint["state_dict"], strict)
            restore.load_module(module, checkpoint["state_dict"], strict)

    def load_optimizers(self, optimizers: Sequence[torch.optim.Optimizer], checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(optimizers, checkpoint["optimizer_states"], strict=False):
            with self._blaming(f"the optimizer {type(optimizer).__name__}"):
                restore.load_optimizer(optimizer, saved)

    def remove(self, path: str | Path, custom_io: CheckpointIO | None, *, is_global_zero: bool) -> None:
        """Not a collective. While a save is under way, the removal waits for it, and is dropped if it fails."""
        self._release()
        if not is_global_zero:
            return
        if custom_io is not None:
            custom_io.remove_checkpoint(path)
        elif self._background.busy or self._background.failed:
            place = places.locate(path)
            self._background.submit(partial(_remove_or_warn, place), place)
        else:
            places.remove(places.locate(path))

    def poll(self) -> None:
        """Between batches, and not a collective: raise if a background save has failed."""
        self._release()
        self._background.check()

    def finish(self) -> None:
        """At the end of a run: wait for background saves, and free their memory."""
        background, self._background = self._background, Background()
        self._close()
        background.wait()

    def abandon(self, can_succeed: Callable[[], bool], timeout: float) -> None:
        """After an exception, maybe on this rank alone: wait for background saves while there is hope for them."""
        deadline = time.monotonic() + timeout
        background, self._background, self._opened = self._background, Background(), None
        try:
            background.wait(_GRACE)
            while background.busy and can_succeed() and time.monotonic() < deadline:
                background.wait(0.1)
        except Exception as error:  # Raising it would hide the exception that ends the run.
            log.error(error)
        if background.busy:
            log.warning("The run ends during a background save. If it is cut short, earlier checkpoints stay.")

    def _release(self) -> None:
        if self._opened is not None:
            self._opened.release()

    def _close(self) -> None:
        opened, self._opened = self._opened, None
        if opened is not None:
            opened.close()

    @contextlib.contextmanager
    def _blaming(self, what: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            raise RuntimeError(f"The checkpoint {self._loaded_from} does not fit {what}: {error}") from error


def _load_by_plugin(io: CheckpointIO, path: str | Path, weights_only: bool | None) -> dict[str, Any]:
    options: dict[str, Any] = {} if weights_only is None else {"weights_only": weights_only}
    try:
        return io.load_checkpoint(path, **options)
    except IsADirectoryError as error:
        raise IsADirectoryError(
            f"it is a folder, which {type(io).__name__} cannot read. Load it without that plugin, or convert it with "
            f"`python -m torch.distributed.checkpoint.format_utils dcp_to_torch {path} converted.ckpt`."
        ) from error


def _remove_or_warn(place: Path | str) -> None:
    # Only rank 0 would know of this error, and it would then skip saves that the others begin.
    try:
        places.remove(place)
    except Exception as error:
        warnings.warn(f"Could not remove the checkpoint {place}: {error}", stacklevel=1)
