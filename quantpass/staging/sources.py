"""Where offloaded bytes lie: in host memory, or in a file."""

import contextlib
import mmap
import os
import tempfile
import weakref
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from quantpass.errors import OffloadError
from quantpass.staging.ledger import aligned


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

    @classmethod
    def existing(cls, path: Path) -> "File":
        return cls(path.open("rb", buffering=0), str(path))

    @classmethod
    def scratch(cls, folder: Path) -> "File":
        """It has no name, so no other process can meet it, and it is gone however this one ends."""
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


def read_error(source: Source, number: int) -> OffloadError:
    """An error number of 0 stands for the end of the file."""
    cause = os.strerror(number) if number else "it was cut short"
    return OffloadError(f"Cannot read a weight from {source.name}: {cause}. Repair it, then call the model again.")
