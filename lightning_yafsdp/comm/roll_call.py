"""Outside a run nobody serves requests. There, a collective first checks that all ranks have come for it."""

import atexit
import contextlib
import functools
import logging
import time

import torch.distributed as dist

from lightning_yafsdp.comm.errors import RanksDisagreeError

log = logging.getLogger(__name__)

WARN_SECONDS = 10


def roll_call(label: str, timeout: float) -> None:
    """Return when all ranks have called this with the same label. Raise if they don't."""
    if not dist.is_initialized():
        raise RuntimeError(f"Cannot go on with {label}: the state is sharded, and the process group was destroyed.")
    rank, size, store = dist.get_rank(), dist.get_world_size(), _store()
    round_ = (store.add("arrivals", 1) - 1) // size
    own = f"rank {rank} is {label}"
    first = store.compare_set(f"{round_}/first", "", own).decode()
    if first.split(" ", 2)[2] != own.split(" ", 2)[2]:
        store.set(f"{round_}/other", own)
    if store.add(f"{round_}/present", 1) == size and round_ >= 2:
        for key in ("first", "other", "present"):
            store.delete_key(f"{round_ - 2}/{key}")
    start, warned = time.monotonic(), False
    while store.add(f"{round_}/present", 0) < size:
        waited = time.monotonic() - start
        if waited > timeout or (store.check(["left"]) and store.add(f"{round_}/present", 0) < size):
            store.add(f"{round_}/present", -1)
            store.add("arrivals", -1)
            store.delete_key(f"{round_}/first")
            raise RanksDisagreeError(own, "other ranks have exited or are doing something else")
        if waited > WARN_SECONDS and not warned:
            log.warning("Rank %d is %s, and still waits for the others: every rank must call it.", rank, label)
            warned = True
        time.sleep(min(0.05, waited / 4))
    if store.check([f"{round_}/other"]):
        raise RanksDisagreeError(first, store.get(f"{round_}/other").decode())


@functools.cache
def report_exit() -> None:
    """Have this process say when it exits, so that no roll call waits for it."""

    @atexit.register
    def leave() -> None:
        with contextlib.suppress(RuntimeError):
            if dist.is_initialized() and dist.get_rank() > 0:  # Rank 0 takes the store with it.
                _store().set("left", "")


def _store() -> dist.Store:
    assert dist.group.WORLD is not None
    return dist.PrefixStore("yafsdp/roll-call", dist.group.WORLD.get_group_store())
