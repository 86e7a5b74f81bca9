"""Turn one rank's failure into the same error on every rank."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from lightning_yafsdp.comm.team import Team

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, slots=True)
class PackedError:
    """An exception as plain data, which can travel between ranks whatever the exception held."""

    kind: type[Exception]
    errno: int | None
    text: str

    @classmethod
    def of(cls, error: Exception) -> "PackedError":
        # Callers tell these kinds apart, as they do with torch.save and torch.load.
        kinds = (FileNotFoundError, PermissionError, IsADirectoryError, OSError, pickle.UnpicklingError)
        kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
        text = str(error) if isinstance(error, (*kinds, RuntimeError)) else f"{type(error).__name__}: {error}"
        return cls(kind=kind, errno=getattr(error, "errno", None), text=text)

    def error(self, context: str) -> Exception:
        if issubclass(self.kind, OSError) and self.errno is not None:
            return self.kind(self.errno, f"{context}: {self.text.removeprefix(f'[Errno {self.errno}] ')}")
        return self.kind(f"{context}: {self.text}")


@dataclass(frozen=True, slots=True)
class Task:
    """Work that all ranks do in steps. A step that fails anywhere raises everywhere, starting with `complaint`."""

    team: Team
    complaint: str

    def everywhere(self, step: Callable[[], T]) -> list[T]:
        """Run the step on every rank, and return all their results."""
        cause = None
        outcome: T | PackedError
        try:
            outcome = step()
        except Exception as error:
            cause, outcome = error, PackedError.of(error)
        try:
            outcomes = self.team.all_gather(outcome)
        except RuntimeError as error:
            reason = f"{cause}; then " if cause else ""
            raise RuntimeError(f"{self.complaint}: {reason}another rank stopped answering ({error})") from error
        results = []
        for rank, result in enumerate(outcomes):
            if isinstance(result, PackedError):
                raise result.error(f"{self.complaint} (on rank {rank})") from cause
            results.append(result)
        return results

    def on_first(self, step: Callable[[], T]) -> T:
        """Run the step on rank 0, and return its result on every rank."""
        (result,) = self.everywhere(lambda: [step()] if self.team.rank == 0 else [])[0]
        return result

    def privately(self, step: Callable[[], T]) -> T:
        """Run the step on every rank, and let each keep its own result."""
        kept: list[T] = []
        self.everywhere(lambda: kept.append(step()))
        return kept[0]


def begin(team: Team, verb: str, place: T) -> tuple[Task, T]:
    """Settle on rank 0's path: ModelCheckpoint fills file names from each rank's own metrics."""
    first = Task(team, f"Could not {verb} the checkpoint {place}").on_first(lambda: place)
    return Task(team, f"Could not {verb} the checkpoint {first}"), first
