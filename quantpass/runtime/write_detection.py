"""Tells whether a float weight has been written to, in constant time and with no wait for a GPU.

Its storage is marked copy-on-write, with one owner. torch clears that mark at the first request for a writable
pointer, which every write makes: through `.data`, in a fused optimizer, or from NumPy. Some reads make one too,
so a cleared mark only calls for a comparison of checksums. Our own reads go through an alias, which has no mark.

On a GPU two kinds of write ask for no such pointer. multi_tensor_ops.py mends one. The other is a training step that a
CUDA graph replays. Its gradients stay in place, so the checksum of a weight that has one is compared at every call.
"""

import ctypes
import functools
import itertools
import operator
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantpass.core import compat, cpp
from quantpass.runtime import multi_tensor_ops

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PIECE = 1 << 18
# The attribute in which a storage counts how often it was marked. Weights can share a storage, and marking it
# again for one must not hide a write from another.
_MARKS = "_quantpass_marks"
_all_marks = [0]
_version = operator.attrgetter("_version")


class Stamp(NamedTuple):
    """While it holds, nothing has written to the weight.

    A write on another thread may have its pointer before the mark is made, and end after the checksum. It then raises
    the weight's version or, if it went through `.data`, lets go of the storage.
    """

    mark: int | None
    address: int
    view: tuple[Any, ...]
    version: int | None
    uses: int

    @staticmethod
    def of(weight: Tensor) -> "Stamp | None":
        """None if a write would not show."""
        if not compat.is_copy_on_write(weight) or _may_be_replayed(weight):
            return None
        mark, address = getattr(weight.untyped_storage(), _MARKS, None), compat.storage_address(weight)
        view = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
        version = None if weight.is_inference() else weight._version
        return Stamp(mark, address, view, version, compat.storage_uses(weight))

    def holds(self, weight: Tensor) -> bool:
        return (now := Stamp.of(weight)) is not None and now[:-1] == self[:-1] and now.uses >= self.uses


class CachedCall:
    """Quantized weights from the last call, reused while all the float weights' stamps hold. It checks them faster."""

    def __init__(self, results: list[Tensor], aliases: dict[int, Tensor], stamps: list[Any], marks: int) -> None:
        """The keys of `aliases` are positions among the call's arguments, and each has a stamp."""
        self.results, self.aliases, self.marks = results, aliases, marks
        stamps = list(filter(None, stamps))
        self.addresses, self.offsets = [stamp.address for stamp in stamps], [stamp.view[0] for stamp in stamps]
        self.has_version = [stamp.version is not None for stamp in stamps]
        self.versions = sum(stamp.version or 0 for stamp in stamps)
        self.shared = [(index, stamp.uses) for index, stamp in enumerate(stamps) if stamp.uses > 1]
        self.may_move = any(alias.nbytes < alias.untyped_storage().nbytes() for alias in aliases.values())
        self.is_on_gpu = any(alias.is_cuda for alias in aliases.values())

    def holds(self, weights: Sequence[Tensor]) -> bool:
        return (
            all(map(compat.is_copy_on_write, weights))
            and self.marks == _all_marks[0]  # Second, since `watch` counts a mark before it makes it.
            and self.addresses == list(map(compat.storage_address, weights))
            and self.versions == sum(map(_version, itertools.compress(weights, self.has_version)))
            and not (self.shared and any(compat.storage_uses(weights[index]) < uses for index, uses in self.shared))
            and not (self.may_move and self.offsets != list(map(Tensor.storage_offset, weights)))
            and not (self.is_on_gpu and any(map(_may_be_replayed, weights)))
        )


def _may_be_replayed(weight: Tensor) -> bool:
    return weight.is_cuda and weight.is_leaf and weight.grad is not None


def marks_made() -> int:
    return _all_marks[0]


def watch(weight: Tensor) -> None:
    """Marks the weight's storage. Shared and pinned memory stays unmarked, since others can write to it."""
    storage = weight.untyped_storage()
    if compat.is_copy_on_write(weight) and hasattr(storage, _MARKS):
        return
    if weight.is_cpu and (weight.is_shared() or weight.is_pinned()):
        return
    if weight.is_cuda:
        multi_tensor_ops.report_writes()
    # Counted first. Another thread, or this one after an interrupt, must not take the new mark for the old one.
    _all_marks[0] += 1
    setattr(storage, _MARKS, _all_marks[0])
    try:
        torch._lazy_clone(weight.detach())
    except RuntimeError:  # Its memory is not from torch's allocator: a mapped file's, for instance.
        if not weight.is_cpu:
            _all_marks[0] -= 1
            return
        library().make_markable(ctypes.c_void_p(storage._cdata))
        torch._lazy_clone(weight.detach())


def alias_of(weight: Tensor) -> Tensor:
    """The same memory under another storage. It is valid while the weight's stamp holds, or during the call."""
    storage = compat.borrowed_storage(weight)
    return weight.new_empty(0).set_(storage, weight.storage_offset(), weight.shape, weight.stride())


def checksum_of(weight: Tensor) -> Tensor:
    """For each row, the wrapping sum of its values' bits, each times a random 64-bit key of its column."""
    bits = torch.atleast_1d(weight).view(_INTEGERS[weight.itemsize])
    width = bits.numel() // len(bits)
    keys = torch.randint(-(2**63), 2**63 - 1, (width,), generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    keys, step = keys.to(weight.device), max(_PIECE * (1 if weight.is_cpu else 64) // width, 1)
    return torch.cat([(piece.reshape(-1, width) * keys).sum(1) for piece in bits.split(step)])


@functools.cache
def library() -> Any:
    return cpp.load_library((resources.files(__package__) / "markable.cpp").read_text(encoding="utf-8"), ["c10"])
