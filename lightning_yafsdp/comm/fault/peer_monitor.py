"""Notice at once when another rank's process ends."""

import contextlib
import threading

import torch
import torch.distributed as dist

from lightning_yafsdp.comm.host_group import FOREVER

_TAG = 1 << 19  # The group's other messages use low tags.
_CLOSE_SECONDS = 10


class PeerMonitor:
    """Watches the previous rank, whatever this rank is doing. So the ranks watch each other in a ring.

    Collectives don't always notice a dead rank. NCCL's kernels just wait, and gloo never wakes a transfer that was in
    progress when its connection closed. But gloo does fail a receive that has not begun, so each rank keeps one posted.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.is_broken = False
        self._group = group
        self._thread: threading.Thread | None = None
        if group.size() > 1:
            receive = group.recv([_token()], (group.rank() - 1) % group.size(), _TAG)
            self._thread = threading.Thread(target=self._wait, args=(receive,), name="yafsdp-peer-monitor", daemon=True)
            self._thread.start()

    def close(self) -> None:
        """Tell the next rank that this one is shutting down normally, and wait until the previous one says the same.

        If the group has been aborted, both end at once.
        """
        if self._thread is not None:
            with contextlib.suppress(RuntimeError):
                self._group.send([_token()], (self._group.rank() + 1) % self._group.size(), _TAG).wait()
            self._thread.join(_CLOSE_SECONDS)

    def _wait(self, receive: dist.Work) -> None:
        try:
            receive.wait(FOREVER)
        except RuntimeError:
            self.is_broken = True


def _token() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")
