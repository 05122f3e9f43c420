"""Lets a CPU kernel read a weight where it lies in the page cache, which saves copying it.

Reading a mapped file that has been cut short ends the process. So a launch holds a lease on the file, and Linux makes
any writer wait until the launch is over. Where there is no lease to be had, the weight is copied.
"""

import contextlib
import fcntl
import mmap
import os
import signal

import torch
from torch import Tensor

from quantpass.offloading.sources import File

_POPULATE_READ = 22  # MADV_POPULATE_READ, which reports a failed read as an error and not by a signal


def mapped(file: File, offset: int, size: int, until: contextlib.ExitStack) -> Tensor | None:
    """Some bytes of the file, which may be read until that stack closes. None if they must be copied."""
    try:
        if file.is_public:
            _lease(file, until)
        file.reading()
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(file.descriptor, skipped + size, mmap.MAP_PRIVATE, offset=offset - skipped)
        until.callback(pages.madvise, mmap.MADV_DONTNEED)
        with contextlib.suppress(OSError):  # Not every system has huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
        pages.madvise(_POPULATE_READ)
    except (OSError, ValueError):  # If the file is damaged, copying says how.
        return None
    return torch.frombuffer(pages, dtype=torch.uint8, offset=skipped)


def _lease(file: File, until: contextlib.ExitStack) -> None:
    """A lease belongs to an open file, and forked processes share ours. So each launch opens its own."""
    own = os.open(f"/proc/self/fd/{file.descriptor}", os.O_RDONLY)
    until.callback(os.close, own)
    fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGURG)  # A waiting writer is announced by a signal. This one is harmless.
    fcntl.fcntl(own, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    until.callback(_end_lease, own)


def _end_lease(descriptor: int) -> None:
    with contextlib.suppress(BlockingIOError):  # It has run out already.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
