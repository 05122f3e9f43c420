"""Where offloaded bytes lie: in host memory, or in a file."""

import contextlib
import functools
import mmap
import os
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from quantpass.errors import OffloadError
from quantpass.offloading.ledger import aligned

_PIECE = 1 << 20  # It stays in cache between the read and the checksum.
_HUGE_PAGE = 2 << 20
POPULATE_READ = 22  # MADV_POPULATE_READ, which reports a failed read as an error and not by a signal


class Pages:
    """Host memory. It is registered with CUDA where it lies, since `pin_memory` rounds up to a power of two."""

    name = "host memory"

    def __init__(self, size: int) -> None:
        try:
            self.bytes = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
        except OSError as error:
            raise OffloadError(
                f"Cannot get {size} bytes of host memory ({error.strerror}). Give a folder, to offload to disk."
            ) from error
        self.end, self.is_registered = 0, False

    def append(self, data: Tensor) -> int:
        offset, self.end = self.end, self.end + aligned(len(data))
        self.bytes[offset : offset + len(data)] = data
        return offset

    def register(self, device: torch.device) -> None:
        if self.is_registered:
            return
        runtime, portable = torch.cuda.cudart(), 1
        with torch.cuda.device(device):
            status = runtime.cudaHostRegister(self.bytes.data_ptr(), len(self.bytes), portable)
        if status != 0:
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)  # The next launch reports CUDA's last error, and so clears it.
            raise OffloadError(
                f"CUDA cannot pin {len(self.bytes)} bytes of host memory ({runtime.cudaGetErrorString(status)}). "
                "Give a folder, to offload to disk."
            )
        self.is_registered = True
        weakref.finalize(self, _unregister, self.bytes, device).atexit = False

    def read_into(self, target: Tensor, offset: int) -> None:
        target.copy_(self.bytes[offset : offset + len(target)])


def _unregister(pages: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)  # A copy may still be reading them.
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(pages.data_ptr())


class File:
    """An open file, which stays readable if its name is deleted or given to another."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self.descriptor, self.name, self.end = file.fileno(), name, 0
        weakref.finalize(self, file.close)
        self._stamp: tuple[int, int] | None = None  # of a file that others can write to
        self._refused: tuple[int, int] | None = None
        self._checksums: dict[tuple[int, int, int], int] = {}
        self.can_be_mapped = True  # until that has failed once

    @property
    def is_public(self) -> bool:
        """Whether others can write to it."""
        return self._stamp is not None

    @classmethod
    def existing(cls, path: Path) -> "File":
        file = cls(path.open("rb", buffering=0), str(path))
        file._stamp = file._current_stamp()
        return file

    @classmethod
    def scratch(cls, folder: Path) -> "File":
        """A file with no name. No other process can open it, and it disappears even if this process is killed."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return cls(tempfile.TemporaryFile(buffering=0, dir=folder), f"the offload file in {folder}")
        except OSError as error:
            raise OffloadError(f"Cannot make a file in {folder} ({error.strerror}). Choose another folder.") from error

    def append(self, data: Tensor) -> int:
        offset, rest = self.end, data.cpu().numpy().data
        try:
            while rest:
                rest = rest[os.pwrite(self.descriptor, rest, offset + len(data) - len(rest)) :]
            os.ftruncate(self.descriptor, offset + aligned(len(data)))
        except OSError as error:
            raise OffloadError(
                f"Cannot write to {self.name} ({error.strerror}). Free some space, or choose another folder."
            ) from error
        self.end += aligned(len(data))
        return offset

    def read_into(self, target: Tensor, offset: int) -> None:
        done = self.reading()
        self._fill(target, offset)
        done()

    def reading(self) -> Callable[[], None]:
        """Call this before a read, and call its result afterwards. Both raise if the file has been overwritten."""
        if self._stamp is None:
            return lambda: None
        if (before := self._current_stamp()) != self._stamp:
            if before == self._refused or not self._holds_the_same():
                self._refused = before
                raise self._changed()
            self._stamp = before

        def done() -> None:
            if self._current_stamp() != before:
                raise self._changed()

        return done

    def pieces(self, offset: int, size: int, into: Tensor | None = None) -> Iterator[Tensor]:
        """Reads bytes a piece at a time. Each piece is a part of `into`, or else valid only until the next."""
        buffer = torch.empty(min(size, _PIECE), dtype=torch.uint8, device="cpu") if into is None else into
        for start in range(0, size, _PIECE):
            piece = buffer[: size - start] if into is None else into[start : start + _PIECE]
            self._fill(piece, offset + start)
            yield piece

    def checksum(self, offset: int, size: int, seed: int, into: Tensor | None = None) -> int:
        """The CRC-32 of some bytes. It is remembered, to recognise a file that was only touched, or was restored."""
        if into is None and size >= _HUGE_PAGE:
            self._cache_in_huge_pages(offset, size)
        return self._checksums.setdefault((offset, size, seed), self._crc(offset, size, seed, into))

    def _cache_in_huge_pages(self, offset: int, size: int) -> None:
        """Bytes that stay in the file are mapped at each use, and huge pages make that ten times quicker.

        Linux gives the page cache those for a mapping that asks, and small ones for `read`.
        """
        skipped = offset % _HUGE_PAGE
        with (
            contextlib.suppress(OSError, ValueError),  # Reading reports a damaged file.
            mmap.mmap(self.descriptor, skipped + size, prot=mmap.PROT_READ, offset=offset - skipped) as pages,
        ):
            pages.madvise(mmap.MADV_HUGEPAGE)
            for start in range(0, len(pages), _HUGE_PAGE):
                pages.madvise(POPULATE_READ, start, mmap.PAGESIZE)
                pages.madvise(mmap.MADV_DONTNEED, start, _HUGE_PAGE)

    def _crc(self, offset: int, size: int, seed: int, into: Tensor | None = None) -> int:
        pieces = self.pieces(offset, size, into)
        return functools.reduce(lambda crc, piece: zlib.crc32(piece.numpy().data, crc), pieces, seed)

    def _holds_the_same(self) -> bool:
        with contextlib.suppress(OffloadError):
            return bool(self._checksums) and all(self._crc(*span) == crc for span, crc in self._checksums.items())
        return False

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def _changed(self) -> OffloadError:
        return OffloadError(
            f"Cannot read a weight from {self.name}: it was cut short or overwritten since the model was loaded. "
            "Put it back, or load the model again. To replace a checkpoint that is in use, rename the new files "
            "over it, as quantpass.save does."
        )

    def _fill(self, target: Tensor, offset: int) -> None:
        rest = target.numpy().data
        while rest:
            try:
                count = os.preadv(self.descriptor, [rest], offset + len(target) - len(rest))
            except OSError as error:
                raise read_error(self, error.errno or 0) from error
            if not count:
                raise read_error(self, 0)
            rest = rest[count:]


Source = Pages | File


class Piece(NamedTuple):
    """One copy, from a source into the staging memory."""

    source: Source
    offset: int
    target: int
    size: int
    is_mapped: bool = False  # It is then only brought into the page cache.


def read_error(source: Source, number: int) -> OffloadError:
    """An error number of 0 stands for the end of the file."""
    cause = os.strerror(number) if number else "it was cut short"
    return OffloadError(f"Cannot read a weight from {source.name}: {cause}. Repair it, then call the model again.")
