"""End the pending collectives of process groups, when the ranks that they wait for will not come.

Note [Aborting NCCL]
An aborted gloo collective raises. An NCCL kernel that is aborted just ends, and the kernels queued behind it go on
with whatever its output held. The host may be a whole optimizer step ahead of them. So NCCL is aborted only if the
device cannot finish its work, and a rank that has aborted it no longer knows its weights: it must not save them.
"""

import contextlib
import threading
import time
from collections.abc import Iterable
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_yafsdp._torch_compat import all_process_groups

ABORT_SECONDS = 3.0


def abort_gloo(groups: Iterable[dist.ProcessGroup]) -> None:
    """Gloo has no abort, but a receive that times out closes all connections of its group."""
    for group in _with_backend("gloo", groups):
        for peer in range(group.size()):
            if peer != group.rank():
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, 1 << 20).wait(timedelta(milliseconds=1))


def abort_nccl(groups: Iterable[dist.ProcessGroup]) -> None:
    """An abort waits for the kernels of all other groups, which may be stuck too. So each group gets a thread, and
    this returns after ABORT_SECONDS at the latest. NCCL's group calls cannot batch the aborts: their state is per
    thread, and torch aborts on a thread of its own."""
    on_nccl = _with_backend("nccl", groups)
    threads = [threading.Thread(target=group.abort, name="yafsdp-abort", daemon=True) for group in on_nccl]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + ABORT_SECONDS
    for thread in threads:
        thread.join(deadline - time.monotonic())


def _with_backend(name: str, groups: Iterable[dist.ProcessGroup]) -> list[dist.ProcessGroup]:
    alive = all_process_groups()  # The user may have destroyed them all.
    return [
        group for group in groups if group in alive and group.size() > 1 and name in dist.get_backend(group).lower()
    ]
