"""The errors with which a run ends because of other ranks, and what their messages refer to."""

import os
import re
from importlib import resources
from pathlib import Path

import torch
import torch.distributed as dist

_PACKAGE = Path(str(resources.files("lightning_yafsdp")))
_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{_PACKAGE}{os.sep}")
# pip installs the manual inside the package. In a clone, it lies beside the package.
_DOCS = _PACKAGE / "docs" if (_PACKAGE / "docs").is_dir() else _PACKAGE.parent / "docs"
SEE_DOCS = f"See {_DOCS / 'troubleshooting.md'}."
SEE_COMPATIBILITY = f"See {_DOCS / 'compatibility.md'}."  # It ends every refusal.
SEE_EXPERTS = f"See {_DOCS / 'experts.md'}."


def is_library(file: str) -> bool:
    """Whether a frame is torch's or this package's, and so not the line to show to the user."""
    return file.startswith(_LIBRARIES)


# Gloo raises plain RuntimeErrors. Most begin with the path of its source file.
_BACKEND_WORDS = re.compile(r"gloo/|pair closure|NCCL")


class RanksDisagreeError(RuntimeError):
    """Two ranks are at different calls, each of which needs all ranks. Each argument says what one rank does."""

    def __str__(self) -> str:
        return (
            f"The ranks disagree: {', while '.join(self.args)}. Each of these needs all ranks, so every rank must "
            f"call it, in the same order: take it out of any `if rank == 0`. {SEE_DOCS} {SEE_COMPATIBILITY}"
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
