"""This machine's int8 multiply-add peak and read bandwidth."""

import ctypes
import functools
from importlib import resources
from typing import Any, NamedTuple

import torch

from quantpass.core import cpp
from quantpass.tools import timing

HAS_BF16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))  # Without it, fp32 is the faster float type.
_BYTES = 512 << 20
_MULTIPLY_ADDS = 10_000_000_000
_PATTERNS = [(streams, ahead) for streams in (1, 4, 8) for ahead in (0, 2048)]


class Limits(NamedTuple):
    multiply_adds: float  # a second
    bytes: float

    def __str__(self) -> str:
        return f"{2e-9 * self.multiply_adds:.0f} GOPS at peak, and {1e-9 * self.bytes:.1f} GB/s read"


@functools.cache
def _library() -> Any:
    library = cpp.load_library(cpp.headers(["tiles.h"]) + (resources.files(__package__) / "hardware.cpp").read_text())
    library.multiply.argtypes, library.multiply.restype = [ctypes.c_int, ctypes.c_int64], ctypes.c_double
    library.stream.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int]
    return library


def fastest_read(threads: int) -> Any:
    """A function that reads some memory in the best of several ways, and the size of that memory."""
    data = torch.ones(_BYTES, dtype=torch.uint8)

    def read(pattern: tuple[int, int]) -> None:
        _library().stream(threads, data.data_ptr(), _BYTES, *pattern)

    times = timing.interleaved({str(pattern): functools.partial(read, pattern) for pattern in _PATTERNS}, 3)
    return functools.partial(read, min(_PATTERNS, key=lambda pattern: sorted(times[str(pattern)])[1])), _BYTES


def measure(threads: int) -> Limits:
    """The best of five runs of each."""
    multiply, (read, size) = functools.partial(_library().multiply, threads, _MULTIPLY_ADDS), fastest_read(threads)
    times = timing.interleaved({"multiply": multiply, "read": read}, 5)
    return Limits(multiply() / min(times["multiply"]), size / min(times["read"]))
