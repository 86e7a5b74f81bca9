"""The two ways in which a run ends because of other ranks."""

import os
import re
from pathlib import Path

import torch
import torch.distributed as dist

SEE_DOCS = "See docs/troubleshooting.md."
_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


def is_library(file: str) -> bool:
    """Whether a frame is torch's or this package's, and so not the line to show to the user."""
    return file.startswith(_LIBRARIES)


# Gloo raises plain RuntimeErrors. Most begin with the path of its source file.
_BACKEND_WORDS = re.compile(r"gloo/|pair closure|NCCL")


class RanksDisagreeError(RuntimeError):
    """Ranks are at points that cannot both be served."""

    def __init__(self, *sides: str) -> None:
        super().__init__(*sides)

    def __str__(self) -> str:
        return (
            f"The ranks disagree: {', while '.join(self.args)}. Each of these needs all ranks, so every rank must "
            f"call it, in the same order: take it out of any `if rank == 0`. {SEE_DOCS}"
        )


class RankLostError(RuntimeError):
    """Another rank raised, died, froze or never came."""


def is_from_backend(error: BaseException | None) -> bool:
    """Whether a collective failed or timed out, and nothing has explained that yet."""
    if not isinstance(error, RuntimeError) or isinstance(error, RankLostError):
        return False
    return (
        isinstance(error, dist.DistError) or bool(_BACKEND_WORDS.search(str(error))) or is_from_backend(error.__cause__)
    )
