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

    def scale(k: Any, byte: Any) -> Any:
        """Its bytes, as a number."""
        size = format.side_types[0].itemsize
        first = side + size * FloorDiv(k, format.group)
        parts = (ops.bitwise_left_shift(byte(first + i), number(8 * i)) for i in range(size))
        return functools.reduce(ops.bitwise_or, parts)

    def looked_up(k: Any, byte: Any) -> Any:
        own, levels = code(k, byte), [ops.constant(level, torch.float32) for level in format.table or ()]
        for bit in (1, 2, 4, 8):
            is_set = ops.ne(ops.bitwise_and(own, number(bit)), number(0))
            levels = [ops.where(is_set, odd, even) for even, odd in zip(levels[::2], levels[1::2], strict=True)]
        return levels[0]

    def as_float(bits: Any) -> Any:
        return ops.to_dtype_bitcast(bits, torch.float32, torch.int32)

    def zero(k: Any, byte: Any) -> Any:
        return (
            number(8)
            if format.levels == "centred"
            else byte(side + 4 * format.groups(depth) + FloorDiv(k, format.group))
        )

    if format.table is not None:
        levels = each(torch.float32, looked_up)
    elif format.levels == "e4m3":
        levels = _e4m3(each(torch.int32, code))
    else:
        levels = each(torch.float32, lambda *at: ops.to_dtype(code(*at) - zero(*at), torch.float32))
    readers: dict[str, Callable[[Any], Any]] = {
        "int8": lambda bits: ops.to_dtype(ops.bitwise_xor(bits, number(128)) - number(128), torch.float32),
        "fp32": as_float,
        "e8m0": lambda bits: as_float(ops.bitwise_left_shift(bits, number(23))),
    }
    if format.scale == "e4m3":
        return lowered(aten.mul, levels, _e4m3(each(torch.int32, scale)))
    return lowered(aten.mul, levels, each(torch.float32, lambda *at: readers[format.scale](scale(*at))))


def _e4m3(codes: Any) -> Any:
    """In integers, which every device has: a value is a whole number of steps of 2^-10."""
    bits = lowering.to_dtype(codes, torch.int32)
    fraction = lowered(aten.bitwise_and, bits, 7)
    exponent = lowered(aten.bitwise_and, lowered(aten.bitwise_right_shift, bits, 3), 15)
    normal = lowered(aten.bitwise_left_shift, lowered(aten.add, fraction, 8), exponent)
    steps = lowered(aten.where, lowered(aten.eq, exponent, 0), lowered(aten.mul, fraction, 2), normal)
    size = lowered(aten.mul, lowering.to_dtype(steps, torch.float32), 2.0**-10)
    return lowered(aten.where, lowered(aten.gt, bits, 127), lowered(aten.neg, size), size)
