"""Lowers `dequantize`, which the passes leave where a stored weight is read by no matmul: mostly embedding rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import lowering

from quantpass import numerics
from quantpass.recipe import Scheme

aten = torch.ops.aten


def lower_dequantize(
    rotated: Callable[[Any], Any], codes: Any, scales: Any, pre_scale: Any, mean: Any, k: int, dtype: Any, scheme: str
) -> Any:
    """`numerics.dequantize_weight`, as pointwise work around `rotated`: the rotation is its own inverse."""
    scales = lowering.unsqueeze(scales, 1)
    values = _e4m3(codes) if codes.get_dtype() == numerics.E4M3 else lowering.to_dtype(codes, torch.float32)
    rows = _call(aten.mul, values, scales)
    rows = lowering.slice_(rotated(rows) if Scheme.decode(scheme).rotate else rows, 1, 0, k)
    if pre_scale is not None:
        rows = _call(aten.mul, rows, pre_scale)
    if mean is not None:
        rows = _call(aten.where, _call(aten.ne, scales, 0), _call(aten.add, rows, mean), 0.0)
    # A view would keep the padded rows' strides, and `as_strided` counts on those of the [N, k] matrix.
    return lowering.to_dtype(rows, dtype, copy=k != numerics.padded(k))


def _e4m3(codes: Any) -> Any:
    """In integers, which every device has: a value is a whole number of steps of 2^-10."""
    bits = lowering.to_dtype(codes, torch.int32)
    fraction = _call(aten.bitwise_and, bits, 7)
    exponent = _call(aten.bitwise_and, _call(aten.bitwise_right_shift, bits, 3), 15)
    normal = _call(aten.bitwise_left_shift, _call(aten.add, fraction, 8), exponent)
    steps = _call(aten.where, _call(aten.eq, exponent, 0), _call(aten.mul, fraction, 2), normal)
    size = _call(aten.mul, lowering.to_dtype(steps, torch.float32), 2.0**-10)
    return _call(aten.where, _call(aten.gt, bits, 127), _call(aten.neg, size), size)


def _call(op: Any, *args: Any) -> Any:
    return lowering.lowerings[op](*args)
