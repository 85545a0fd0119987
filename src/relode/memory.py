"""The most memory that this process holds over a stretch of time. Only Linux can start that count anew."""

import ctypes
import gc
import re
from contextlib import suppress
from pathlib import Path

PROCESS = Path("/proc/self")


class PeakMemory:
    """Counts from the moment at which it is made."""

    def __init__(self) -> None:
        try:
            (PROCESS / "clear_refs").write_text("5")  # the code that resets the peak
            self.is_known = True
        except OSError:
            self.is_known = False

    def megabytes(self) -> float | None:
        """Of resident memory, libraries included."""
        found = self.is_known and re.search(
            r"VmHWM:\s*(\d+) kB", (PROCESS / "status").read_text(errors="replace")
        )
        return int(found[1]) * 1024 / 1e6 if found else None


def release_memory() -> None:
    """Give the system back what an earlier job has freed, or it would count towards the next one's peak."""
    gc.collect()
    with suppress(AttributeError, OSError, TypeError):  # Only glibc keeps it, and has this function.
        ctypes.CDLL(None).malloc_trim(0)
