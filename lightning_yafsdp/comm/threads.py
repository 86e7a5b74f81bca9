"""Keep communication threads from interrupting each other."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def starting_patient_threads() -> Iterator[None]:
    """Threads that start inside get their full share of a core, but don't preempt another thread when they wake.

    Gloo's socket thread spins while a sender holds the connection's lock. Where cores are scarce, it would preempt that
    very sender, and spin for a whole time slice.
    """
    changed = _switch("SCHED_OTHER", "SCHED_BATCH")  # New threads inherit it.
    try:
        yield
    finally:
        if changed:
            _switch("SCHED_BATCH", "SCHED_OTHER")


def _switch(old: str, new: str) -> bool:
    try:
        if os.sched_getscheduler(0) != getattr(os, old):
            return False
        os.sched_setscheduler(0, getattr(os, new), os.sched_param(0))
    except (AttributeError, OSError):  # Not Linux, or not allowed.
        return False
    return True
