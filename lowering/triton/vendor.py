"""The vendor route: the card's own library sums a product, and Inductor fuses the rescale with what follows."""

import functools
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.kernel import mm
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from quantpass.core import formats
from quantpass.lowering.dequantize import code_values
from quantpass.lowering.operands import Buffer, Gemm, contiguous_layout, size_range
from quantpass.lowering.triton.output import finished

# torch._int_mm needs more than 16 rows and a multiple of 8 columns, and torch._scaled_mm a multiple of 16.
_TOO_FEW_ROWS, _ROW_STEP, _COLUMN_STEP = 16, 32, 16


def scaled_mm(call: Gemm) -> Any:
    rows = _in_memory(_left_operand(call))
    layers = [
        _rescaled(call, _sums(call, rows, ir.TensorBox(weight)), scales, bias)
        for weight, scales, bias in zip(call.weights, call.weight_scales, call.biases, strict=True)
    ]
    outputs = [
        ir.Pointwise.create(
            device=call.device,
            dtype=call.dtype,
            inner_fn=lambda index, factors=factors: finished(call, *(factor(*index) for factor in factors)),
            ranges=[call.m, width],
        )
        for factors, width in zip(
            [layers] if call.gated else [[one] for one in layers], call.output_widths, strict=True
        )
    ]
    result = lowering.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
    result.realize()  # Otherwise each reader would rescale the sums again.
    return result


def _left_operand(call: Gemm) -> Any:
    rows, dtype = _windows(call) if call.geometry else ir.TensorBox(call.codes), call.codes.get_dtype()
    if call.rows.is_integer and size_range(call.m)[0] <= _TOO_FEW_ROWS:
        return _padded(rows, (FloorDiv(call.m, _ROW_STEP) + 1) * _ROW_STEP)  # Even no rows become some.
    if dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:  # That rules out fp32 sums.
        return lowering.to_dtype(rows, torch.float32)
    return rows


def _windows(call: Gemm) -> Any:
    """`Geometry.windows`. A library needs them in memory."""
    assert call.geometry is not None
    (_, *sizes, channels), load, axes = call.codes.get_size(), call.codes.make_loader(), call.geometry.axes

    def element(index: Any) -> Any:
        image, tap, places, checks = index[0], FloorDiv(index[1], channels), list[Any](), []
        for axis, size in zip(reversed(axes), reversed(sizes), strict=True):
            outputs = FloorDiv(size + 2 * axis.padding - axis.span, axis.stride) + 1
            place = (
                ModularIndexing(image, 1, outputs) * axis.stride + ModularIndexing(tap, 1, axis.taps) * axis.dilation
            )
            places.insert(0, place - axis.padding)
            at = ops.index_expr(places[0], torch.int64)
            checks += [ops.ge(at, ops.constant(0, torch.int64)), ops.lt(at, ops.index_expr(size, torch.int64))]
            image, tap = FloorDiv(image, outputs), FloorDiv(tap, axis.taps)
        within = functools.reduce(ops.and_, checks)
        return ops.masked(within, lambda: load([image, *places, ModularIndexing(index[1], 1, channels)]), 0)

    return ir.Pointwise.create(
        device=call.device, dtype=call.codes.get_dtype(), inner_fn=element, ranges=[call.m, call.k]
    )


def _sums(call: Gemm, rows: Buffer, weight: Any) -> Any:
    """The int32 or fp32 sums, with at least the rows and the columns that were asked for."""
    n = int(weight.get_size()[0])
    whole = n // _COLUMN_STEP * _COLUMN_STEP if call.rows.is_quantized else n
    # The last few columns get a product of their own, since padding the weight would copy it on every call.
    parts = [lowering.slice_(weight, 0, 0, whole)] if whole else []
    parts += [_padded(lowering.slice_(weight, 0, whole, n), _COLUMN_STEP)] if whole < n else []
    products = [_product(call, rows, part) for part in parts]
    return lowering.pointwise_cat(products, 1) if len(products) > 1 else products[0]


def _product(call: Gemm, rows: Buffer, weight: Any) -> Any:
    device, dtype = rows.get_device(), rows.get_dtype()
    if call.rows is not call.format:
        weight = lowering.to_dtype(code_values(weight, call.format), dtype)
    operands = [rows, ir.ExternKernel.realize_input(lowering.permute(ir.TensorBox(_in_memory(weight)), [1, 0]))]
    size = [rows.get_size()[0], weight.get_size()[0]]
    layout = contiguous_layout(device, torch.int32 if call.rows.is_integer else torch.float32, size)
    if call.rows.is_integer:
        return mm.aten__int_mm.bind(operands, layout).output_node()
    if dtype == torch.float32:
        return mm.aten_mm.bind(operands, layout).output_node()
    if not call.rows.is_quantized:
        return mm.aten_mm_dtype.bind(operands, layout, out_dtype=torch.float32).output_node()
    # Scales for each row are not offered on every card, nor with an fp32 result. One for the tensor is.
    one = ir.ExternKernel.realize_input(
        lowering.lowerings[torch.ops.aten.full]([], 1.0, dtype=torch.float32, device=device)
    )
    codes = [ir.ReinterpretView(data=_storage(side), layout=_as_fp8(side.get_layout())) for side in operands]
    return mm.aten__fp8_mm.bind([*codes, one, one], layout, out_dtype=torch.float32, use_fast_accum=False).output_node()


def _storage(buffer: Buffer) -> Any:
    return ir.as_storage_and_layout(buffer)[0]


def _as_fp8(layout: Any) -> Any:
    return ir.FixedLayout(layout.device, formats.FP8.element, layout.size, layout.stride, layout.offset)


def _in_memory(matrix: Any) -> Buffer:
    return ir.ExternKernel.realize_input(ir.ExternKernel.require_contiguous(matrix))


def _padded(matrix: Any, rows: Any) -> Any:
    """With rows of zeros."""
    (count, k), load = matrix.get_size(), matrix.make_loader()

    def element(index: Any) -> Any:
        is_real = ops.lt(ops.index_expr(index[0], torch.int64), ops.index_expr(count, torch.int64))
        return ops.masked(is_real, lambda: load(index), 0)

    return ir.Pointwise.create(device=matrix.get_device(), dtype=matrix.get_dtype(), inner_fn=element, ranges=[rows, k])


def _rescaled(call: Gemm, sums: Any, weight_scales: Buffer, bias: Buffer) -> Any:
    """`numerics.scaled_mm` after its sums, as a function of an element's row and column."""

    def read(tensor: Any, *index: Any) -> Any:
        return ops.to_dtype(tensor.make_loader()(index), torch.float32)

    def element(m: Any, n: Any) -> Any:
        zero = ops.constant(0.0, torch.float32)
        y = read(sums, m, n) * read(weight_scales, n)
        if call.scales is not None:
            y = y * read(call.scales, m)
        if call.row_offsets is not None:
            y = y + ops.where(ops.ne(read(weight_scales, n), zero), read(call.row_offsets, m), zero)
        return y if bias is None else y + read(bias, n)

    return element
