"""Lowers `dequantize`, which the passes leave where a stored weight is read by no matmul: mostly embedding rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import lowering

from quantpass.core import formats, numerics
from quantpass.core.formats import Format
from quantpass.lowering.operands import lowered
from quantpass.recipe import Scheme

aten = torch.ops.aten


def lower_dequantize(
    rotated: Callable[[Any], Any], codes: Any, scales: Any, pre_scale: Any, mean: Any, k: int, dtype: Any, scheme: str
) -> Any:
    """`numerics.dequantize_weight`, as pointwise work around `rotated`: the rotation is its own inverse."""
    scales, settings = lowering.unsqueeze(scales, 1), Scheme.decode(scheme)
    rows = lowered(aten.mul, code_values(codes, settings.format), scales)
    rows = lowering.slice_(rotated(rows) if settings.rotate else rows, 1, 0, k)
    if pre_scale is not None:
        rows = lowered(aten.mul, rows, pre_scale)
    if mean is not None:
        rows = lowered(aten.where, lowered(aten.ne, scales, 0), lowered(aten.add, rows, mean), 0.0)
    # A view would keep the padded rows' strides, and `as_strided` counts on those of the [N, k] matrix.
    return lowering.to_dtype(rows, dtype, copy=k != numerics.padded(k))


def code_values(codes: Any, format: Format) -> Any:
    """`Format.decode`."""
    return _e4m3(codes) if format is formats.FP8 else lowering.to_dtype(codes, torch.float32)


def _e4m3(codes: Any) -> Any:
    """In integers, which every device has: a value is a whole number of steps of 2^-10."""
    bits = lowering.to_dtype(codes, torch.int32)
    fraction = lowered(aten.bitwise_and, bits, 7)
    exponent = lowered(aten.bitwise_and, lowered(aten.bitwise_right_shift, bits, 3), 15)
    normal = lowered(aten.bitwise_left_shift, lowered(aten.add, fraction, 8), exponent)
    steps = lowered(aten.where, lowered(aten.eq, exponent, 0), lowered(aten.mul, fraction, 2), normal)
    size = lowered(aten.mul, lowering.to_dtype(steps, torch.float32), 2.0**-10)
    return lowered(aten.where, lowered(aten.gt, bits, 127), lowered(aten.neg, size), size)
