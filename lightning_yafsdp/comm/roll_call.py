"""Outside a run nobody serves requests. There, a collective first checks that all ranks have come for it."""

import atexit
import contextlib
import logging
import time

import torch.distributed as dist

from lightning_yafsdp.comm.errors import RanksDisagreeError

log = logging.getLogger(__name__)

WARN_SECONDS = 10

# Like the default group, this belongs to the process.
_last_run = ""


def open_roll(run: str) -> None:
    """Start afresh, under a name that all ranks share. The store may hold the keys of a job that torchrun restarted."""
    global _last_run
    _last_run = run
    atexit.unregister(_leave)
    atexit.register(_leave)


def roll_call(label: str, timeout: float) -> None:
    """Return when all ranks have called this with the same label. Raise if they don't.

    Follow it with a collective, which keeps rank 0, and so the store, from leaving while others still read it.
    """
    if not dist.is_initialized():
        raise RuntimeError(f"Cannot go on with {label}: the state is sharded, and the process group was destroyed.")
    own = f"rank {dist.get_rank()} is {label}"
    try:
        _call(_store(), own, timeout)
    except dist.DistError as error:
        raise RanksDisagreeError(own, "rank 0 has exited") from error


def _call(store: dist.Store, own: str, timeout: float) -> None:
    size = dist.get_world_size()
    round_ = (store.add("arrivals", 1) - 1) // size
    first = store.compare_set(f"{round_}/first", "", own).decode()
    if first.split(" ", 2)[2] != own.split(" ", 2)[2]:
        store.set(f"{round_}/other", own)
    if store.add(f"{round_}/present", 1) == size and round_ >= 2:
        for key in ("first", "other", "present"):
            store.delete_key(f"{round_ - 2}/{key}")
    if not _all_come(store, f"{round_}/present", own, timeout):
        store.add(f"{round_}/present", -1)
        store.add("arrivals", -1)
        store.delete_key(f"{round_}/first")
        raise RanksDisagreeError(own, "other ranks have exited or are doing something else")
    if store.check([f"{round_}/other"]):
        raise RanksDisagreeError(first, store.get(f"{round_}/other").decode())


def _all_come(store: dist.Store, count: str, own: str, timeout: float) -> bool:
    size, start, warned = dist.get_world_size(), time.monotonic(), False
    while store.add(count, 0) < size:
        waited = time.monotonic() - start
        if waited > timeout or store.check(["left"]):
            return store.add(count, 0) >= size
        if waited > WARN_SECONDS and not warned:
            log.warning("YaFSDP: %s, and still waits for the others: every rank must call it.", own)
            warned = True
        time.sleep(min(0.05, waited / 4))
    return True


def _leave() -> None:
    """Say that this process exits, so that no roll call waits for it."""
    with contextlib.suppress(RuntimeError):
        if dist.is_initialized() and dist.get_rank() > 0:  # Rank 0 takes the store with it.
            _store().set("left", "")


def _store() -> dist.Store:
    assert dist.group.WORLD is not None
    return dist.PrefixStore(f"yafsdp/roll-call/{_last_run}", dist.group.WORLD.get_group_store())
