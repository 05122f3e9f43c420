"""Gives the memory of replaced float weights back to the system."""

import ctypes
import itertools
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from quantpass.core import compat

# The most that is copied out of a file, as a share of what that frees.
_MOST_COPIED = 0.1


def foreign_memory(model: nn.Module) -> dict[int, int]:
    """The address and size of each storage that torch did not allocate. `from_pretrained` maps its files."""
    return {compat.storage_address(each): each.untyped_storage().nbytes() for each in _foreign(model)}


def release(model: nn.Module, before: Mapping[int, int]) -> None:
    """A mapped file stays in memory whole while one bias lies in it, so the few tensors that remain are copied out.

    `before` is what `foreign_memory` gave before the weights were replaced.
    """
    remaining = _foreign(model)
    for span in [span for span in _private_files() if any(at in span for at in before)] if before else ():
        inside = [each for each in remaining if compat.storage_address(each) in span]
        storages = {compat.storage_address(each): each.untyped_storage() for each in inside}
        if sum(map(len, storages.values())) <= _MOST_COPIED * sum(size for at, size in before.items() if at in span):
            copies = {at: storage.clone() for at, storage in storages.items()}
            for each in inside:
                place = copies[compat.storage_address(each)], each.storage_offset(), each.shape, each.stride()
                each.data = each.new_empty(0).set_(*place)
    # glibc keeps the room that the floats and the temporaries took, where codes lie between them.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _foreign(model: nn.Module) -> list[Tensor]:
    return [
        each
        for each in itertools.chain(model.parameters(), model.buffers())
        if type(each) in (Tensor, nn.Parameter) and each.is_cpu and each.layout is torch.strided
        if not each.is_inference() and not each.untyped_storage().resizable()
    ]


def _private_files() -> list[range]:
    """The addresses of each writable file mapping whose writes no other process sees."""
    found = re.findall(rb"(?m)^(\w+)-(\w+) rw-p \S+ \S+ [1-9]", Path("/proc/self/maps").read_bytes())
    return [range(int(start, 16), int(end, 16)) for start, end in found]
