"""See Ctrl-C from another thread. Python raises KeyboardInterrupt only once a blocking collective has returned."""

import contextlib
import os
import signal
import threading


class Interrupts:
    """Sees nothing outside the main thread, or where an event loop already takes note of signals."""

    def __init__(self) -> None:
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._reading, False)
        os.set_blocking(self._writing, False)
        self._replace(-1, self._writing)

    def arrived(self) -> bool:
        """Whether one has come since the last call, and is going to raise."""
        with contextlib.suppress(BlockingIOError):
            numbers = os.read(self._reading, 4096)
            return signal.SIGINT in numbers and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return False

    def close(self) -> None:
        self._replace(self._writing, -1)
        os.close(self._reading)
        os.close(self._writing)

    @staticmethod
    def _replace(expected: int, descriptor: int) -> None:
        if threading.current_thread() is threading.main_thread():
            found = signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
            if found != expected:
                signal.set_wakeup_fd(found)
