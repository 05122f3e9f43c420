"""Lets a CPU kernel read a weight where it lies in the page cache, which saves copying it.

A file is mapped once, and only the pages of the launch under way are kept in this process's memory.
Reading a mapped file that has been cut short ends the process. So launches hold a lease on the file, and Linux makes
any writer wait until it is given up. Where there is no lease to be had, the weight is copied.
"""

import contextlib
import fcntl
import mmap
import os
import signal
from typing import Any

import torch
from torch import Tensor

from quantpass.offloading.sources import POPULATE_READ, File
from quantpass.offloading.to_cpu import advise

_NO_RESERVE = 0x4000  # MAP_NORESERVE, since the file may be larger than memory


class Mapping:
    """Its methods raise OSError if the weights must be copied. If the file is damaged, copying says how."""

    def __init__(self, file: File) -> None:
        file.reading()
        pages = mmap.mmap(file.descriptor, 0, mmap.MAP_PRIVATE | _NO_RESERVE)
        with contextlib.suppress(OSError):  # Not every system has huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
        self.file, self.bytes = file, torch.frombuffer(pages, dtype=torch.uint8)
        self._address, self._size = self.bytes.data_ptr(), len(pages)
        self._held: list[tuple[int, int]] = []
        self._lease: int | None = None
        self.tensors: dict[Any, Tensor] = {}  # over its bytes, kept because making one takes longer than its pages do

    def hold(self, offset: int, size: int) -> None:
        """These bytes may then be read until `drop`."""
        if self.file.is_public and not self._held:
            self._renew_lease()
        self._held.append((offset, offset + size))
        advise(self._address, self._size, offset, offset + size, POPULATE_READ)

    def drop(self) -> None:
        while self._held:
            with contextlib.suppress(OSError):  # The process has locked its memory, and so wants the pages kept.
                advise(self._address, self._size, *self._held.pop(), mmap.MADV_DONTNEED)

    def end_lease(self) -> None:
        if (own := self._lease) is not None:
            self._lease = None
            with contextlib.suppress(OSError):  # It has run out already, or was never granted.
                fcntl.fcntl(own, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            os.close(own)

    def _renew_lease(self) -> None:
        """It lasts from launch to launch until a writer is waiting, since Linux lets the writer in after some time."""
        if self._lease is not None and fcntl.fcntl(self._lease, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
            return
        self.end_lease()
        # A lease belongs to an open file, and forked processes share ours.
        self._lease = own = os.open(f"/proc/self/fd/{self.file.descriptor}", os.O_RDONLY)
        try:
            fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGURG)  # A waiting writer sends a signal, and this is harmless.
            fcntl.fcntl(own, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            self.file.reading()
        except BaseException:
            self.end_lease()
            raise
