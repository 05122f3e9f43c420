"""Lowers `dequantize`, which the passes leave where a stored weight is read by no matmul: mostly embedding rows."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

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
    if isinstance(format, formats.Grouped):
        return _grouped(codes, format)
    return _e4m3(codes) if format is formats.FP8 else lowering.to_dtype(codes, torch.float32)


def _grouped(rows: Any, format: formats.Grouped) -> Any:
    *leading, width = rows.get_size()
    depth, load = format.depth(int(width)), rows.make_loader()
    side = depth * format.bits // 8

    def each(dtype: torch.dtype, element: Callable[[Any, Callable[[Any], Any]], Any]) -> Any:
        """`element` gets a column, and a function that reads a byte of its row."""

        def inner(at: Any) -> Any:
            return element(at[-1], lambda byte: ops.to_dtype(load([*at[:-1], byte]), torch.int32))

        return ir.Pointwise.create(device=rows.get_device(), dtype=dtype, inner_fn=inner, ranges=[*leading, depth])

    def number(value: int) -> Any:
        return ops.constant(value, torch.int32)

    def code(k: Any, byte: Any) -> Any:
        if format.bits == 8:
            return byte(k)
        shift = ops.index_expr(4 * ModularIndexing(k, 32, 2), torch.int32)
        return ops.bitwise_and(
            ops.bitwise_right_shift(byte(32 * FloorDiv(k, 64) + ModularIndexing(k, 1, 32)), shift), number(15)
        )

    def step(k: Any, byte: Any) -> Any:
        return ops.bitwise_xor(byte(side + FloorDiv(k, format.group)), number(128)) - number(128)

    def scale(k: Any, byte: Any) -> Any:
        parts = [
            ops.bitwise_left_shift(byte(side + 4 * FloorDiv(k, format.group) + i), number(8 * i)) for i in range(4)
        ]
        return ops.to_dtype_bitcast(functools.reduce(ops.bitwise_or, parts), torch.float32, torch.int32)

    codes = each(torch.int32, code)
    if not isinstance(format, formats.Affine):
        return lowering.to_dtype(lowered(aten.mul, lowered(aten.sub, codes, 8), each(torch.int32, step)), torch.float32)
    zeros = each(torch.int32, lambda k, byte: byte(side + 4 * format.groups(depth) + FloorDiv(k, format.group)))
    levels = _e4m3(codes) if format.is_fp8 else lowering.to_dtype(lowered(aten.sub, codes, zeros), torch.float32)
    return lowered(aten.mul, levels, each(torch.float32, scale))


def _e4m3(codes: Any) -> Any:
    """In integers, which every device has: a value is a whole number of steps of 2^-10."""
    bits = lowering.to_dtype(codes, torch.int32)
    fraction = lowered(aten.bitwise_and, bits, 7)
    exponent = lowered(aten.bitwise_and, lowered(aten.bitwise_right_shift, bits, 3), 15)
    normal = lowered(aten.bitwise_left_shift, lowered(aten.add, fraction, 8), exponent)
    steps = lowered(aten.where, lowered(aten.eq, exponent, 0), lowered(aten.mul, fraction, 2), normal)
    size = lowered(aten.mul, lowering.to_dtype(steps, torch.float32), 2.0**-10)
    return lowered(aten.where, lowered(aten.gt, bits, 127), lowered(aten.neg, size), size)
