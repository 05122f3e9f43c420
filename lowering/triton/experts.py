"""Lowers `expert_mm` to the quantize kernel and a GEMM of its own, or on the vendor route to plain Inductor ops."""

from typing import Any

import torch
from torch._inductor import ir, lowering

from quantpass.core import numerics
from quantpass.lowering.dequantize import code_values
from quantpass.lowering.operands import ExpertGemm, Quantize, lowered
from quantpass.lowering.triton.cards import VENDOR
from quantpass.lowering.triton.quantize import lower_quantize
from quantpass.lowering.triton.template import code_settings, launch

aten = torch.ops.aten

# An expert gets few of the rows, so tiles are short.
_ROWS, _COLUMNS = 32, 64


def lower_expert_mm(call: ExpertGemm) -> Any:
    rows = Quantize.of(ir.TensorBox(call.x), call.rows.name, call.rotate, kernel=call.kernel)
    codes = lower_quantize(rows)
    if call.kernel == VENDOR:
        return _by_reduction(call, codes, rows.filled.get("scales"))
    buffers = {"codes": ir.ExternKernel.realize_input(codes), **rows.outputs}
    buffers |= {"experts": call.experts, "weight": call.weight, "weight_scales": call.weight_scales}
    sizes = {"N": call.n, "DEPTH": numerics.padded(call.k), "COUNT": call.count, "BM": _ROWS, "BN": _COLUMNS}
    return launch(
        "experts",
        buffers,
        lambda m, cdiv, least, most: cdiv(m, _ROWS) * -(-call.n // _COLUMNS),
        sizes | code_settings(call.rows, call.format, call.layout.device),
        layout=call.layout,
        num_warps=4,
        num_stages=3,
    )


def _by_reduction(call: ExpertGemm, codes: Any, scales: Any) -> Any:
    """No library multiplies each row by its own weight without a wait for the host. So this has no tensor cores."""
    given = ir.TensorBox(call.experts)
    ids = lowered(aten.minimum, lowered(aten.maximum, given, 0), call.count - 1)

    def of_each_row(stack: Any) -> Any:
        return lowering.index(lowering.view(ir.TensorBox(stack), [call.count, call.n, -1]), [ids])

    sum_type = torch.int32 if call.rows.is_integer else torch.float32
    sides = ((lowering.unsqueeze(codes, 1), call.rows), (of_each_row(call.weight), call.format))
    left, right = (
        lowering.to_dtype(side if call.rows.is_integer else code_values(side, format), sum_type)
        for side, format in sides
    )
    sums = lowering.to_dtype(lowering.sum_(lowered(aten.mul, left, right), [2], dtype=sum_type), torch.float32)
    y = lowered(aten.mul, sums, lowering.squeeze(of_each_row(call.weight_scales), 2))
    y = lowered(aten.where, lowering.unsqueeze(lowered(aten.eq, given, ids), 1), y, 0.0)
    return y if scales is None else lowered(aten.mul, y, lowering.unsqueeze(scales, 1))
