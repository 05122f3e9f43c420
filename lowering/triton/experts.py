"""Lowers `expert_mm` to the quantize kernel and a GEMM of its own."""

from typing import Any

from torch._inductor import ir

from quantpass import numerics
from quantpass.lowering.operands import ExpertGemm, Quantize
from quantpass.lowering.triton.quantize import lower_quantize
from quantpass.lowering.triton.template import choice, code_settings

# An expert gets few of the rows, so tiles are short.
_ROWS, _COLUMNS = 32, 64


def lower_expert_mm(call: ExpertGemm) -> Any:
    rows = Quantize.of(ir.TensorBox(call.x), call.rows, call.rotate)
    buffers = {"codes": ir.ExternKernel.realize_input(lower_quantize(rows)), **rows.outputs}
    buffers |= {"experts": call.experts, "weight": call.weight, "weight_scales": call.weight_scales}
    sizes = {"N": call.n, "DEPTH": numerics.padded(call.k), "COUNT": call.count, "BM": _ROWS, "BN": _COLUMNS}
    return choice(
        "experts",
        buffers,
        lambda m, cdiv, least, most: cdiv(m, _ROWS) * -(-call.n // _COLUMNS),
        sizes | code_settings(call.rows, call.weight),
        layout=call.layout,
        num_warps=4,
        num_stages=3,
    ).output_node()
