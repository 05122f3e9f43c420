"""The GEMM kernels that each architecture may choose among. The card itself times them.

Large tiles do the most multiply-adds for each byte loaded, and are as large as the registers and
shared memory allow without a spill. They pay only when there are enough of them to fill the card,
so medium tiles serve until then. Up to 16 rows, reading the weights is all the cost: tiles are
narrow, so that every multiprocessor reads, and deep, so that many bytes are in flight.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

SKINNY_ROWS = 16
_LARGE_AREA = 128 * 128


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    stages: int  # the steps along K whose loads are in flight
    split: int = 1  # runs of k that the warps sum side by side


class Gemv(NamedTuple):
    """A kernel for one row, with no tensor cores."""

    n: int
    k: int
    warps: int


class Tiled(NamedTuple):
    """A tensor-core kernel. It has a tile for each range of rows, and they share its warps."""

    warps: int
    skinny: Tile
    medium: Tile
    large: Tile
    resident: int = 0  # Programs on each multiprocessor, which loop over tiles. With 0, each tile has a program.
    tma: bool = False  # Whether the copy engine loads the large tiles.


Candidate = Gemv | Tiled


@dataclasses.dataclass(frozen=True)
class Architecture:
    shared_bytes: int  # the most that one program may use
    # By what is multiplied: "int8", "fp8", or for weight-only "half" and "float". An untimed choice takes the first.
    gemms: Mapping[str, Mapping[str, Tiled]]
    # How FP8 sums get into fp32, where the tensor cores keep only about 14 bits. See gemm.py.jinja.
    fp8_promotion: str | None = None
    has_slow_int8: bool = False


GEMVS = {"gemv": Gemv(4, 1024, 4), "gemv-wide": Gemv(16, 512, 4)}

# A weight-only kernel converts its weights in registers, and must keep them off the left of a wgmma: ptxas
# before 13.3 can corrupt that form. tf32x3 splits both operands there, so its tiles are too short for wgmma.
_FLOAT = {"single": Tiled(8, Tile(16, 16, 16, 3, 8), Tile(32, 64, 32, 3), Tile(32, 128, 32, 2))}
_HALF = {
    "single": Tiled(8, Tile(16, 32, 64, 3, 8), Tile(64, 128, 64, 3), Tile(128, 128, 64, 3)),
    "paired": Tiled(4, Tile(16, 16, 64, 3, 4), Tile(32, 64, 128, 3), Tile(64, 128, 64, 3)),
}
_WEIGHT_ONLY = {"half": _HALF, "float": _FLOAT}

# "single" fills a multiprocessor with one program. "paired" takes at most half its registers and shared memory,
# so that one program multiplies while the other waits for its sums or runs its epilogue.
_MMA_SINGLE = Tiled(8, Tile(16, 32, 64, 4, 8), Tile(64, 64, 128, 4), Tile(128, 128, 64, 4))
_MMA_PAIRED = Tiled(4, Tile(16, 16, 128, 3, 4), Tile(32, 64, 128, 4), Tile(64, 128, 64, 4))
_MMA = {"single": _MMA_SINGLE, "paired": _MMA_PAIRED}
_MMA_DEEP = _MMA | {"deep": _MMA_SINGLE._replace(medium=Tile(64, 128, 128, 4), large=Tile(128, 128, 128, 4))}

_SINGLE = Tiled(8, Tile(16, 32, 128, 4, 8), Tile(64, 128, 128, 4), Tile(128, 256, 128, 4), resident=1)
_PAIRED = Tiled(4, Tile(16, 16, 128, 4, 4), Tile(64, 64, 128, 4), Tile(128, 128, 128, 3))
_HOPPER = {
    "paired": _PAIRED,
    "paired-tma": _PAIRED._replace(resident=2, tma=True),
    "single-tma": _SINGLE._replace(tma=True),
}
# Promoting FP8 sums takes a second accumulator, which halves the tile.
_HOPPER_FP8 = {
    "paired": _PAIRED._replace(large=Tile(64, 128, 128, 4)),
    "single-tma": _SINGLE._replace(large=Tile(128, 128, 128, 5), tma=True),
}
_BLACKWELL = {"paired": _PAIRED, "single-tma": _SINGLE._replace(medium=Tile(128, 64, 128, 4), tma=True)}
_MMA_TMA = _MMA | {"single-tma": _MMA_SINGLE._replace(large=Tile(128, 128, 128, 3), resident=1, tma=True)}

ARCHITECTURES = {
    80: Architecture(163 << 10, {"int8": _MMA_DEEP, **_WEIGHT_ONLY}),
    86: Architecture(99 << 10, {"int8": _MMA, **_WEIGHT_ONLY}),
    89: Architecture(99 << 10, {"int8": _MMA, "fp8": _MMA, **_WEIGHT_ONLY}, fp8_promotion="add"),
    90: Architecture(227 << 10, {"int8": _HOPPER, "fp8": _HOPPER_FP8, **_WEIGHT_ONLY}, fp8_promotion="dot"),
    100: Architecture(227 << 10, {"int8": _BLACKWELL, "fp8": _BLACKWELL, **_WEIGHT_ONLY}),
    103: Architecture(227 << 10, {"int8": _MMA, "fp8": _BLACKWELL, **_WEIGHT_ONLY}, has_slow_int8=True),
    120: Architecture(99 << 10, {"int8": _MMA_TMA, "fp8": _MMA_TMA, **_WEIGHT_ONLY}),
}


class Form(NamedTuple):
    """The part of a `Tiled` kernel that serves M from `low` to `high`. A `high` of None has no end."""

    low: int
    high: int | None
    kind: str  # "skinny", "medium" or "large"

    def tile(self, kernel: Tiled, gated: bool) -> Tile:
        """A gated tile sums two weights, so half the width takes the same registers. tl.dot needs 16."""
        tile = getattr(kernel, self.kind)
        return tile._replace(n=max(tile.n // 2, 16)) if gated else tile


def forms(multiprocessors: int, outputs: int, low: int, high: int | None) -> list[Form]:
    """The forms that cover every M from `low` to `high`, for weights with this many rows in all."""
    # Large tiles take over once the output has 4/3 of a 128 x 128 tile for each multiprocessor.
    switch = max(4 * multiprocessors * _LARGE_AREA // (3 * max(outputs, 128)) // 128 * 128, 64)
    ranges = ((0, SKINNY_ROWS, "skinny"), (SKINNY_ROWS + 1, switch, "medium"), (switch + 1, None, "large"))
    return [
        Form(max(first, low), min((end for end in (last, high) if end is not None), default=None), kind)
        for first, last, kind in ranges
        if (last is None or low <= last) and (high is None or first <= high)
    ]


def column_tiles(widths: Sequence[int], columns: int) -> int:
    return sum(-(-width // columns) for width in widths)
