"""The arithmetic of quantization, in plain PyTorch. Every kernel is tested against this file.

    y = (Q(x D R) Q((W - mean) / D R)^T) * sw * sx + x . mean + b

Q scales each row by its largest magnitude and rounds it to a `Format`. R is the rotation. Only smoothed layers
and output heads have a pre-scale D, and only heads have a mean. docs/numerics.md gives the reasons.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantpass.core import formats
from quantpass.core.formats import Format

BLOCK = 64
# Activation codes lie in [-127, 127] and weight codes in [-128, 127], so this many fit an int32 sum.
MAX_DEPTH = 1 << 17
# The smallest normal fp32. A row of zeros gets this scale, so its reciprocal is finite.
SMALLEST_SCALE = 2.0**-126
# Big matrices are worked on in pieces of this many elements, which stay in cache and bound memory.
_PIECE = {"cpu": 1 << 18}
_LARGE_PIECE = 1 << 24


class QuantizedWeight(NamedTuple):
    codes: Tensor  # a row for each output, with padded(K) codes
    scales: Tensor  # fp32 [N]
    pre_scale: Tensor | None = None  # fp32 [K], of a head or a smoothed layer
    mean: Tensor | None = None  # fp32 [K], heads only
    input_scale: Tensor | None = None  # fp32 [1], the static scale of the layer's input
    order: Tensor | None = None  # int32 [K]: the input that each column of codes meets, where another tool sorted them

    def each(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        return QuantizedWeight(*(None if part is None else change(part) for part in self))  # type: ignore[arg-type]


def padded(k: int) -> int:
    return -(-k // BLOCK) * BLOCK


def blank_weight(like: Tensor, format: Format, n: int, k: int) -> tuple[Tensor, Tensor]:
    """Unfilled codes and scales for an [n, k] weight, on the device of `like`."""
    codes = like.new_empty((n, format.width(padded(k))), dtype=format.storage)
    return codes, like.new_empty(n, dtype=torch.float32)


def rotate(x: Tensor) -> Tensor:
    """Multiplies each block of 64 columns by an orthogonal, symmetric Hadamard matrix.

    The matrix is the third Kronecker power of the 4 x 4 matrix of ones with -1 on its antidiagonal,
    over 8. Butterflies fix the order of the additions, so every device gives the same bits.
    """
    rows = x.shape[0] * x.shape[1] // BLOCK
    # With the blocks along the last axis, each butterfly works on long contiguous runs.
    columns = (x.reshape(rows, BLOCK) * 0.125).t().contiguous()
    for stride in (1, 4, 16):
        a, b, c, d = columns.view(BLOCK // (4 * stride), 4, stride * rows).unbind(1)
        low_sum, low_difference, high_sum, high_difference = a + b, a - b, c + d, c - d
        mixed = (low_sum + high_difference, low_sum - high_difference)
        columns = torch.stack((*mixed, high_sum + low_difference, high_sum - low_difference), 1)
    return columns.view(BLOCK, rows).t().reshape(x.shape)


def transform(x: Tensor, rotated: bool) -> Tensor:
    """Pads fp32 rows with zeros to whole blocks, and rotates them if asked."""
    x = F.pad(x, (0, padded(x.shape[1]) - x.shape[1]))
    return rotate(x) if rotated else x


def row_scales(x: Tensor, format: Format) -> Tensor:
    """A row that is not finite gets NaN, which carries the fault to that row of the output."""
    assert format.largest is not None
    top = x.abs().amax(1)
    return torch.where(top.isfinite(), (top * (1 / format.largest)).clamp_min(SMALLEST_SCALE), torch.nan)


def given_scales(x: Tensor, scale: Tensor) -> Tensor:
    """The rows form equal runs, one for each given scale. A row that is not finite gets NaN, as clamping hides it."""
    return scale.repeat_interleave(len(x) // max(len(scale), 1)) + (x * 0).sum(1)


def held(x: Tensor) -> Tensor:
    """Until it knows their scale, a kernel holds rotated values as bf16, rounded half away from zero."""
    return torch.where(x.isfinite(), ((x.contiguous().view(torch.int32) + 0x8000) & -0x10000).view(torch.float32), x)


def held_codes(x: Tensor, rotated: bool, pre_scale: Tensor | None, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The int8 codes and scales of fp32 rows, as a kernel gives them for the layer after it."""
    rows = held(transform(x if pre_scale is None else x * pre_scale, rotated))
    scales = row_scales(rows, formats.INT8) if scale is None else given_scales(rows, scale)
    return formats.INT8.encode(rows, scales), scales


def for_each_row(operand: Tensor, rows: int) -> Tensor:
    """An operand is [G, K]. The rows form G equal runs, and each run uses one row of it."""
    return operand.float().repeat_interleave(rows // max(operand.shape[0], 1), 0)


def normalize(x: Tensor, steps: Sequence[str], eps: float, operands: Sequence[Tensor]) -> Tensor:
    """A "layer" or "rms" norm of fp32 rows, then a "mul", "mul1p" or "add" for each operand."""
    if steps[0] == "layer":
        x = x - x.mean(1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(1, keepdim=True) + eps)
    for step, operand in zip(steps[1:], operands, strict=True):
        rows = for_each_row(operand, x.shape[0])
        x = x + rows if step == "add" else x * (rows + 1 if step == "mul1p" else rows)
    return x


def quantize_weight(
    weight: Tensor, format: Format, rotated: bool, per_row: bool, pre_scale: Tensor | None = None, centred: bool = False
) -> QuantizedWeight:
    """Quantizes an [N, K] float weight of any strides, with no float copy of the whole.

    With `centred`, each column loses its mean, and its standard deviation is the pre-scale unless one is given.
    """
    pieces = _pieces(weight)
    mean, spread = column_statistics(weight) if centred else (None, None)
    spread = spread if pre_scale is None else pre_scale

    def prepared(rows: slice) -> Tensor:
        piece = weight[rows].float()
        piece = piece if mean is None else piece - mean
        return transform(piece if spread is None else piece / torch.where(spread > 0, spread, 1.0), rotated)

    codes, scales = blank_weight(weight, format, *weight.shape)
    if not per_row:
        scales.fill_(torch.stack([row_scales(prepared(rows), format).amax() for rows in pieces]).amax())
    for rows in pieces:
        piece = prepared(rows)
        if per_row:
            scales[rows] = row_scales(piece, format)
        codes[rows] = format.encode(piece, scales[rows])
        if mean is not None:
            # A row of zeros gets a scale of zero. The kernels add no offset to such a row, so it stays exact.
            scales[rows] *= weight[rows].any(1)
    return QuantizedWeight(codes, scales, spread, mean)


def dequantize_weight(weight: QuantizedWeight, k: int, format: Format, rotated: bool, dtype: torch.dtype) -> Tensor:
    """The [N, k] floats that a quantized weight stands for."""
    result = torch.empty(weight.codes.shape[0], k, dtype=dtype, device=weight.codes.device)
    for rows in _pieces(weight.codes):
        scales = weight.scales[rows, None]
        piece = format.decode(weight.codes[rows]) * scales
        piece = (rotate(piece) if rotated else piece)[:, :k]
        if weight.pre_scale is not None:
            piece = piece * weight.pre_scale
        result[rows] = piece if weight.mean is None else torch.where(scales != 0, piece + weight.mean, 0.0)
    return result if weight.order is None else result[:, weight.order.argsort()]


def scaled_mm(
    codes: Tensor,
    scales: Tensor | None,
    row_offsets: Tensor | None,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    format: Format,
) -> Tensor:
    """[M, K] codes by [N, K] codes, in fp32. The sums are taken in float64, which holds them exactly."""
    wide = formats.of_rows(codes.dtype, format).decode(codes).double()
    y = torch.cat([(wide @ format.decode(weight[rows]).double().t()).float() for rows in _pieces(weight)], 1)
    y = y * weight_scales
    if scales is not None:
        y = y * scales[:, None]
    if row_offsets is not None:
        y = y + torch.where(weight_scales != 0, row_offsets[:, None], 0.0)
    return y if bias is None else y + bias.float()


def is_finite(weight: Tensor) -> bool:
    """Makes no temporary of the weight's size."""
    if weight.dtype == formats.FP8.element and weight.numel():  # It has no infinity, and its NaNs are the top bytes.
        return bool(weight.view(torch.int8).max() != 127 and weight.view(torch.uint8).max() != 255)
    return weight.numel() == 0 or all(math.isfinite(end.item()) for end in weight.detach().aminmax())


def _pieces(matrix: Tensor) -> list[slice]:
    step = max(1, _PIECE.get(matrix.device.type, _LARGE_PIECE) // matrix.shape[1])
    return [slice(start, start + step) for start in range(0, matrix.shape[0], step)]


def column_statistics(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and standard deviation, with non-finite entries counted as zero."""

    def piece(rows: slice) -> Tensor:
        return weight[rows].double().nan_to_num(0.0, 0.0, 0.0)

    def average(parts: list[Tensor]) -> Tensor:
        return torch.stack(parts).sum(0) * (1 / weight.shape[0])

    mean = average([piece(rows).sum(0) for rows in _pieces(weight)]).float()
    variance = average([(piece(rows) - mean).square().sum(0) for rows in _pieces(weight)])
    return mean, variance.sqrt().float()
