"""Run a step on several ranks, and turn a failure on one of them into the same error on all."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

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

    def all_gather(self, step: Callable[[], T]) -> list[T]:
        """Run the step on every rank, and return all their results."""
        cause = None
        outcome: T | PackedError
        try:
            outcome = step()
        except Exception as error:
            cause, outcome = error, PackedError.of(error)
        try:
            outcomes = self.host_group.all_gather(outcome)
        except RuntimeError as error:
            reason = f"{cause}; then " if cause else ""
            raise RuntimeError(f"{self.error_prefix}: {reason}another rank stopped answering ({error})") from error
        results = []
        for rank, result in enumerate(outcomes):
            if isinstance(result, PackedError):
                raise result.error(f"{self.error_prefix} (on rank {rank})") from cause
            results.append(result)
        return results

    def on_rank_zero(self, step: Callable[[], T]) -> T:
        """Run the step on rank 0, and return its result on every rank."""
        (result,) = self.all_gather(lambda: [step()] if self.host_group.rank == 0 else [])[0]
        return result

    def run_locally(self, step: Callable[[], T]) -> T:
        """Run the step on every rank, and return this rank's result. The result is not sent to other ranks."""
        kept: list[T] = []
        self.all_gather(lambda: kept.append(step()))
        return kept[0]


def begin(host_group: HostGroup, verb: str, path: T) -> tuple[Task, T]:
    """Start a save or a load, and return its task and rank 0's path.

    The ranks' paths can differ, because ModelCheckpoint builds file names from each rank's own metrics.
    """
    first = Task(host_group, f"Could not {verb} the checkpoint {path}").on_rank_zero(lambda: path)
    return Task(host_group, f"Could not {verb} the checkpoint {first}"), first
