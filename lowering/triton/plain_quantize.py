"""`quantize` in plain Inductor ops, for the vendor route. It follows `ops.quantize` step by step."""

from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import FloorDiv

from quantpass.core import numerics
from quantpass.core.formats import Format
from quantpass.lowering.operands import Quantize, lowered
from quantpass.lowering.triton.output import rounded

aten = torch.ops.aten


def quantize(call: Quantize) -> dict[str, Any]:
    """The codes, and the op's other results, by name."""
    results, rows = {}, _floats(call.x)
    if call.steps:
        rows = _normalized(call, rows)
        results["normed"] = lowering.to_dtype(rows, call.norm_dtype)
    if call.mean is not None:
        results["row_offsets"] = lowering.sum_(lowered(aten.mul, rows, _floats(call.mean)), [1])
    if call.pre_scale is not None:
        rows = lowered(aten.mul, rows, _floats(call.pre_scale))
    rows = lowering.constant_pad_nd(rows, [0, numerics.padded(call.k) - call.k], 0.0)
    rows = _rotated(rows, is_costly=bool(call.steps)) if call.rotate else rows
    if call.format.has_scales:
        results["scales"] = scales = _scales(call, rows)
        # Triton's fp32 division is approximate. This gives the correctly rounded reciprocal.
        inverse = lowered(aten.reciprocal, lowering.to_dtype(scales, torch.float64))
        inverse = lowering.to_dtype(inverse, torch.float32)
        inverse.realize()
        rows = lowered(aten.mul, rows, lowering.unsqueeze(inverse, 1))
    return results | {"codes": _encoded(rows, call.format)}


def _floats(buffer: Any) -> Any:
    return lowering.to_dtype(ir.TensorBox(buffer), torch.float32)


def _normalized(call: Quantize, x: Any) -> Any:
    if call.steps[0] == "layer":
        x = lowered(aten.sub, x, lowering.mean(x, [1], keepdim=True))
    squares = lowering.mean(lowered(aten.mul, x, x), [1], keepdim=True)
    load = lowered(aten.mul, x, lowered(aten.rsqrt, lowered(aten.add, squares, call.eps))).make_loader()

    def element(index: Any) -> Any:
        y = load(index)
        for step, operand in zip(call.steps[1:], call.operands, strict=True):
            groups = operand.get_size()[0]
            group = FloorDiv(index[0], FloorDiv(call.m, groups)) if groups != 1 else 0
            other = _floats(operand).make_loader()([group, index[1]])
            y = (
                y + other
                if step == "add"
                else y * (other + ops.constant(1, torch.float32) if step == "mul1p" else other)
            )
        return rounded(y, call.norm_dtype or torch.float32)

    return ir.Pointwise.create(device=call.device, dtype=torch.float32, inner_fn=element, ranges=x.get_size())


def _rotated(x: Any, is_costly: bool) -> Any:
    """`numerics.rotate`. In a butterfly, an element becomes the sum of its pair plus the other pair's difference."""
    m, k = x.get_size()
    x = lowered(aten.mul, x, 0.125)
    for stride in (1, 4, 16):
        if stride > 1 or is_costly:
            x.realize()  # Each element is read four times.
        x = lowering.view(x, [m, k // (4 * stride), 2, 2, stride])
        partner = lowering.rev(x, [3])
        x = lowered(aten.add, lowered(aten.add, x, partner), lowering.rev(lowered(aten.sub, x, partner), [2]))
    return lowering.view(x, [m, k])


def _scales(call: Quantize, rows: Any) -> Any:
    assert call.format.largest is not None
    top = lowered(aten.amax, lowered(aten.abs, rows), [1])
    if call.scale is not None:
        load, run = _floats(call.scale).make_loader(), FloorDiv(call.m, call.scale.get_size()[0])
        scales = ir.Pointwise.create(
            device=call.device, dtype=torch.float32, inner_fn=lambda at: load([FloorDiv(at[0], run)]), ranges=[call.m]
        )
    else:
        scales = lowered(aten.maximum, lowered(aten.mul, top, 1 / call.format.largest), numerics.SMALLEST_SCALE)
    return lowered(aten.where, lowered(aten.lt, top, torch.inf), scales, torch.nan)


def _encoded(rows: Any, format: Format) -> Any:
    if format.is_quantized and format.largest:
        rows = lowered(aten.minimum, lowered(aten.maximum, rows, -format.largest), format.largest)
    rows = lowered(aten.round.default, rows) if format.is_integer else rows
    if format.storage == format.element:
        return lowering.to_dtype(rows, format.storage)

    def as_bits(x: Any) -> Any:
        return ops.to_dtype_bitcast(ops.to_dtype(x, format.element), format.storage, format.element)

    return lowering.make_pointwise(as_bits, override_return_dtype=format.storage)(rows)
