"""The arithmetic of quantization, in plain PyTorch. Every kernel is tested against this file.

    y = (Q(x D R) Q((W - mean) / D R)^T) * sw * sx + x . mean + b

Q rounds each row to int8 or FP8 by its largest magnitude, R is the rotation, and the pre-scale D is a smoothed
layer's or an output head's, and the mean a head's. docs/numerics.md gives the reasons.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 64
# FP8 codes are held as their bits. Many ops lack float8, and Triton cannot even name it on sm_80.
E4M3 = torch.uint8
CODE_TYPES = {"int8": torch.int8, "fp8": E4M3}
# What a row's largest magnitude becomes, for each type whose rows carry a scale. Rotation could overflow fp16.
TOPS = {torch.int8: 127, E4M3: 448, torch.float16: 127}
# Activation codes lie in [-127, 127] and weight codes in [-128, 127], so this many fit an int32 sum.
MAX_DEPTH = 1 << 17
# The smallest normal fp32. A row of zeros gets this scale, so its reciprocal is finite.
SMALLEST_SCALE = 2.0**-126
# Big matrices are worked on in pieces of this many elements, which stay in cache and bound memory.
_PIECE = {"cpu": 1 << 18}
_LARGE_PIECE = 1 << 24


class QuantizedWeight(NamedTuple):
    codes: Tensor  # int8 or E4M3 [N, padded(K)], row-major
    scales: Tensor  # fp32 [N]
    pre_scale: Tensor | None = None  # fp32 [K], of a head or a smoothed layer
    mean: Tensor | None = None  # fp32 [K], heads only
    input_scale: Tensor | None = None  # fp32 [1], the static scale of the layer's input

    def each(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        return QuantizedWeight(*(None if part is None else change(part) for part in self))  # type: ignore[arg-type]


def padded(k: int) -> int:
    return -(-k // BLOCK) * BLOCK


def is_head(n: int, k: int) -> bool:
    """Whether an [n, k] weight has the shape of a projection onto a vocabulary."""
    return n >= 16 * k or (n >= 30_000 and n >= 3 * k)


def has_scales(dtype: torch.dtype) -> bool:
    return dtype in TOPS


def shrinks(k: int, dtype: torch.dtype) -> bool:
    """Whether a row of k floats is larger than its padded codes and its scale."""
    return padded(k) + 4 < k * dtype.itemsize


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


def row_scales(x: Tensor, dtype: torch.dtype = torch.int8) -> Tensor:
    """A row that is not finite gets NaN, which carries the fault to that row of the output."""
    top = x.abs().amax(1)
    return torch.where(top.isfinite(), (top * (1 / TOPS[dtype])).clamp_min(SMALLEST_SCALE), torch.nan)


def given_scales(x: Tensor, scale: Tensor) -> Tensor:
    """One given scale for every row, but NaN for a row that is not finite, which clamping would hide."""
    return scale + (x * 0).sum(1)


def encode(x: Tensor, scales: Tensor, dtype: torch.dtype = torch.int8) -> Tensor:
    """Divides by the scales, and rounds to nearest even. Under a NaN scale, any code will do."""
    x = x * scales.reciprocal()[:, None]
    if dtype.is_floating_point:
        return x.to(dtype)
    x = x.nan_to_num().clamp(-TOPS[dtype], TOPS[dtype])
    return x.to(torch.float8_e4m3fn).view(E4M3) if dtype == E4M3 else x.round().to(dtype)


def decode(codes: Tensor) -> Tensor:
    """The values of codes, in fp32."""
    return (codes.view(torch.float8_e4m3fn) if codes.dtype == E4M3 else codes).float()


def normalize(x: Tensor, steps: Sequence[str], eps: float, operands: Sequence[Tensor]) -> Tensor:
    """A "layer" or "rms" norm of fp32 rows, then a "mul", "mul1p" or "add" for each operand.

    An operand is [G, K]. The rows form G equal runs, and each run uses one row of it.
    """
    if steps[0] == "layer":
        x = x - x.mean(1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(1, keepdim=True) + eps)
    for step, operand in zip(steps[1:], operands, strict=True):
        rows = operand.float().repeat_interleave(x.shape[0] // max(operand.shape[0], 1), 0)
        x = x + rows if step == "add" else x * (rows + 1 if step == "mul1p" else rows)
    return x


def quantize_weight(
    weight: Tensor,
    rotated: bool,
    per_row: bool,
    pre_scale: Tensor | None = None,
    dtype: torch.dtype = torch.int8,
    centre: bool = True,
) -> QuantizedWeight:
    """Quantizes an [N, K] float weight of any strides, with no float copy of the whole.

    A given `pre_scale` takes the place of a head's own. Without `centre`, no shape counts as a head.
    """
    n, k = weight.shape
    pieces = _pieces(weight)
    mean, spread = column_statistics(weight) if centre and is_head(n, k) else (None, None)
    spread = spread if pre_scale is None else pre_scale

    def prepared(rows: slice) -> Tensor:
        piece = weight[rows].float()
        piece = piece if mean is None else piece - mean
        return transform(piece if spread is None else piece / torch.where(spread > 0, spread, 1.0), rotated)

    codes = torch.empty(n, padded(k), dtype=dtype, device=weight.device)
    scales = torch.empty(n, dtype=torch.float32, device=weight.device)
    if not per_row:
        scales.fill_(torch.stack([row_scales(prepared(rows), dtype).amax() for rows in pieces]).amax())
    for rows in pieces:
        piece = prepared(rows)
        if per_row:
            scales[rows] = row_scales(piece, dtype)
        codes[rows] = encode(piece, scales[rows], dtype)
        if mean is not None:
            # A zero scale keeps the mean's term away from a row of zeros, which so stays exact.
            scales[rows] *= weight[rows].any(1)
    return QuantizedWeight(codes, scales, spread, mean)


def dequantize_weight(weight: QuantizedWeight, k: int, rotated: bool, dtype: torch.dtype) -> Tensor:
    """The [N, k] floats that a quantized weight stands for."""
    result = torch.empty(weight.codes.shape[0], k, dtype=dtype, device=weight.codes.device)
    for rows in _pieces(weight.codes):
        scales = weight.scales[rows, None]
        piece = decode(weight.codes[rows]) * scales
        piece = (rotate(piece) if rotated else piece)[:, :k]
        if weight.pre_scale is not None:
            piece = piece * weight.pre_scale
        result[rows] = piece if weight.mean is None else torch.where(scales != 0, piece + weight.mean, 0.0)
    return result


def scaled_mm(
    codes: Tensor,
    scales: Tensor | None,
    terms: Tensor | None,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """[M, K] codes by [N, K] codes, in fp32. The sums are taken in float64, which holds them exactly."""
    wide = decode(codes).double()
    y = torch.cat([(wide @ decode(weight[rows]).double().t()).float() for rows in _pieces(weight)], 1) * weight_scales
    if scales is not None:
        y = y * scales[:, None]
    if terms is not None:
        y = y + torch.where(weight_scales != 0, terms[:, None], 0.0)
    return y if bias is None else y + bias.float()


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
