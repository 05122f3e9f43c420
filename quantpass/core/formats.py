"""What a code is: its bits, its range, and how a float is rounded to it."""

import bisect
import dataclasses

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
    """Each group of codes along a row has a scale of its own. A row of bytes holds its codes, then those scales.

    4-bit codes go in blocks of 64. Byte i has code i in its low half and code i + 32 in its high half, so that one mask
    and one shift give two vectors. A row is padded to a multiple of 16 bytes.
    """

    code_bits: int
    group: int

    @property
    def bits(self) -> int:
        return self.code_bits

    @property
    def side_bytes(self) -> int:
        """For each group."""
        raise NotImplementedError

    def groups(self, depth: int) -> int:
        return -(-depth // self.group)

    def width(self, depth: int) -> int:
        return -(-(depth * self.bits // 8 + self.groups(depth) * self.side_bytes) // 16) * 16

    def depth(self, width: int) -> int:
        return 64 * bisect.bisect_left(range(width), width, key=lambda blocks: self.width(64 * blocks))

    def pack(self, codes: Tensor, side: Tensor) -> Tensor:
        """Rows, from their unsigned codes and their groups' bytes."""
        if self.bits == 4:
            low, high = codes.unflatten(1, (-1, 2, 32)).unbind(2)
            codes = (low | high << 4).flatten(1)
        rows = torch.cat([codes, side], 1)
        return F.pad(rows, (0, -rows.shape[1] % 16))

    def unpack(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        depth = self.depth(rows.shape[1])
        end = depth * self.bits // 8
        codes, side = rows[:, :end], rows[:, end : end + self.groups(depth) * self.side_bytes]
        if self.bits == 4:
            codes = codes.unflatten(1, (-1, 32))
            codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
        return codes, side

    def _in_groups(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, -x.shape[1] % self.group)).unflatten(1, (-1, self.group))

    def _for_codes(self, of_groups: Tensor, depth: int) -> Tensor:
        return of_groups.repeat_interleave(self.group, 1)[:, :depth]


@dataclasses.dataclass(frozen=True)
class Stepped(Grouped):
    """Our 4 bits. A group's scale is a whole number, its step, from -15 to 16, and a value is (code - 8) * step.

    That always fits int8. So the int8 kernels multiply these weights, with exact sums at any number of rows.
    """

    side_bytes = 1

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
            error = (self.levels(groups, step) * step - groups).square_().sum(-1, keepdim=True)
            best, least = torch.where(error < least, step, best), torch.minimum(error, least)
        return best

    def levels(self, values: Tensor, steps: Tensor) -> Tensor:
        return (values / steps).round_().clamp_(-8, 7)

    def from_levels(self, levels: Tensor, steps: Tensor) -> Tensor:
        return self.pack((levels + 8).to(torch.uint8), steps.to(torch.int8).view(torch.uint8))

    def encode(self, x: Tensor, scales: Tensor) -> Tensor:
        steps = self.steps(groups := self._in_groups((x * scales.reciprocal()[:, None]).nan_to_num()))
        return self.from_levels(self.levels(groups, steps).flatten(1)[:, : x.shape[1]], steps[..., 0])

    def decode(self, codes: Tensor) -> Tensor:
        codes, steps = self.unpack(codes)
        return (codes.float() - 8) * self._for_codes(steps.view(torch.int8), codes.shape[1])


@dataclasses.dataclass(frozen=True)
class Affine(Grouped):
    """Other tools' groups, exactly as they rounded them. A value is (code - zero point) * scale, and a code may be FP8.

    After a row's codes come its scales in fp32, and then its zero points as bytes.
    """

    is_fp8: bool = False
    side_bytes = 5

    @property
    def rows(self) -> None:
        return None

    def from_parts(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return self.pack(codes, torch.cat([scales.float().contiguous().view(torch.uint8), zeros.to(torch.uint8)], 1))

    def scales_and_zeros(self, side: Tensor) -> tuple[Tensor, Tensor]:
        count = side.shape[1] // 5
        return side[:, : 4 * count].reshape(-1).view(torch.float32).view(-1, count), side[:, 4 * count :]

    def encode(self, x: Tensor, scales: Tensor) -> Tensor:
        """For rows that are written to."""
        groups, top = self._in_groups((x * scales.reciprocal()[:, None]).nan_to_num()), 2**self.bits - 1
        low, high = groups.amin(2, keepdim=True).clamp_max(0), groups.amax(2, keepdim=True).clamp_min(0)
        own = (torch.maximum(high, -low) / 448 if self.is_fp8 else (high - low) / top).clamp_min(2.0**-126)
        zeros = (-low / own).round() * (not self.is_fp8)
        codes = (groups / own).clamp(-448, 448)
        codes = codes.to(FP8.element).view(torch.uint8) if self.is_fp8 else (codes.round() + zeros).clamp(0, top).byte()
        return self.from_parts(codes.flatten(1)[:, : x.shape[1]], own[..., 0], zeros[..., 0])

    def decode(self, codes: Tensor) -> Tensor:
        codes, side = self.unpack(codes)
        (scales, zeros), depth = self.scales_and_zeros(side), codes.shape[1]
        levels = FP8.decode(codes) if self.is_fp8 else codes.float() - self._for_codes(zeros, depth)
        return levels * self._for_codes(scales, depth)


GROUPS = (64, 32, 128)  # default first
INT8 = Format("int8", torch.int8, torch.int8, 127)
# FP8 is held as bytes, because many ops lack float8, and Triton cannot name the type on sm_80.
FP8 = Format("fp8", torch.float8_e4m3fn, torch.uint8, 448)
# A row's largest value lies a little past the range. Clipping it costs less than coarser steps would.
INT4 = {size: Stepped("int4" + f"g{size}" * (size != 64), torch.uint8, torch.uint8, 136, 4, size) for size in GROUPS}
AFFINE = {
    (kind, size): Affine(f"{kind}g{size}", torch.uint8, torch.uint8, 1, bits, size, kind == "fp8")
    for kind, bits in (("uint4", 4), ("uint8", 8), ("fp8", 8))
    for size in GROUPS
}
QUANTIZED = {each.name: each for each in (INT8, FP8, *INT4.values(), *AFFINE.values())}  # what a weight can have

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
