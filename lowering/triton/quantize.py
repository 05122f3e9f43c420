"""Lowers `quantize` to one Triton kernel, or on the vendor route to plain Inductor ops."""

from typing import Any

import torch
from torch._inductor import ir

from quantpass.core import numerics
from quantpass.lowering.operands import Quantize, contiguous_layout
from quantpass.lowering.triton import plain_quantize
from quantpass.lowering.triton.cards import VENDOR
from quantpass.lowering.triton.template import launch, triton_type

# A tile is GROUPS x 64 floats. A warp's 16 groups are 32 floats a thread.
_GROUPS_PER_WARP = 16
_MAX_GROUPS = 128


def lower_quantize(call: Quantize) -> Any:
    if call.kernel == VENDOR:
        results = plain_quantize.quantize(call)
        call.filled = {name: results[name] for name in call.filled}
        # A GEMM takes the rows to lie side by side, and Inductor would pad those of an open layout.
        return ir.TensorBox(ir.ExternKernel.realize_input(ir.ExternKernel.require_contiguous(results["codes"])))
    depth = numerics.padded(call.k)
    groups = min(1 << (depth // numerics.BLOCK - 1).bit_length(), _MAX_GROUPS)
    values = {
        "GROUPS": groups,
        "STEPS": tuple(call.steps),
        "ROTATE": call.rotate,
        "ROUND": call.format.is_quantized and call.format.name,
        "TOP": call.format.largest,
        "NORM_TYPE": triton_type(call.norm_dtype or torch.float32),
    }
    outputs = call.outputs
    return launch(
        "quantize",
        call.inputs | outputs,
        lambda m, cdiv, least, most: m,
        values,
        layout=contiguous_layout(call.device, call.format.storage, [call.m, depth]),
        mutated_inputs=list(outputs.values()) or None,
        num_warps=max(groups // _GROUPS_PER_WARP, 1),
        num_stages=1,
        K=call.k,
        PADDED=depth,
        EPS=call.eps,
        SMALLEST_SCALE=numerics.SMALLEST_SCALE,
    )
