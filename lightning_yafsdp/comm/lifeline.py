"""Notice that a neighbouring rank has died, whatever this one is doing.

Collectives don't always tell. NCCL's kernels just wait, and gloo never wakes a transfer that was under way when its
connection closed. But gloo does fail a receive that has not begun, so each rank keeps one posted for the whole run.
"""

import contextlib
import threading

import torch
import torch.distributed as dist

from lightning_yafsdp.comm.team import FOREVER

_TAG = 1 << 19  # apart from the group's other messages
_PARTING_SECONDS = 10


class Lifeline:
    """A ring: each rank hears of the death of the one before it."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.is_broken = False
        self._group = group
        self._thread: threading.Thread | None = None
        if group.size() > 1:
            farewell = group.recv([_token()], (group.rank() - 1) % group.size(), _TAG)
            self._thread = threading.Thread(target=self._hold, args=(farewell,), name="yafsdp-lifeline", daemon=True)
            self._thread.start()

    def close(self) -> None:
        """Take leave of both neighbours. If the group has been cut, that is over at once."""
        if self._thread is not None:
            with contextlib.suppress(RuntimeError):
                self._group.send([_token()], (self._group.rank() + 1) % self._group.size(), _TAG).wait()
            self._thread.join(_PARTING_SECONDS)

    def _hold(self, farewell: dist.Work) -> None:
        try:
            farewell.wait(FOREVER)
        except RuntimeError:
            self.is_broken = True


def _token() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")
