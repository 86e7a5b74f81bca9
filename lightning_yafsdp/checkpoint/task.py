"""Run a step on several ranks, and turn a failure on one of them into the same error on all."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from lightning_yafsdp.comm.host_group import HostGroup

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, slots=True)
class PackedError:
    """An exception as plain data, which can be sent to other ranks even if the exception cannot be pickled."""

    kind: type[Exception]
    errno: int | None
    text: str

    @classmethod
    def of(cls, error: Exception) -> "PackedError":
        # Callers catch these types, as they do around torch.save and torch.load. Any other becomes RuntimeError.
        kinds = (FileNotFoundError, PermissionError, IsADirectoryError, OSError, pickle.UnpicklingError)
        kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
        text = str(error) if isinstance(error, (*kinds, RuntimeError)) else f"{type(error).__name__}: {error}"
        return cls(kind=kind, errno=getattr(error, "errno", None), text=text)

    def error(self, context: str) -> Exception:
        """Rebuild the exception, with `context` in front of its message."""
        if issubclass(self.kind, OSError) and self.errno is not None:
            return self.kind(self.errno, f"{context}: {self.text.removeprefix(f'[Errno {self.errno}] ')}")
        return self.kind(f"{context}: {self.text}")


@dataclass(frozen=True, slots=True)
class Task:
    """Work that all ranks do in steps. If a step fails on any rank, it raises on all ranks.

    Every method is a collective on the host group. Error messages start with `error_prefix`.
    """

    host_group: HostGroup
    error_prefix: str

    def run_locally(self, step: Callable[[], T]) -> T:
        """Run the step on every rank, and return this rank's result. The result is not sent to other ranks."""
        results, cause, failure = [], None, None
        try:
            results.append(step())
        except Exception as error:
            cause, failure = error, (self.host_group.rank, PackedError.of(error))
        with self._naming_the_task(cause):
            failure = self.host_group.all_reduce(failure, lambda first, second: first or second)
        if failure is not None:
            raise failure[1].error(f"{self.error_prefix} (on rank {failure[0]})") from cause
        return results[0]

    def keep_on_rank_zero(self, step: Callable[[], T]) -> Any:
        """Run the step on rank 0. Return its result there, and None on the other ranks."""
        return self.run_locally(step if self.host_group.rank == 0 else lambda: None)

    def on_rank_zero(self, step: Callable[[], T]) -> T:
        """Run the step on rank 0, and return its result on every rank."""
        return self._send(self.host_group.broadcast, self.keep_on_rank_zero(step))

    def scatter(self, step: Callable[[], list[T]]) -> T:
        """Run the step on rank 0, and return one element of its result on each rank."""
        return self._send(self.host_group.scatter, self.keep_on_rank_zero(step))

    def gather(self, step: Callable[[], T]) -> list[T]:
        """Run the step on every rank. Return all their results on rank 0, and an empty list on the other ranks."""
        return self._send(self.host_group.gather, self.run_locally(step))

    def distinct(self, step: Callable[[], T]) -> list[T]:
        """Run the step on every rank, and return the different results."""
        return self._send(self.host_group.distinct, self.run_locally(step))

    def _send(self, collective: Callable[[Any], T], value: Any) -> T:
        with self._naming_the_task(None):
            return collective(value)

    @contextmanager
    def _naming_the_task(self, cause: Exception | None) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            reason = f"{cause}; then " if cause else ""
            raise RuntimeError(f"{self.error_prefix}: {reason}another rank stopped answering ({error})") from error


def begin(host_group: HostGroup, verb: str, path: T) -> tuple[Task, T]:
    """Start a save or a load, and return its task and rank 0's path.

    The ranks' paths can differ, because ModelCheckpoint builds file names from each rank's own metrics.
    """
    first = Task(host_group, f"Could not {verb} the checkpoint {path}").on_rank_zero(lambda: path)
    return Task(host_group, f"Could not {verb} the checkpoint {first}"), first
