"""Lowers `dequantize`, which the passes leave where a stored weight is read by no matmul: mostly embedding rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import lowering

from quantpass.recipe import Scheme

aten = torch.ops.aten


def lower_dequantize(
    rotated: Callable[[Any], Any], codes: Any, scales: Any, pre_scale: Any, mean: Any, k: int, dtype: Any, scheme: str
) -> Any:
    """`numerics.dequantize_weight`, as pointwise work around `rotated`: the rotation is its own inverse."""

    def call(op: Any, *args: Any) -> Any:
        return lowering.lowerings[op](*args)

    scales = lowering.unsqueeze(scales, 1)
    rows = call(aten.mul, lowering.to_dtype(codes, torch.float32), scales)
    rows = lowering.slice_(rotated(rows) if Scheme.decode(scheme).rotate else rows, 1, 0, k)
    if pre_scale is not None:
        rows = call(aten.mul, rows, pre_scale)
    if mean is not None:
        rows = call(aten.where, call(aten.ne, scales, 0), call(aten.add, rows, mean), 0.0)
    return lowering.to_dtype(rows, dtype)
