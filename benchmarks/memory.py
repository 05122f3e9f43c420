"""Measures the memory that a piece of work takes."""

import ctypes
import gc
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any


def resident(field: str) -> int:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(f"{field}:"))
    return 1024 * int(line.split()[1])


def settled(field: str) -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return resident(field)


def added_peak(work: Callable[[], Any]) -> int:
    """How far the process's resident memory rises during `work`, mapped files included."""
    before = settled("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return resident("VmHWM") - before


class PeakMemory:
    """`bytes` is the peak above the level before the block, sampled each millisecond, and `kept` what stays.

    Mapped files do not count, since the system can drop their pages at any time.
    """

    def __init__(self) -> None:
        self.bytes, self.kept, self.ended = 0, 0, threading.Event()

    def __enter__(self) -> "PeakMemory":
        self.before, self.sampler = settled("RssAnon"), threading.Thread(target=self._sample)
        self.sampler.start()
        return self

    def __exit__(self, *failure: Any) -> None:
        self.ended.set()
        self.sampler.join()
        self.kept = settled("RssAnon") - self.before

    def _sample(self) -> None:
        while not self.ended.wait(0.001):
            self.bytes = max(self.bytes, resident("RssAnon") - self.before)
