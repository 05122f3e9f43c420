"""The transport for CPU compute: the thread in reader.cpp."""

import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import torch

from quantpass.core import cpp, processor
from quantpass.offloading.sources import File, Piece, Source, read_error


@functools.cache
def _library() -> Any:
    library: Any = cpp.load_library(
        (resources.files(__package__) / "reader.cpp").read_text(encoding="utf-8"), ["c10", "torch_cpu"]
    )
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    for function, result, arguments in (
        (library.open_reader, pointer, []),
        (library.close_reader, None, [pointer]),
        (library.submit, integer, [pointer, pointer, integer, ctypes.c_bool]),
        (library.advise, ctypes.c_int, [pointer, *[integer] * 3, ctypes.c_int, ctypes.c_int]),
        (library.finish, integer, [pointer, integer, ctypes.c_int, pointer]),
    ):
        function.restype, function.argtypes = result, arguments
    return library


def advise(mapping: int, size: int, first: int, last: int, advice: int) -> None:
    """`madvise` for part of a mapping of `size` bytes, on the kernels' threads."""
    if number := _library().advise(mapping, size, first, last, advice, torch.get_num_threads()):
        raise OSError(number, os.strerror(number))


class CpuTransport:
    """CPU kernels have ended when they return, so a copy may start at once."""

    is_capturing = False

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.memory = torch.empty(capacity, dtype=torch.uint8, device=device)
        self.reader = _library().open_reader()
        self.sources: set[Source] = set()
        self.cores = processor.usable_cores()
        weakref.finalize(self, _close, self.reader, os.getpid(), self.memory, self.sources)

    def enter(self) -> None:
        pass

    def leave(self) -> None:
        pass

    def start(self, pieces: Sequence[Piece]) -> Callable[[], None]:
        fields: list[int] = []
        copied = {piece.source for piece in pieces if not piece.is_mapped}
        checks = [source.reading() for source in copied if isinstance(source, File)]
        for source, offset, target, size, is_mapped in pieces:
            self.sources.add(source)
            origin = (source.descriptor, offset) if isinstance(source, File) else (-1, source.bytes.data_ptr() + offset)
            fields += (*origin, 0 if is_mapped else self.memory.data_ptr() + target, size)
        threads = torch.get_num_threads()
        has_a_core = threads < self.cores
        ticket = _library().submit(self.reader, (ctypes.c_int64 * len(fields))(*fields), len(pieces), has_a_core)

        def wait() -> None:
            number = ctypes.c_int64()
            if ticket >= 0 and (failed := _library().finish(self.reader, ticket, threads, ctypes.byref(number))) >= 0:
                raise read_error(pieces[failed].source, number.value)
            for check in checks:
                check()

        return wait


def _close(reader: int, process: int, *used_by_the_thread: Any) -> None:
    if os.getpid() == process:  # A forked process has no such thread.
        _library().close_reader(reader)
