"""Measures a rank's peak memory: the allocated tensors on a GPU, or the process's RSS on the CPU."""

import ctypes
import re
import sys
from pathlib import Path

import torch


def _process_bytes(field: str, file: str = "status") -> int:
    if sys.platform != "linux":
        return 0
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self", file).read_text())
    return int(found[1]) * 1024 if found else 0


def _others_share() -> int:
    """Each rank's RSS counts the pages that it shares with others in full."""
    return _process_bytes("RssShmem") - _process_bytes("Pss_Shmem", "smaps_rollup")


class PeakMemory:
    """Counts what is allocated after this object is made. On the CPU it needs Linux, and reads 0 elsewhere."""

    def __init__(self) -> None:
        self.process_bytes_before = _process_bytes("VmRSS") - _others_share()

    def restart(self, device: torch.device) -> None:
        """Reset the peak to the current usage."""
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        elif sys.platform == "linux":
            # glibc keeps freed memory, such as the full weights that a strategy has since sharded.
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(0)
            Path("/proc/self/clear_refs").write_text("5")

    def read(self, device: torch.device) -> int:
        if device.type == "cuda":
            return torch.cuda.max_memory_allocated(device)
        return _process_bytes("VmHWM") - _others_share() - self.process_bytes_before
