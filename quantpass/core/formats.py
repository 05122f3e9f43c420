"""What a code is: its bits, its range, and how a float is rounded to it."""

import dataclasses

import torch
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

    def scales_shape(self, n: int, k: int) -> tuple[int, ...]:
        """Of an [n, k] matrix."""
        return (n,)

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


INT8 = Format("int8", torch.int8, torch.int8, 127)
# FP8 is held as bytes, because many ops lack float8, and Triton cannot name the type on sm_80.
FP8 = Format("fp8", torch.float8_e4m3fn, torch.uint8, 448)
QUANTIZED = {each.name: each for each in (INT8, FP8)}  # what a recipe can ask for, default first

# The float types that the kernels take, each with the format of a weight-only layer's rows.
# fp16 rows are scaled, because the rotation could overflow them.
FLOATS = {
    dtype: Format(str(dtype).removeprefix("torch."), dtype, dtype, 127 if dtype == torch.float16 else None)
    for dtype in (torch.float32, torch.bfloat16, torch.float16)
}
BY_NAME = QUANTIZED | {each.name: each for each in FLOATS.values()}


def of_rows(dtype: torch.dtype, weights: Format) -> Format:
    """The format of a product's activations. They are either plain floats, or codes like the weights'."""
    return FLOATS.get(dtype, weights)
