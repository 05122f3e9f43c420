"""Tells whether a float weight has changed since it was quantized."""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

_INTEGERS = {2: torch.int16, 4: torch.int32}
_SAMPLES = 16


class Repeat:
    """The results of a call's steps, and one check of all its weights. Checking each took a tenth of a decode step."""

    def __init__(self, args: list[Any], given: int, positions: list[int]) -> None:
        self.results, self.positions = args[given:], positions
        self.tracked = [position for position in positions if not args[position].is_inference()]
        addresses = [address for position in positions for address in _sampled_addresses(args[position])]
        start, end = min(addresses, default=0), max(addresses, default=-1) + 1
        # As bytes: given an unaligned array, `take` would copy all of it, with the gaps between the weights.
        span = memoryview((ctypes.c_char * (end - start)).from_address(start))
        self.memory = np.frombuffer(span, np.uint8) if addresses else None
        self.indices = np.array(addresses, np.int64) - start
        self.stamps, self.sample = self._stamps(args), self._sample()

    def holds(self, args: list[Any]) -> bool:
        return self._stamps(args) == self.stamps and self._sample() == self.sample  # Equal stamps make it safe to read.

    def _stamps(self, args: list[Any]) -> tuple[list[int], list[int]]:
        addresses = [args[position].data_ptr() for position in self.positions]
        return addresses, [args[position]._version for position in self.tracked]

    def _sample(self) -> bytes:
        return b"" if self.memory is None else self.memory.take(self.indices).tobytes()


def stamp_of(weight: Tensor) -> tuple[Any, int]:
    """What changes when torch records a change. A tensor made under inference_mode has no version."""
    return None if weight.is_inference() else weight._version, weight.data_ptr()


def probe_of(weight: Tensor) -> memoryview:
    """A live view of a few of a CPU weight's values, which is valid while its stamp holds.

    torch does not record a fused optimizer's step, or a LoRA merge through `.data`. Those change
    nearly every value, so a sample finds them for under a microsecond. On a GPU, reading one would
    wait for the device on every call.
    """
    if not weight.is_cpu:
        return memoryview(b"")
    places = _sampled(weight)
    memory = (ctypes.c_char * (places.stop * weight.itemsize)).from_address(weight.data_ptr())
    return memoryview(memory).cast("B").cast("I" if weight.itemsize == 4 else "H")[:: places.step]


def _sampled(weight: Tensor) -> range:
    span = 1 + sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    return range(0, span, span // _SAMPLES | 1)


def _sampled_addresses(weight: Tensor) -> list[int]:
    """Of each byte that the probe shows."""
    start, size = weight.data_ptr(), weight.itemsize
    return [start + size * place + byte for place in _sampled(weight) for byte in range(size) if weight.is_cpu]


def checksum_of(weight: Tensor) -> Tensor:
    """The wrapping sums of the bits along each axis."""
    bits = weight.detach().view(_INTEGERS[weight.element_size()])
    return torch.cat([bits.sum(axis, dtype=bits.dtype).flatten() for axis in (0, -1)])
