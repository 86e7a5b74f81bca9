"""End a process that waits for the rendezvous store past its timeout, at a time when there is no watchdog."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from lightning_yafsdp.comm.errors import SEE_DOCS

MARGIN_SECONDS = 10.0  # torch's own timeouts get this long to raise, where they work.


@contextmanager
def exiting_after(timeout: float, rank: int, waiting_for: str) -> Iterator[None]:
    """A client of the store waits for ever if the store's process is frozen, and no signal or exception reaches it."""
    message = (
        f"Rank {rank} has waited for {waiting_for} past timeout={timeout:g} s. Another rank froze or cannot be "
        "reached, most likely rank 0, which hosts the rendezvous store."
    )
    timer = threading.Timer(timeout + MARGIN_SECONDS, exit_with, [message])
    timer.name, timer.daemon = "yafsdp-deadline", True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def exit_with(message: str) -> NoReturn:
    """End the process from any thread, while the main thread is stuck."""
    print(f"RankLostError: {message} {SEE_DOCS}", file=sys.stderr, flush=True)
    os._exit(1)
