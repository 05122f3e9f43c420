"""Lowers `expert_mm` to the quantize kernel and the GEMM, or on the vendor route to plain Inductor ops."""

from typing import Any

import torch
from torch._inductor import ir, lowering

from quantpass.core.formats import INT8
from quantpass.lowering.dequantize import code_values
from quantpass.lowering.operands import ExpertGemm, Gemm, Quantize, lowered
from quantpass.lowering.triton.cards import VENDOR
from quantpass.lowering.triton.gemm import lower_scaled_mm
from quantpass.lowering.triton.output import finished
from quantpass.lowering.triton.quantize import lower_quantize

aten = torch.ops.aten


def lower_expert_mm(call: ExpertGemm) -> Any:
    vectors = {name: ir.TensorBox(each) for name in ("pre_scale", "scale") if (each := getattr(call, name)) is not None}
    rows = Quantize.of(ir.TensorBox(call.x), call.rows.name, call.rotate, kernel=call.kernel, **vectors)
    codes, factors = lower_quantize(rows), 1 + call.gated
    if call.kernel == VENDOR:
        load, width = _by_reduction(call, codes, rows.filled.get("scales")).make_loader(), call.n // factors
        return ir.Pointwise.create(
            device=call.layout.device,
            dtype=call.dtype,
            inner_fn=lambda at: finished(call, *(load([at[0], at[1] + half * width]) for half in range(factors))),
            ranges=call.layout.size,
        )
    weights, weight_scales = [call.weight] * factors, [call.weight_scales] * factors
    product = Gemm(
        ir.ExternKernel.realize_input(codes),
        rows.outputs.get("scales"),
        weights,
        weight_scales,
        [None] * factors,
        call.dtype,
        call.format,
        None,
        call.gated,
        call.activation,
        call.kernel,
        rows.m,
        experts=call.experts,
        count=call.count,
    )
    return lower_scaled_mm(product)


def _by_reduction(call: ExpertGemm, codes: Any, scales: Any) -> Any:
    """No library multiplies each row by its own weight without a wait for the host. So this has no tensor cores."""
    given = ir.TensorBox(call.experts)
    ids = lowered(aten.minimum, lowered(aten.maximum, given, 0), call.count - 1)

    def of_each_row(stack: Any) -> Any:
        return lowering.index(lowering.view(ir.TensorBox(stack), [call.count, call.n, -1]), [ids])

    sum_type = torch.int32 if call.rows.is_integer else torch.float32
    sides = ((lowering.unsqueeze(codes, 1), call.rows), (of_each_row(call.weight), call.format))
    left, right = (
        lowering.to_dtype(side if format is INT8 else code_values(side, format), sum_type) for side, format in sides
    )
    sums = lowering.to_dtype(lowering.sum_(lowered(aten.mul, left, right), [2], dtype=sum_type), torch.float32)
    y = lowered(aten.mul, sums, lowering.squeeze(of_each_row(call.weight_scales), 2))
    y = lowered(aten.where, lowering.unsqueeze(lowered(aten.eq, given, ids), 1), y, 0.0)
    return y if scales is None else lowered(aten.mul, y, lowering.unsqueeze(scales, 1))
