"""What a code is: its bits, its range, and how a float is rounded to it."""

import bisect
import dataclasses
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Format:
    """The type of a matrix's codes. Ops and files give a format by its name."""

    name: str
    element: torch.dtype  # what a code's bits mean, and its dtype in a file
    storage: torch.dtype  # its dtype in memory
    largest: float | None  # what a row's largest magnitude is scaled to, or None if rows have no scale

    @property
    def bits(self) -> int:
        return 8 * self.element.itemsize

    @property
    def is_quantized(self) -> bool:
        """False for the float rows of a weight-only layer."""
        return self.bits < 16

    @property
    def is_integer(self) -> bool:
        return not self.element.is_floating_point

    @property
    def has_scales(self) -> bool:
        return self.largest is not None

    @property
    def rows(self) -> "Format | None":
        """The format of the activation codes that a weight of this one can meet. With None it is always weight-only."""
        return self

    def width(self, depth: int) -> int:
        """The elements that a row of this many codes takes."""
        return depth

    def depth(self, width: int) -> int:
        return width

    def encode(self, x: Tensor, scales: Tensor) -> Tensor:
        """Divides fp32 rows by their scales, and rounds to nearest even. A NaN scale gives arbitrary codes."""
        assert self.largest is not None
        x = x * scales.reciprocal()[:, None]
        if self.is_quantized:
            x = x.nan_to_num().clamp(-self.largest, self.largest)
        return (x.round() if self.is_integer else x).to(self.element).view(self.storage)

    def decode(self, codes: Tensor) -> Tensor:
        """The codes' values in fp32, not yet scaled."""
        return codes.view(self.element).float()

    def clamp(self, values: Tensor) -> Tensor:
        """To the range of the codes' values."""
        limits = (torch.iinfo if self.is_integer else torch.finfo)(self.element)
        return values.clamp(limits.min, limits.max)

    def spacing(self, values: Tensor) -> Tensor:
        """The gap between the codes on either side of each value."""
        if self.is_integer:
            return torch.ones_like(values)
        limits = torch.finfo(self.element)
        return values.abs().clamp_min(limits.smallest_normal).log2().floor().exp2() * limits.eps


@dataclasses.dataclass(frozen=True)
class Grouped(Format):
    """Each group of codes along a row has a scale of its own. A value is its code's level times that scale.

    A row of bytes holds its codes, then its groups' scales, then any zero points, and is padded to a multiple of 16.
    4-bit codes go in blocks of 64. Byte i has code i in its low half and code i + 32 in its high half, so that one mask
    and one shift give two vectors. The kernels are written for each kind of level and of scale, and take any pair.
    """

    code_bits: int
    group: int
    # "centred" is the code less 8, "zeroed" the code less its group's zero point, and "e4m3" its value as FP8.
    # Any other is the name of one of the TABLES.
    levels: str
    scale: str  # one of the SCALES

    @property
    def bits(self) -> int:
        return self.code_bits

    @property
    def table(self) -> tuple[float, ...] | None:
        return TABLES.get(self.levels)

    @property
    def side_types(self) -> tuple[torch.dtype, ...]:
        """What a row has for each group. FP8 codes have room for a zero point, and do not use it."""
        return SCALES[self.scale], *[torch.uint8] * (self.levels in ("zeroed", "e4m3"))

    @property
    def side_bytes(self) -> int:
        return sum(each.itemsize for each in self.side_types)

    def groups(self, depth: int) -> int:
        return -(-depth // self.group)

    def width(self, depth: int) -> int:
        return -(-(depth * self.bits // 8 + self.groups(depth) * self.side_bytes) // 16) * 16

    def depth(self, width: int) -> int:
        return 64 * bisect.bisect_left(range(width), width, key=lambda blocks: self.width(64 * blocks))

    def pack(self, codes: Tensor, *sides: Tensor) -> Tensor:
        """Rows, from their unsigned codes and a matrix for each of the `side_types`."""
        if self.bits == 4:
            low, high = codes.unflatten(1, (-1, 2, 32)).unbind(2)
            codes = (low | high << 4).flatten(1)
        typed = (side.to(dtype).reshape(-1) for side, dtype in zip(sides, self.side_types, strict=True))
        rows = torch.cat([codes, *(side.clone().view(torch.uint8).view(len(codes), -1) for side in typed)], 1)
        return F.pad(rows, (0, -rows.shape[1] % 16))

    def unpack(self, rows: Tensor) -> list[Tensor]:
        """The arguments of `pack`."""
        depth = self.depth(rows.shape[1])
        sizes = [depth * self.bits // 8, *(self.groups(depth) * each.itemsize for each in self.side_types)]
        codes, *sides = rows[:, : sum(sizes)].split(sizes, 1)
        if self.bits == 4:
            codes = codes.unflatten(1, (-1, 32))
            codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
        pairs = zip(sides, self.side_types, strict=True)
        return [codes, *(side.reshape(-1).view(dtype).view(len(rows), self.groups(depth)) for side, dtype in pairs)]

    def decode(self, codes: Tensor) -> Tensor:
        codes, scales, *zeros = self.unpack(codes)
        if self.table is not None:
            levels = codes.new_tensor(self.table, dtype=torch.float32)[codes.int()]
        elif self.levels == "e4m3":
            levels = FP8.decode(codes)
        else:
            levels = codes.float() - (self._for_codes(zeros[0], codes.shape[1]) if zeros else 8)
        return levels * self._for_codes(self.scale_values(scales), codes.shape[1])

    def scale_values(self, scales: Tensor) -> Tensor:
        """An exponent of 0 gives zero, which is nearest to its 2^-127 without the slow denormals."""
        if self.scale == "e8m0":
            return (scales.int() << 23).view(torch.float32)
        return FP8.decode(scales) if self.scale == "e4m3" else scales.float()

    def _in_groups(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, -x.shape[1] % self.group)).unflatten(1, (-1, self.group))

    def _for_codes(self, of_groups: Tensor, depth: int) -> Tensor:
        return of_groups.repeat_interleave(self.group, 1)[:, :depth]


@dataclasses.dataclass(frozen=True)
class Stepped(Grouped):
    """Our 4 bits. A group's scale is a whole number, its step, from -15 to 16, and a value is (code - 8) * step.

    That always fits int8. So the int8 kernels multiply these weights, with exact sums at any number of rows.
    """

    @property
    def rows(self) -> Format:
        return INT8

    def steps(self, groups: Tensor) -> Tensor:
        """The best step for each run along the last axis. Its sign gives the largest value the code -8."""
        low, high = groups.aminmax(dim=-1, keepdim=True)
        nearest = (torch.maximum(high, -low) / 8).round()
        best, least = nearest, torch.full_like(nearest, torch.inf)
        for change in (0, -1, 1):
            size = (nearest + change).clamp(1, 16)
            step = torch.where(high > -low, -size.clamp_max(15), size)
            error = (self.nearest(groups, step) * step - groups).square_().sum(-1, keepdim=True)
            best, least = torch.where(error < least, step, best), torch.minimum(error, least)
        return best

    def nearest(self, values: Tensor, steps: Tensor) -> Tensor:
        return (values / steps).round_().clamp_(-8, 7)

    def from_levels(self, levels: Tensor, steps: Tensor) -> Tensor:
        return self.pack((levels + 8).to(torch.uint8), steps)

    def encode(self, x: Tensor, scales: Tensor) -> Tensor:
        steps = self.steps(groups := self._in_groups((x * scales.reciprocal()[:, None]).nan_to_num()))
        return self.from_levels(self.nearest(groups, steps).flatten(1)[:, : x.shape[1]], steps[..., 0])


@dataclasses.dataclass(frozen=True)
class Foreign(Grouped):
    """Other tools' groups, exactly as they rounded them."""

    @property
    def rows(self) -> Format | None:
        """A 4-bit code less its zero point is an int8, so each group's sum can be exact."""
        return INT8 if (self.bits, self.levels) == (4, "zeroed") else None

    def encode(self, x: Tensor, scales: Tensor) -> Tensor:
        """For rows that are written to."""
        groups, top = self._in_groups((x * scales.reciprocal()[:, None]).nan_to_num()), 2**self.bits - 1
        low, high = groups.amin(2, keepdim=True).clamp_max(0), groups.amax(2, keepdim=True).clamp_min(0)
        least = (high - low) / top if self.levels == "zeroed" else torch.maximum(high, -low) / max(self.table or [448])
        stored = self._at_least(least.clamp_min(2.0**-126))
        levels = groups / (own := self.scale_values(stored))
        zeros = (-low / own).round() * (self.levels == "zeroed")
        if self.table is not None:
            codes = (levels[..., None] - levels.new_tensor(self.table)).abs().argmin(-1).byte()
        elif self.levels == "e4m3":
            codes = levels.clamp(-448, 448).to(FP8.element).view(torch.uint8)
        else:
            codes = (levels.round() + zeros).clamp(0, top).byte()
        sides = (side[..., 0] for side in (stored, zeros)[: len(self.side_types)])
        return self.pack(codes.flatten(1)[:, : x.shape[1]], *sides)

    def _at_least(self, scales: Tensor) -> Tensor:
        """The stored scales that are the next above these."""
        if self.scale == "e8m0":
            return ((scales.view(torch.int32) + 0x7FFFFF) >> 23).clamp_max(254).byte()
        if self.scale == "e4m3":
            nearest = scales.clamp_max(448).to(FP8.element).view(torch.uint8)
            return (nearest + (FP8.decode(nearest) < scales)).clamp_max(126)
        return scales


# The levels of 4-bit codes that index a table. kernels/grouped.h has them too.
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4 = tuple(size / 12 for size in (0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0))
TABLES = {
    "e2m1": (*_E2M1, *(-size for size in _E2M1)),
    "fp4": (*_FP4, *(-size for size in _FP4)),  # bitsandbytes' own
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
}
# How a group's scale is held: as a whole number, as fp32, as a biased exponent, or as FP8.
SCALES = {"int8": torch.int8, "fp32": torch.float32, "e8m0": torch.uint8, "e4m3": torch.uint8}
GROUPS = (64, 32, 128)  # default first
INT8 = Format("int8", torch.int8, torch.int8, 127)
# FP8 is held as bytes, because many ops lack float8, and Triton cannot name the type on sm_80.
FP8 = Format("fp8", torch.float8_e4m3fn, torch.uint8, 448)
# A row's largest value lies a little past the range. Clipping it costs less than coarser steps would.
_BYTES = torch.uint8, torch.uint8
INT4 = {size: Stepped("int4" + f"g{size}" * (size != 64), *_BYTES, 136, 4, size, "centred", "int8") for size in GROUPS}
_KINDS = {"uint4": (4, "zeroed"), "uint8": (8, "zeroed"), "fp8": (8, "e4m3"), "nf4": (4, "nf4"), "fp4": (4, "fp4")}
FOREIGN = {
    (kind, size): Foreign(f"{kind}g{size}", *_BYTES, 1, bits, size, levels, "fp32")
    for kind, (bits, levels) in _KINDS.items()
    for size in GROUPS
} | {
    ("mxfp4", 32): Foreign("mxfp4", *_BYTES, 1, 4, 32, "e2m1", "e8m0"),
    ("nvfp4", 16): Foreign("nvfp4", *_BYTES, 448, 4, 16, "e2m1", "e4m3"),
}
QUANTIZED = {each.name: each for each in (INT8, FP8, *INT4.values(), *FOREIGN.values())}  # what a weight can have
# The format for each `dtype` and `group_size` of a recipe. The default comes first.
IN_RECIPES: dict[str, Mapping[int, Format]] = {
    "int8": dict.fromkeys(GROUPS, INT8),
    "fp8": dict.fromkeys(GROUPS, FP8),
    "int4": INT4,
}

# The float types that the kernels take, each with the format of a weight-only layer's rows.
# fp16 rows are scaled, because the rotation could overflow them.
FLOATS = {
    dtype: Format(str(dtype).removeprefix("torch."), dtype, dtype, 127 if dtype == torch.float16 else None)
    for dtype in (torch.float32, torch.bfloat16, torch.float16)
}
BY_NAME = QUANTIZED | {each.name: each for each in FLOATS.values()}


def of_rows(dtype: torch.dtype, weights: Format) -> Format:
    """The format of a product's activations. They are either plain floats, or the codes that go with the weights'."""
    return FLOATS.get(dtype) or weights.rows or weights
