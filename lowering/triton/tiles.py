"""Which GEMM tiles to use, by architecture and shape. Nothing here is benchmarked.

Large tiles do the most multiply-adds for each byte loaded, and are as large as the registers and
shared memory allow without a spill. They pay only when there are enough of them to fill the card,
so medium tiles serve until then. Up to 16 rows, reading the weights is all the cost: tiles are
narrow, so that every multiprocessor reads, and deep, so that many bytes are in flight.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

SKINNY_ROWS = 16


class Tile(NamedTuple):
    m: int  # 1 multiplies without tensor cores
    n: int
    k: int
    warps: int
    stages: int
    split: int = 1  # runs of k that the warps sum side by side


@dataclasses.dataclass(frozen=True)
class Tiles:
    """The first of each list is the default, and mode="max-autotune" times the rest.

    Defaults other than the GEMV have equal warps and stages, so that one kernel can hold them all.
    """

    gemv: Sequence[Tile]
    skinny: Sequence[Tile]
    medium: Sequence[Tile]
    large: Sequence[Tile]


@dataclasses.dataclass(frozen=True)
class Architecture:
    shared_bytes: int  # the most that one program may use
    persistent: bool  # large tiles: one program a multiprocessor, looping over its tiles
    tiles: dict[int, Tiles]  # by the bytes of an activation: 1 for int8 and FP8, 2 or 4 for weight-only


_GEMV = (Tile(1, 4, 1024, 4, 1), Tile(1, 8, 512, 4, 1), Tile(1, 2, 2048, 4, 1))
_WEIGHT_ONLY_FP32 = Tiles(_GEMV, [Tile(16, 16, 16, 8, 3, 8)], [Tile(32, 64, 32, 8, 3)], [Tile(64, 64, 32, 8, 3)])
_WEIGHT_ONLY = Tiles(
    _GEMV,
    [Tile(16, 32, 64, 8, 3, 8), Tile(16, 16, 64, 4, 4, 4)],
    [Tile(64, 128, 64, 8, 3), Tile(32, 64, 128, 4, 3)],
    [Tile(128, 128, 64, 8, 3)],
)
_AMPERE = Tiles(
    _GEMV,
    [Tile(16, 32, 64, 8, 4, 8), Tile(16, 16, 128, 4, 4, 4)],
    [Tile(64, 64, 128, 8, 4), Tile(32, 64, 128, 4, 4), Tile(64, 128, 128, 4, 3)],
    [Tile(128, 128, 64, 8, 4), Tile(128, 128, 128, 8, 3)],
)
_HOPPER = Tiles(
    _GEMV,
    [Tile(16, 32, 128, 8, 4, 8), Tile(16, 16, 128, 4, 4, 4)],
    [Tile(64, 128, 128, 8, 4), Tile(64, 64, 128, 4, 4), Tile(64, 32, 256, 4, 4)],
    [Tile(128, 256, 128, 8, 4), Tile(256, 128, 128, 8, 4), Tile(128, 128, 128, 8, 4)],
)

ARCHITECTURES = {
    80: Architecture(163 * 1024, False, {1: _AMPERE, 2: _WEIGHT_ONLY, 4: _WEIGHT_ONLY_FP32}),
    89: Architecture(99 * 1024, False, {1: _AMPERE, 2: _WEIGHT_ONLY, 4: _WEIGHT_ONLY_FP32}),
    90: Architecture(227 * 1024, True, {1: _HOPPER, 2: _WEIGHT_ONLY, 4: _WEIGHT_ONLY_FP32}),
}


def architecture(capability: int) -> Architecture:
    """A card that is not listed gets the row that asks for the least shared memory."""
    return ARCHITECTURES.get(capability, ARCHITECTURES[89])


class Form(NamedTuple):
    """The tiles for M from `low` to `high`. A `high` of None has no end."""

    low: int
    high: int | None
    kind: str  # a field of Tiles
    tiles: Sequence[Tile]


def forms(
    tiles: Tiles, multiprocessors: int, widths: Sequence[int], gated: bool, low: int, high: int | None
) -> list[Form]:
    """The forms that cover every M from `low` to `high`."""

    def listed(kind: str) -> list[Tile]:
        return [fitted(tile, gated) for tile in getattr(tiles, kind)]

    if high == 1:
        return [Form(low, high, "gemv", listed("gemv"))]
    large = listed("large")[0]
    # Large tiles take over once there are enough of them for two thirds of the card.
    rows_of_tiles = -(-2 * multiprocessors // (3 * column_tiles(widths, large)))
    switch = max((rows_of_tiles - 1) * large.m, large.m // 2)
    ranges = ((0, SKINNY_ROWS, "skinny"), (SKINNY_ROWS + 1, switch, "medium"), (switch + 1, None, "large"))
    return [
        Form(first, last, kind, listed(kind))
        for first, last, kind in ranges
        if (last is None or low <= last) and (high is None or first <= high)
    ]


def fitted(tile: Tile, gated: bool) -> Tile:
    """A gated tile sums two weights, so half the width takes the same registers. tl.dot needs 16."""
    return tile._replace(n=max(tile.n // 2, 16)) if gated and tile.m > 1 else tile


def column_tiles(widths: Sequence[int], tile: Tile) -> int:
    return sum(-(-width // tile.n) for width in widths)
