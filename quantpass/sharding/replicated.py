"""Which parts of a quantized weight are sharded, and which stay whole on every rank.

The codes, less their padding, have the float weight's shape, so FSDP cuts and gathers them exactly as
it would the floats. The scales, vectors and padding columns are small, and stay whole on every rank,
because FSDP can gather nothing of another shape together with an uneven shard.

Grouped codes have no such shape. Their bytes are cut into one equal run for each index along the first axis.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from quantpass.core.formats import Grouped
from quantpass.core.layouts import WeightLayout
from quantpass.core.numerics import padded
from quantpass.errors import ShardingError
from quantpass.tensor.contents import Contents


@dataclasses.dataclass
class Replicated(Contents):
    """The parts of a sharded weight that are whole on every rank. Its `parts.codes` are only the padding columns."""

    on_every_rank: bool = True  # whether each rank has some of the real codes
    from_file: bool = False

    @classmethod
    def part_of(cls, contents: Contents, on_every_rank: bool) -> "Replicated":
        parts = contents.parts._replace(codes=padding_of(contents).clone())
        settings = contents.k, contents.scheme, contents.layout, contents.sizes
        return cls(parts, *settings, deferred=contents.deferred, on_every_rank=on_every_rank)

    def changed(self, change: Any) -> "Replicated":
        return dataclasses.replace(self, parts=self.parts.each(change))

    @property
    def run(self) -> int:
        """The bytes of grouped codes for each index along the first axis. It is 0 for other codes."""
        return _run_of(self)

    @property
    def lies_as_gathered(self) -> bool:
        """Whether the gathered codes serve without a copy."""
        is_rearranged = self.layout.is_transposed or self.layout is WeightLayout.FILTERS
        return bool(self.run) or (not is_rearranged and not self.parts.codes.numel())

    def completed(self, gathered: Tensor) -> Contents:
        """The whole weight, given all ranks' codes."""
        size = len(self.parts.codes), self.scheme.format.width(padded(self.k))
        if self.lies_as_gathered:
            return self.with_parts(self.parts._replace(codes=gathered.reshape(-1)[: math.prod(size)].view(size)))
        self.fill(whole := self.with_parts(self.parts._replace(codes=gathered.new_empty(size))), gathered)
        return whole

    def fill(self, whole: Contents, gathered: Tensor) -> None:
        if self.run:
            whole.parts.codes.copy_(self.completed(gathered).parts.codes)
        else:
            shaped_codes(whole).copy_(gathered)
            padding_of(whole).copy_(self.parts.codes)

    def shape_of(self, codes: Tensor) -> tuple[int, ...]:
        """Of the floats that some codes stand for. FSDP also keeps a shard flattened."""
        if not self.run:
            return tuple(codes.shape)
        return (
            (len(codes), *self.shape[1:]) if codes.dim() > 1 else (len(codes) // self.run * math.prod(self.shape[1:]),)
        )

    def size_for(self, shape: Sequence[int]) -> list[int]:
        """The inverse of `shape_of`."""
        if self.run and len(shape) > 1 and tuple(shape[1:]) != self.shape[1:]:
            raise ShardingError(f"{self.scheme.dtype} weights are sharded along their first axis only. Use Shard(0).")
        return list(shape) if not self.run else [shape[0], self.run] if len(shape) > 1 else [-1]


def _run_of(contents: Contents) -> int:
    format, rows = contents.scheme.format, len(contents.parts.codes)
    return (
        -(-rows * format.width(padded(contents.k)) // max(contents.shape[0], 1)) if isinstance(format, Grouped) else 0
    )


def shaped_codes(contents: Contents) -> Tensor:
    """The codes as they are sharded."""
    codes, count = contents.parts.codes, contents.shape[0]
    if isinstance(contents.scheme.format, Grouped):
        spare = count * (run := _run_of(contents)) - codes.numel()
        return codes if len(codes) == count else F.pad(codes.flatten(), (0, spare)).view(count, run)
    return contents.layout.parameter(codes[:, : contents.k], contents.shape)


def padding_of(contents: Contents) -> Tensor:
    codes = contents.parts.codes
    return (
        codes[:, :0] if isinstance(contents.scheme.format, Grouped) else contents.layout.padding(codes, contents.shape)
    )


def codes_within(contents: Contents, box: tuple[slice, ...]) -> Tensor:
    return shaped_codes(contents)[box[:1] if isinstance(contents.scheme.format, Grouped) else box]
