"""A barrier in the rendezvous store. Outside a run, it checks that all ranks have come for the same collective."""

import atexit
import contextlib
import logging
import time

import torch.distributed as dist

from lightning_yafsdp.comm.errors import RanksDisagreeError
from lightning_yafsdp.comm.fault.deadline import exiting_after
from lightning_yafsdp.comm.fault.error_store import poll_interval

log = logging.getLogger(__name__)

WARN_SECONDS = 10

# Like the default group, this belongs to the process.
_last_run = ""


def reset_store_barrier(run: str) -> None:
    """Use new keys, under a name that all ranks share. The store may hold the keys of a job that torchrun restarted."""
    global _last_run
    _last_run = run
    atexit.unregister(_announce_exit)
    atexit.register(_announce_exit)


def store_barrier(label: str, timeout: float) -> None:
    """Return when all ranks have called this with the same label. Raise if they don't.

    Follow it with a collective, which keeps rank 0, and so the store, from exiting while other ranks still read it.
    """
    if not dist.is_initialized():
        raise RuntimeError(f"Cannot go on with {label}: the state is sharded, and the process group was destroyed.")
    own = f"rank {dist.get_rank()} is {label}"
    try:
        with exiting_after(timeout, dist.get_rank(), f"the other ranks while {label}"):
            _barrier(_store(), own, label, timeout)
    except dist.DistError as error:
        raise RanksDisagreeError(own, "rank 0 has exited") from error


def _barrier(store: dist.Store, own: str, label: str, timeout: float) -> None:
    """`own` describes this rank for an error message."""
    size = dist.get_world_size()
    round_ = (store.add("arrivals", 1) - 1) // size
    if store.compare_set(f"{round_}/label", "", label).decode() != label:
        store.set(f"{round_}/other", own)
    else:
        store.compare_set(f"{round_}/first", "", own)
    if store.add(f"{round_}/present", 1) == size and round_ >= 2:
        for key in ("label", "first", "other", "present"):
            store.delete_key(f"{round_ - 2}/{key}")
    if not _wait_for_all(store, f"{round_}/present", own, timeout):
        store.add(f"{round_}/present", -1)
        store.add("arrivals", -1)
        for key in ("label", "first"):
            store.delete_key(f"{round_}/{key}")
        raise RanksDisagreeError(own, "other ranks have exited or are doing something else")
    if store.check([f"{round_}/other"]):
        raise RanksDisagreeError(*(store.get(f"{round_}/{key}").decode() for key in ("first", "other")))


def _wait_for_all(store: dist.Store, count: str, own: str, timeout: float) -> bool:
    size, start, warned = dist.get_world_size(), time.monotonic(), False
    while store.add(count, 0) < size:
        waited = time.monotonic() - start
        if waited > timeout or store.check(["left"]):
            return store.add(count, 0) >= size
        if waited > WARN_SECONDS and not warned:
            log.warning("YaFSDP: %s, and still waits for the others: every rank must call it.", own)
            warned = True
        time.sleep(min(poll_interval(size), waited / 4))
    return True


def _announce_exit() -> None:
    """Say that this process exits, so that no barrier waits for it."""
    with contextlib.suppress(RuntimeError):
        if dist.is_initialized() and dist.get_rank() > 0:  # The store ends with rank 0's process.
            _store().set("left", "")


def default_store() -> dist.Store:
    assert dist.group.WORLD is not None
    return dist.group.WORLD.get_group_store()


def _store() -> dist.Store:
    return dist.PrefixStore(f"yafsdp/barrier/{_last_run}", default_store())
